// SPDX-License-Identifier: GPL-2.0

//! Turns a dma-buf's DMA addresses into pages of the GPU's BARs, adding page structures on demand.
//!
//! The kernel's pagemaps are the only record of what has been added. They vanish when the GPU's
//! driver unbinds, and outlive this module.
//!
//! nvidia-uvm may give the whole BAR a pagemap of its own instead. The 570 to 590 series remove it
//! when the GPU's last user leaves, and wait for its holders under a lock that every CUDA program
//! needs. So a region never holds such a pagemap; each request does, while it is at the disk.

use core::ops::Range;

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

use crate::refusal::{Failure, Refusal};
use crate::sys::kernfs::Entry;
use crate::sys::limit::Limit;
use crate::sys::pages::{PageMap, Pages};
use crate::sys::pci::{Address, Bar, Device, Locked};
use crate::sys::{fault::gfp, task};

const PAGE: u64 = PAGE_SIZE as u64;
/// Pagemaps start and end on memory subsections.
const SUBSECTION: u64 = 2 << 20;
/// The most that is added at a time.
const MAX_CHUNK: u64 = 64 << 20;
const LOCK_ATTEMPTS: u32 = 20;
const LOCK_PAUSE_MS: u32 = 5;

/// The link in sysfs to a driver that has been seen to give the BAR a pagemap of its own.
#[derive(Default)]
pub(crate) struct ForeignDriver(Option<Entry>);

impl ForeignDriver {
    fn is_bound(&self) -> bool {
        self.0.as_ref().is_some_and(Entry::is_linked)
    }
}

pub(crate) fn largest(device: &Device) -> u64 {
    device.bars().map(|bar| bar.size()).max().unwrap_or(0)
}

pub(crate) fn bytes_with_pages(device: &Device) -> u64 {
    let mut total = 0;
    for bar in device.bars() {
        let mut address = bar.physical.start;
        while address < bar.physical.end {
            let covered = PageMap::at(address).and_then(|map| map.peer_range());
            total += covered.as_ref().map_or(0, |range| range.end - address);
            address = covered.map_or(address.saturating_add(SUBSECTION), |range| range.end);
        }
    }
    total
}

/// The pages of `part` of the buffer that has these DMA addresses.
pub(crate) fn resolve(
    gpu_address: Address,
    device: &Device,
    foreign_driver: &mut ForeignDriver,
    dma_ranges: impl Iterator<Item = Range<u64>>,
    part: Range<u64>,
) -> Result<Pages, Failure> {
    let locked = lock(device)?;
    let driver_link = gpu_address.driver_link().filter(|_| device.has_driver());
    let pages = Pages::new(driver_link.ok_or(Refusal::NoGpuDriver)?);
    // An exporter may give the proxy physical or bus addresses, and does not say which.
    let mut bars = KVec::new();
    for bar in device.bars().filter(|bar| device.has_same_bus_address(bar)) {
        bars.push(bar, gfp()?)?;
    }
    let mut resolver = Resolver {
        gpu_address,
        device,
        locked,
        bars: &bars,
        foreign_driver,
        pages_bytes: None,
        pages,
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
    gpu_address: Address,
    device: &'a Device,
    locked: Locked<'a>,
    bars: &'a [Bar],
    foreign_driver: &'a mut ForeignDriver,
    /// Counted when first needed, since that walks the BARs.
    pages_bytes: Option<u64>,
    pages: Pages,
}

impl Resolver<'_> {
    fn append(&mut self, mut physical: Range<u64>) -> Result<(), Failure> {
        while !physical.is_empty() {
            task::cond_resched_killable()?;
            let start = physical.start;
            let bar = self.bars.iter().find(|bar| bar.physical.contains(&start));
            let bar = bar
                .filter(|_| start % PAGE == 0)
                .ok_or(Refusal::OutsideBar)?;
            let map = match PageMap::at(start) {
                Some(map) => map,
                None => self.add_pages(bar, start)?,
            };
            let covered = map.peer_range().ok_or(Refusal::ForeignPages)?;
            // The module adds no pagemap that large.
            let is_foreign = covered.end - covered.start > MAX_CHUNK;
            if is_foreign && !self.foreign_driver.is_bound() {
                self.foreign_driver.0 = self.gpu_address.driver_link();
            }
            physical.start = physical.end.min(covered.end).min(bar.physical.end);
            let held = (!is_foreign).then_some(map);
            self.pages.append(start..physical.start, held)?;
        }
        Ok(())
    }

    /// Gives `address` pages, and as much around it as its piece has free.
    fn add_pages(&mut self, bar: &Bar, address: u64) -> Result<PageMap, Failure> {
        if (bar.physical.start | bar.physical.end) % SUBSECTION != 0 {
            return Err(Refusal::BarUnmappable.into());
        }
        // That driver will add its pagemap again, and an overlap would damage both.
        if self.foreign_driver.is_bound() {
            return Err(Refusal::ForeignPages.into());
        }
        let device = self.device;
        let limit = match Limit::PagesBytes.get() {
            0 => largest(device),
            limit => limit,
        };
        let total = self
            .pages_bytes
            .get_or_insert_with(|| bytes_with_pages(device));
        // The PAT refuses a range that others have mapped with different cache types, as NVIDIA's
        // driver maps its doorbell and its memory. A smaller piece may hold only one.
        let mut chunk = MAX_CHUNK;
        while chunk >= SUBSECTION {
            let free = free_around(bar, address, chunk);
            let grown = *total + (free.end - free.start);
            if grown > limit {
                return Err(Refusal::PagesLimit.into());
            }
            match self.locked.add_pages(bar, &free) {
                Ok(()) => {
                    *total = grown;
                    return Ok(PageMap::at(address).ok_or(Refusal::GpuBusy)?);
                }
                Err(error) if error == EBUSY => chunk /= 2,
                Err(error) if error == ENOMEM => return Err(error.into()),
                Err(_) => return Err(Refusal::BarUnmappable.into()),
            }
        }
        Err(Refusal::WriteCombined.into())
    }
}

/// The subsections without pages around `address`, within its aligned piece of that size.
fn free_around(bar: &Bar, address: u64, chunk: u64) -> Range<u64> {
    let chunk_start = address - address % chunk;
    let lowest = chunk_start.max(bar.physical.start);
    let highest = chunk_start.saturating_add(chunk).min(bar.physical.end);
    let mut free = address - address % SUBSECTION..address - address % SUBSECTION;
    while free.start > lowest && PageMap::at(free.start - SUBSECTION).is_none() {
        free.start -= SUBSECTION;
    }
    while free.end < highest && PageMap::at(free.end).is_none() {
        free.end += SUBSECTION;
    }
    free
}
