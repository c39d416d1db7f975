//! Memory mappings that unmap themselves.

use std::io::{Error, Result};
use std::ops::Range;
use std::os::fd::RawFd;

use super::io::Span;
use super::{page_size, retry};

const HUGE_PAGE: usize = 2 << 20;
/// The most that the page cache's index can split.
const MAX_FOLIO_PAGES: u64 = 1 << 11;
const MADV_POPULATE_READ: i32 = 22;
const MADV_POPULATE_WRITE: i32 = 23;
const MPOL_PREFERRED: i32 = 1;

pub(crate) struct Map {
    address: u64,
    len: usize,
}

impl Map {
    fn new(len: usize, protection: i32, flags: i32, fd: RawFd, offset: u64) -> Result<Map> {
        // SAFETY: without MAP_FIXED this disturbs no existing mapping.
        match unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                len,
                protection,
                flags,
                fd,
                offset as i64,
            )
        } {
            libc::MAP_FAILED => Err(Error::last_os_error()),
            address => Ok(Map {
                address: address as u64,
                len,
            }),
        }
    }

    /// Zeroed memory, on `node` if it has room. A forked child does not get it.
    pub(crate) fn anonymous(len: usize, node: Option<u32>) -> Result<Map> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let map = Map::new(len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)?;
        // Each of these is advice, and fails harmlessly on kernels that lack it.
        let _ = map.advise(libc::MADV_DONTFORK);
        if len >= HUGE_PAGE {
            let _ = map.advise(libc::MADV_HUGEPAGE);
        }
        if let Some(mask) = node.and_then(|node| 1u64.checked_shl(node)) {
            // SAFETY: the range is this mapping, and the mask has the stated number of bits.
            unsafe {
                libc::syscall(
                    libc::SYS_mbind,
                    map.address,
                    len,
                    MPOL_PREFERRED,
                    &mask,
                    65,
                    0,
                )
            };
        }
        let _ = map.advise(MADV_POPULATE_WRITE);
        Ok(map)
    }

    /// A shared mapping of a file. `offset` is a multiple of the page size.
    pub(crate) fn file(fd: RawFd, offset: u64, len: usize, writable: bool) -> Result<Map> {
        let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        Map::new(len, protection, libc::MAP_SHARED, fd, offset)
    }

    /// How many of its pages are in the page cache.
    pub(crate) fn resident_pages(&self) -> Result<u64> {
        let mut pages = vec![0u8; self.len.div_ceil(page_size() as usize)];
        // SAFETY: the range is this mapping, and the vector has a byte for each of its pages.
        retry(|| unsafe { libc::mincore(self.address as *mut _, self.len, pages.as_mut_ptr()) })?;
        Ok(pages.iter().map(|page| u64::from(page & 1)).sum())
    }

    /// Faults every page in at once. Kernels before 5.14 lack this, and fault them on use.
    pub(crate) fn populate(&self) -> Result<()> {
        match self.advise(MADV_POPULATE_READ) {
            Err(error) if error.raw_os_error() != Some(libc::EINVAL) => Err(error),
            _ => Ok(()),
        }
    }

    /// Frees the pages of an anonymous mapping, which reads as zeros from then on.
    pub(crate) fn discard(&self) {
        let _ = self.advise(libc::MADV_DONTNEED);
    }

    /// Faults in the page that holds the byte `at`, where the kernel can do so without a signal.
    fn touch(&self, at: u64, advice: i32) {
        if at < self.len as u64 {
            let page = self.address + at - at % page_size();
            // SAFETY: the page lies in this mapping, and populating it changes no data.
            unsafe { libc::madvise(page as *mut _, 1, advice) };
        }
    }

    fn advise(&self, advice: i32) -> Result<()> {
        // SAFETY: the range is this mapping, and no advice makes an address of it invalid.
        retry(|| unsafe { libc::madvise(self.address as *mut _, self.len, advice) }).map(drop)
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.address as *mut _, self.len) };
    }
}

/// The kernel's huge page, which is what one page of 8-byte page table entries maps.
fn pmd_size() -> u64 {
    page_size() * (page_size() / 8)
}

/// No folio of the page cache is larger, and each is aligned to its own size: 2 MiB with 4 KiB
/// pages, and 128 MiB with 64 KiB pages.
pub(crate) fn largest_folio() -> u64 {
    pmd_size().min(MAX_FOLIO_PAGES * page_size())
}

