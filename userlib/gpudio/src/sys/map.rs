//! Memory mappings that unmap themselves.

use std::io::{Error, Result};
use std::os::fd::RawFd;

use super::retry;

const HUGE_PAGE: usize = 2 << 20;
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
        let map = Map::new(len, protection, libc::MAP_SHARED, fd, offset)?;
        if writable && len >= HUGE_PAGE {
            // New pages then come as large folios.
            let _ = map.advise(libc::MADV_HUGEPAGE);
        }
        Ok(map)
    }

    /// Faults every page in at once. Kernels before 5.14 lack this, and fault them on use.
    pub(crate) fn populate(&self) -> Result<()> {
        match self.advise(MADV_POPULATE_READ) {
            Err(error) if error.raw_os_error() != Some(libc::EINVAL) => Err(error),
            _ => Ok(()),
        }
    }

    /// Copies `len` bytes from `source` into a mapped file, and returns how many arrived.
    ///
    /// The kernel does the copy, so a full disk or a truncated file is a short count, not SIGBUS.
    pub(crate) fn store(&self, at: usize, source: u64, len: usize) -> Result<usize> {
        let len = len.min(self.len.saturating_sub(at));
        let target = self.address + at as u64;
        // SAFETY: the target lies in this mapping.
        let stored = unsafe { copy_in_kernel(target, source, len) };
        // Each writer clears its own page tables, which spares `munmap` a long walk on one thread.
        let skew = target % super::page_size();
        // SAFETY: the range lies in this mapping, and a shared mapping keeps its data.
        unsafe {
            libc::madvise(
                (target - skew) as *mut _,
                len + skew as usize,
                libc::MADV_DONTNEED,
            )
        };
        stored
    }

    fn advise(&self, advice: i32) -> Result<()> {
        // SAFETY: the range is this mapping, and none of our advice discards data.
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
