//! Host I/O on the caller's descriptor at any alignment, whether or not it has `O_DIRECT`.

use std::io::{ErrorKind, Result};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::gate::Pass;
use super::{FileFacts, Filesystem};
use crate::process::Process;
use crate::sync::Cooldown;
use crate::sys::{self, io::Span, map::FileWindow, page_size};

/// The smallest page that Linux has, and no block of a read is smaller.
pub(crate) const MIN_BLOCK: u64 = 4096;

/// Whether host I/O passes through the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Cached,
    Uncached,
}

/// Names a file, whichever descriptor it is reached by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileId {
    pub(super) device: u64,
    pub(super) inode: u64,
}

impl FileId {
    pub(super) fn of(stat: &libc::stat) -> FileId {
        FileId {
            device: stat.st_dev,
            inode: stat.st_ino,
        }
    }
}

pub(crate) struct Descriptor {
    pub fd: RawFd,
    pub id: FileId,
    flags: i32,
    pub(super) filesystem: Filesystem,
    /// What `O_DIRECT` offsets, lengths and addresses must be multiples of. At least a page, so
    /// that direct and buffered writes never share one.
    pub block: u64,
    /// The same for reads, which may take less than a large page.
    pub read_block: u64,
    /// The process generation, then the twin. No twin is descriptor 0, which stands for none.
    twin: AtomicU64,
    twin_refused: Cooldown,
    /// Set once the kernel has refused to say which pages it has cached.
    pub(super) residency_hidden: AtomicBool,
    /// Set once `mincore` has been seen to tell this caller the truth.
    pub(super) mincore_is_true: AtomicBool,
}

impl Descriptor {
    /// `disk_block` is the block of the file system, where it has one that `O_DIRECT` accepts.
    pub(super) fn new(
        fd: RawFd,
        flags: i32,
        stat: &libc::stat,
        facts: &FileFacts,
        disk_block: Option<u64>,
    ) -> Descriptor {
        // Network file systems report their transfer size here, not an alignment.
        let block = u64::try_from(stat.st_blksize).ok();
        let block = block.filter(|block| block.is_power_of_two() && *block <= 64 << 10);
        let block = block.unwrap_or(0).max(page_size());
        let disk_block = disk_block.filter(|_| block == page_size());
        Descriptor {
            fd,
            id: FileId::of(stat),
            flags,
            filesystem: facts.filesystem,
            block,
            read_block: disk_block.unwrap_or(block).clamp(MIN_BLOCK, block),
            twin: AtomicU64::new(0),
            twin_refused: Cooldown::new(),
            residency_hidden: AtomicBool::new(false),
            mincore_is_true: AtomicBool::new(false),
        }
    }

    /// How the caller's own descriptor does I/O.
    pub(crate) fn access(&self) -> Access {
        match self.flags & libc::O_DIRECT {
            0 => Access::Cached,
            _ => Access::Uncached,
        }
    }

    /// Whether a read that does not wait is worth a try.
    pub(crate) fn can_read_without_waiting(&self) -> bool {
        self.filesystem.is_local()
            && !matches!(self.filesystem, Filesystem::Tmpfs | Filesystem::Overlayfs)
    }

