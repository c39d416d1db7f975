//! A file as the engine knows it, and host I/O on it at any alignment.

mod bounce;
mod deny;
mod descriptor;
mod filesystem;
mod io;
mod read_mapping;
mod residency;
mod scattered;
mod statfs;
mod write_mapping;
mod write_mode;

use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::Arc;

use gpudio_host::{DeviceNumber, Filesystem, Mount};
use once_cell::race::OnceBox;
use rustix::fs::{FileType, OFlags};
use serde::Serialize;

use self::io::SystemCalls;
use crate::error::{Error, Result};
use crate::logging::log;
use crate::nvidia::LazyHandle;
use crate::peer::{Peer, Verdicts};
use crate::plan::Tuning;
use crate::settings::Settings;
use crate::stats::{self, OwnedCounters, Snapshot, Transfer};
use crate::sys;
use crate::types::{Direction, Reason};

pub(crate) use bounce::BounceBuffer;
pub use deny::is_denied;
pub(crate) use descriptor::{Access, Descriptor, read_each};
pub use filesystem::filesystem_obstacle;
pub(crate) use io::Callbacks;
pub(crate) use read_mapping::ReadMapping;
pub(crate) use scattered::ScatteredRead;
pub(crate) use write_mapping::WriteMapping;
pub(crate) use write_mode::WriteModeGuard;

/// What was learnt about a file when it was registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FileFacts {
    /// The kind of file system that holds the file.
    pub filesystem: Filesystem,
    /// Whether its descriptor may read.
    pub readable: bool,
    /// Whether its descriptor may write.
    pub writable: bool,
    /// Whether its descriptor has `O_DIRECT`.
    pub direct: bool,
    /// Whether its descriptor has `O_SYNC` or `O_DSYNC`.
    pub synchronous: bool,
    /// Whether its descriptor has `O_APPEND`, which rules out writes at an offset.
    pub append: bool,
    /// Whether the deny list keeps it from going peer to peer.
    pub denied: bool,
}

/// A regular file or block device, with all that its requests need.
///
/// It is aligned so that the threads which read it are not slowed by those that count references.
#[repr(align(64))]
pub(crate) struct OpenFile {
    /// This comes first, so that it is dropped while the descriptor is open.
    pub nvidia: LazyHandle,
    /// So does this, which tells later files that the mount is still the same.
    _remote_mount: Option<Arc<statfs::RemoteMount>>,
    pub descriptor: Descriptor,
    pub facts: FileFacts,
    pub tuning: Tuning,
    /// The module and the registered buffers of the engine that opened the file.
    pub peer: Arc<Peer>,
    pub verdicts: Verdicts,
    /// The counters are made on first use, so that idle handles stay small.
    counters: OnceBox<OwnedCounters>,
}

