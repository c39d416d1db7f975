// SPDX-License-Identifier: GPL-2.0

//! PCI functions, their BARs, and what the kernel knows of the paths between them.

use core::fmt;
use core::ops::Range;
use core::ptr::NonNull;

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::types::NotThreadSafe;

use super::{bindings, fault};

/// Written `0000:3b:00.0`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Address {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl Address {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (domain, rest) = text.split_once(':')?;
        let (bus, rest) = rest.split_once(':')?;
        let (device, function) = rest.split_once('.')?;
        let raw = bindings::gpudio_pci_address {
            domain: u32::from_str_radix(domain, 16).ok()?,
            bus: u8::from_str_radix(bus, 16).ok()?,
            device: u8::from_str_radix(device, 16).ok()?,
            function: u8::from_str_radix(function, 16).ok()?,
            reserved: 0,
        };
        Self::decode(&raw).ok()
    }

    pub(crate) fn decode(raw: &bindings::gpudio_pci_address) -> Result<Self> {
        if raw.device >= 32 || raw.function >= 8 || raw.reserved != 0 {
            return Err(EINVAL);
        }
        Ok(Self {
            domain: raw.domain,
            bus: raw.bus,
            device: raw.device,
            function: raw.function,
        })
    }

    pub(crate) fn encode(self) -> bindings::gpudio_pci_address {
        bindings::gpudio_pci_address {
            domain: self.domain,
            bus: self.bus,
            device: self.device,
            function: self.function,
            reserved: 0,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (domain, bus) = (self.domain, self.bus);
        let (device, function) = (self.device, self.function);
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

/// A memory BAR.
pub(crate) struct Bar {
    index: c_int,
    /// As the CPU addresses it.
    pub(crate) physical: Range<u64>,
    /// Its start as a peer behind the same switch addresses it.
    pub(crate) bus_start: u64,
}

impl Bar {
    pub(crate) fn size(&self) -> u64 {
        self.physical.end - self.physical.start
    }
}

/// # Invariants
///
/// It owns a reference to the device.
pub(crate) struct Device(NonNull<bindings::pci_dev>);

// SAFETY: devices are reference-counted, and we change one only under its lock.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

impl Device {
    pub(crate) fn find(address: Address) -> Option<Self> {
        let (domain, bus) = (address.domain as c_int, address.bus.into());
        let slot = (address.device << 3) | address.function;
        // SAFETY: callable with any numbers.
        let raw = unsafe { bindings::pci_get_domain_bus_and_slot(domain, bus, slot.into()) };
        NonNull::new(raw).map(Self)
    }

    pub(crate) fn is_present(&self) -> bool {
        // SAFETY: we hold the device.
        unsafe { bindings::gpudio_device_is_registered(self.as_device()) }
    }

    /// Its assigned memory BARs. They can move unless the device is locked with a driver bound.
    pub(crate) fn bars(&self) -> impl Iterator<Item = Bar> + '_ {
        (0..bindings::PCI_STD_NUM_BARS as usize).filter_map(|index| {
            // SAFETY: we hold the device, and the index is that of a standard BAR.
            let (resource, bus_start) = unsafe {
                let resource = (&raw const (*self.0.as_ptr()).resource[index]).read_volatile();
                let bus_start = bindings::gpudio_pci_bus_address(self.0.as_ptr(), index as c_int);
                (resource, bus_start)
            };
            let is_memory = resource.flags & bindings::IORESOURCE_MEM as usize != 0;
            let is_assigned = !resource.parent.is_null() && resource.start < resource.end;
            (is_memory && is_assigned).then_some(Bar {
                index: index as c_int,
                physical: resource.start..resource.end.checked_add(1)?,
                bus_start,
            })
        })
    }

    /// Whether the kernel lets `client` do DMA to this device's memory.
    pub(crate) fn is_reachable_from(&self, client: &Self) -> bool {
        let mut clients = client.as_device();
        // SAFETY: we hold both devices, and the list has one entry.
        unsafe { bindings::pci_p2pdma_distance_many(self.0.as_ptr(), &mut clients, 1, false) >= 0 }
    }

    /// Whether its DMA addresses are wide enough for all of `peer`'s memory. If they are not, its
    /// driver would retry for ever.
    pub(crate) fn can_address(&self, peer: &Self) -> bool {
        // SAFETY: we hold the device.
        let limit = unsafe { bindings::gpudio_pci_dma_limit(self.0.as_ptr()) };
        peer.bars().all(|bar| bar.physical.end - 1 <= limit)
    }

    /// Whether swiotlb may copy this device's DMA through host memory, which peer memory cannot
    /// take: the driver would retry for ever.
    pub(crate) fn bounces(&self) -> bool {
        // SAFETY: we hold the device.
        unsafe { bindings::gpudio_pci_bounces(self.0.as_ptr()) }
    }

    pub(crate) fn try_lock(&self) -> Option<Locked<'_>> {
        // SAFETY: we hold the device.
        let locked = unsafe { bindings::gpudio_device_trylock(self.as_device()) };
        locked.then(|| Locked(self, NotThreadSafe))
    }

    fn as_raw(&self) -> *mut bindings::pci_dev {
        self.0.as_ptr()
    }

    pub(super) fn as_device(&self) -> *mut bindings::device {
        // SAFETY: the device is live.
        unsafe { &raw mut (*self.0.as_ptr()).dev }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: we own a reference.
        unsafe { bindings::pci_dev_put(self.0.as_ptr()) }
    }
}

