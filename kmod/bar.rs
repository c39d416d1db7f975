// SPDX-License-Identifier: GPL-2.0

//! Turns a dma-buf's DMA addresses into pages of the GPU's BARs, adding `struct page`s on demand.
//!
//! The kernel's pagemaps (`struct dev_pagemap`) are the only record of what has been added. They
//! vanish when the GPU's driver unbinds, and outlive this module.
//!
//! nvidia-uvm may instead give the whole BAR a pagemap of its own, called *foreign* here. The 570
//! to 590 series remove that pagemap when the GPU's last user leaves, and wait for its references
//! under a lock that every CUDA program needs. So a region never holds a foreign pagemap. Each
//! request takes a reference of its own, and keeps it only while its I/O is in flight.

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
/// The size of the largest pagemap that the module adds.
const MAX_CHUNK: u64 = 64 << 20;
const LOCK_ATTEMPTS: u32 = 20;
const LOCK_PAUSE_MS: u32 = 5;

/// Remembers that the GPU's driver has given the BAR a foreign pagemap. It holds the device's
/// `driver` link in sysfs, which the kernel removes when that driver unbinds.
#[derive(Default)]
pub(crate) struct ForeignDriver(Option<Entry>);

impl ForeignDriver {
    fn is_bound(&self) -> bool {
        self.0.as_ref().is_some_and(Entry::is_linked)
    }
}

/// Returns the size of the device's largest BAR.
pub(crate) fn largest(device: &Device) -> u64 {
    device.bars().map(|bar| bar.size()).max().unwrap_or(0)
}

/// Returns how many bytes of the device's BARs have a peer-to-peer pagemap, whoever added it.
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

/// Returns the pages of `part` of a buffer, given the DMA addresses of the whole buffer.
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
    // An exporter may hand out physical or bus addresses, and does not say which. So only the BARs
    // for which the two are equal can be used.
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

/// Tries for about 0.1 s to take the device lock. Waiting for it could deadlock: unbinding the
/// driver holds the lock while it waits for the GPU's users to exit, and the caller is one of them.
fn lock(device: &Device) -> Result<Locked<'_>, Refusal> {
    for _ in 0..LOCK_ATTEMPTS {
        if let Some(locked) = device.try_lock() {
            return Ok(locked);
        }
        task::sleep_ms(LOCK_PAUSE_MS);
    }
    Err(Refusal::GpuBusy)
}

/// Collects the pages of one buffer, under the GPU's device lock.
struct Resolver<'a> {
    gpu_address: Address,
    device: &'a Device,
    locked: Locked<'a>,
    bars: &'a [Bar],
    foreign_driver: &'a mut ForeignDriver,
    /// The result of [`bytes_with_pages`]. It is computed on first use, since that walks the BARs.
    pages_bytes: Option<u64>,
    pages: Pages,
}

impl Resolver<'_> {
    /// Appends the pages of a physical range, and adds pagemaps where the range has none.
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
            // The module adds no pagemap larger than a chunk, so a larger one is another driver's.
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

    /// Adds a pagemap for `address`, and for as much of the aligned chunk around it as has none
    /// yet.
    fn add_pages(&mut self, bar: &Bar, address: u64) -> Result<PageMap, Failure> {
        if (bar.physical.start | bar.physical.end) % SUBSECTION != 0 {
            return Err(Refusal::BarUnmappable.into());
        }
        // The GPU's driver will add its own pagemap again, and an overlap would damage both.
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
        // x86's PAT refuses a range whose parts are already mapped with different cache types, as
        // NVIDIA's driver maps its doorbell and its memory. A smaller chunk may have only one type.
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

/// Returns the run of subsections around `address` that have no pagemap, within the aligned chunk
/// of `chunk` bytes that holds the address.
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
