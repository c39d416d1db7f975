//! A file as the engine knows it.

mod descriptor;
mod filesystem;
mod gate;
mod mount;
mod private_table;
mod residency;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

use once_cell::race::OnceBox;
use serde::Serialize;

use crate::exec::Tuning;
use crate::peer::Verdicts;
use crate::process::Process;
use crate::stats::{Counters, Snapshot, Transfer};
use crate::{Direction, Engine, Error, Reason, Result, sys};

pub(crate) use descriptor::{Access, Descriptor, FileId, MIN_BLOCK};
pub use filesystem::filesystem_obstacle;
pub(crate) use gate::Gates;
pub use gpudio_host::Filesystem;
pub(crate) use private_table::PrivateTable;

/// What was learnt about a file when it was registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FileFacts {
    /// What holds it.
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

/// A regular file or block device, ready for I/O. Clones are cheap, and share their counters.
#[derive(Clone)]
pub struct File(pub(crate) Arc<OpenFile>);

/// Aligned, so that the threads which read it are not slowed by those that count its references.
#[repr(align(64))]
pub(crate) struct OpenFile {
    pub engine: Engine,
    pub descriptor: Descriptor,
    pub facts: FileFacts,
    pub tuning: Tuning,
    pub verdicts: Verdicts,
    /// Made on first use, so that idle handles stay small.
    counters: OnceBox<Counters>,
    _owned: Option<OwnedFd>,
}

impl File {
    pub(crate) fn new(engine: &Engine, fd: RawFd, owned: Option<OwnedFd>) -> Result<File> {
        let (stat, flags) = (sys::io::stat(fd)?, sys::io::flags(fd)?);
        let (filesystem, device, disk_block) = match stat.st_mode & libc::S_IFMT {
            _ if flags & libc::O_PATH != 0 => return Err(Error::errno(libc::EBADF)),
            libc::S_IFBLK => (Filesystem::Block, stat.st_rdev, None),
            libc::S_IFREG => {
                let (magic, block) = sys::io::statfs(fd)
                    .map_or((0, 0), |stat| (stat.f_type as u32, stat.f_bsize as u64));
                let filesystem = Filesystem::from_magic(magic);
                let disk_block = filesystem.has_disk_blocks().then_some(block);
                (filesystem, stat.st_dev, disk_block)
            }
            _ => return Err(Error::UnsupportedFile),
        };
        let settings = engine.settings();
        let denies = settings.deny != Default::default();
        let path = (denies || !settings.mounts.is_empty())
            .then(|| std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default());
        let mode = flags & libc::O_ACCMODE;
        let facts = FileFacts {
            filesystem,
            readable: mode == libc::O_RDONLY || mode == libc::O_RDWR,
            writable: mode == libc::O_WRONLY || mode == libc::O_RDWR,
            direct: flags & libc::O_DIRECT != 0,
            synchronous: flags & libc::O_DSYNC != 0,
            append: flags & libc::O_APPEND != 0,
            denied: denies
                && (path.as_ref())
                    .is_some_and(|path| mount::is_denied(&settings.deny, path, device)),
        };
        Ok(File(Arc::new(OpenFile {
            engine: engine.clone(),
            descriptor: Descriptor::new(fd, flags, &stat, &facts, disk_block),
            facts,
            tuning: Tuning::new(engine, path.and_then(|path| settings.tuning_for(&path))),
            verdicts: Verdicts::default(),
            counters: OnceBox::new(),
            _owned: owned,
        })))
    }

    /// What was learnt when it was registered.
    pub fn facts(&self) -> FileFacts {
        self.0.facts
    }

    /// Its size now. Works for block devices too.
    pub fn size(&self) -> Result<u64> {
        Ok(sys::io::size(self.0.descriptor.fd)?)
    }

    /// Whether a write that ends at `end` may make the file grow. A file on a server always may,
    /// since asking for its size can cost a flush and the answer be stale.
    pub fn may_be_shorter_than(&self, end: u64) -> bool {
        self.0.trusted_size().is_none_or(|size| size < end)
    }

    /// Bytes per route, and reasons, for the requests on this file.
    pub fn stats(&self) -> Snapshot {
        let counters = self.0.counters.get();
        counters.map_or_else(|| Counters::default().snapshot(), Counters::snapshot)
    }

    /// Counts a finished request, for the file and the process, and logs what is news.
    pub(crate) fn record(&self, direction: Direction, result: &Result<Transfer>) {
        self.record_times(direction, result, 1);
    }

    /// The same for several requests with one result.
    pub(crate) fn record_times(&self, direction: Direction, result: &Result<Transfer>, times: u64) {
        let (counters, fd) = (
            self.0.counters.get_or_init(Box::default),
            self.0.descriptor.fd,
        );
        match result {
            // The program asked for this, so it is no failure.
            Err(Error::Cancelled) => return,
            Err(error) => tracing::error!("fd {fd}: {direction} failed: {error}"),
            Ok(transfer) => {
                for share in transfer.shares() {
                    let (bytes, route) = (share.bytes, share.route);
                    for _ in 0..times {
                        tracing::trace!("fd {fd}: {direction} of {bytes} bytes by {route}");
                    }
                    if let Some(reason) = share.reason.filter(|&reason| counters.is_new(reason)) {
                        tracing::info!(
                            "fd {fd}: {direction} by {route}: {reason}; fix: {}",
                            reason.fix()
                        );
                    }
                }
            }
        }
        counters.record(direction, result.as_ref().ok(), times);
        Process::get()
            .counters
            .record(direction, result.as_ref().ok(), times);
    }
}

impl OpenFile {
    /// Whether a request of `len` bytes at `offset` may start.
    pub(crate) fn permits(&self, direction: Direction, offset: u64, len: u64) -> Result<()> {
        let writes = direction == Direction::Write;
        if (writes && !self.facts.writable) || (!writes && !self.facts.readable) {
            return Err(Error::errno(libc::EBADF));
        }
        // Asked each time: a flag that was set since registration would send the bytes elsewhere.
        if writes && sys::io::flags(self.descriptor.fd)? & libc::O_APPEND != 0 {
            return Err(Error::AppendOnly);
        }
        let end = offset
            .checked_add(len)
            .filter(|&end| end <= i64::MAX as u64);
        let end = end.ok_or(Error::InvalidSize)?;
        // The kernel would raise SIGXFSZ, and whether that ended the program would depend on the
        // thread that met the limit.
        let limited = writes && len > 0 && self.facts.filesystem != Filesystem::Block;
        if limited && !sys::may_grow_files_to(end) {
            return Err(Error::errno(libc::EFBIG));
        }
        Ok(())
    }

    /// Its size, where no other machine can have changed it.
    pub(crate) fn trusted_size(&self) -> Option<u64> {
        (self.facts.filesystem.is_coherent()).then(|| sys::io::size(self.descriptor.fd).ok())?
    }

    /// Why it never goes peer to peer, whatever the GPU.
    pub(crate) fn obstacle(&self) -> Option<Reason> {
        let denied = self.facts.denied.then_some(Reason::Denied);
        denied.or(filesystem_obstacle(self.facts.filesystem))
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: we own the descriptor, or its lender promised to keep it open.
        unsafe { BorrowedFd::borrow_raw(self.0.descriptor.fd) }
    }
}

impl std::fmt::Debug for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut debug = f.debug_struct("File");
        debug.field("fd", &self.0.descriptor.fd);
        debug.field("facts", &self.0.facts).finish()
    }
}