/// A device whose driver cannot come or go.
pub(crate) struct Locked<'a>(&'a Device, NotThreadSafe);

impl Locked<'_> {
    pub(crate) fn has_driver(&self) -> bool {
        // SAFETY: we hold the device and its lock.
        unsafe { !(*self.0.as_device()).driver.is_null() }
    }

    /// Where an address that the DMA API gave out for this device leads.
    pub(crate) fn translate(&self, dma_address: u64) -> Option<u64> {
        // SAFETY: we hold the device and its lock.
        let foreign_domain = unsafe { bindings::gpudio_pci_driver_manages_dma(self.0.as_raw()) };
        // A driver such as vfio-pci swaps and frees domains at its user's word.
        if foreign_domain || !self.has_driver() {
            return None;
        }
        // SAFETY: under any other driver the domain is the group's default one, or null, and it
        // cannot change while that driver is bound.
        unsafe {
            let domain = bindings::iommu_get_domain_for_dev(self.0.as_device());
            if !bindings::gpudio_iommu_translates(domain) {
                return Some(dma_address);
            }
            Some(bindings::iommu_iova_to_phys(domain, dma_address)).filter(|&found| found != 0)
        }
    }

    /// Gives `range`, a part of `bar` that has none yet, page structures until the driver unbinds.
    pub(crate) fn add_pages(&self, bar: &Bar, range: &Range<u64>) -> Result {
        fault::step()?;
        // With no driver, the device-managed allocations would make the next bind fail.
        if !self.has_driver() || range.is_empty() {
            return Err(ENODEV);
        }
        let offset = range.start.checked_sub(bar.physical.start).ok_or(EINVAL)?;
        let size = (range.end - range.start) as usize;
        // SAFETY: we hold the device and its lock, and the callee checks the range.
        let status =
            unsafe { bindings::pci_p2pdma_add_resource(self.0.as_raw(), bar.index, size, offset) };
        // The call publishes a file that maps these pages, which hold other people's data. It does
        // so before the step that is likeliest to fail.
        let allocate = bindings::attribute {
            name: c"allocate".as_char_ptr(),
            ..Default::default()
        };
        // SAFETY: a bound device is in sysfs. Only the name is used, and need not exist.
        unsafe {
            let folder = &raw mut (*self.0.as_device()).kobj;
            bindings::sysfs_remove_file_from_group(folder, &allocate, c"p2pmem".as_char_ptr());
        }
        to_result(status)
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // SAFETY: this task took the lock.
        unsafe { bindings::gpudio_device_unlock(self.0.as_device()) }
    }
}
