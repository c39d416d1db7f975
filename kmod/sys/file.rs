// SPDX-License-Identifier: GPL-2.0

//! An open file of the caller's: its facts, its page cache and its extents.

use core::ops::Range;
use core::ptr::NonNull;

use kernel::error::to_result;
use kernel::page::PAGE_SHIFT;
use kernel::prelude::*;
use kernel::types::Opaque;

use super::block::{Disk, Priority};
use super::user::UserArray;
use super::{bindings, text};

/// # Invariants
///
/// It owns a reference to a file that was not opened with `O_PATH`.
pub(crate) struct File(NonNull<bindings::file>);

// SAFETY: files are reference-counted, and we never use the file position.
unsafe impl Send for File {}
// SAFETY: as for `Send`.
unsafe impl Sync for File {}

/// What a file system says about one regular file.
pub(crate) struct Attributes {
    pub(crate) block_size: u32,
    /// Of direct writes; 0 if they would go through the page cache.
    pub(crate) direct_alignment: u32,
    pub(crate) dax: bool,
    pub(crate) verity: bool,
    pub(crate) encrypted: bool,
    pub(crate) inline_data: bool,
    pub(crate) extents: bool,
    pub(crate) realtime: bool,
}

/// Part of a file that has blocks.
pub(crate) struct Extent {
    pub(crate) range: Range<u64>,
    pub(crate) unwritten: bool,
}

/// User memory for `fiemap`, which writes nowhere else. The user can forge what is read from it.
#[derive(Clone, Copy)]
pub(crate) struct Scratch(pub(crate) u64);

impl Scratch {
    const EXTENT_SIZE: u32 = size_of::<bindings::fiemap_extent>() as u32;
    pub(crate) const EXTENTS: u32 = bindings::GPUDIO_SCRATCH_SIZE / Self::EXTENT_SIZE;

    pub(crate) fn extent(self, index: u32) -> Result<Extent> {
        let extents = UserArray::<bindings::fiemap_extent>::new(self.0, Self::EXTENT_SIZE)?;
        let raw = extents.read(index)?;
        Ok(Extent {
            range: raw.fe_logical..raw.fe_logical.saturating_add(raw.fe_length),
            unwritten: raw.fe_flags & bindings::FIEMAP_EXTENT_UNWRITTEN != 0,
        })
    }
}

impl File {
    pub(crate) fn get(fd: i32) -> Result<Self> {
        // SAFETY: callable from any task, with any number.
        let raw = unsafe { bindings::fget(fd as u32) };
        NonNull::new(raw).map(Self).ok_or(EBADF)
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.mode() & bindings::GPUDIO_FMODE_READ != 0
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.mode() & bindings::GPUDIO_FMODE_WRITE != 0
    }

    pub(crate) fn appends(&self) -> bool {
        // SAFETY: we hold the file. `fcntl` may change the flags at any time.
        let flags = unsafe { (&raw const (*self.as_raw()).f_flags).read_volatile() };
        flags & bindings::O_APPEND != 0
    }

    pub(crate) fn is_regular(&self) -> bool {
        self.format() == bindings::S_IFREG
    }

    pub(crate) fn is_block_device(&self) -> bool {
        self.format() == bindings::S_IFBLK
    }

    /// The name of its file system's type.
    pub(crate) fn filesystem(&self) -> &str {
        // SAFETY: the file holds its superblock, and that its type.
        unsafe { text::borrow((*(*(*self.inode()).i_sb).s_type).name) }
    }

    /// The block device that it is, or the main one of its file system.
    pub(crate) fn disk(&self) -> Option<Disk> {
        // SAFETY: an open block device's mapping is that of the device's own inode, and a
        // superblock holds its device.
        unsafe {
            let raw = if self.is_block_device() {
                bindings::I_BDEV((*self.mapping()).host)
            } else {
                (*(*self.inode()).i_sb).s_bdev
            };
            (!raw.is_null()).then(|| Disk::hold(raw))
        }
    }

    pub(crate) fn size(&self) -> u64 {
        // SAFETY: the file holds its mapping's inode.
        unsafe { bindings::gpudio_size_read((*self.mapping()).host) as u64 }
    }

    pub(crate) fn needs_stable_writes(&self) -> bool {
        // SAFETY: the file holds its mapping.
        unsafe { bindings::gpudio_stable_writes(self.mapping()) }
    }

    pub(crate) fn attributes(&self) -> Result<Attributes> {
        let inode = self.inode();
        let mut stat = bindings::kstat::default();
        let flags = Opaque::<bindings::file_kattr>::zeroed();
        // SAFETY: the file holds its path and inode, both results are writable, and neither call
        // needs a lock.
        unsafe {
            let path = bindings::gpudio_file_path(self.as_raw());
            let wanted = bindings::STATX_DIOALIGN;
            to_result(bindings::vfs_getattr_nosec(path, &mut stat, wanted, 0))?;
            let get_flags = (*(*inode).i_op).fileattr_get.ok_or(ENOTTY)?;
            to_result(get_flags((*path).dentry, flags.get().cast()))?;
            let plain = bindings::gpudio_fileattr_flags(flags.get());
            let extended = bindings::gpudio_fileattr_xflags(flags.get());
            Ok(Attributes {
                block_size: (*(*inode).i_sb).s_blocksize as u32,
                direct_alignment: stat.dio_offset_align,
                dax: bindings::gpudio_is_dax(inode),
                verity: bindings::gpudio_is_verity(inode),
                encrypted: bindings::gpudio_is_encrypted(inode),
                inline_data: plain & bindings::FS_INLINE_DATA_FL != 0,
                extents: plain & bindings::FS_EXTENT_FL != 0,
                realtime: extended & bindings::FS_XFLAG_REALTIME != 0,
            })
        }
    }

