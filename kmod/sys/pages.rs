// SPDX-License-Identifier: GPL-2.0

//! Page structures of device memory, and a buffer made of them.

use core::ops::Range;
use core::ptr::NonNull;

use kernel::page::PAGE_SHIFT;
use kernel::prelude::*;

use super::bindings;
use super::fault::gfp;

/// The page structures of a range of device memory. Holding it delays their removal, and so the
/// unbinding of the device's driver.
///
/// # Invariants
///
/// It owns a reference to a pagemap that covers `found_at`.
pub(crate) struct PageMap {
    raw: NonNull<bindings::dev_pagemap>,
    found_at: u64,
}

// SAFETY: pagemaps are reference-counted, and constant while referenced.
unsafe impl Send for PageMap {}
// SAFETY: as for `Send`.
unsafe impl Sync for PageMap {}

impl PageMap {
    /// The one that covers a physical address, unless it is being removed.
    pub(crate) fn at(address: u64) -> Option<Self> {
        // SAFETY: callable with any frame number.
        let raw = unsafe { bindings::get_dev_pagemap((address >> PAGE_SHIFT) as usize) };
        Some(Self {
            raw: NonNull::new(raw)?,
            found_at: address,
        })
    }

    /// The physical addresses from where it was found to its end, if it is for peer-to-peer DMA.
    pub(crate) fn peer_range(&self) -> Option<Range<u64>> {
        let raw = self.raw.as_ptr();
        // SAFETY: we hold the pagemap.
        unsafe {
            bindings::gpudio_pagemap_is_p2p(raw)
                .then(|| self.found_at..bindings::gpudio_pagemap_end(raw).saturating_add(1))
        }
    }
}

impl Drop for PageMap {
    fn drop(&mut self) {
        // SAFETY: we own a reference.
        unsafe { bindings::gpudio_pagemap_put(self.raw.as_ptr()) }
    }
}

/// Contiguous memory within one pagemap, starting where that was found.
struct Run {
    offset: u64,
    len: u64,
    map: PageMap,
}

/// A buffer of peer memory. The pages' own counts are left alone: they may be another driver's.
///
/// # Invariants
///
/// The runs follow one another from offset 0, and each lies within its map's `peer_range`.
#[derive(Default)]
pub(crate) struct Pages(KVVec<Run>);

impl Pages {
    pub(crate) fn len(&self) -> u64 {
        self.0.last().map_or(0, |run| run.offset + run.len)
    }

    /// Adds up to `len` bytes from where `map` was found, and returns how many it covers.
    pub(crate) fn append(&mut self, map: PageMap, len: u64) -> Result<u64> {
        let covered = map.peer_range().ok_or(EINVAL)?;
        let len = len.min(covered.end - covered.start);
        let offset = self.len();
        match self.0.last_mut() {
            Some(last)
                if last.map.raw == map.raw && last.map.found_at + last.len == map.found_at =>
            {
                last.len += len;
            }
            _ => self.0.push(Run { offset, len, map }, gfp()?)?,
        }
        Ok(len)
    }

    /// The kernel addresses of a part of the buffer, each with the identity of its pagemap.
    pub(super) fn segments(
        &self,
        part: Range<u64>,
    ) -> impl ExactSizeIterator<Item = (bindings::kvec, usize)> + '_ {
        let first = self
            .0
            .partition_point(|run| run.offset + run.len <= part.start);
        let end = self.0.partition_point(|run| run.offset < part.end);
        let runs = self.0.get(first..end).filter(|_| !part.is_empty());
        runs.unwrap_or(&[]).iter().map(move |run| {
            let start = run.offset.max(part.start);
            let end = (run.offset + run.len).min(part.end);
            let physical = run.map.found_at + (start - run.offset);
            let segment = bindings::kvec {
                // SAFETY: a peer-to-peer pagemap puts its range in the direct map.
                iov_base: unsafe { bindings::gpudio_phys_to_virt(physical) },
                iov_len: (end - start) as usize,
            };
            (segment, run.map.raw.as_ptr() as usize)
        })
    }
}
