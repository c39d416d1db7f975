//! Host I/O on the caller's descriptor at any alignment, whether or not it has `O_DIRECT`.

use std::io::{ErrorKind, Result};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::{FileFacts, Filesystem, Gates};
use crate::process::Process;
use crate::sys::{self, io::Span, page_size};

/// Residency is judged from this many windows of a range.
const SAMPLES: u64 = 8;
const SAMPLE_LEN: u64 = 64 << 10;
/// Sampling by reading costs a disk read when it misses, which only large requests can hide.
const SAMPLE_BY_READING_FROM: u64 = 4 << 20;

const NO_TWIN_YET: u32 = 0;
const TWIN_FAILED: u32 = 1;

/// Whether host I/O passes through the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Cached,
    Uncached,
}

pub(crate) struct Descriptor {
    pub fd: RawFd,
    flags: i32,
    filesystem: Filesystem,
    /// What `O_DIRECT` offsets, lengths and addresses must be multiples of. At least a page, so
    /// that direct and buffered writes never share one.
    pub block: u64,
    pub gate: usize,
    /// The process generation, then the twin or one of the two marks, which no twin can equal.
    twin: AtomicU64,
    cachestat_refused: AtomicBool,
}

impl Descriptor {
    pub(super) fn new(fd: RawFd, flags: i32, stat: &libc::stat, facts: &FileFacts) -> Descriptor {
        // Network file systems report their transfer size here, not an alignment.
        let block = u64::try_from(stat.st_blksize).ok();
        let block = block.filter(|block| block.is_power_of_two() && *block <= 64 << 10);
        Descriptor {
            fd,
            flags,
            filesystem: facts.filesystem,
            block: block.unwrap_or(0).max(page_size()),
            gate: Gates::index(stat.st_dev, stat.st_ino),
            twin: AtomicU64::new(NO_TWIN_YET.into()),
            cachestat_refused: AtomicBool::new(false),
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
        self.filesystem.is_local() && self.filesystem != Filesystem::Tmpfs
    }

    /// The whole blocks around a range.
    pub(crate) fn blocks_around(&self, offset: u64, len: u64) -> (u64, u64) {
        let start = offset - offset % self.block;
        (start, (offset + len).next_multiple_of(self.block) - start)
    }

    fn opened_twin(&self) -> u32 {
        let packed = self.twin.load(Ordering::Acquire);
        match (packed >> 32) as u32 == Process::generation() {
            true => packed as u32,
            false => NO_TWIN_YET,
        }
    }

    /// The buffered descriptor in the private table, opened on first use.
    pub(crate) fn twin(&self) -> Option<RawFd> {
        let before = self.twin.load(Ordering::Acquire);
        if self.opened_twin() == NO_TWIN_YET {
            let table = &Process::get().private_table;
            let kept = libc::O_ACCMODE | libc::O_SYNC | libc::O_DSYNC | libc::O_NOATIME;
            let opened = table.reopen(self.fd, self.flags & kept);
            let twin = opened.as_ref().map_or(TWIN_FAILED, |&twin| twin as u32);
            let packed = u64::from(Process::generation()) << 32 | u64::from(twin);
            let stored =
                (self.twin).compare_exchange(before, packed, Ordering::AcqRel, Ordering::Acquire);
            if let (Err(_), Ok(surplus)) = (stored, opened) {
                table.close(surplus);
            }
        }
        Some(self.opened_twin())
            .filter(|&twin| twin > TWIN_FAILED)
            .map(|twin| twin as RawFd)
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

    /// Writes all of a span. With `O_DIRECT`, whole blocks in aligned memory bypass the cache.
    pub(crate) fn write(&self, span: Span) -> Result<()> {
        let head = (span.offset.wrapping_neg() % self.block) as usize;
        let body = span.len.saturating_sub(head) & !(self.block as usize - 1);
        let aligned = (span.address + head as u64) % page_size() == 0;
        if self.access() == Access::Cached || body == 0 || !aligned {
            return self.write_cached(span);
        }
        self.write_cached(span.first(head))?;
        let pass = Process::get()
            .write_gates
            .enter(self.gate, Access::Uncached);
        sys::io::write(self.fd, span.after(head).first(body))?;
        drop(pass);
        self.write_cached(span.after(head + body))
    }

    fn write_cached(&self, span: Span) -> Result<()> {
        if span.len == 0 {
            return Ok(());
        }
        let process = Process::get();
        let _pass = process.write_gates.enter(self.gate, Access::Cached);
        if self.access() == Access::Cached {
            return sys::io::write(self.fd, span);
        }
        if let Some(twin) = self.twin() {
            return process
                .private_table
                .run(move || sys::io::write(twin, span));
        }
        // The last resort, for a file that cannot be opened again: lift the flag for one write.
        let _alone = crate::sync::lock(&process.flag_changes);
        let flags = sys::io::flags(self.fd)?;
        sys::io::set_flags(self.fd, flags & !libc::O_DIRECT)?;
        sys::io::write(self.fd, span).and(sys::io::set_flags(self.fd, flags))
    }

    /// Whether the page cache holds a range of the file, going by samples. False if unknown.
    pub(crate) fn is_cached(&self, offset: u64, len: u64) -> bool {
        if !self.filesystem.is_local() || self.filesystem == Filesystem::Tmpfs || len == 0 {
            return self.filesystem == Filesystem::Tmpfs;
        }
        let whole = len <= SAMPLES * SAMPLE_LEN;
        let (count, window) = if whole {
            (1, len)
        } else {
            (SAMPLES, SAMPLE_LEN)
        };
        let starts = (0..count).map(move |index| offset + (len - window) / (SAMPLES - 1) * index);
        let page = page_size();
        if !self.cachestat_refused.load(Ordering::Relaxed) {
            let pages = |start: u64| (start + window).div_ceil(page) - start / page;
            let miss = starts
                .map(|start| Ok(sys::io::cached_pages(self.fd, start, window)? >= pages(start)))
                .find(|hit: &Result<bool>| !matches!(hit, Ok(true)));
            match miss {
                None => return true,
                Some(Ok(_)) => return false,
                Some(Err(_)) => self.cachestat_refused.store(true, Ordering::Relaxed),
            }
        }
        len >= SAMPLE_BY_READING_FROM && self.samples_read_at_once(offset, len)
    }

    /// For kernels without `cachestat`, and for files that the caller could not write.
    fn samples_read_at_once(&self, offset: u64, len: u64) -> bool {
        // A miss pulls its page into the cache, so the samples must differ each time.
        let seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), offset);
        let stride = len / SAMPLES;
        let sample = move |fd| {
            let before = sys::io::blocks_read()?;
            let answered = (0..SAMPLES).all(|index| {
                let mut byte = 0u8;
                let span = Span {
                    offset: offset + index * stride + seed % stride,
                    address: &raw mut byte as u64,
                    len: 1,
                };
                // SAFETY: the span is a local.
                unsafe { sys::io::read_without_waiting(fd, span) }.is_ok()
            });
            // A miss starts a disk read, which may end before the call has looked again.
            Ok(answered && sys::io::blocks_read()? == before)
        };
        let cached = match self.access() {
            Access::Cached => sample(self.fd),
            Access::Uncached => (self.twin()).map_or(Ok(false), |twin| {
                Process::get().private_table.run(move || sample(twin))
            }),
        };
        cached.unwrap_or(false)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let twin = self.opened_twin();
        if twin > TWIN_FAILED {
            Process::get().private_table.close(twin as RawFd);
        }
    }
}
