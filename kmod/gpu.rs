// SPDX-License-Identifier: GPL-2.0

//! The GPUs that root has enabled or tried, each with its pairs.

use core::ops::Range;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;

use crate::bar;
use crate::events::Events;
use crate::pair::{Options, Pair, SysfsLine};
use crate::refusal::{Failure, Refusal};
use crate::stats::{Traffic, Verdicts};
use crate::storage::block::Volume;
use crate::sys::block::{DeviceNumber, Disk};
use crate::sys::dio::Direction;
use crate::sys::fault::gfp;
use crate::sys::pages::Pages;
use crate::sys::pci;
use crate::sys::sysfs::{Attribute, Dir, Files};
use crate::sys::wait::{try_mutex, Mutex};

/// We use the upper half of the 1024 priority hints; the kernel defines only the first few.
const FIRST_HINT: u32 = 512;

struct Recorded {
    pair: Arc<Pair>,
    _file: Attribute,
}

impl Drop for Recorded {
    fn drop(&mut self) {
        self.pair.withdraw();
    }
}

pub(crate) struct Gpu {
    pub(crate) address: pci::Address,
    pub(crate) device: Arc<pci::Device>,
    /// The device in whose name its dma-bufs are attached.
    pub(crate) proxy: Arc<pci::Proxy>,
    /// Keeps its bios from merging with those of the host or of another GPU.
    pub(crate) priority_hint: u32,
    pub(crate) traffic: Traffic,
    pub(crate) registered_bytes: Atomic<u64>,
    /// Lets registrations queue here instead of failing to get the device lock.
    bar_lock: Mutex<bar::ForeignDriver>,
    pairs: Mutex<KVec<Recorded>>,
}

impl Gpu {
    /// The verdict on a disk: a partition's own or else its whole disk's, the current before the
    /// lapsed. It is made up on the spot for a trial, or to name the reason if root has given none.
    pub(crate) fn verdict(
        gpu: Option<&Self>,
        device: Option<&pci::Device>,
        disk: &Disk,
        trial: bool,
    ) -> Result<Arc<Pair>> {
        let mut lapsed = None;
        let mut current = |disk: &Disk| {
            let pair = gpu.filter(|_| !trial)?.pair(disk.number())?;
            if !pair.has_lapsed() && pair.volume().is(disk) {
                return Some(pair);
            }
            lapsed = Some(pair);
            None
        };
        if let Some(pair) = current(disk).or_else(|| current(&disk.whole())) {
            return Ok(pair);
        }
        let volume = Volume::scan(disk, device)?;
        let temporary = match lapsed {
            Some(lapsed) => Pair::after_lapse(volume, &lapsed),
            None if trial => Pair::new(volume, Options::TRIAL),
            None => Pair::new(volume, Options::UNKNOWN),
        };
        Ok(Arc::new(temporary, gfp()?)?)
    }

    /// Returns the pages of `part` of a dma-buf of this GPU, given the buffer's DMA addresses.
    pub(crate) fn pages(
        &self,
        dma_ranges: impl Iterator<Item = Range<u64>>,
        part: Range<u64>,
    ) -> Result<Pages, Failure> {
        let mut foreign_driver = self.bar_lock.lock();
        bar::resolve(
            self.address,
            &self.device,
            &mut foreign_driver,
            dma_ranges,
            part,
        )
    }

    fn pair(&self, number: DeviceNumber) -> Option<Arc<Pair>> {
        let pairs = self.pairs.lock();
        let found = pairs.iter().find(|it| it.pair.volume().number() == number);
        found.map(|recorded| recorded.pair.clone())
    }

    fn is_enabled(&self) -> bool {
        let pairs = self.pairs.lock();
        pairs
            .iter()
            .any(|it| it.pair.allows(Direction::Read).is_ok())
    }
}

/// A GPU and its folder in sysfs, which goes when the device is replaced though regions remain.
struct Entry {
    gpu: Arc<Gpu>,
    events: Events,
    volumes: Dir,
    _files: Files,
}

