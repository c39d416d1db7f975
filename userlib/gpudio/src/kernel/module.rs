//! An open `/dev/gpudio`, and the GPU memory registered through it: a safe wrapper of each ioctl.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::ioctl::{Opcode, Updater, ioctl};

use super::{Completion, Io, MAX_BATCH, Outcome, PciAddress, Refusal, Stop, Verdict, abi, sysfs};
use crate::types::Reason;

/// The module's device node.
pub const NODE: &str = "/dev/gpudio";

/// A reap has room for at least this many completions, however few it waits for.
const MIN_REAP_CAPACITY: usize = 256;

/// Memory that the ABI lends to the module for the length of one transfer or submit.
type Scratch = MaybeUninit<[u64; abi::GPUDIO_SCRATCH_SIZE as usize / size_of::<u64>()]>;

/// Why the module cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The kernel has no such module.
    #[error("gpudio.ko is not loaded; {}", Reason::ModuleNotLoaded.fix())]
    NotLoaded,
    /// The module is loaded, but its node is not in this mount namespace.
    #[error("gpudio.ko is loaded, but {NODE} is missing; pass the node into the container")]
    NodeMissing,
    /// The node's mode or a device cgroup forbids opening it.
    #[error("no permission to open {NODE}; check its mode and the container's device list")]
    Permission,
    /// The module has this ABI version, which is not the library's.
    #[error("gpudio.ko has ABI version {0}, not {wanted}; install matching versions", wanted = abi::GPUDIO_ABI_VERSION)]
    Abi(u32),
    /// Opening the node or asking its version failed for another reason.
    #[error("cannot open {NODE}: {0}")]
    Io(io::Error),
}

