//! Positioned file I/O on spans.
//!
//! Reads and writes go through the C library, so that tracing tools and tests can interpose them.

use std::io::{Error, Result};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use linux_raw_sys::general::{__NR_cachestat, STATX_MNT_ID_UNIQUE, cachestat, cachestat_range};
use linux_raw_sys::ioctl::BLKGETSIZE64;
use rustix::fs::{AtFlags, FallocateFlags, FileType, Stat, StatxFlags};
use rustix::io::retry_on_intr;

use super::{retry, usage};
use crate::types::{FileId, FileSpan, HostSpan};

pub(super) fn iovec(span: HostSpan<'_>) -> libc::iovec {
    libc::iovec {
        iov_base: span.address() as *mut _,
        iov_len: span.len() as usize,
    }
}

/// Reads until the span is full or the file ends, and returns the count.
pub(crate) fn read(fd: BorrowedFd<'_>, span: FileSpan<'_>) -> Result<u64> {
    let mut done = 0;
    while done < span.len() {
        let (_, rest) = span.split_at(done);
        let (into, offset) = (iovec(rest.memory), rest.offset as i64);
        // SAFETY: the span's memory is lent for I/O.
        let read = || unsafe { libc::pread(fd.as_raw_fd(), into.iov_base, into.iov_len, offset) };
        match retry(read) {
            Ok(0) => break,
            Ok(count) => done += count,
            // `O_DIRECT` stops inside a block only at the end of the file, and cannot resume there.
            Err(error) if done % 512 != 0 && error.raw_os_error() == Some(libc::EINVAL) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(done)
}

/// Reads what the page cache holds of the span, and starts readahead for the rest.
pub(crate) fn read_without_waiting(fd: BorrowedFd<'_>, span: FileSpan<'_>) -> Result<u64> {
    let (into, offset) = (iovec(span.memory), span.offset as i64);
    // SAFETY: the span's memory is lent for I/O.
    retry(|| unsafe { libc::preadv2(fd.as_raw_fd(), &into, 1, offset, libc::RWF_NOWAIT) })
}

/// Reads one byte, and says whether it came without any read from a disk.
pub(crate) fn reads_without_disk(fd: BorrowedFd<'_>, offset: u64, may_wait: bool) -> bool {
    let mut byte = 0u8;
    // SAFETY: the byte is a local that nothing else uses.
    let memory = unsafe { HostSpan::new(&raw mut byte as u64, 1) };
    let read = if may_wait { read } else { read_without_waiting };
    let before = usage().blocks_read;
    // Even a read that does not wait starts the disk, which may answer before the call looks again.
    read(fd, FileSpan { offset, memory }).is_ok()
        && before.is_some()
        && usage().blocks_read == before
}

/// Writes all of the span.
pub(crate) fn write(fd: BorrowedFd<'_>, mut span: FileSpan<'_>) -> Result<()> {
    while span.len() > 0 {
        let (from, offset) = (iovec(span.memory), span.offset as i64);
        // SAFETY: the kernel only reads the memory, and checks the address.
        let write = || unsafe { libc::pwrite(fd.as_raw_fd(), from.iov_base, from.iov_len, offset) };
        match retry(write)? {
            0 => return Err(Error::from_raw_os_error(libc::ENOSPC)),
            count => (_, span) = span.split_at(count),
        }
    }
    Ok(())
}

pub(crate) fn stat(fd: BorrowedFd<'_>) -> Result<Stat> {
    Ok(retry_on_intr(|| rustix::fs::fstat(fd))?)
}

pub(crate) fn file_id(stat: &Stat) -> FileId {
    FileId {
        device: stat.st_dev,
        inode: stat.st_ino,
    }
}

/// The size of a file or block device.
pub(crate) fn size(fd: BorrowedFd<'_>) -> Result<u64> {
    let stat = stat(fd)?;
    let mut size = stat.st_size as u64;
    if FileType::from_raw_mode(stat.st_mode).is_block_device() {
        // SAFETY: this ioctl stores a `u64`.
        retry(|| unsafe { libc::ioctl(fd.as_raw_fd(), BLKGETSIZE64 as _, &mut size) })?;
    }
    Ok(size)
}

/// The size of a regular file as this machine last heard it. Unlike `fstat`, this neither asks an
/// NFS or FUSE server, nor flushes the file's dirty pages.
pub(crate) fn last_known_size(fd: BorrowedFd<'_>) -> Result<u64> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let stat = retry_on_intr(|| rustix::fs::statx(fd, c"", flags, StatxFlags::SIZE))?;
    Ok(stat.stx_size)
}

/// A number for the file's mount that no other mount ever gets. Linux 6.8 and later have one.
pub(crate) fn unique_mount_id(fd: BorrowedFd<'_>) -> Option<u64> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let wanted = StatxFlags::from_bits_retain(STATX_MNT_ID_UNIQUE);
    let stat = retry_on_intr(|| rustix::fs::statx(fd, c"", flags, wanted)).ok()?;
    (stat.stx_mask & STATX_MNT_ID_UNIQUE != 0).then_some(stat.stx_mnt_id)
}

/// Whether the program holds a lease through this descriptor.
pub(crate) fn has_lease(fd: BorrowedFd<'_>) -> bool {
    // SAFETY: the call takes no pointer.
    let lease = retry(|| unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_GETLEASE) });
    lease.is_ok_and(|lease| lease != libc::F_UNLCK as u64)
}

/// Allocates a range's blocks, and extends the file if the range ends past it. Unlike `ftruncate`,
/// this cannot shrink a file that another writer has just extended.
pub(crate) fn allocate(fd: BorrowedFd<'_>, offset: u64, len: u64) -> Result<()> {
    let allocate = || rustix::fs::fallocate(fd, FallocateFlags::empty(), offset, len);
    Ok(retry_on_intr(allocate)?)
}

/// How many pages of a range are in the page cache. Linux 6.5 and later answer the file's owner
/// and those who may write it.
pub(crate) fn cached_pages(fd: BorrowedFd<'_>, off: u64, len: u64) -> Result<u64> {
    let (range, mut counts) = (cachestat_range { off, len }, MaybeUninit::uninit());
    let (call, into): (_, *mut cachestat) = (__NR_cachestat.into(), counts.as_mut_ptr());
    // SAFETY: both structures are the kernel's own, and on success it has filled the second.
    unsafe {
        retry(|| libc::syscall(call, fd.as_raw_fd(), &range, into, 0))?;
        Ok(counts.assume_init().nr_cache)
    }
}
