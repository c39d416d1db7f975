// SPDX-License-Identifier: GPL-2.0

//! Imports a dma-buf: attached, pinned and mapped for as long as a [`Mapping`] lives.

use core::ops::Range;
use core::ptr::{null_mut, NonNull};

use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::{Arc, ArcBorrow};

use super::{bindings, fault, pci};

/// # Invariants
///
/// It owns a reference to the dma-buf.
pub(crate) struct DmaBuf(NonNull<bindings::dma_buf>);

impl DmaBuf {
    pub(crate) fn get(fd: i32) -> Result<Self> {
        // SAFETY: callable from any task, with any number.
        let raw = from_err_ptr(unsafe { bindings::dma_buf_get(fd) })?;
        NonNull::new(raw).map(Self).ok_or(EBADF)
    }

    pub(crate) fn size(&self) -> u64 {
        // SAFETY: we hold the dma-buf.
        unsafe { bindings::gpudio_dma_buf_size(self.0.as_ptr()) }
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.mode() & bindings::GPUDIO_FMODE_READ != 0
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.mode() & bindings::GPUDIO_FMODE_WRITE != 0
    }

    fn mode(&self) -> u32 {
        // SAFETY: we hold the dma-buf, and so its file.
        unsafe { bindings::gpudio_dma_buf_mode(self.0.as_ptr()) }
    }

    /// Runs `action` under the reservation lock.
    fn locked<T>(&self, action: impl FnOnce() -> T) -> T {
        // SAFETY: we hold the dma-buf.
        unsafe { bindings::gpudio_dma_buf_lock(self.0.as_ptr()) };
        let result = action();
        // SAFETY: it was locked above.
        unsafe { bindings::gpudio_dma_buf_unlock(self.0.as_ptr()) };
        result
    }
}

impl Drop for DmaBuf {
    fn drop(&mut self) {
        // SAFETY: we own a reference.
        unsafe { bindings::dma_buf_put(self.0.as_ptr()) }
    }
}

/// Who is told when the exporter wants its memory back.
pub(crate) trait Importer: Send + Sync + Sized + 'static {
    /// Runs under the reservation lock, so it must not drop the [`Mapping`] itself.
    fn revoke(this: ArcBorrow<'_, Self>);
}

/// The step at which an import failed.
pub(crate) enum ImportError {
    Attach(Error),
    Map(Error),
}

/// # Invariants
///
/// `attachment` is attached to `buffer`, with `importer` as its private data. It is pinned if
/// `pinned`, and mapped by `table` unless that is null.
pub(crate) struct Mapping<I: Importer> {
    buffer: DmaBuf,
    attachment: *mut bindings::dma_buf_attachment,
    pinned: bool,
    table: *mut bindings::sg_table,
    _importer: Arc<I>,
    _device: Arc<pci::Device>,
}

// SAFETY: any task may unmap and detach, and the table is only read.
unsafe impl<I: Importer> Send for Mapping<I> {}
// SAFETY: as for `Send`.
unsafe impl<I: Importer> Sync for Mapping<I> {}

impl<I: Importer> Mapping<I> {
    const OPERATIONS: &'static bindings::dma_buf_attach_ops = &bindings::dma_buf_attach_ops {
        allow_peer2peer: true,
        invalidate_mappings: Some(Self::invalidate),
    };

    /// Imports for a PCI device, since NVIDIA's exporter takes every importer for one.
    pub(crate) fn new(
        buffer: DmaBuf,
        device: Arc<pci::Device>,
        importer: Arc<I>,
    ) -> Result<Self, ImportError> {
        fault::step().map_err(ImportError::Attach)?;
        let (raw, data) = (buffer.0.as_ptr(), Arc::as_ptr(&importer).cast_mut().cast());
        // SAFETY: we keep the dma-buf, the device and the importer until we have detached.
        let attachment = from_err_ptr(unsafe {
            bindings::dma_buf_dynamic_attach(raw, device.as_device(), Self::OPERATIONS, data)
        });
        let mut this = Self {
            attachment: attachment.map_err(ImportError::Attach)?,
            buffer,
            pinned: false,
            table: null_mut(),
            _importer: importer,
            _device: device,
        };
        let mapped: Result = this.buffer.locked(|| {
            fault::step()?;
            // SAFETY: it is attached, and we hold the reservation lock.
            to_result(unsafe { bindings::dma_buf_pin(this.attachment) })?;
            this.pinned = true;
            fault::step()?;
            // SAFETY: as above.
            let table = unsafe { bindings::gpudio_dma_buf_map(this.attachment) };
            this.table = from_err_ptr(table)?;
            Ok(())
        });
        mapped.map_err(ImportError::Map)?;
        // The exporter may still be moving or clearing the memory.
        // SAFETY: we hold the dma-buf.
        if unsafe { bindings::gpudio_dma_buf_wait(raw) } < 0 {
            return Err(ImportError::Map(EINTR));
        }
        Ok(this)
    }

    /// The buffer's DMA addresses, in order.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        // SAFETY: `new` returns only with a table.
        let (mut entry, count) = unsafe { ((*self.table).sgl, (*self.table).nents) };
        // SAFETY: the table has `count` mapped entries, and lives as long as `self`.
        (0..count).map(move |_| unsafe {
            let start = bindings::gpudio_sg_dma_address(entry);
            let len = bindings::gpudio_sg_dma_len(entry);
            entry = bindings::gpudio_sg_next(entry);
            start..start.saturating_add(len.into())
        })
    }

    /// # Safety
    ///
    /// Only the dma-buf core may call it, for an attachment that `new` made.
    unsafe extern "C" fn invalidate(attachment: *mut bindings::dma_buf_attachment) {
        // SAFETY: the data is the `Arc` that the mapping keeps until it has detached, which takes
        // the reservation lock that our caller holds.
        I::revoke(unsafe { ArcBorrow::from_raw((*attachment).importer_priv.cast::<I>()) });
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
                bindings::dma_buf_unpin(self.attachment);
            }
        });
        // SAFETY: it is attached, and no longer mapped or pinned.
        unsafe { bindings::dma_buf_detach(self.buffer.0.as_ptr(), self.attachment) }
    }
}
