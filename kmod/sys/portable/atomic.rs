// SPDX-License-Identifier: GPL-2.0

//! Atomic integers. On x86-64, `core`'s operations are the same instructions as the kernel's.

use core::cell::UnsafeCell;
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

pub use core::sync::atomic::Ordering::{self, Relaxed, SeqCst as Full};

/// An integer that has atomic operations.
pub trait Integer: Copy + Send + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

/// An integer that is only ever accessed atomically.
#[repr(transparent)]
pub struct Atomic<T: Integer>(UnsafeCell<T>);

// SAFETY: every access through a shared reference is atomic.
unsafe impl<T: Integer> Sync for Atomic<T> {}

impl<T: Integer> Atomic<T> {
    /// Makes an atomic integer that holds `value`.
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }
}

macro_rules! operations {
    ($($integer:ty: $atomic:ty),*) => {$(
        impl sealed::Sealed for $integer {}
        impl Integer for $integer {}

        impl Atomic<$integer> {
            fn cell(&self) -> &$atomic {
                const { assert!(align_of::<$integer>() == align_of::<$atomic>()) };
                // SAFETY: the integer is aligned, outlives the result, and has no other access.
                unsafe { <$atomic>::from_ptr(self.0.get()) }
            }

            /// Returns the value.
            pub fn load(&self, order: Ordering) -> $integer {
                self.cell().load(order)
            }

            /// Replaces the value.
            pub fn store(&self, value: $integer, order: Ordering) {
                self.cell().store(value, order);
            }

            /// Adds, and wraps around.
            pub fn add(&self, value: $integer, order: Ordering) {
                self.fetch_add(value, order);
            }

            /// Adds, wraps around, and returns the old value.
            pub fn fetch_add(&self, value: $integer, order: Ordering) -> $integer {
                self.cell().fetch_add(value, order)
            }

            /// Subtracts, wraps around, and returns the old value.
            pub fn fetch_sub(&self, value: $integer, order: Ordering) -> $integer {
                self.cell().fetch_sub(value, order)
            }

            /// Replaces the value if it is `old`. Either way, returns the value that it found.
            pub fn cmpxchg(
                &self,
                old: $integer,
                new: $integer,
                order: Ordering,
            ) -> Result<$integer, $integer> {
                self.cell().compare_exchange(old, new, order, Relaxed)
            }
        }
    )*};
}

operations!(u32: AtomicU32, u64: AtomicU64, usize: AtomicUsize);