/// Why a registration failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This memory cannot be used peer to peer, or not now.
    #[error("{0}; {fix}", fix = .0.fix())]
    Refused(#[from] Refusal),
    /// The call was wrong, or the kernel is out of memory.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// An open `/dev/gpudio`. Clones share its regions and its queue of completions.
#[derive(Clone, Debug)]
pub struct Module {
    node: Arc<File>,
    /// The flags sent with each registration, query and request: `GPUDIO_FLAG_TRIAL`, or none.
    flags: u32,
}

impl Module {
    /// Opens the node and checks the ABI version.
    pub fn open() -> Result<Self, OpenError> {
        let opened = File::options().read(true).write(true).open(NODE);
        let node = opened.map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT) if sysfs::is_loaded() => OpenError::NodeMissing,
            Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => OpenError::NotLoaded,
            Some(libc::EACCES | libc::EPERM) => OpenError::Permission,
            _ => OpenError::Io(error),
        })?;
        let module = Self {
            node: Arc::new(node),
            flags: 0,
        };
        match module.info().map_err(OpenError::Io)?.abi_version {
            abi::GPUDIO_ABI_VERSION => Ok(module),
            other => Err(OpenError::Abi(other)),
        }
    }

    /// Returns a clone whose calls act as if every pair were enabled with every opt-in, so that a
    /// pair can be proved. Those calls need `CAP_SYS_ADMIN`, and **may report success for data that
    /// was lost**.
    pub fn trial(&self) -> Self {
        Self {
            node: Arc::clone(&self.node),
            flags: abi::GPUDIO_FLAG_TRIAL,
        }
    }

    /// Reads the version and the current caps.
    pub fn info(&self) -> io::Result<abi::gpudio_info> {
        let mut raw = abi::gpudio_info {
            size: size_of::<abi::gpudio_info>() as u32,
            ..Default::default()
        };
        // SAFETY: `raw` has this ioctl's type, and holds no pointer.
        unsafe { self.ioctl::<{ abi::GPUDIO_IOCTL_INFO }, _>(&mut raw) }?;
        Ok(raw)
    }

    /// Pins the first `len` bytes of a dma-buf of `gpu`. The descriptor may be closed afterwards.
    pub fn register(
        &self,
        dmabuf: BorrowedFd<'_>,
        gpu: PciAddress,
        len: u64,
    ) -> Result<Region, Error> {
        self.register_range(dmabuf, gpu, 0, len)
    }

    /// Like [`register`](Self::register), from an `offset` that is a multiple of the page size.
    pub fn register_range(
        &self,
        dmabuf: BorrowedFd<'_>,
        gpu: PciAddress,
        offset: u64,
        len: u64,
    ) -> Result<Region, Error> {
        let mut raw = abi::gpudio_register {
            size: size_of::<abi::gpudio_register>() as u32,
            flags: self.flags,
            gpu: gpu.into(),
            offset,
            length: len,
            dmabuf_fd: dmabuf.as_raw_fd(),
            ..Default::default()
        };
        // SAFETY: `raw` has this ioctl's type, and holds no pointer.
        unsafe { self.ioctl::<{ abi::GPUDIO_IOCTL_REGISTER }, _>(&mut raw) }?;
        Refusal::check(raw.refusal)?;
        Ok(Region {
            module: self.clone(),
            id: raw.region,
            size: len,
            owner: std::process::id(),
        })
    }

    /// Asks whether `file` can go peer to peer with `gpu`. The module walks the whole volume for
    /// this, so callers should cache the answer.
    pub fn query(&self, file: BorrowedFd<'_>, gpu: PciAddress) -> io::Result<Verdict> {
        let mut devices = vec![abi::gpudio_device::default(); abi::GPUDIO_MAX_DEVICES as usize];
        let mut raw = abi::gpudio_query {
            size: size_of::<abi::gpudio_query>() as u32,
            flags: self.flags,
            gpu: gpu.into(),
            devices: devices.as_mut_ptr() as u64,
            device_size: size_of::<abi::gpudio_device>() as u32,
            device_capacity: abi::GPUDIO_MAX_DEVICES,
            fd: file.as_raw_fd(),
            ..Default::default()
        };
        // SAFETY: `raw` has this ioctl's type, and `devices` has the stated capacity.
        unsafe { self.ioctl::<{ abi::GPUDIO_IOCTL_QUERY }, _>(&mut raw) }?;
        Ok(Verdict::decode(&raw, &devices))
    }

    /// Runs one request and waits for it, in one ioctl.
    pub fn transfer(&self, io: Io<'_>) -> Outcome {
        let mut scratch = Scratch::uninit();
        let mut raw = abi::gpudio_transfer {
            size: size_of::<abi::gpudio_transfer>() as u32,
            scratch: scratch.as_mut_ptr() as u64,
            request: io.encode(0, self.flags),
            ..Default::default()
        };
        // SAFETY: `raw` has this ioctl's type, and `scratch` has the size that the ABI asks for.
        match unsafe { self.ioctl::<{ abi::GPUDIO_IOCTL_TRANSFER }, _>(&mut raw) } {
            Ok(()) => Completion::from(&raw.completion).outcome,
            Err(error) => Outcome::new(0, Stop::Failed(error.raw_os_error().unwrap_or(libc::EIO))),
        }
    }

    /// Starts requests, each with its cookie, in one ioctl, and returns how many it accepted.
    ///
    /// Each accepted request yields one [`Completion`] with the same cookie. The module accepts
    /// fewer than all, perhaps none, beyond [`MAX_BATCH`] or at the user's cap
    /// ([`Refusal::RequestLimit`]). Like Linux AIO, the call may wait for file system metadata, for
    /// dirty cached pages, and for ext4 writes that extend a file.
    pub fn submit(&self, requests: &[(Io<'_>, u64)]) -> io::Result<usize> {
        let batch = requests.iter().take(MAX_BATCH);
        let encoded: Vec<_> = batch
            .map(|(io, cookie)| io.encode(*cookie, self.flags))
            .collect();
        self.submit_encoded(&encoded)
    }

    /// Queues a completion of no bytes, to wake a thread in [`reap`](Self::reap). Returns false
    /// at the user's cap.
    pub fn wake(&self, cookie: u64) -> io::Result<bool> {
        let nothing = abi::gpudio_request {
            cookie,
            ..Default::default()
        };
        Ok(self.submit_encoded(&[nothing])? == 1)
    }

    fn submit_encoded(&self, requests: &[abi::gpudio_request]) -> io::Result<usize> {
        let mut scratch = Scratch::uninit();
        let mut raw = abi::gpudio_submit {
            size: size_of::<abi::gpudio_submit>() as u32,
            scratch: scratch.as_mut_ptr() as u64,
            requests: requests.as_ptr() as u64,
            request_size: size_of::<abi::gpudio_request>() as u32,
            count: requests.len() as u32,
            ..Default::default()
        };
        // SAFETY: `raw` has this ioctl's type, `requests` has the stated length, and `scratch`
        // has the size that the ABI asks for.
        unsafe { self.ioctl::<{ abi::GPUDIO_IOCTL_SUBMIT }, _>(&mut raw) }?;
        Ok(raw.accepted as usize)
    }

    /// Appends completions to `into` and returns their number, after waiting for `min` of them.
    /// It returns fewer once `timeout` has passed, and none if a signal arrives.
    pub fn reap(
        &self,
        into: &mut Vec<Completion>,
        min: usize,
        timeout: Option<Duration>,
    ) -> io::Result<usize> {
        let min = min.min(MAX_BATCH);
        let capacity = min.max(MIN_REAP_CAPACITY);
        let mut completions = Vec::<abi::gpudio_completion>::with_capacity(capacity);
        let nanoseconds = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        let mut raw = abi::gpudio_reap {
            size: size_of::<abi::gpudio_reap>() as u32,
            completions: completions.as_mut_ptr() as u64,
            timeout_ns: nanoseconds.unwrap_or(u64::MAX),
            completion_size: size_of::<abi::gpudio_completion>() as u32,
            capacity: capacity as u32,
            minimum: min as u32,
            ..Default::default()
        };
        // SAFETY: `raw` has this ioctl's type, and `completions` has the stated capacity.
        match unsafe { self.ioctl::<{ abi::GPUDIO_IOCTL_REAP }, _>(&mut raw) } {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(0),
            other => other?,
        }
        // SAFETY: the module has written `count` elements, no more than the capacity.
        unsafe { completions.set_len(raw.count as usize) };
        into.extend(completions.iter().map(Completion::from));
        Ok(completions.len())
    }

    /// # Safety
    ///
    /// `T` must be the argument type of `COMMAND`, and each pointer in it valid as the ABI says.
    unsafe fn ioctl<const COMMAND: Opcode, T>(&self, argument: &mut T) -> io::Result<()> {
        // SAFETY: the caller vouches for the argument.
        Ok(unsafe { ioctl(&self.node, Updater::<COMMAND, T>::new(argument)) }?)
    }
}

/// The descriptor is readable for `poll` while a completion waits to be reaped.
impl AsFd for Module {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.node.as_fd()
    }
}

/// Registered GPU memory. Dropping it waits for its I/O; no DMA touches the memory afterwards.
#[derive(Debug)]
pub struct Region {
    module: Module,
    id: u64,
    size: u64,
    /// The process that registered the region. A forked child shares the open node, and must not
    /// deregister its parent's memory.
    owner: u32,
}

impl Region {
    /// The module's ID for the region.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The region's length in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.owner != std::process::id() {
            return;
        }
        let mut raw = abi::gpudio_deregister {
            size: size_of::<abi::gpudio_deregister>() as u32,
            flags: 0,
            region: self.id,
        };
        let module = &self.module;
        // The ioctl fails only if the region is gone already.
        // SAFETY: `raw` has this ioctl's type, and holds no pointer.
        let _ = unsafe { module.ioctl::<{ abi::GPUDIO_IOCTL_DEREGISTER }, _>(&mut raw) };
    }
}
