// SPDX-License-Identifier: GPL-2.0

//! Markers and cells for C's data.

use core::cell::UnsafeCell;
use core::marker::{PhantomData, PhantomPinned};
use core::mem::MaybeUninit;

/// A value that only C reads and writes, and that C may point to.
#[repr(transparent)]
pub struct Opaque<T>(UnsafeCell<MaybeUninit<T>>, PhantomPinned);

impl<T> Opaque<T> {
    /// Makes a value whose bytes are all zero.
    pub const fn zeroed() -> Self {
        Self(UnsafeCell::new(MaybeUninit::zeroed()), PhantomPinned)
    }

    /// Returns a pointer through which the value may be changed.
    pub const fn get(&self) -> *mut T {
        self.0.get().cast()
    }
}

/// A marker that makes the type which holds it neither `Send` nor `Sync`.
pub type NotThreadSafe = PhantomData<*mut ()>;

/// The value of the marker.
#[allow(non_upper_case_globals)]
pub const NotThreadSafe: NotThreadSafe = PhantomData;