impl Entry {
    fn new(all: &Gpus, address: pci::Address, device: pci::Device) -> Result<Self> {
        let gpu = Gpu {
            address,
            proxy: Arc::new(pci::Proxy::new(&device)?, gfp()?)?,
            device: Arc::new(device, gfp()?)?,
            priority_hint: FIRST_HINT + all.added.fetch_add(1, Relaxed) % FIRST_HINT,
            traffic: Traffic::new()?,
            registered_bytes: Atomic::new(0),
            bar_lock: try_mutex!(bar::ForeignDriver::default()),
            pairs: try_mutex!(KVec::new()),
        };
        let gpu = Arc::new(gpu, gfp()?)?;

        let dir = all.dir.dir(address)?;
        let mut files = Files::default();
        let mut publish = |name, value: fn(&Gpu) -> u64| {
            let gpu = gpu.clone();
            files.keep(dir.read_only(name, move || value(&gpu)))
        };
        publish("bar_bytes", |gpu| bar::largest(&gpu.device))?;
        publish("pages_bytes", |gpu| bar::bytes_with_pages(&gpu.device))?;
        publish("registered_bytes", |gpu| gpu.registered_bytes.load(Relaxed))?;
        let (stats, verdicts) = (dir.dir("stats")?, Verdicts::new()?);
        gpu.traffic.publish(&stats, &mut files)?;
        verdicts.publish(&stats, &mut files)?;
        Ok(Self {
            gpu,
            events: Events {
                gpu: address,
                counters: [verdicts, all.verdicts.clone()],
            },
            volumes: dir.dir("volumes")?,
            _files: files,
        })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.gpu.pairs.lock().clear();
    }
}

pub(crate) struct Gpus {
    dir: Dir,
    verdicts: Verdicts,
    added: Atomic<u32>,
    entries: Mutex<KVec<Entry>>,
}

impl Gpus {
    pub(crate) fn new(dir: Dir, verdicts: Verdicts) -> Result<Self> {
        Ok(Self {
            dir,
            verdicts,
            added: Atomic::new(0),
            entries: try_mutex!(KVec::new()),
        })
    }

    pub(crate) fn find(&self, address: pci::Address) -> Option<Arc<Gpu>> {
        let entries = self.entries.lock();
        let found = entry_at(&entries, address);
        let present = found.filter(|entry| entry.gpu.device.is_present());
        present.map(|entry| entry.gpu.clone())
    }

    /// Reports each lapse that no one has noticed yet.
    pub(crate) fn find_lapses(&self) {
        for entry in self.entries.lock().iter() {
            for recorded in entry.gpu.pairs.lock().iter() {
                recorded.pair.has_lapsed();
            }
        }
    }

    /// The GPU for a registration. Only root decides which devices get attached and given pages.
    pub(crate) fn for_registration(
        &self,
        address: pci::Address,
        trial: bool,
    ) -> Result<Arc<Gpu>, Failure> {
        if let Some(gpu) = self.find(address).filter(|gpu| trial || gpu.is_enabled()) {
            return Ok(gpu);
        }
        let device = pci::Device::find(address).ok_or(Refusal::NoSuchGpu)?;
        if !trial {
            return Err(Refusal::NotEnabled.into());
        }
        let mut entries = self.entries.lock();
        Ok(self.entry(&mut entries, address, device)?.gpu.clone())
    }

    pub(crate) fn enable(&self, address: pci::Address, device: pci::Device, pair: Pair) -> Result {
        let mut entries = self.entries.lock();
        let entry = self.entry(&mut entries, address, device)?;
        let pair = pair.listed(entry.gpu.device.clone(), entry.events.clone());
        let pair = Arc::new(pair, gfp()?)?;
        let mut pairs = entry.gpu.pairs.lock();
        pairs.reserve(1, gfp()?)?;
        // A disk that has gone may have left its number or its name to this one.
        let (number, name) = (pair.volume().number(), pair.volume().name());
        pairs
            .retain(|old| old.pair.volume().number() != number && old.pair.volume().name() != name);
        let shown = pair.clone();
        let _file = entry
            .volumes
            .read_only(name, move || SysfsLine(shown.clone()))?;
        pair.announce();
        Ok(pairs.push_within_capacity(Recorded { pair, _file })?)
    }

    pub(crate) fn disable(&self, address: pci::Address, number: DeviceNumber) -> Result {
        let entries = self.entries.lock();
        let entry = entry_at(&entries, address).ok_or(ENOENT)?;
        let mut pairs = entry.gpu.pairs.lock();
        let index = pairs
            .iter()
            .position(|it| it.pair.volume().number() == number);
        let pair = pairs.remove(index.ok_or(ENOENT)?)?.pair.clone();
        entry.events.disabled(pair.volume().name());
        Ok(())
    }

    /// Finds or makes a device's entry. That of a removed device stays, with its lapsed verdicts,
    /// until another device needs its address.
    fn entry<'a>(
        &self,
        entries: &'a mut KVec<Entry>,
        address: pci::Address,
        device: pci::Device,
    ) -> Result<&'a Entry> {
        entries.retain(|entry| entry.gpu.address != address || entry.gpu.device.is_present());
        if entry_at(entries, address).is_none() {
            entries.push(Entry::new(self, address, device)?, gfp()?)?;
        }
        entry_at(entries, address).ok_or(ENODEV)
    }
}

fn entry_at(entries: &[Entry], address: pci::Address) -> Option<&Entry> {
    entries.iter().find(|entry| entry.gpu.address == address)
}
