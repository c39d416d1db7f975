//! Sizes, speeds and times, as people write and read them.

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// This limit keeps the sum of an offset and a size from overflowing.
const MAX_SIZE: u128 = 1 << 60;

/// Parses `4096`, `4k`, `1 MiB` or `3.5g`. Every suffix is a power of 1024, as in gdsio.
pub fn parse_size(text: &str) -> Result<u64, String> {
    match gpudio_host::size::parse(text) {
        Some(bytes @ ..=MAX_SIZE) => Ok(bytes as u64),
        Some(_) => Err(format!("{text:?} is too large: the limit is 1 EiB")),
        None => Err(format!(
            "{text:?} is not a size: write it like 4096, 64K, 1M or 3.5G"
        )),
    }
}

/// Formats a size, such as `512 B`, `64 KiB` or `1.5 GiB`.
pub fn size(bytes: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.checked_ilog(1024).unwrap_or(0);
    let (unit, name) = (1024u64.pow(power), units[power as usize]);
    if bytes % unit == 0 {
        format!("{} {name}", bytes / unit)
    } else {
        format!("{:.1} {name}", bytes as f64 / unit as f64)
    }
}

/// Formats a speed in powers of ten, as links and disks are rated.
pub fn speed(bytes_per_second: f64) -> String {
    match bytes_per_second {
        rate if rate >= 1e9 => format!("{:.2} GB/s", rate / 1e9),
        rate if rate >= 1e6 => format!("{:.1} MB/s", rate / 1e6),
        rate => format!("{:.1} kB/s", rate / 1e3),
    }
}

pub fn time(seconds: f64) -> String {
    match seconds {
        s if s >= 1.0 => format!("{s:.2} s"),
        s if s >= 1e-3 => format!("{:.2} ms", s * 1e3),
        s => format!("{:.1} us", s * 1e6),
    }
}

/// Formats a count with its noun, such as `1 thread` or `2 threads`.
pub fn count(number: usize, noun: &str) -> String {
    let ending = match (number, noun.ends_with('s')) {
        (1, _) => "",
        (_, true) => "es",
        (_, false) => "s",
    };
    format!("{number} {noun}{ending}")
}

/// A quotient that is 0, not infinite, when nothing was measured.
pub fn per(amount: f64, divisor: f64) -> f64 {
    if divisor > 0.0 { amount / divisor } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_as_people_type_them() {
        for (text, bytes) in [
            ("4096", 4096),
            ("4k", 4096),
            (" 1 MiB ", MIB),
            ("3.5g", 7 * GIB / 2),
            ("2GB", 2 * GIB),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "1,5G", "4.096", "1X", "1.2.3M"] {
            assert!(
                parse_size(text).unwrap_err().contains("not a size"),
                "{text}"
            );
        }
        assert_eq!(parse_size("1048576T"), Ok(1 << 60));
        for text in ["1048577T", "99999999999T", "99999999999.5T"] {
            assert!(
                parse_size(text).unwrap_err().contains("too large"),
                "{text}"
            );
        }
    }

    #[test]
    fn sizes_print_in_the_largest_unit() {
        assert_eq!(size(0), "0 B");
        assert_eq!(size(64 * KIB), "64 KiB");
        assert_eq!(size(3 * GIB / 2), "1.5 GiB");
        assert_eq!(size(u64::MAX), "16.0 EiB");
    }
}
