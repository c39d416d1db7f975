//! One emulated GPU: who has which part of its BAR, and which parts dma-bufs still pin.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Error};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use crate::bar::{Bar, own};
use crate::ranges::Ranges;

const DEVICES: &str = "/sys/bus/pci/devices";

pub struct Card {
    pci_address: String,
    /// The device is open only while it is in use, so that tests can unbind it or open it themselves.
    session: Option<Session>,
}

impl Card {
    pub fn find_all() -> io::Result<Vec<Self>> {
        let mut cards = Vec::new();
        for entry in fs::read_dir(DEVICES)? {
            let entry = entry?;
            let id = |name| fs::read_to_string(entry.path().join(name)).unwrap_or_default();
            if id("vendor").trim() == "0x1af4" && id("device").trim() == "0x1110" {
                cards.push(Self {
                    pci_address: entry.file_name().to_string_lossy().into(),
                    session: None,
                });
            }
        }
        cards.sort_by(|a, b| a.pci_address.cmp(&b.pci_address));
        Ok(cards)
    }

    pub fn open(&mut self, client: usize) -> io::Result<(String, OwnedFd)> {
        if self.session.is_none() {
            self.session = Some(Session::new(Bar::open(
                &Path::new(DEVICES).join(&self.pci_address),
            )?)?);
        }
        let pci_address = self.pci_address.clone();
        let Session { clients, bar, .. } = self.session()?;
        clients.insert(client);
        Ok((
            format!("{pci_address} {} {}", bar.mmap_offset, bar.size),
            bar.device.try_clone()?.into(),
        ))
    }

    pub fn session(&mut self) -> io::Result<&mut Session> {
        self.session
            .as_mut()
            .ok_or_else(|| Error::other("the GPU is not open"))
    }

    /// Frees what a process had. False while one of its dma-bufs lives on.
    pub fn leave(&mut self, client: usize) -> bool {
        let Some(session) = &mut self.session else {
            return true;
        };
        for block in session
            .blocks
            .values_mut()
            .filter(|block| block.client == client)
        {
            block.freed = true;
        }
        if session.collect().is_ok() && session.blocks.values().any(|block| block.client == client)
        {
            return false;
        }
        session.clients.remove(&client);
        if session.clients.is_empty() {
            self.session = None;
        }
        true
    }
}

struct Block {
    client: usize,
    len: u64,
    freed: bool,
    exports: Vec<u64>,
}

pub struct Session {
    bar: Bar,
    clients: BTreeSet<usize>,
    unused: Ranges,
    blocks: BTreeMap<u64, Block>,
    /// An epoll set holds no reference to its files, and loses each one when its last reference
    /// goes: a descriptor in any process, or an importer's. So it lists the dma-bufs that live.
    watch: File,
    last_export: u64,
}

impl Session {
    fn new(bar: Bar) -> io::Result<Self> {
        // SAFETY: it takes no pointer, and its result is a new descriptor.
        let watch = unsafe { own(libc::epoll_create1(libc::EPOLL_CLOEXEC)) }?;
        let unused = Ranges::new(0..bar.size);
        Ok(Self {
            bar,
            clients: BTreeSet::new(),
            unused,
            blocks: BTreeMap::new(),
            watch,
            last_export: 0,
        })
    }

    pub fn available(&mut self) -> io::Result<u64> {
        self.collect()?;
        Ok(self.unused.available())
    }

    pub fn allocate(&mut self, client: usize, len: u64) -> io::Result<u64> {
        self.collect()?;
        let offset = self
            .unused
            .take(len, 64 << 10)
            .ok_or_else(|| Error::other("full"))?;
        self.blocks.insert(
            offset,
            Block {
                client,
                len,
                freed: false,
                exports: Vec::new(),
            },
        );
        Ok(offset)
    }

    pub fn free(&mut self, client: usize, offset: u64) -> io::Result<()> {
        self.block(client, offset, 1)?.freed = true;
        Ok(())
    }

    pub fn export(
        &mut self,
        client: usize,
        ranges: &[[u64; 2]],
        outside_bar: bool,
    ) -> io::Result<OwnedFd> {
        self.last_export += 1;
        let export = self.last_export;
        for &[offset, len] in ranges {
            self.block(client, offset, len)?.exports.push(export);
        }
        let dma_buf = self.bar.export(ranges, outside_bar)?;
        let mut event = libc::epoll_event {
            events: 0,
            u64: export,
        };
        // SAFETY: both descriptors are open, and `event` outlives the call.
        match unsafe {
            libc::epoll_ctl(
                self.watch.as_raw_fd(),
                libc::EPOLL_CTL_ADD,
                dma_buf.as_raw_fd(),
                &mut event,
            )
        } {
            0 => Ok(dma_buf.into()),
            _ => Err(Error::last_os_error()),
        }
    }

    fn block(&mut self, client: usize, offset: u64, len: u64) -> io::Result<&mut Block> {
        let found = self
            .blocks
            .range_mut(..=offset)
            .next_back()
            .filter(|(start, block)| {
                block.client == client
                    && !block.freed
                    && offset.saturating_add(len) <= *start + block.len
            });
        found
            .map(|(_, block)| block)
            .ok_or_else(|| Error::other("not this process's memory"))
    }

    /// Takes back the freed blocks that no dma-buf pins.
    fn collect(&mut self) -> io::Result<()> {
        let in_doubt = self
            .blocks
            .values()
            .any(|block| block.freed && !block.exports.is_empty());
        let live = if in_doubt {
            self.live_exports()?
        } else {
            BTreeSet::new()
        };
        self.blocks.retain(|&offset, block| {
            let in_use = !block.freed || block.exports.iter().any(|export| live.contains(export));
            if !in_use {
                self.unused.give_back(offset, block.len);
            }
            in_use
        });
        Ok(())
    }

    fn live_exports(&self) -> io::Result<BTreeSet<u64>> {
        let listing = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.watch.as_raw_fd()))?;
        let cookies = listing
            .split("data:")
            .skip(1)
            .filter_map(|rest| rest.split_whitespace().next());
        Ok(cookies
            .filter_map(|cookie| u64::from_str_radix(cookie, 16).ok())
            .collect())
    }
}