/// A range of a file that is mapped for writing. Its faults read no folio ahead, since that could
/// reach past the range and put a stale copy of another writer's bytes into the cache.
pub(crate) struct FileWindow {
    map: Map,
    start: u64,
    /// The same range in single pages, for [`count_hit`](Self::count_hit). It is mapped once,
    /// because each `mmap` stops the faults of all threads.
    small_pages: Option<Map>,
}

impl FileWindow {
    /// The range starts at a multiple of the page size.
    pub(crate) fn new(fd: RawFd, range: Range<u64>) -> Result<FileWindow> {
        let start = range.start;
        let map = Map::file(fd, start, (range.end - start) as usize, true)?;
        map.advise(libc::MADV_RANDOM)?;
        Ok(FileWindow {
            map,
            start,
            small_pages: None,
        })
    }

    /// A window whose faults each bring in an aligned folio of up to [`largest_folio`].
    pub(crate) fn in_large_folios(fd: RawFd, range: Range<u64>) -> Result<FileWindow> {
        let mut window = FileWindow::new(fd, range)?;
        // Large pages make few faults as they are, and some kernels would answer the advice with
        // 512 MiB for each.
        if pmd_size() > HUGE_PAGE as u64 {
            return Ok(window);
        }
        let small_pages = Map::file(fd, window.start, window.map.len, false)?;
        small_pages.advise(libc::MADV_RANDOM)?;
        let _ = small_pages.advise(libc::MADV_NOHUGEPAGE);
        let _ = window.map.advise(libc::MADV_HUGEPAGE);
        window.small_pages = Some(small_pages);
        Ok(window)
    }

    /// Copies a span into the file, and returns how many bytes arrived.
    ///
    /// The kernel does the copy, so a full disk or a truncated file is a short count, not SIGBUS.
    pub(crate) fn store(&self, span: Span) -> Result<usize> {
        let at = span.offset.wrapping_sub(self.start);
        let len = (self.map.len as u64)
            .saturating_sub(at)
            .min(span.len as u64) as usize;
        let target = self.map.address.wrapping_add(at);
        if len == 0 {
            return Ok(0);
        }
        // SAFETY: the target lies in this mapping.
        let stored = unsafe { copy_in_kernel(target, span.address, len) };
        // Each writer clears its own page tables, which spares `munmap` a long walk on one thread.
        let skew = target % page_size();
        let (first, len) = ((target - skew) as *mut _, len + skew as usize);
        // SAFETY: the range lies in this mapping, and a shared mapping keeps its data.
        unsafe { libc::madvise(first, len, libc::MADV_DONTNEED) };
        stored
    }

    /// Faults in a page that has just been stored, for reading.
    ///
    /// The kernel counts an open file's faults, and once they have missed the cache 100 times more
    /// than they have hit it, they get single pages. Each new folio of ours is a miss.
    pub(crate) fn count_hit(&self, offset: u64) {
        if let Some(small_pages) = &self.small_pages {
            small_pages.touch(offset.wrapping_sub(self.start), MADV_POPULATE_READ);
        }
    }

    /// Brings in the folio at an offset that will be stored soon, and reserves its blocks.
    pub(crate) fn fault_ahead(&self, offset: u64) {
        (self.map).touch(offset.wrapping_sub(self.start), MADV_POPULATE_WRITE);
    }
}

/// # Safety
///
/// `to` must be ours to overwrite, if it is mapped.
unsafe fn copy_in_kernel(to: u64, from: u64, len: usize) -> Result<usize> {
    // `readv`, not `writev`: the remote side is pinned, and dirtying a file's pages behind a pin
    // races with writeback.
    let [to, from] = [to, from].map(|address| libc::iovec {
        iov_base: address as *mut _,
        iov_len: len,
    });
    // SAFETY: the caller vouches for the target, and the kernel checks both addresses.
    retry(|| unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) })
}

/// Copies memory, and answers a wild address with `EFAULT`, as `pread` would.
///
/// # Safety
///
/// `to` must be ours to overwrite, and the ranges must not overlap. Where a sandbox forbids the
/// check, both must be mapped.
pub(crate) unsafe fn copy_checked(to: u64, from: u64, len: usize) -> Result<()> {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        match copy_in_kernel(to, from, len) {
            Ok(copied) if copied == len => {}
            Err(error) if error.raw_os_error() != Some(libc::EFAULT) => {
                std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len);
            }
            _ => return Err(Error::from_raw_os_error(libc::EFAULT)),
        }
    }
    Ok(())
}
