// SPDX-License-Identifier: GPL-2.0

//! Imports a dma-buf: attached, pinned and mapped for as long as a [`Mapping`] lives.

use core::mem::{offset_of, ManuallyDrop};
use core::ops::Range;
use core::ptr::{null_mut, NonNull};

use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::types::Opaque;

use super::fault::{self, gfp};
use super::{bindings, file, pci, work};

/// A reference to a `struct dma_buf`.
///
/// # Invariants
///
/// This value owns a reference to the dma-buf.
pub(crate) struct DmaBuf(NonNull<bindings::dma_buf>);

impl DmaBuf {
    pub(crate) fn get(fd: i32) -> Result<Self> {
        // SAFETY: any task may call the function, with any number.
        let raw = from_err_ptr(unsafe { bindings::gpudio_dma_buf_get(fd) })?;
        NonNull::new(raw).map(Self).ok_or(EBADF)
    }

    pub(crate) fn size(&self) -> u64 {
        // SAFETY: we hold the dma-buf.
        unsafe { bindings::gpudio_dma_buf_size(self.0.as_ptr()) }
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.file_info().readable
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.file_info().writable
    }

    fn file_info(&self) -> bindings::gpudio_file_info {
        // SAFETY: we hold the dma-buf, and so its file.
        unsafe { file::info(bindings::gpudio_dma_buf_file(self.0.as_ptr())) }
    }

    /// Runs `action` under the reservation lock.
    fn locked<T>(&self, action: impl FnOnce() -> T) -> T {
        // SAFETY: we hold the dma-buf.
        unsafe { bindings::gpudio_dma_buf_lock(self.0.as_ptr()) };
        let result = action();
        // SAFETY: the reservation lock was taken above.
        unsafe { bindings::gpudio_dma_buf_unlock(self.0.as_ptr()) };
        result
    }
}

impl Drop for DmaBuf {
    fn drop(&mut self) {
        // SAFETY: we own a reference.
        unsafe { bindings::gpudio_dma_buf_put(self.0.as_ptr()) }
    }
}

/// The user of a [`Mapping`], which is told when the exporter wants its memory back.
pub(crate) trait Importer: Send + Sync + 'static {
    /// Stops new uses of the memory. It runs under the reservation lock, so it must not drop the
    /// [`Mapping`].
    fn revoke(&self);
    /// Gives up the memory, and may drop the mapping. It runs in a work item after `revoke`;
    /// several revocations may share one call.
    fn release(&self);
}

/// Passes the exporter's `move_notify` or `invalidate_mappings` callback on to an [`Importer`].
///
/// # States
///
/// - Idle: only the [`Mapping`] holds it.
/// - Queued or running: a revocation has queued `work`, which holds a reference of its own.
///
/// # Races
///
/// - The exporter may revoke as soon as the dma-buf is attached, before [`Mapping::new`] returns.
/// - A revocation that finds the work queued shares that run. One that finds it running queues it
///   again.
/// - The mapping may be dropped while the work is queued or running, and by that work itself.
///
/// # Invariants
///
/// The notifier is in an `Arc`, and `work` is initialised. Queued work owns a reference to that
/// `Arc`.
#[repr(C)]
struct Notifier<I> {
    /// This field comes first, so that a callback can cast its address to that of the whole.
    callback: bindings::gpudio_importer,
    work: Opaque<bindings::gpudio_work>,
    importer: Arc<I>,
}

// SAFETY: any task may queue work, and the importer is `Send` and `Sync`.
unsafe impl<I: Importer> Send for Notifier<I> {}
// SAFETY: the reason given for `Send` holds for shared references too.
unsafe impl<I: Importer> Sync for Notifier<I> {}

impl<I: Importer> Notifier<I> {
    fn new(importer: Arc<I>) -> Result<Arc<Self>> {
        let this = Self {
            callback: bindings::gpudio_importer {
                revoke: Some(Self::revoke),
            },
            work: Opaque::zeroed(),
            importer,
        };
        let this = Arc::new(this, gfp()?)?;
        // SAFETY: an `Arc` never moves its value, and nothing else sees this one yet.
        unsafe { bindings::gpudio_work_init(this.work.get(), Some(Self::release)) };
        Ok(this)
    }

    /// # Safety
    ///
    /// Only the shim may call this, for an attachment that [`Mapping::new`] made.
    unsafe extern "C" fn revoke(callback: *const bindings::gpudio_importer) {
        // SAFETY: this borrows the reference that the mapping keeps until it has detached.
        // Detaching takes the reservation lock, which our caller holds.
        let this = ManuallyDrop::new(unsafe { Arc::from_raw(callback.cast::<Self>()) });
        this.importer.revoke();
        let counted = Arc::clone(&this).into_raw();
        // SAFETY: the new reference keeps the work allocated. If the work was queued already, it
        // has a reference, and the new one is dropped.
        unsafe {
            if !work::queue(this.work.get()) {
                drop(Arc::from_raw(counted));
            }
        }
    }

