//! An `mmap` that is undone on drop, and that a forked child does not inherit.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd};

use crate::status::*;

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

pub fn page_size() -> u64 {
    // SAFETY: no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

pub struct Mapping {
    pub address: u64,
    len: u64,
}

impl Mapping {
    pub fn memory(len: u64) -> Result<Self> {
        Self::new(len, READ_WRITE, ANONYMOUS, -1, 0).map(Self::not_inherited)
    }

    pub fn file(fd: &OwnedFd, offset: u64, len: u64) -> Result<Self> {
        Self::new(len, READ_WRITE, libc::MAP_SHARED, fd.as_raw_fd(), offset)
            .map(Self::not_inherited)
    }

    /// Addresses that fault when the CPU touches them, in a child too.
    pub fn forbidden(len: u64) -> Result<Self> {
        Self::new(len, libc::PROT_NONE, ANONYMOUS, -1, 0)
    }

    fn new(len: u64, protection: c_int, flags: c_int, fd: c_int, offset: u64) -> Result<Self> {
        let anywhere = std::ptr::null_mut();
        // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
        let address =
            unsafe { libc::mmap(anywhere, len as usize, protection, flags, fd, offset as i64) };
        require(address != libc::MAP_FAILED, OUT_OF_MEMORY)?;
        Ok(Self {
            address: address as u64,
            len,
        })
    }

    fn not_inherited(self) -> Self {
        // SAFETY: the range is ours, and the advice changes no contents.
        unsafe { libc::madvise(self.address as _, self.len as usize, libc::MADV_DONTFORK) };
        self
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever uses it keeps its owner alive.
        unsafe { libc::munmap(self.address as _, self.len as usize) };
    }
}

/// Faults the caller's pages in as pinning does, and says whether they all allow that access.
pub fn populate(address: u64, len: u64, writable: bool) -> bool {
    let advice = if writable {
        libc::MADV_POPULATE_WRITE
    } else {
        libc::MADV_POPULATE_READ
    };
    let start = address - address % page_size();
    // SAFETY: the advice changes no contents, and the kernel checks the range.
    let advise = |len: u64| unsafe { libc::madvise(start as _, len as usize, advice) } == 0;
    // Kernels before 5.14 refuse the advice even for no bytes: nothing can be checked there.
    advise(address + len - start) || !advise(0)
}