impl OpenFile {
    /// `cpus` is the number of CPUs that the process may use.
    pub(crate) fn new(
        owner: Box<dyn AsFd + Send + Sync>,
        settings: &Settings,
        cpus: usize,
        peer: Arc<Peer>,
    ) -> Result<OpenFile> {
        let fd = owner.as_fd();
        let (stat, flags) = (sys::io::stat(fd)?, rustix::fs::fcntl_getfl(fd)?);
        let mut remote_mount = None;
        let (filesystem, device, disk_block) = match FileType::from_raw_mode(stat.st_mode) {
            _ if flags.contains(OFlags::PATH) => return Err(Error::errno(libc::EBADF)),
            FileType::BlockDevice => (Filesystem::Block, stat.st_rdev, None),
            FileType::RegularFile => {
                let found = statfs::identify(fd, stat.st_dev);
                remote_mount = found.mount;
                (found.filesystem, stat.st_dev, found.disk_block)
            }
            _ => return Err(Error::UnsupportedFile),
        };
        let denies = settings.deny != Default::default();
        let find_path = || std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()));
        let needs_path = denies || !settings.mounts.is_empty();
        let path = needs_path.then(find_path).and_then(std::io::Result::ok);
        let (path, mode) = (path.unwrap_or_default(), flags & OFlags::ACCMODE);
        let is_denied = || {
            let (root, device) = (Path::new("/"), DeviceNumber::from_raw(device));
            let mounts = Mount::all(root);
            is_denied(
                &settings.deny,
                root,
                Mount::innermost(&mounts, &path),
                device,
            )
        };
        let facts = FileFacts {
            filesystem,
            readable: mode == OFlags::RDONLY || mode == OFlags::RDWR,
            writable: mode == OFlags::WRONLY || mode == OFlags::RDWR,
            direct: flags.contains(OFlags::DIRECT),
            synchronous: flags.intersects(OFlags::SYNC),
            append: flags.contains(OFlags::APPEND),
            denied: denies && is_denied(),
        };
        let io = Box::new(SystemCalls(owner));
        let descriptor = Descriptor::new(io, flags, &stat, filesystem, disk_block);
        let tuning = Tuning::new(settings, cpus, settings.tuning_for(&path));
        Ok(OpenFile {
            _remote_mount: remote_mount,
            ..OpenFile::unused(descriptor, facts, tuning, peer)
        })
    }

    /// A file of a user-space file system, which lies on no mount.
    pub(crate) fn for_callbacks(
        callbacks: Callbacks,
        settings: &Settings,
        cpus: usize,
        peer: Arc<Peer>,
    ) -> OpenFile {
        let facts = FileFacts {
            filesystem: Filesystem::UserSpace,
            readable: callbacks.read.is_some(),
            writable: callbacks.write.is_some(),
            direct: false,
            synchronous: false,
            append: false,
            denied: false,
        };
        let tuning = Tuning::new(settings, cpus, None);
        OpenFile::unused(Descriptor::for_callbacks(callbacks), facts, tuning, peer)
    }

    fn unused(descriptor: Descriptor, facts: FileFacts, tuning: Tuning, peer: Arc<Peer>) -> Self {
        OpenFile {
            descriptor,
            facts,
            tuning,
            peer,
            nvidia: LazyHandle::default(),
            _remote_mount: None,
            verdicts: Verdicts::default(),
            counters: OnceBox::new(),
        }
    }

    /// The file's size, where no other machine can have changed it.
    pub(crate) fn trusted_size(&self) -> Option<u64> {
        let size = || sys::io::size(self.descriptor.as_fd()).ok();
        self.facts.filesystem.is_coherent().then(size)?
    }

    /// Whether a write that ends at `end` may make the file grow.
    pub(crate) fn may_be_shorter_than(&self, end: u64) -> bool {
        self.trusted_size().is_none_or(|size| size < end)
    }

    /// What the log calls the file.
    fn label(&self) -> String {
        match self.facts.filesystem {
            Filesystem::UserSpace => format!("user-space file {}", self.descriptor.id.inode),
            _ => format!("fd {}", self.descriptor.as_fd().as_raw_fd()),
        }
    }

    /// Why the file never goes peer to peer, whatever the GPU.
    pub(crate) fn obstacle(&self) -> Option<Reason> {
        let denied = self.facts.denied.then_some(Reason::Denied);
        denied.or(filesystem_obstacle(self.facts.filesystem))
    }

    pub(crate) fn stats(&self) -> Snapshot {
        let none = OwnedCounters::default();
        self.counters.get().unwrap_or(&none).get().snapshot()
    }

    /// Counts `times` requests that had this result, for the file and for the process. It logs
    /// failures, and each reason for a fallback once.
    pub(crate) fn record(
        &self,
        direction: Direction,
        result: Result<&Transfer, &Error>,
        times: u64,
    ) {
        let counters = self.counters.get_or_init(Box::default).get();
        let shares = match result {
            // The program asked for this, so it is no failure.
            Err(Error::Cancelled) => return,
            Err(error) => {
                log!(Error, "{}: {direction} failed: {error}", self.label());
                &[]
            }
            Ok(transfer) => transfer.shares(),
        };
        for share in shares {
            let (bytes, route) = (share.bytes, share.route);
            for _ in 0..times {
                log!(
                    Trace,
                    "{}: {direction} of {bytes} bytes by {route}",
                    self.label()
                );
            }
            if let Some(reason) = share.reason.filter(|&reason| counters.is_new(reason)) {
                let (file, fix) = (self.label(), reason.fix());
                log!(Info, "{file}: {direction} by {route}: {reason}; fix: {fix}");
            }
        }
        counters.record(direction, result.ok(), times);
        stats::record_for_process(direction, result.ok(), times);
    }
}
