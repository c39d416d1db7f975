// SPDX-License-Identifier: GPL-2.0

//! Block devices: whole disks and partitions.

use core::fmt;
use core::ptr::{null, null_mut, NonNull};

use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::rcu;
use kernel::types::Opaque;

use super::bindings;
use super::kernfs::Entry;
use super::text::{self, Name};

const MINOR_BITS: u32 = 20;

/// A `dev_t`, written `259:0`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DeviceNumber(u32);

impl DeviceNumber {
    /// Takes `MAJOR:MINOR`, or the absolute path of a node.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        if text.starts_with('/') {
            let (path, mut number) = (Name::<256>::new(text)?, 0);
            // SAFETY: the path ends with a NUL, and `number` is writable.
            to_result(unsafe { bindings::lookup_bdev(path.as_ptr(), &mut number) })
                .map_err(|_| ENODEV)?;
            return Ok(Self(number));
        }
        let (major, minor) = text.split_once(':').ok_or(EINVAL)?;
        match (major.parse::<u32>(), minor.parse::<u32>()) {
            (Ok(major @ 0..0x1000), Ok(minor @ 0..0x10_0000)) => {
                Ok(Self((major << MINOR_BITS) | minor))
            }
            _ => Err(EINVAL),
        }
    }

    pub(crate) fn major(self) -> u32 {
        self.0 >> MINOR_BITS
    }

    pub(crate) fn minor(self) -> u32 {
        self.0 & ((1 << MINOR_BITS) - 1)
    }
}

impl fmt::Display for DeviceNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.major(), self.minor())
    }
}

/// What a disk's queue says of itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Features {
    pub(crate) peer_memory: bool,
    pub(crate) never_blocks: bool,
    pub(crate) stable_writes: bool,
    pub(crate) integrity: bool,
    pub(crate) zoned: bool,
}

/// A block device, held without being opened. Hold it briefly: md cannot make an array again while
/// its last one is held.
///
/// # Invariants
///
/// It owns a reference to `bd_device`, which keeps the gendisk and its queue in being too.
pub(crate) struct Disk(NonNull<bindings::block_device>);

// SAFETY: devices are reference-counted, and we only read them.
unsafe impl Send for Disk {}
// SAFETY: as for `Send`.
unsafe impl Sync for Disk {}

impl Disk {
    /// # Safety
    ///
    /// `raw` must be a live block device.
    pub(super) unsafe fn hold(raw: *mut bindings::block_device) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            bindings::get_device(&raw mut (*raw).bd_device);
            Self(NonNull::new_unchecked(raw))
        }
    }

    pub(crate) fn find(number: DeviceNumber) -> Result<Self> {
        let mode = bindings::GPUDIO_BLK_OPEN_READ;
        // SAFETY: an open that is not exclusive needs no holder.
        let opened = unsafe { bindings::bdev_file_open_by_dev(number.0, mode, null_mut(), null()) };
        let file = from_err_ptr(opened).map_err(|_| ENODEV)?;
        // SAFETY: the file is ours, and keeps the device live until we hold it.
        unsafe {
            let disk = Self::hold(bindings::file_bdev(file));
            bindings::fput(file);
            Ok(disk)
        }
    }

    /// The disk of a partition, or else itself.
    pub(crate) fn whole(&self) -> Self {
        // SAFETY: a partition holds its disk.
        unsafe { Self::hold((*(*self.0.as_ptr()).bd_disk).part0) }
    }

    /// 0:0 for a hidden disk.
    pub(crate) fn number(&self) -> DeviceNumber {
        // SAFETY: we hold the device, and this is set before it is published.
        DeviceNumber(unsafe { (*self.device()).devt })
    }

    pub(crate) fn name(&self) -> &str {
        // SAFETY: we hold the device, and block devices are never renamed.
        unsafe { text::borrow(bindings::gpudio_dev_name(self.device())) }
    }

    /// `None` if it has been removed.
    pub(crate) fn downgrade(&self) -> Option<WeakDisk> {
        Some(WeakDisk {
            raw: self.0,
            folder: self.folder()?,
        })
    }

    /// A number that no other disk or medium has had since boot.
    pub(crate) fn sequence(&self) -> u64 {
        // SAFETY: we hold the gendisk.
        unsafe { (&raw const (*(*self.0.as_ptr()).bd_disk).diskseq).read_volatile() }
    }

    pub(crate) fn features(&self) -> Features {
        // SAFETY: we hold the queue.
        let bits = unsafe { bindings::gpudio_bdev_features(self.0.as_ptr()) };
        Features {
            peer_memory: bits & bindings::GPUDIO_BLK_FEAT_PCI_P2PDMA != 0,
            never_blocks: bits & bindings::GPUDIO_BLK_FEAT_NOWAIT != 0,
            stable_writes: bits & bindings::GPUDIO_BLK_FEAT_STABLE_WRITES != 0,
            zoned: bits & bindings::GPUDIO_BLK_FEAT_ZONED != 0,
            // SAFETY: we hold the queue.
            integrity: unsafe { bindings::gpudio_bdev_has_integrity(self.0.as_ptr()) },
        }
    }

    /// The logical block size.
    pub(crate) fn block_size(&self) -> u32 {
        // SAFETY: we hold the queue.
        unsafe { bindings::gpudio_bdev_block_size(self.0.as_ptr()) }.max(512)
    }

    pub(crate) fn dma_alignment(&self) -> u32 {
        // SAFETY: we hold the queue.
        unsafe { bindings::gpudio_bdev_dma_alignment(self.0.as_ptr()) }.saturating_add(1)
    }

    /// Its folder in sysfs, unless it has been removed.
    pub(crate) fn folder(&self) -> Option<Entry> {
        // SAFETY: we hold the device.
        unsafe { Entry::of(&raw mut (*self.device()).kobj) }
    }

    /// Calls `visit` with every block device of the system, hidden ones too.
    pub(crate) fn for_all<E>(&self, mut visit: impl FnMut(Self) -> Result<(), E>) -> Result<(), E> {
        let cursor = Opaque::<bindings::class_dev_iter>::zeroed();
        // SAFETY: our class is the block class, which is never unregistered.
        unsafe {
            bindings::class_dev_iter_init(cursor.get(), (*self.device()).class, null(), null())
        };
        let mut result = Ok(());
        while result.is_ok() {
            // SAFETY: the cursor is initialised.
            let device = unsafe { bindings::class_dev_iter_next(cursor.get()) };
            if device.is_null() {
                break;
            }
            // SAFETY: every device of the class is a block device, and the cursor holds this one.
            result = visit(unsafe { Self::hold(bindings::gpudio_dev_to_bdev(device)) });
        }
        // SAFETY: the cursor is initialised.
        unsafe { bindings::class_dev_iter_exit(cursor.get()) };
        result
    }

    pub(super) fn as_raw(&self) -> *mut bindings::block_device {
        self.0.as_ptr()
    }

    fn device(&self) -> *mut bindings::device {
        // SAFETY: the block device is live.
        unsafe { &raw mut (*self.0.as_ptr()).bd_device }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // SAFETY: we own a reference.
        unsafe { bindings::put_device(self.device()) }
    }
}

