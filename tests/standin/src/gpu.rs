//! The GPUs and their physical memory: plain memory, or in the lab a BAR shared out by the server.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use crate::knobs::{self, Gauge, Raised};
use crate::mapping::Mapping;
use crate::memory::GPU_PAGE;
use crate::ranges::Ranges;
use crate::status::*;
use crate::wire;

/// Fresh memory starts with this much junk, so that nothing passes by finding zeroes.
const JUNK_LEN: u64 = 1 << 20;
const JUNK: u8 = 0xcd;

pub struct Gpu {
    pub ordinal: usize,
    /// Its number before `CUDA_VISIBLE_DEVICES` was applied.
    pub index: usize,
    pub pci_address: String,
    pub size: u64,
    backend: Backend,
    /// Ranges that peers may have written behind the GPU's back.
    unflushed: Mutex<Vec<(Weak<Physical>, u64, u64)>>,
}

enum Backend {
    Plain(Mutex<Ranges>),
    Bar(Mapping),
}

struct Server {
    socket: UnixStream,
    turn: Mutex<()>,
}

static GPUS: OnceLock<Result<Vec<Gpu>>> = OnceLock::new();
static SERVER: OnceLock<Server> = OnceLock::new();

fn ask(request: &str) -> Result<(String, Option<OwnedFd>)> {
    let server = SERVER.get().ok_or(UNKNOWN)?;
    let _turn = server.turn.lock().unwrap();
    let (reply, fd) = wire::send(&server.socket, request, None)
        .and_then(|()| wire::receive(&server.socket))
        .unwrap_or_else(|error| (format!("error {error}"), None));
    match reply.strip_prefix("ok") {
        Some(words) => Ok((words.trim().to_owned(), fd)),
        None if reply == "error full" => Err(OUT_OF_MEMORY),
        None if reply == "error unbound" => Err(NO_DEVICE),
        None => {
            eprintln!("CUDA stand-in: the server's answer to `{request}`: {reply}");
            Err(OPERATING_SYSTEM)
        }
    }
}

fn ask_number(request: &str) -> Result<u64> {
    ask(request)?.0.parse().or(Err(UNKNOWN))
}

/// Closes a forked child's copy of the connection, so that the parent's memory ends with the parent.
pub fn leave_server() {
    static LEFT: std::sync::Once = std::sync::Once::new();
    if let Some(server) = SERVER.get() {
        // SAFETY: the socket is never dropped, and a child makes no more requests.
        LEFT.call_once(|| _ = unsafe { libc::close(server.socket.as_raw_fd()) });
    }
}

pub fn discover() -> Result {
    GPUS.get_or_init(find_all)
        .as_ref()
        .map(drop)
        .map_err(|&status| status)
}

fn find_all() -> Result<Vec<Gpu>> {
    let path = wire::socket_path();
    let in_lab = path.exists();
    let mut count = knobs::GPUS.get() as usize;
    if in_lab {
        let socket = UnixStream::connect(path).or(Err(NO_DEVICE))?;
        SERVER.get_or_init(|| Server {
            socket,
            turn: Mutex::new(()),
        });
        count = count.min(ask_number("count")? as usize);
    }
    let visible: Vec<usize> = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => list
            .split(',')
            .map_while(|index| index.trim().parse().ok().filter(|&index| index < count))
            .collect(),
        Err(_) => (0..count).collect(),
    };
    let mut gpus = Vec::new();
    for index in visible {
        let found = if in_lab {
            open_bar(index)
        } else {
            Ok(make_plain(index))
        };
        if !matches!(found, Err(NO_DEVICE)) {
            let (pci_address, size, backend) = found?;
            gpus.push(Gpu {
                ordinal: gpus.len(),
                index,
                pci_address,
                size,
                backend,
                unflushed: Mutex::default(),
            });
        }
    }
    require(!gpus.is_empty(), NO_DEVICE).and(Ok(gpus))
}

fn make_plain(index: usize) -> (String, u64, Backend) {
    let size = (knobs::MEMORY_MIB.get() as u64) << 20;
    // A domain that no real machine uses.
    let pci_address = format!("fffe:{:02x}:00.0", index + 1);
    (
        pci_address,
        size,
        Backend::Plain(Mutex::new(Ranges::new(0..size))),
    )
}

fn open_bar(index: usize) -> Result<(String, u64, Backend)> {
    let (reply, fd) = ask(&format!("open {index}"))?;
    let (&[pci_address, offset, size], Some(fd)) = (&reply.split(' ').collect::<Vec<_>>()[..], fd)
    else {
        return Err(UNKNOWN);
    };
    let size = size.parse().or(Err(UNKNOWN))?;
    let bar = Mapping::file(&fd, offset.parse().or(Err(UNKNOWN))?, size)?;
    Ok((pci_address.to_owned(), size, Backend::Bar(bar)))
}

pub fn all() -> &'static [Gpu] {
    GPUS.get()
        .and_then(|gpus| gpus.as_deref().ok())
        .unwrap_or_default()
}

pub fn get(ordinal: i32) -> Result<&'static Gpu> {
    all().get(ordinal as usize).ok_or(INVALID_DEVICE)
}

impl Gpu {
    pub fn has_bar(&self) -> bool {
        matches!(self.backend, Backend::Bar(_))
    }

    pub fn can_export(&self) -> bool {
        self.has_bar() && knobs::EXPORT.is_on()
    }

    pub fn available(&self) -> Result<u64> {
        match &self.backend {
            Backend::Plain(free) => Ok(free.lock().unwrap().available()),
            Backend::Bar(_) => ask_number(&format!("available {}", self.index)),
        }
    }

