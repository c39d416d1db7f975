// SPDX-License-Identifier: GPL-2.0

//! A wait queue for `poll` and for waits with a precise time limit.

use kernel::prelude::*;
use kernel::types::Opaque;

use super::bindings;

#[pin_data]
pub(crate) struct WaitQueue {
    #[pin]
    head: Opaque<bindings::wait_queue_head>,
}

// SAFETY: a wait queue has its own lock, and belongs to no task.
unsafe impl Send for WaitQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for WaitQueue {}

impl WaitQueue {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: the slot is valid for writes, and pinned.
            head <- Opaque::ffi_init(|slot| unsafe { bindings::gpudio_wait_init(slot) }),
        })
    }

    /// Call it after changing what the waiters test; it has the barrier.
    pub(crate) fn wake_all(&self) {
        // SAFETY: the queue is initialised.
        unsafe { bindings::gpudio_wake_all(self.head.get()) }
    }

    /// Waits until `ready`, which must not sleep, or until the time is up. `EINTR` at a signal.
    pub(crate) fn wait_until<F: Fn() -> bool>(&self, timeout_ns: u64, ready: F) -> Result {
        /// # Safety
        ///
        /// `ready` must point to a live `F`.
        unsafe extern "C" fn test<F: Fn() -> bool>(ready: *const c_void) -> bool {
            // SAFETY: the caller's promise.
            unsafe { (*ready.cast::<F>())() }
        }
        let timeout = i64::try_from(timeout_ns).unwrap_or(i64::MAX);
        let data = (&raw const ready).cast();
        // SAFETY: the queue is initialised, and `ready` outlives the call.
        let status =
            unsafe { bindings::gpudio_wait_until(self.head.get(), Some(test::<F>), data, timeout) };
        if status == ERESTARTSYS.to_errno() {
            return Err(EINTR);
        }
        Ok(())
    }

    pub(super) fn as_raw(&self) -> *mut bindings::wait_queue_head {
        self.head.get()
    }
}
