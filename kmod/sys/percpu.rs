// SPDX-License-Identifier: GPL-2.0

//! Counters that each CPU adds to on its own.

use kernel::prelude::*;

use super::{bindings, fault};

/// An array of `N` per-CPU counters, which wrap around. A sum takes no lock, so it may miss
/// additions that race with it.
///
/// # Invariants
///
/// The pointer is a per-CPU allocation of `N` numbers that this value owns.
pub(crate) struct Counters<const N: usize>(*mut bindings::gpudio_counters);

// SAFETY: per-CPU memory may be added to, read and freed from any task.
unsafe impl<const N: usize> Send for Counters<N> {}
// SAFETY: the reason given for `Send` holds for shared references too.
unsafe impl<const N: usize> Sync for Counters<N> {}

impl<const N: usize> Counters<N> {
    pub(crate) fn new() -> Result<Self> {
        fault::step()?;
        // SAFETY: any task that may sleep may call the function.
        let base = unsafe { bindings::gpudio_counters_alloc(N) };
        if base.is_null() {
            return Err(ENOMEM);
        }
        Ok(Self(base))
    }

    pub(crate) fn add(&self, index: usize, value: u64) {
        if index < N {
            // SAFETY: the index is within the allocation.
            unsafe { bindings::gpudio_counters_add(self.0, index, value) }
        }
    }

    pub(crate) fn sum(&self, index: usize) -> u64 {
        if index >= N {
            return 0;
        }
        // SAFETY: the index is within the allocation.
        unsafe { bindings::gpudio_counters_sum(self.0, index) }
    }
}

impl<const N: usize> Drop for Counters<N> {
    fn drop(&mut self) {
        // SAFETY: we own the allocation.
        unsafe { bindings::gpudio_counters_free(self.0) }
    }
}