    pub fn allocate(&'static self, len: u64) -> Result<Arc<Physical>> {
        let weak = self.has_bar() && knobs::WEAK_ORDERING.is_on();
        let own = (weak || !self.has_bar())
            .then(|| Mapping::memory(len))
            .transpose()?;
        let offset = match &self.backend {
            Backend::Plain(free) => free.lock().unwrap().take(len, 1).ok_or(OUT_OF_MEMORY)?,
            Backend::Bar(_) => ask_number(&format!("alloc {} {len}", self.index))?,
        };
        let _counted = Gauge::DeviceBytes.raise(self.ordinal, len);
        let physical = Physical {
            gpu: self,
            offset,
            len,
            own,
            scattered: knobs::SCATTER.is_on(),
            mirroring: Mutex::new(()),
            _counted,
        };
        for (offset, len) in physical.runs(0, len.min(JUNK_LEN)) {
            // SAFETY: the memory is new, and holds the run.
            physical.write(offset, len, |to| unsafe {
                to.write_bytes(JUNK, len as usize)
            });
        }
        Ok(Arc::new(physical))
    }

    /// Makes one dma-buf of `(memory, offset, length)` parts.
    pub fn export(&self, parts: &[(Arc<Physical>, u64, u64)]) -> Result<OwnedFd> {
        require(self.can_export(), NOT_SUPPORTED)?;
        let mut request = format!("export {} {}", self.index, knobs::OUTSIDE_BAR.get());
        for (physical, offset, len) in parts {
            for (offset, len) in physical.runs(*offset, *len) {
                request += &format!(" {} {len}", physical.offset + physical.place(offset));
            }
        }
        let fd = ask(&request)?.1.ok_or(OPERATING_SYSTEM)?;
        let weak = parts.iter().filter(|(physical, ..)| physical.own.is_some());
        let weak = weak.map(|(physical, offset, len)| (Arc::downgrade(physical), *offset, *len));
        self.unflushed.lock().unwrap().extend(weak);
        Gauge::Exports.add(self.ordinal, 1);
        Ok(fd)
    }

    /// Lets the GPU see what peers have written to exported memory.
    pub fn flush(&self) {
        self.unflushed
            .lock()
            .unwrap()
            .retain(|(physical, offset, len)| {
                physical
                    .upgrade()
                    .map(|physical| physical.take_in(*offset, *len))
                    .is_some()
            });
        Gauge::Flushes.add(self.ordinal, 1);
    }
}

/// A block of GPU memory.
///
/// Under weak ordering it exists twice. The GPU reads its own copy and writes both; peers reach only
/// the BAR, and a flush brings their writes over.
pub struct Physical {
    pub gpu: &'static Gpu,
    offset: u64,
    pub len: u64,
    own: Option<Mapping>,
    scattered: bool,
    mirroring: Mutex<()>,
    _counted: Raised,
}

impl Physical {
    /// Where the byte at `offset` is stored. A scattered block has its pages in reverse.
    fn place(&self, offset: u64) -> u64 {
        let within = offset % GPU_PAGE;
        if self.scattered {
            self.len - GPU_PAGE - (offset - within) + within
        } else {
            offset
        }
    }

    /// How many bytes from `offset` are stored one after the other.
    pub fn run_len(&self, offset: u64) -> u64 {
        if self.scattered {
            GPU_PAGE - offset % GPU_PAGE
        } else {
            self.len - offset
        }
    }

    fn runs(&self, mut offset: u64, len: u64) -> impl Iterator<Item = (u64, u64)> {
        let end = offset + len;
        assert!(end <= self.len);
        std::iter::from_fn(move || {
            let run = (offset < end).then(|| (offset, self.run_len(offset).min(end - offset)))?;
            offset += run.1;
            Some(run)
        })
    }

    fn in_bar(&self, offset: u64) -> *mut u8 {
        match &self.gpu.backend {
            Backend::Bar(bar) => (bar.address + self.offset + self.place(offset)) as _,
            Backend::Plain(_) => unreachable!("plain memory has its own mapping"),
        }
    }

    /// Where this process finds the bytes that the GPU sees at `offset`.
    pub fn seen(&self, offset: u64) -> *mut u8 {
        match &self.own {
            Some(own) => (own.address + self.place(offset)) as _,
            None => self.in_bar(offset),
        }
    }

    fn lock_mirror(&self) -> Option<MutexGuard<'_, ()>> {
        (self.own.is_some() && self.gpu.has_bar()).then(|| self.mirroring.lock().unwrap())
    }

    pub fn write(&self, offset: u64, len: u64, fill: impl FnOnce(*mut u8)) {
        assert!(len <= self.run_len(offset));
        let mirror = self.lock_mirror();
        fill(self.seen(offset));
        if mirror.is_some() {
            // SAFETY: both copies hold the range.
            unsafe { self.seen(offset).copy_to(self.in_bar(offset), len as usize) };
        }
    }

    fn take_in(&self, offset: u64, len: u64) {
        let Some(_mirror) = self.lock_mirror() else {
            return;
        };
        for (offset, len) in self.runs(offset, len) {
            // SAFETY: both copies hold the run.
            unsafe {
                self.seen(offset)
                    .copy_from(self.in_bar(offset), len as usize)
            };
        }
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        match &self.gpu.backend {
            Backend::Plain(free) => free.lock().unwrap().give_back(self.offset, self.len),
            Backend::Bar(_) => drop(ask(&format!("free {} {}", self.gpu.index, self.offset))),
        }
    }
}