    /// # Safety
    ///
    /// Only the workqueue may call this, for work that `revoke` queued.
    unsafe extern "C" fn release(work: *mut bindings::gpudio_work) {
        // SAFETY: the work item is a field of a notifier, and owns a reference to that notifier.
        let this = unsafe { Arc::<Self>::from_raw(work.byte_sub(offset_of!(Self, work)).cast()) };
        this.importer.release();
    }
}

/// Why an import failed.
pub(crate) enum ImportError {
    /// The module itself ran out of memory, or was interrupted.
    Own(Error),
    /// The exporter refused to attach, pin or map. The step is not recorded, since it would
    /// mislead: before Linux 6.15, an exporter that cannot move its memory maps it while attaching.
    Exporter(Error),
}

/// A dma-buf that is attached, pinned and mapped for DMA. Dropping it undoes all three.
///
/// # Invariants
///
/// `attachment` is attached to `buffer`, with the notifier as its private data. It is pinned if
/// `pinned`, and mapped by `table` unless that is null.
pub(crate) struct Mapping<I: Importer> {
    buffer: DmaBuf,
    attachment: *mut bindings::dma_buf_attachment,
    pinned: bool,
    table: *mut bindings::sg_table,
    _notifier: Arc<Notifier<I>>,
    _device: Arc<pci::Proxy>,
}

// SAFETY: any task may unmap and detach, and the table is only read.
unsafe impl<I: Importer> Send for Mapping<I> {}
// SAFETY: the reason given for `Send` holds for shared references too.
unsafe impl<I: Importer> Sync for Mapping<I> {}

impl<I: Importer> Mapping<I> {
    pub(crate) fn new(
        buffer: DmaBuf,
        device: Arc<pci::Proxy>,
        importer: Arc<I>,
    ) -> Result<Self, ImportError> {
        let notifier = Notifier::new(importer).map_err(ImportError::Own)?;
        let (raw, callback) = (buffer.0.as_ptr(), Arc::as_ptr(&notifier).cast());
        fault::step().map_err(ImportError::Exporter)?;
        // SAFETY: we keep the dma-buf, the device and the notifier until we have detached.
        let attachment = from_err_ptr(unsafe {
            bindings::gpudio_dma_buf_attach(raw, device.as_raw(), callback)
        });
        let mut this = Self {
            attachment: attachment.map_err(ImportError::Exporter)?,
            buffer,
            pinned: false,
            table: null_mut(),
            _notifier: notifier,
            _device: device,
        };
        let mapped: Result = this.buffer.locked(|| {
            fault::step()?;
            // SAFETY: the attachment is live, and we hold the reservation lock.
            to_result(unsafe { bindings::gpudio_dma_buf_pin(this.attachment) })?;
            this.pinned = true;
            fault::step()?;
            // SAFETY: the attachment is live, and we hold the reservation lock.
            let table = unsafe { bindings::gpudio_dma_buf_map(this.attachment) };
            this.table = from_err_ptr(table)?;
            Ok(())
        });
        mapped.map_err(ImportError::Exporter)?;
        // The exporter may still be moving or clearing the memory.
        // SAFETY: we hold the dma-buf.
        if unsafe { bindings::gpudio_dma_buf_wait(raw) } < 0 {
            return Err(ImportError::Own(EINTR));
        }
        Ok(this)
    }

    /// Returns the buffer's DMA addresses, in order.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        let mut count = 0;
        // SAFETY: `new` returns only with a table.
        let mut entry = unsafe { bindings::gpudio_sg_first(self.table, &mut count) };
        (0..count).map(move |_| {
            let (mut start, mut len) = (0, 0);
            // SAFETY: the table has `count` mapped entries, and lives as long as `self`.
            entry = unsafe { bindings::gpudio_sg_read(entry, &mut start, &mut len) };
            start..start.saturating_add(len.into())
        })
    }
}

impl<I: Importer> Drop for Mapping<I> {
    fn drop(&mut self) {
        // SAFETY: this undoes what the invariants say was done, under the reservation lock.
        self.buffer.locked(|| unsafe {
            if !self.table.is_null() {
                bindings::gpudio_dma_buf_unmap(self.attachment, self.table);
            }
            if self.pinned {
                bindings::gpudio_dma_buf_unpin(self.attachment);
            }
        });
        // SAFETY: the attachment is live, and no longer mapped or pinned.
        unsafe { bindings::gpudio_dma_buf_detach(self.buffer.0.as_ptr(), self.attachment) }
    }
}
