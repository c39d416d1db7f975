// SPDX-License-Identifier: GPL-2.0

//! A client's queue of completions. Room is set aside at submission, so none can be lost.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;

use crate::account::Charge;
use crate::outcome::Outcome;
use crate::sys::fault::gfp;
use crate::sys::wait::{try_mutex, Mutex, WaitQueue};
use crate::sys::{task, uapi};

struct Finished {
    completion: uapi::gpudio_completion,
    _charge: Charge,
}

struct Queue {
    /// Oldest first, with spare capacity for all `reserved`.
    finished: KVVec<Finished>,
    reserved: usize,
}

pub(crate) struct Completions {
    queue: Mutex<Queue>,
    /// The length of `finished`, for those who cannot take the lock.
    ready: Atomic<usize>,
    pub(crate) waiters: WaitQueue,
}

impl Completions {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = Self {
            queue: try_mutex!(Queue {
                finished: KVVec::new(),
                reserved: 0
            }),
            ready: Atomic::new(0),
            waiters: WaitQueue::new()?,
        };
        Ok(Arc::new(this, gfp()?)?)
    }

    pub(crate) fn ready(&self) -> usize {
        self.ready.load(Relaxed)
    }

    /// Sets room aside. The charge is held until the completion is taken.
    pub(crate) fn reserve(this: &Arc<Self>, cookie: u64, charge: Charge) -> Result<Slot> {
        let mut queue = this.queue.lock();
        let reserved = queue.reserved + 1;
        queue.finished.reserve(reserved, gfp()?)?;
        queue.reserved = reserved;
        Ok(Slot {
            completions: this.clone(),
            cookie,
            charge,
        })
    }

    /// Hands up to `max` to `deliver`, once there are `min` or the time is up, and returns how
    /// many it accepted. The rest go back in the queue.
    pub(crate) fn take(
        &self,
        min: usize,
        max: usize,
        timeout_ns: u64,
        mut deliver: impl FnMut(u32, &uapi::gpudio_completion) -> Result,
    ) -> Result<u32> {
        let started = task::now();
        let mut queue = self.queue.lock();
        while queue.finished.len() < min {
            let left = timeout_ns.saturating_sub(task::now().saturating_sub(started));
            if left == 0 {
                break;
            }
            drop(queue);
            self.waiters.wait_until(left, || self.ready() >= min)?;
            queue = self.queue.lock();
        }
        let count = max.min(queue.finished.len());
        let mut taken = KVVec::with_capacity(count, gfp()?)?;
        // `taken` gets the oldest last, where it is popped first.
        queue.finished.rotate_left(count);
        for finished in core::iter::from_fn(|| queue.finished.pop()).take(count) {
            let _ = taken.push_within_capacity(finished);
        }
        queue.reserved += count;
        self.ready.store(queue.finished.len(), Relaxed);
        // Delivery touches user memory, which may take any time.
        drop(queue);

        let (mut delivered, mut result) = (0, Ok(()));
        while let Some(finished) = taken.pop() {
            result = result.and_then(|()| deliver(delivered, &finished.completion));
            match result {
                Ok(()) => delivered += 1,
                Err(_) => self.push(finished),
            }
        }
        self.queue.lock().reserved -= delivered as usize;
        if delivered == 0 {
            result?;
        }
        Ok(delivered)
    }

    /// Uses up one promise.
    fn push(&self, finished: Finished) {
        let mut queue = self.queue.lock();
        queue.reserved -= 1;
        // It cannot fail: the room was reserved.
        let _ = queue.finished.push_within_capacity(finished);
        self.ready.store(queue.finished.len(), Relaxed);
        drop(queue);
        self.waiters.wake_all();
    }
}

/// The room for one completion.
#[must_use]
pub(crate) struct Slot {
    completions: Arc<Completions>,
    cookie: u64,
    charge: Charge,
}

impl Slot {
    pub(crate) fn fill(self, outcome: Outcome) {
        self.completions.push(Finished {
            completion: outcome.encode(self.cookie),
            _charge: self.charge,
        });
    }
}
