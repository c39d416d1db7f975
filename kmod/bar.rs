// SPDX-License-Identifier: GPL-2.0

//! Turns a dma-buf's DMA addresses into pages of the GPU's BARs, adding page structures on demand.
//!
//! The kernel's pagemaps are the only record of what has been added. They vanish when the GPU's
//! driver unbinds, outlive this module, and may be another driver's.

use core::ops::Range;

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

use crate::gpu::Gpu;
use crate::refusal::{Failure, Refusal};
use crate::sys::pages::{PageMap, Pages};
use crate::sys::pci::{Bar, Device, Locked};
use crate::sys::{fault::gfp, task};

const PAGE: u64 = PAGE_SIZE as u64;
/// Pagemaps start and end on memory subsections.
const SUBSECTION: u64 = 2 << 20;
/// How much is added at a time.
const PIECE: u64 = 64 << 20;
const LOCK_ATTEMPTS: u32 = 20;
const LOCK_PAUSE_MS: u32 = 5;

pub(crate) fn largest(device: &Device) -> u64 {
    device.bars().map(|bar| bar.size()).max().unwrap_or(0)
}

pub(crate) fn bytes_with_pages(device: &Device) -> u64 {
    let mut total = 0;
    for bar in device.bars() {
        let mut address = bar.physical.start;
        while address < bar.physical.end {
            let covered = PageMap::at(address).and_then(|map| map.peer_range());
            total += covered.as_ref().map_or(0, |range| range.end - range.start);
            address = covered.map_or(address.saturating_add(SUBSECTION), |range| range.end);
        }
    }
    total
}

/// The pages of `part` of the buffer that has these DMA addresses.
pub(crate) fn resolve(
    gpu: &Gpu,
    dma_ranges: impl Iterator<Item = Range<u64>>,
    part: Range<u64>,
    pages_limit: u64,
) -> Result<Pages, Failure> {
    let _queue = gpu.bar_lock.lock();
    let locked = lock(&gpu.device)?;
    if !locked.has_driver() {
        return Err(Refusal::NoGpuDriver.into());
    }
    let mut bars = KVec::new();
    for bar in gpu.device.bars() {
        bars.push(bar, gfp()?)?;
    }
    let mut resolver = Resolver {
        device: &gpu.device,
        locked,
        bars: &bars,
        pages_limit: if pages_limit == 0 {
            largest(&gpu.device)
        } else {
            pages_limit
        },
        pages_bytes: None,
        pages: Pages::default(),
    };

    let mut offset = 0u64;
    for range in dma_ranges {
        let len = range.end - range.start;
        let from = part.start.saturating_sub(offset).min(len);
        let to = part.end.saturating_sub(offset).min(len);
        resolver.append(range.start + from..range.start + to)?;
        offset = offset.saturating_add(len);
    }
    if resolver.pages.len() != part.end - part.start {
        return Err(Refusal::Exporter.into());
    }
    Ok(resolver.pages)
}

/// Unbinding holds the lock while it waits for our callers to exit, so we must not wait for it.
fn lock(device: &Device) -> Result<Locked<'_>, Refusal> {
    for _ in 0..LOCK_ATTEMPTS {
        if let Some(locked) = device.try_lock() {
            return Ok(locked);
        }
        task::sleep_ms(LOCK_PAUSE_MS);
    }
    Err(Refusal::GpuBusy)
}

struct Resolver<'a> {
    device: &'a Device,
    locked: Locked<'a>,
    bars: &'a [Bar],
    pages_limit: u64,
    /// Counted when first needed, since that walks the BARs.
    pages_bytes: Option<u64>,
    pages: Pages,
}

impl<'a> Resolver<'a> {
    fn append(&mut self, mut dma: Range<u64>) -> Result<(), Failure> {
        while !dma.is_empty() {
            task::breathe()?;
            let (bar, physical) = self.locate(&dma).ok_or(Refusal::OutsideBar)?;
            let map = match PageMap::at(physical.start) {
                Some(map) => map,
                None => self.add_pages(bar, physical.start)?,
            };
            if map.peer_range().is_none() {
                return Err(Refusal::ForeignPages.into());
            }
            dma.start += self.pages.append(map, physical.end - physical.start)?;
        }
        Ok(())
    }

    /// Where the start of `dma` lies, and how far it runs on without a break.
    fn locate(&self, dma: &Range<u64>) -> Option<(&'a Bar, Range<u64>)> {
        if dma.start % PAGE != 0 {
            return None;
        }
        let wanted = dma.end - dma.start;
        // The IOMMU never gives out addresses inside a PCI window, so this is no coincidence.
        for bar in self.bars {
            let offset = dma.start.checked_sub(bar.bus_start);
            if let Some(offset) = offset.filter(|&offset| offset < bar.size()) {
                let start = bar.physical.start + offset;
                return Some((bar, start..start + wanted.min(bar.size() - offset)));
            }
        }
        let start = self.locked.translate(dma.start)?;
        let bar = self.bars.iter().find(|bar| bar.physical.contains(&start))?;
        let limit = wanted.min(bar.physical.end - start).min(SUBSECTION);
        let follows = |&len: &u64| self.locked.translate(dma.start + len) == Some(start + len);
        let gap = (PAGE..limit).step_by(PAGE_SIZE).find(|len| !follows(len));
        Some((bar, start..start + gap.unwrap_or(limit)))
    }

    /// Adds all that is free around `address` in its piece. An overlap would damage a pagemap.
    fn add_pages(&mut self, bar: &Bar, address: u64) -> Result<PageMap, Failure> {
        if (bar.physical.start | bar.physical.end) % SUBSECTION != 0 {
            return Err(Refusal::BarUnmappable.into());
        }
        let piece_start = address - address % PIECE;
        let lowest = piece_start.max(bar.physical.start);
        let highest = piece_start.saturating_add(PIECE).min(bar.physical.end);
        let mut free = address - address % SUBSECTION..address - address % SUBSECTION;
        while free.start > lowest && PageMap::at(free.start - SUBSECTION).is_none() {
            free.start -= SUBSECTION;
        }
        while free.end < highest && PageMap::at(free.end).is_none() {
            free.end += SUBSECTION;
        }
        let total = self
            .pages_bytes
            .get_or_insert_with(|| bytes_with_pages(self.device));
        *total += free.end - free.start;
        if *total > self.pages_limit {
            return Err(Refusal::PagesLimit.into());
        }
        match self.locked.add_pages(bar, &free) {
            Ok(()) => Ok(PageMap::at(address).ok_or(Refusal::GpuBusy)?),
            Err(error) if error == ENOMEM => Err(error.into()),
            // From the PAT's bookkeeping.
            Err(error) if error == EBUSY => Err(Refusal::WriteCombined.into()),
            Err(_) => Err(Refusal::BarUnmappable.into()),
        }
    }
}