    /// Waits until this process writes the file in no other way.
    pub(crate) fn enter_gate(&self, access: Access) -> Pass<'static> {
        Process::get().write_gates.enter(self.id, access)
    }

    fn opened_twin(&self) -> Option<RawFd> {
        unpack_twin(self.twin.load(Ordering::Acquire))
    }

    /// The buffered descriptor in the private table, opened on first use.
    pub(crate) fn twin(&self) -> Option<RawFd> {
        let before = self.twin.load(Ordering::Acquire);
        if unpack_twin(before).is_none() && self.twin_refused.is_over() {
            let table = &Process::get().private_table;
            let kept = libc::O_ACCMODE | libc::O_SYNC | libc::O_DSYNC | libc::O_NOATIME;
            if let Ok(twin) = table.reopen(self.fd, self.flags & kept) {
                let packed = u64::from(Process::generation()) << 32 | twin as u64;
                let order = (Ordering::AcqRel, Ordering::Acquire);
                if (self.twin.compare_exchange(before, packed, order.0, order.1)).is_err() {
                    table.close(twin);
                }
            } else {
                self.twin_refused.start();
            }
        }
        self.opened_twin()
    }

    /// How to read a range that is known to be cached, or not known to be.
    pub(crate) fn access_for_reading(&self, cached: bool) -> Access {
        match self.access() {
            Access::Uncached if cached && self.twin().is_some() => Access::Cached,
            own => own,
        }
    }

    /// Reads until the span is full or the file ends. `access` comes from
    /// [`access_for_reading`](Self::access_for_reading); if it is uncached, the span is aligned.
    ///
    /// # Safety
    ///
    /// The span's memory must be ours to overwrite.
    pub(crate) unsafe fn read(&self, access: Access, span: Span) -> Result<usize> {
        // SAFETY: the caller vouches for the memory, and the call has ended when we return.
        let read = move |fd| unsafe { sys::io::read(fd, span) };
        if access == self.access() {
            return read(self.fd);
        }
        let twin = self.twin().ok_or(ErrorKind::NotFound)?;
        Process::get().private_table.run(move || read(twin))
    }

    /// Writes all of a span, in order. With `O_DIRECT`, whole blocks in aligned memory bypass the
    /// cache.
    pub(crate) fn write(&self, span: Span) -> Result<()> {
        if self.access() == Access::Cached {
            return self.write_as_opened(span);
        }
        let head = (span.offset.wrapping_neg() % self.block) as usize;
        let body = span.len.saturating_sub(head) & !(self.block as usize - 1);
        if body == 0 || (span.address + head as u64) % page_size() != 0 {
            return self.write_unaligned(span);
        }
        self.write_unaligned(span.first(head))?;
        self.write_as_opened(span.after(head).first(body))?;
        self.write_unaligned(span.after(head + body))
    }

    fn write_as_opened(&self, span: Span) -> Result<()> {
        let _pass = (span.len > 0).then(|| self.enter_gate(self.access()));
        sys::io::write(self.fd, span)
    }

    /// Writes what `O_DIRECT` may refuse.
    fn write_unaligned(&self, span: Span) -> Result<()> {
        if span.len == 0 {
            return Ok(());
        }
        // Most network file systems take any range. Their clients may write cached pages back
        // whole, over what another machine has written beside our bytes.
        if !self.filesystem.is_coherent() {
            match self.write_as_opened(span) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                done => return done,
            }
        }
        let pass = self.enter_gate(Access::Cached);
        if let Some(twin) = self.twin() {
            let table = &Process::get().private_table;
            return table.run(move || sys::io::write(twin, span));
        }
        let stored = self.store(span)?;
        drop(pass);
        // With no way through the cache, the file system takes the rest or says why not.
        self.write_as_opened(span.after(stored))
    }

    /// Writes through a mapping, which ignores `O_DIRECT`, and returns how many bytes arrived.
    fn store(&self, span: Span) -> Result<usize> {
        let (start, end) = (span.offset, span.offset + span.len as u64);
        let Ok(window) = FileWindow::new(self.fd, start - start % page_size()..end) else {
            return Ok(0);
        };
        // Unlike `ftruncate`, this cannot shrink a file that another writer has just extended.
        // It is needed even in a file that is long enough, to wait for the inode's lock: ext4 zeroes
        // the page at the old end after it has shown the new size.
        if sys::io::allocate(self.fd, end - 1, 1).is_err() && sys::io::size(self.fd)? < end {
            return Ok(0);
        }
        let stored = window.store(span).unwrap_or(0);
        if self.flags & libc::O_DSYNC != 0 {
            sys::io::sync(self.fd)?;
        }
        Ok(stored)
    }
}

/// A twin that a parent opened before it forked does not exist here.
fn unpack_twin(packed: u64) -> Option<RawFd> {
    let (generation, twin) = ((packed >> 32) as u32, packed as RawFd);
    (twin != 0 && generation == Process::generation()).then_some(twin)
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some(twin) = self.opened_twin() {
            Process::get().private_table.close(twin);
        }
    }
}
