//! Reads the table of a device-mapper device from the kernel.

use std::fs::File;

use anyhow::{Context, Result, bail};
use gpudio_host::DeviceNumber;

use crate::host::block::SECTOR;
use crate::sys::device_mapper::{MAX_REPLY_BYTES, TableStatus};

/// A line of a table, in bytes. A linear segment is one stripe with one chunk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub start: u64,
    pub len: u64,
    pub chunk: u64,
    /// Each stripe's device, and where on it the stripe starts.
    pub stripes: Vec<(DeviceNumber, u64)>,
}

/// The name of a target other than `linear` and `striped`. Such a target may touch the data with
/// the CPU.
#[derive(Debug, PartialEq, Eq)]
pub struct OtherTarget(pub String);

/// The live table of a device, if all its targets are `linear` or `striped`.
pub fn table(device: DeviceNumber) -> Result<Result<Vec<Segment>, OtherTarget>> {
    let control = File::open("/dev/mapper/control").context("cannot open /dev/mapper/control")?;
    let status = TableStatus::read(&control, device)
        .with_context(|| format!("cannot read the table of device {device}"))?;
    if status.is_truncated() {
        bail!("the table of device {device} is longer than the limit of {MAX_REPLY_BYTES} bytes");
    }
    status
        .records()
        .and_then(|records| parse_reply(records, status.target_count))
        .with_context(|| format!("cannot make sense of the table of device {device}"))
}

/// Walks the `struct dm_target_spec` records, each followed by its parameters as text.
fn parse_reply(reply: &[u8], targets: u32) -> Option<Result<Vec<Segment>, OtherTarget>> {
    fn text(bytes: &[u8]) -> Option<&str> {
        std::ffi::CStr::from_bytes_until_nul(bytes)
            .ok()?
            .to_str()
            .ok()
    }
    let mut segments = Vec::new();
    let mut record = reply;
    for _ in 0..targets {
        let sectors = |at: usize| Some(u64::from_ne_bytes(*record.get(at..)?.first_chunk()?));
        let (start, len) = (sectors(0)? * SECTOR, sectors(8)? * SECTOR);
        let next = u32::from_ne_bytes(*record.get(20..)?.first_chunk()?);
        match text(record.get(24..40)?)? {
            kind @ ("linear" | "striped") => {
                segments.push(parse_segment(start, len, kind, text(record.get(40..)?)?)?);
            }
            other => return Some(Err(OtherTarget(other.to_owned()))),
        }
        record = reply.get(next as usize..).unwrap_or_default();
    }
    Some(Ok(segments))
}

fn parse_segment(start: u64, len: u64, kind: &str, parameters: &str) -> Option<Segment> {
    let bytes = |sectors: &str| Some(sectors.parse::<u64>().ok()? * SECTOR);
    let words: Vec<&str> = parameters.split_whitespace().collect();
    let (chunk, pairs) = match (kind, words.as_slice()) {
        ("striped", [_count, chunk, pairs @ ..]) => (bytes(chunk)?, pairs),
        (_, pairs) => (len, pairs),
    };
    let stripe = |pair: &[&str]| Some((DeviceNumber::parse(pair[0])?, bytes(pair.get(1)?)?));
    let stripes: Vec<_> = pairs.chunks(2).map(stripe).collect::<Option<_>>()?;
    (chunk > 0 && !stripes.is_empty()).then_some(Segment {
        start,
        len,
        chunk,
        stripes,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(lines: &[(u64, u64, &str, &str)]) -> Vec<u8> {
        let mut reply = Vec::new();
        for (start, len, kind, parameters) in lines {
            let mut record = [0; 128];
            record[..8].copy_from_slice(&start.to_ne_bytes());
            record[8..16].copy_from_slice(&len.to_ne_bytes());
            record[20..24].copy_from_slice(&(reply.len() as u32 + 128).to_ne_bytes());
            record[24..][..kind.len()].copy_from_slice(kind.as_bytes());
            record[40..][..parameters.len()].copy_from_slice(parameters.as_bytes());
            reply.extend(record);
        }
        reply
    }

    #[test]
    fn only_linear_and_striped_tables_pass() {
        let lines = [
            (0, 8, "linear", "259:0 2048"),
            (8, 256, "striped", "2 128 259:1 0 259:2 8"),
            (264, 8, "zero", ""),
        ];
        let segments = parse_reply(&reply(&lines), 2).unwrap().unwrap();
        assert_eq!(
            segments[0].stripes,
            [(DeviceNumber::parse("259:0").unwrap(), 1 << 20)]
        );
        assert_eq!((segments[1].chunk, segments[1].stripes.len()), (65536, 2));
        let refused = parse_reply(&reply(&lines), 3).unwrap();
        assert_eq!(refused, Err(OtherTarget("zero".into())));
    }
}
