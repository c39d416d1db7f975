//! Sizes as people write them, in settings files, job files and flags.

/// Parses a number of bytes, such as `4096`, `4k`, `1 MiB` or `3.5G`.
///
/// `K`, `KB` and `KiB` all mean 1024, as in gdsio, and so on up to `T`. A fraction of such a unit
/// is rounded down to whole bytes. Without a unit the number must be whole, though it may be spelt
/// `16.0` or `1.6e1`, as some JSON writers do.
///
/// The result is a `u128` so that a caller can tell a size that is too large from a malformed one.
pub fn parse(text: &str) -> Option<u128> {
    /// An `f64` holds every whole number below this one exactly.
    const MAX_EXACT: f64 = (1u64 << 53) as f64;
    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit: u128 = match text[number.len()..].to_ascii_uppercase().as_str() {
        "" | "B" => 1,
        "K" | "KB" | "KI" | "KIB" => 1 << 10,
        "M" | "MB" | "MI" | "MIB" => 1 << 20,
        "G" | "GB" | "GI" | "GIB" => 1 << 30,
        "T" | "TB" | "TI" | "TIB" => 1 << 40,
        _ => return None,
    };
    let number = number.trim_end();
    if let Ok(count) = number.parse::<u128>() {
        return Some(count.saturating_mul(unit));
    }
    let bytes = number.parse::<f64>().ok()? * unit as f64;
    // "16.000" is sixteen to some people and sixteen thousand to others.
    let is_whole = bytes.fract() == 0.0 && bytes < MAX_EXACT && !number.ends_with(".000");
    let is_valid = bytes.is_finite() && bytes >= 0.0 && (unit > 1 || is_whole);
    is_valid.then_some(bytes as u128)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn every_spelling_of_a_unit_is_a_power_of_1024() {
        for (letter, shift) in [('K', 10), ('M', 20), ('G', 30), ('T', 40)] {
            for ending in ["", "B", "i", "iB"] {
                let unit = format!("{letter}{ending}");
                for text in [format!("3{unit}"), format!(" 3 {} ", unit.to_lowercase())] {
                    assert_eq!(parse(&text), Some(3 << shift), "{text}");
                }
            }
        }
    }

    #[test]
    fn numbers_as_settings_files_hold_them() {
        for (text, bytes) in [
            ("4096", 4096),
            ("+4096 B", 4096),
            ("4096.0", 4096),
            ("4.096e3", 4096),
            ("1e3K", 1000 << 10),
            ("0.25 mb", 256 << 10),
            ("18446744073709551615", u64::MAX.into()),
        ] {
            assert_eq!(parse(text), Some(bytes), "{text}");
        }
    }

    #[test]
    fn fractions_as_gdsio_command_lines_hold_them() {
        for (text, bytes) in [
            ("3.5g", 7 << 29),
            (".5M", 1 << 19),
            ("2.G", 2 << 30),
            ("1.000G", 1 << 30),
            ("0.3K", 307),
            ("1.1G", 1_181_116_006),
            ("16384.5T", (16384 << 40) + (1 << 39)),
        ] {
            assert_eq!(parse(text), Some(bytes), "{text}");
        }
    }

    #[test]
    fn what_is_ambiguous_or_no_size_is_refused() {
        let ambiguous = ["4.096", "16.000", "1,5M", "1.5B", "1e19"];
        let nonsense = ["", "M", "-1", "-1K", "1X", "1.2.3M", "inf K", "NaN K", "1é"];
        for text in ambiguous.into_iter().chain(nonsense) {
            assert_eq!(parse(text), None, "{text}");
        }
        assert_eq!(parse("99999999999T"), Some(99_999_999_999 << 40));
    }
}
