// SPDX-License-Identifier: GPL-2.0

//! Block devices: whole disks and partitions.

use core::fmt;
use core::ptr::NonNull;

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::types::Opaque;

use super::bindings;
use super::kernfs::Entry;
use super::text::{self, Name};

const MINOR_BITS: u32 = 20;

/// A `dev_t`, written `259:0`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DeviceNumber(pub(super) u32);

impl DeviceNumber {
    /// Parses `MAJOR:MINOR`, or looks up the absolute path of a device node.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        if text.starts_with('/') {
            let (path, mut number) = (Name::<256>::new(text)?, 0);
            // SAFETY: the path ends with a NUL, and `number` is writable.
            to_result(unsafe { bindings::gpudio_lookup_bdev(path.as_ptr(), &mut number) })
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

/// The features of a disk's request queue. Later kernels name most of them `BLK_FEAT_*`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Features {
    pub(crate) p2pdma: bool,
    pub(crate) nowait: bool,
    pub(crate) stable_writes: bool,
    pub(crate) integrity: bool,
    pub(crate) zoned: bool,
}

/// A reference to a block device, which does not open it. Hold it briefly: md cannot create an
/// array again while the gendisk of the stopped one is still referenced.
///
/// # Invariants
///
/// This value owns a reference to `bd_device`, which also keeps the gendisk and its queue
/// allocated.
pub(crate) struct Disk(NonNull<bindings::block_device>);

// SAFETY: devices are reference-counted, and we only read them.
unsafe impl Send for Disk {}
// SAFETY: the reason given for `Send` holds for shared references too.
unsafe impl Sync for Disk {}

impl Disk {
    /// # Safety
    ///
    /// `raw` must be null, or a block device with a reference that the result may own.
    pub(super) unsafe fn own(raw: *mut bindings::block_device) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }

    pub(crate) fn find(number: DeviceNumber) -> Result<Self> {
        let dir = Entry::at(&["dev", "block"]).and_then(|all| all.follow(number));
        let disk = dir.and_then(|dir| WeakDisk(dir).upgrade());
        disk.ok_or(ENODEV)
    }

    /// Returns the whole disk of a partition, or else the device itself.
    pub(crate) fn whole(&self) -> Self {
        // SAFETY: a partition holds its disk, and every disk has a block device.
        Self(unsafe { NonNull::new_unchecked(bindings::gpudio_bdev_whole(self.as_raw())) })
    }

    /// Returns the device number, which is 0:0 for a hidden disk such as an NVMe path.
    pub(crate) fn number(&self) -> DeviceNumber {
        DeviceNumber(self.info().number)
    }

    pub(crate) fn name(&self) -> &str {
        // SAFETY: we hold the device, and block devices are never renamed.
        unsafe { text::borrow(bindings::gpudio_bdev_name(self.as_raw())) }
    }

    /// Returns a weak reference, or `None` if the device has been removed.
    pub(crate) fn downgrade(&self) -> Option<WeakDisk> {
        self.dir().map(WeakDisk)
    }

    /// Returns the disk's sequence number, which no other disk or medium has had since boot.
    pub(crate) fn diskseq(&self) -> u64 {
        self.info().diskseq
    }

    pub(crate) fn features(&self) -> Features {
        let info = self.info();
        Features {
            p2pdma: info.p2pdma,
            nowait: info.nowait,
            stable_writes: info.stable_writes,
            integrity: info.integrity,
            zoned: info.zoned,
        }
    }

    /// The logical block size.
    pub(crate) fn block_size(&self) -> u32 {
        self.info().block_size.max(512)
    }

    pub(crate) fn dma_alignment(&self) -> u32 {
        self.info().dma_alignment_mask.saturating_add(1)
    }

    /// Returns the device's directory in sysfs, unless the device has been removed.
    pub(crate) fn dir(&self) -> Option<Entry> {
        let dir = Entry::at(&["class", "block"])?.follow(self.name())?;
        // If this disk was removed, a later one may have taken its name.
        self.has_dir(&dir).then_some(dir)
    }

    /// Calls `visit` with every block device of the system, hidden ones too.
    pub(crate) fn for_all<E>(&self, mut visit: impl FnMut(Self) -> Result<(), E>) -> Result<(), E> {
        let cursor = Opaque::<bindings::gpudio_bdev_cursor>::zeroed();
        // SAFETY: we hold the device, and the cursor stays in place until its exit.
        unsafe { bindings::gpudio_bdev_cursor_init(cursor.get(), self.as_raw()) };
        // SAFETY: the cursor is initialised, and gives a reference with each device.
        let next = || unsafe { Self::own(bindings::gpudio_bdev_cursor_next(cursor.get())) };
        let result = core::iter::from_fn(next).try_for_each(&mut visit);
        // SAFETY: the cursor is initialised.
        unsafe { bindings::gpudio_bdev_cursor_exit(cursor.get()) };
        result
    }

    pub(super) fn as_raw(&self) -> *mut bindings::block_device {
        self.0.as_ptr()
    }

    fn has_dir(&self, dir: &Entry) -> bool {
        // SAFETY: we hold the device.
        unsafe { bindings::gpudio_bdev_has_dir(self.as_raw(), dir.as_raw()) }
    }

    fn info(&self) -> bindings::gpudio_bdev_info {
        let mut info = Default::default();
        // SAFETY: we hold the device and so its queue, and `info` is writable.
        unsafe { bindings::gpudio_bdev_info(self.as_raw(), &mut info) };
        info
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // SAFETY: we own a reference.
        unsafe { bindings::gpudio_bdev_put(self.as_raw()) }
    }
}

/// A weak reference to a block device. It holds only the device's sysfs node, and so lets the
/// device be freed.
///
/// # Invariants
///
/// The entry is, or was, a block device's own directory.
pub(crate) struct WeakDisk(Entry);

impl WeakDisk {
    pub(crate) fn upgrade(&self) -> Option<Disk> {
        // SAFETY: by the invariant the node is a block device's directory, and the function returns
        // a new reference to the device.
        unsafe { Disk::own(bindings::gpudio_bdev_of_dir(self.0.as_raw())) }
    }

    pub(crate) fn is(&self, disk: &Disk) -> bool {
        disk.has_dir(&self.0)
    }

    /// Returns the device's sysfs directory. Links to that may remain after the device has gone.
    pub(crate) fn dir(&self) -> &Entry {
        &self.0
    }
}

/// An I/O priority: class, level and hint.
#[derive(Clone, Copy)]
pub(crate) struct Priority(pub(super) u16);

impl Priority {
    /// Returns the calling task's I/O priority.
    pub(crate) fn of_task() -> Self {
        // SAFETY: any task may call the function.
        Self(unsafe { bindings::gpudio_current_ioprio() })
    }

    /// Returns this priority with `hint`. A priority without a class becomes the default
    /// best-effort one first, since the block layer would otherwise replace it, hint and all.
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

/// Runs `submit` under a `blk_plug`, so that its requests reach the disks together.
pub(crate) fn plugged<T>(submit: impl FnOnce() -> T) -> T {
    let plug = Opaque::<bindings::gpudio_plug>::zeroed();
    // SAFETY: the plug stays in place until it is finished, by the same task.
    unsafe { bindings::gpudio_blk_start_plug(plug.get()) };
    let result = submit();
    // SAFETY: the plug was started above.
    unsafe { bindings::gpudio_blk_finish_plug(plug.get()) };
    result
}