/// A block device that may go away.
///
/// # Invariants
///
/// `folder` is, or was, the sysfs folder of the device at `raw`.
pub(crate) struct WeakDisk {
    raw: NonNull<bindings::block_device>,
    folder: Entry,
}

// SAFETY: the pointer is followed only to get a `Disk`, which any task may do.
unsafe impl Send for WeakDisk {}
// SAFETY: as for `Send`.
unsafe impl Sync for WeakDisk {}

impl WeakDisk {
    pub(crate) fn upgrade(&self) -> Option<Disk> {
        let _rcu = rcu::read_lock();
        if !self.folder.is_linked() {
            return None;
        }
        // SAFETY: a device leaves sysfs before it is released, and a block device is part of an
        // inode, so it is freed a grace period after that.
        let held = unsafe {
            bindings::kobject_get_unless_zero(&raw mut (*self.raw.as_ptr()).bd_device.kobj)
        };
        (!held.is_null()).then(|| Disk(self.raw))
    }

    pub(crate) fn is(&self, disk: &Disk) -> bool {
        self.raw == disk.0 && self.folder.is_linked()
    }
}

/// An I/O priority: class, level and hint.
#[derive(Clone, Copy)]
pub(crate) struct Priority(pub(super) u16);

impl Priority {
    /// The calling task's own.
    pub(crate) fn of_task() -> Self {
        // SAFETY: callable from any task.
        Self(unsafe { bindings::gpudio_current_ioprio() })
    }

    /// The same priority with this hint. The block layer would replace one that has no class.
    pub(crate) fn with_hint(self, hint: u32) -> Self {
        let base = match u32::from(self.0) {
            classless if classless >> bindings::GPUDIO_IOPRIO_CLASS_SHIFT == 0 => {
                bindings::GPUDIO_IOPRIO_DEFAULT
            }
            given => given,
        };
        let mask = bindings::GPUDIO_IOPRIO_HINT_MASK << bindings::GPUDIO_IOPRIO_HINT_SHIFT;
        Self(((base & !mask) | ((hint << bindings::GPUDIO_IOPRIO_HINT_SHIFT) & mask)) as u16)
    }
}

/// Runs `submit` with the block layer's plug in, so that its requests reach the disks together.
pub(crate) fn plugged<T>(submit: impl FnOnce() -> T) -> T {
    let plug = Opaque::<bindings::blk_plug>::zeroed();
    // SAFETY: the plug stays in place until it is finished, by the same task.
    unsafe { bindings::blk_start_plug(plug.get()) };
    let result = submit();
    // SAFETY: it was started above.
    unsafe { bindings::blk_finish_plug(plug.get()) };
    result
}
