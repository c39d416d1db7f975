//! Mappings from which gathers copy cached ranges. A file keeps its mapping until it is closed,
//! because filling the page tables costs more than the copies do.

use std::collections::BTreeMap;
use std::io::Result;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use gpudio_host::Filesystem;

use super::descriptor::Descriptor;
use crate::sys::map::{Map, copy_from_mapping};
use crate::sys::sync::{Cooldown, lock};
use crate::sys::{self, PerProcess, page_size};
use crate::types::FileSpan;

/// A process may have 65,530 mappings by default, and the program needs most of those.
const MAX_MAPPINGS: usize = 1024;

/// Each mapping, by the address of its descriptor. A forked child gets neither.
static MAPPINGS: PerProcess<Mutex<BTreeMap<usize, Arc<Map>>>> = PerProcess::new();
/// Starts when a sandbox has forbidden the copy.
static FORBIDDEN: Cooldown = Cooldown::new();

/// A file's mapping, which does not keep that file open.
pub(crate) struct ReadMapping(Weak<Map>);

impl Descriptor {
    /// Whether the file may have a mapping. That of an overlay's file would go stale at a copy-up,
    /// and under a limit on the address space, the program may need what a mapping would take.
    pub(crate) fn may_map(&self) -> bool {
        self.filesystem.is_local()
            && self.filesystem != Filesystem::Overlayfs
            && FORBIDDEN.is_over()
            && !sys::has_address_limit()
    }

    /// The mapping of the file's first `size` bytes, or `None` if it cannot have one.
    pub(crate) fn read_mapping(&self, size: u64) -> Option<ReadMapping> {
        let (key, mappings) = (std::ptr::from_ref(self).addr(), MAPPINGS.get());
        let known = lock(mappings);
        match known.get(&key) {
            Some(map) if map.span().len() >= size => return Some(ReadMapping(Arc::downgrade(map))),
            None if known.len() >= MAX_MAPPINGS => return None,
            _ => drop(known),
        }
        let map = Arc::new(map_for_reading(self.as_fd(), self.filesystem, size).ok()??);
        let mapping = ReadMapping(Arc::downgrade(&map));
        self.is_mapped.store(true, Relaxed);
        // Unmapping can take long, so a shorter mapping that this replaces outlives the lock.
        let _replaced = lock(mappings).insert(key, map);
        Some(mapping)
    }

    /// Removes the file's mapping, which would keep the file and its `flock` after a `close`.
    pub(crate) fn unmap(&self) {
        if self.is_mapped.load(Relaxed) {
            let _removed = lock(MAPPINGS.get()).remove(&std::ptr::from_ref(self).addr());
        }
    }
}

/// Returns `None` where a mapping would use up memory.
fn map_for_reading(fd: BorrowedFd<'_>, filesystem: Filesystem, size: u64) -> Result<Option<Map>> {
    if filesystem == Filesystem::Tmpfs {
        // A fault gives a hole of tmpfs a page. hugetlbfs, which has larger blocks, reserves its pages.
        let has_holes = (sys::io::stat(fd)?.st_blocks as u64) < size / 512;
        if has_holes || rustix::fs::fstatfs(fd)?.f_bsize as u64 != page_size() {
            return Ok(None);
        }
    }
    // After `mlockall(MCL_FUTURE)`, mapping a file reads all of it, and keeps it in memory.
    if Map::file(fd, 0, page_size(), false)?.is_locked() {
        return Ok(None);
    }
    Map::file_for_random_reads(fd, size).map(Some)
}

impl ReadMapping {
    /// Clears the page tables for a range of the file. A later read fills them again.
    pub(crate) fn release(&self, range: Range<u64>) {
        let holds_range = |map: &Arc<Map>| !range.is_empty() && range.end <= map.span().len();
        if let Some(map) = self.0.upgrade().filter(holds_range) {
            map.discard(range.start, range.end - range.start);
        }
    }

    /// Fills spans of the file `fd`, and returns how many of the first ones arrived whole. The others
    /// are left to plain reads, which tell the end of the file from an error.
    pub(crate) fn read(&self, fd: BorrowedFd<'_>, spans: &[FileSpan<'_>]) -> usize {
        let (Some(map), Ok(size)) = (self.0.upgrade(), sys::io::size(fd)) else {
            return 0;
        };
        let end = size.min(map.span().len());
        let within = spans.iter().take_while(|span| span.end() <= end).count();
        let copied = copy_from_mapping(&map, &spans[..within]).unwrap_or_else(|error| {
            if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) {
                FORBIDDEN.start();
            }
            0
        });
        // Past the end of a file, the rest of its last page reads as zeros, and gives no error.
        let is_still_whole = sys::io::size(fd).is_ok_and(|now| now >= size);
        if is_still_whole { copied } else { 0 }
    }
}
