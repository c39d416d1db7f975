//! The `FS_IOC_FIEMAP` ioctl, which tells where a file lies on its volume.

use std::fs::File;
use std::io;
use std::ops::Range;

use linux_raw_sys::ioctl::{FIEMAP_FLAG_SYNC, FS_IOC_FIEMAP};
use rustix::ioctl::{Updater, ioctl};

/// The number of extents that one call asks for.
const BATCH: usize = 32;

/// The kernel's `struct fiemap_extent`: a run of a file that is contiguous on the volume.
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

/// The kernel's `struct fiemap`, with its array of extents.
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
pub fn extents(file: &File, range: Range<u64>) -> io::Result<Vec<Extent>> {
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
        unsafe { ioctl(file, Updater::<FS_IOC_FIEMAP, _>::new(&mut query)) }?;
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
