//! Reads the table of a device-mapper device from the kernel.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, bail};

use gpudio::kernel::DeviceNumber;

use crate::host::block::SECTOR;

/// `struct dm_ioctl`, with room for the reply behind it.
#[repr(C)]
struct Message {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    target_count: u32,
    open_count: i32,
    flags: u32,
    event_nr: u32,
    padding: u32,
    dev: u64,
    name_and_uuid: [u8; 264],
    reply: [u8; REPLY_BYTES],
}

/// Enough for several thousand segments.
const REPLY_BYTES: usize = 256 << 10;
const HEADER_BYTES: usize = size_of::<Message>() - REPLY_BYTES;
const DM_TABLE_STATUS: u32 = rustix::ioctl::opcode::read_write::<[u8; HEADER_BYTES]>(0xfd, 12) as _;
const STATUS_TABLE_FLAG: u32 = 1 << 4;
const BUFFER_FULL_FLAG: u32 = 1 << 8;
/// The reply to a dm-crypt device holds its key: have the kernel wipe its copy.
const SECURE_DATA_FLAG: u32 = 1 << 15;

/// A line of a table, in bytes. A linear segment is one stripe with one chunk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub start: u64,
    pub len: u64,
    pub chunk: u64,
    /// Each stripe's device, and where on it the stripe starts.
    pub stripes: Vec<(DeviceNumber, u64)>,
}

/// A line of a table that may touch the data with the CPU, by the name of its target.
#[derive(Debug, PartialEq, Eq)]
pub struct OtherTarget(pub String);

/// The live table of a device, if all its targets are `linear` or `striped`.
pub fn table(device: DeviceNumber) -> Result<Result<Vec<Segment>, OtherTarget>> {
    let control = File::open("/dev/mapper/control").context("cannot open /dev/mapper/control")?;
    let mut message = Box::new(Message {
        version: [4, 0, 0],
        data_size: size_of::<Message>() as u32,
        data_start: HEADER_BYTES as u32,
        target_count: 0,
        open_count: 0,
        flags: STATUS_TABLE_FLAG | SECURE_DATA_FLAG,
        event_nr: 0,
        padding: 0,
        dev: rustix::fs::makedev(device.major, device.minor),
        name_and_uuid: [0; 264],
        reply: [0; REPLY_BYTES],
    });
    // SAFETY: the kernel reads and writes at most `data_size` bytes, the size of the message.
    if unsafe { libc::ioctl(control.as_raw_fd(), DM_TABLE_STATUS as _, &raw mut *message) } < 0 {
        return Err(io::Error::last_os_error())
            .with_context(|| format!("cannot read the table of device {device}"));
    }
    if message.flags & BUFFER_FULL_FLAG != 0 {
        bail!("the table of device {device} is longer than the limit of {REPLY_BYTES} bytes");
    }
    let reply = (message.data_start as usize)
        .checked_sub(HEADER_BYTES)
        .and_then(|start| message.reply.get(start..));
    reply
        .and_then(|reply| parse_reply(reply, message.target_count))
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
        assert_eq!(HEADER_BYTES, 312);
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
