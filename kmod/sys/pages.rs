// SPDX-License-Identifier: GPL-2.0

//! Page structures of device memory, and a buffer made of them.

use core::ops::Range;
use core::ptr::NonNull;

use kernel::prelude::*;

use super::bindings;
use super::fault::gfp;
use super::kernfs::Entry;

/// The page structures of a range of device memory. Holding it delays their removal, and so the
/// unbinding of the device's driver.
///
/// # Invariants
///
/// It owns a reference to the pagemap.
#[derive(PartialEq, Eq)]
pub(crate) struct PageMap(NonNull<bindings::dev_pagemap>);

// SAFETY: pagemaps are reference-counted, and constant while referenced.
unsafe impl Send for PageMap {}
// SAFETY: as for `Send`.
unsafe impl Sync for PageMap {}

impl PageMap {
    /// The one that covers a physical address, unless it is being removed.
    pub(crate) fn at(address: u64) -> Option<Self> {
        // SAFETY: callable with any address.
        NonNull::new(unsafe { bindings::gpudio_pagemap_get(address) }).map(Self)
    }

    /// All its physical addresses, if it is for peer-to-peer DMA.
    pub(crate) fn peer_range(&self) -> Option<Range<u64>> {
        let (mut first, mut last) = (0, 0);
        // SAFETY: we hold the pagemap, and both numbers are writable.
        let is_peer =
            unsafe { bindings::gpudio_pagemap_peer_range(self.0.as_ptr(), &mut first, &mut last) };
        is_peer.then_some(first..last.checked_add(1)?)
    }

    fn covers(&self, physical: &Range<u64>) -> bool {
        let range = self.peer_range();
        range.is_some_and(|range| range.start <= physical.start && physical.end <= range.end)
    }
}

impl Drop for PageMap {
    fn drop(&mut self) {
        // SAFETY: we own a reference.
        unsafe { bindings::gpudio_pagemap_put(self.0.as_ptr()) }
    }
}

/// Contiguous memory.
struct Run {
    offset: u64,
    physical: Range<u64>,
    /// `None` if the pagemap is held only for each transfer.
    map: Option<PageMap>,
}

impl Run {
    fn end(&self) -> u64 {
        self.offset + (self.physical.end - self.physical.start)
    }
}

/// A piece of a buffer, in the form that direct I/O takes.
pub(super) struct Segment {
    pub(super) raw: bindings::gpudio_segment,
    pub(super) len: usize,
    /// Only to be compared.
    pub(super) pagemap: usize,
}

/// The pagemaps that one transfer holds, besides those of its buffer.
#[derive(Default)]
pub(super) struct PageMapRefs(KVec<PageMap>);

impl PageMapRefs {
    /// `ENODEV` if the driver has removed the pages, or has been unbound.
    fn cover(&mut self, physical: &Range<u64>, driver_link: &Entry) -> Result<&PageMap> {
        if !self.0.last().is_some_and(|map| map.covers(physical)) {
            let map = PageMap::at(physical.start).filter(|map| map.covers(physical));
            // Looked at second: a pagemap that is held cannot be replaced by a later driver's.
            let map = map.filter(|_| driver_link.is_linked());
            self.0.push(map.ok_or(ENODEV)?, gfp()?)?;
        }
        self.0.last().ok_or(ENODEV)
    }
}

/// A buffer of peer memory. The pages' own counts are left alone: they may be another driver's.
///
/// # Invariants
///
/// The runs follow one another from offset 0, and one that has a map lies within its `peer_range`.
pub(crate) struct Pages {
    runs: KVVec<Run>,
    /// The link in sysfs to the driver that gave out the memory.
    driver_link: Entry,
}

impl Pages {
    pub(crate) fn new(driver_link: Entry) -> Self {
        let runs = KVVec::new();
        Self { runs, driver_link }
    }

    pub(crate) fn len(&self) -> u64 {
        self.runs.last().map_or(0, Run::end)
    }

    /// Adds a range that lies within `map`, which is then held as long as the buffer is. Without a
    /// map, each transfer looks it up and holds it until its end.
    pub(crate) fn append(&mut self, physical: Range<u64>, map: Option<PageMap>) -> Result {
        if physical.is_empty() || map.as_ref().is_some_and(|map| !map.covers(&physical)) {
            return Err(EINVAL);
        }
        let offset = self.len();
        match self.runs.last_mut() {
            Some(last) if last.map == map && last.physical.end == physical.start => {
                last.physical.end = physical.end;
            }
            _ => self.runs.push(
                Run {
                    offset,
                    physical,
                    map,
                },
                gfp()?,
            )?,
        }
        Ok(())
    }

    /// The contiguous pieces of a part of the buffer, which must be shorter than 4 GiB. Their pages
    /// last while the buffer and `pagemaps` do.
    pub(super) fn segments<'a>(
        &'a self,
        part: Range<u64>,
        pagemaps: &'a mut PageMapRefs,
    ) -> impl ExactSizeIterator<Item = Result<Segment>> + 'a {
        let first = self.runs.partition_point(|run| run.end() <= part.start);
        let end = self.runs.partition_point(|run| run.offset < part.end);
        let runs = self.runs.get(first..end).filter(|_| !part.is_empty());
        runs.unwrap_or(&[]).iter().map(move |run| {
            let start = run.offset.max(part.start);
            let len = run.end().min(part.end) - start;
            let physical = run.physical.start + (start - run.offset);
            let map = match &run.map {
                Some(map) => map,
                None => pagemaps.cover(&(physical..physical + len), &self.driver_link)?,
            };
            let mut raw = Default::default();
            // SAFETY: `raw` is writable, and `map` has pages for the range.
            unsafe { bindings::gpudio_segment_set(&mut raw, physical, len as u32) };
            Ok(Segment {
                raw,
                len: len as usize,
                pagemap: map.0.as_ptr() as usize,
            })
        })
    }
}
