// SPDX-License-Identifier: GPL-2.0

//! The module's work queue. Its end is what makes unloading safe.

use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use kernel::prelude::*;
use kernel::workqueue::Queue;

use super::bindings;

static QUEUE: AtomicPtr<bindings::workqueue_struct> = AtomicPtr::new(null_mut());

/// Keeps the queue in being. The [`Node`](super::node::Node) owns the only one, and all work comes
/// from its open files, so nothing asks for the queue before or after.
pub(super) struct Owner(());

impl Owner {
    pub(super) fn new() -> Result<Self> {
        // SAFETY: callable from any task that may sleep.
        let queue = unsafe { bindings::gpudio_workqueue_alloc() };
        if queue.is_null() {
            return Err(ENOMEM);
        }
        QUEUE.store(queue, Relaxed);
        Ok(Self(()))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: every file is closed, and closing waits for each request and detaches each
        // dma-buf, so no more work is queued. The first call waits for tasks that were preempted
        // in the last instructions of a completion callback, and the second for running work.
        unsafe {
            bindings::gpudio_synchronize_tasks();
            bindings::destroy_workqueue(as_raw());
        }
    }
}

pub(crate) fn queue() -> &'static Queue {
    // SAFETY: the `Owner` outlives every caller.
    unsafe { Queue::from_raw(as_raw()) }
}

pub(super) fn as_raw() -> *mut bindings::workqueue_struct {
    QUEUE.load(Relaxed)
}