    /// Asks security modules and fanotify listeners, who may refuse the read or fill in the range.
    pub(crate) fn permit_read(&self, range: &Range<u64>) -> Result {
        let (start, len) = (range.start as i64, (range.end - range.start) as usize);
        // SAFETY: we hold the file, and `start` outlives the call.
        to_result(unsafe {
            bindings::rw_verify_area(bindings::READ as c_int, self.as_raw(), &start, len)
        })
    }

    /// Waits while its file system is frozen.
    pub(crate) fn wait_for_thaw(&self) {
        // SAFETY: we hold the file, and the calls pair up.
        unsafe {
            bindings::gpudio_file_start_write(self.as_raw());
            bindings::gpudio_file_end_write(self.as_raw());
        }
    }

    /// Writes the range's dirty cached pages to the disk.
    pub(crate) fn flush_cache(&self, range: &Range<u64>) -> Result {
        let (first, last) = inclusive(range);
        // SAFETY: the file holds its mapping.
        to_result(unsafe { bindings::filemap_write_and_wait_range(self.mapping(), first, last) })
    }

    pub(crate) fn is_cached(&self, range: &Range<u64>) -> bool {
        let (first, last) = inclusive(range);
        // SAFETY: the file holds its mapping.
        unsafe { bindings::filemap_range_has_page(self.mapping(), first, last) }
    }

    /// Drops the range's clean cached pages, and says whether all went.
    pub(crate) fn drop_cache(&self, range: &Range<u64>) -> bool {
        let (first, last) = inclusive(range);
        let (first, last) = (first as usize >> PAGE_SHIFT, last as usize >> PAGE_SHIFT);
        // SAFETY: the file holds its mapping.
        unsafe { bindings::invalidate_inode_pages2_range(self.mapping(), first, last) == 0 }
    }

    /// Lists the first extents that overlap `range` in `scratch`, and returns their number.
    pub(crate) fn map_extents(&self, range: &Range<u64>, scratch: Scratch) -> Result<u32> {
        let mut info = bindings::fiemap_extent_info {
            fi_flags: 0,
            fi_extents_mapped: 0,
            fi_extents_max: Scratch::EXTENTS,
            fi_extents_start: scratch.0 as *mut _,
        };
        let (inode, len) = (self.inode(), range.end - range.start);
        // SAFETY: the file holds its inode, the call needs no lock, and it writes the extents with
        // `copy_to_user`.
        to_result(unsafe {
            let fiemap = (*(*inode).i_op).fiemap.ok_or(ENOTTY)?;
            fiemap(inode, (&raw mut info).cast(), range.start, len)
        })?;
        Ok(info.fi_extents_mapped)
    }

    /// The priority that the caller's I/O to this file has once its cgroup's `io.prio.class` has
    /// been applied.
    ///
    /// The policy is private to the block layer, so this sends it an empty bio of a kind that is
    /// rejected straight after that step, before any driver sees it.
    pub(crate) fn effective_priority(&self) -> Priority {
        let Some(disk) = self.disk() else {
            return Priority::of_task();
        };
        let bio = Opaque::<bindings::bio>::zeroed();
        // A bio that starts as the rejected kind joins no cgroup, and the policy would oops on it.
        let ordinary = bindings::req_op_REQ_OP_READ;
        // SAFETY: the file keeps the disk open, and the bio has ended when the wait returns.
        unsafe {
            bindings::bio_init(bio.get(), disk.as_raw(), core::ptr::null_mut(), 0, ordinary);
            (*bio.get()).bi_opf = bindings::req_op_REQ_OP_DRV_IN;
            bindings::submit_bio_wait(bio.get());
            let priority = Priority((*bio.get()).bi_ioprio);
            bindings::bio_uninit(bio.get());
            priority
        }
    }

    pub(super) fn as_raw(&self) -> *mut bindings::file {
        self.0.as_ptr()
    }

    fn mode(&self) -> u32 {
        // SAFETY: we hold the file.
        unsafe { (*self.as_raw()).f_mode }
    }

    fn format(&self) -> u32 {
        // SAFETY: the file holds its inode, whose format never changes.
        u32::from(unsafe { (*self.inode()).i_mode }) & bindings::S_IFMT
    }

    fn inode(&self) -> *mut bindings::inode {
        // SAFETY: we hold the file.
        unsafe { (*self.as_raw()).f_inode }
    }

    fn mapping(&self) -> *mut bindings::address_space {
        // SAFETY: we hold the file.
        unsafe { (*self.as_raw()).f_mapping }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: we own a reference.
        unsafe { bindings::fput(self.as_raw()) }
    }
}

fn inclusive(range: &Range<u64>) -> (i64, i64) {
    (range.start as i64, range.end.saturating_sub(1) as i64)
}
