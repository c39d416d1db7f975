//! Where a file lies on its volume.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

const FS_IOC_FIEMAP: u32 = rustix::ioctl::opcode::read_write::<[u8; 32]>(b'f', 11) as _;
const FIEMAP_FLAG_SYNC: u32 = 1;
const BATCH: usize = 32;

/// `struct fiemap_extent`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub file_offset: u64,
    pub volume_offset: u64,
    pub len: u64,
    reserved64: [u64; 2],
    flags: u32,
    reserved: [u32; 3],
}

/// `struct fiemap`, with its array.
#[repr(C)]
#[derive(Default)]
struct Query {
    start: u64,
    len: u64,
    flags: u32,
    found: u32,
    capacity: u32,
    reserved: u32,
    extents: [Extent; BATCH],
}

/// The extents that overlap a range of a file, cut to that range.
pub fn of(file: &File, range: Range<u64>) -> io::Result<Vec<Extent>> {
    let (mut extents, mut start) = (Vec::new(), range.start);
    while start < range.end {
        let mut query = Query {
            start,
            len: range.end - start,
            flags: FIEMAP_FLAG_SYNC,
            capacity: BATCH as u32,
            ..Query::default()
        };
        // SAFETY: the kernel writes at most `capacity` extents, which is the array's length.
        if unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP as _, &raw mut query) } < 0 {
            return Err(io::Error::last_os_error());
        }
        if query.found == 0 {
            break;
        }
        for extent in &query.extents[..query.found as usize] {
            let first = extent.file_offset.max(start);
            start = range.end.min(extent.file_offset + extent.len);
            extents.push(Extent {
                file_offset: first,
                volume_offset: extent.volume_offset + (first - extent.file_offset),
                len: start.saturating_sub(first),
                ..*extent
            });
        }
    }
    Ok(extents)
}
