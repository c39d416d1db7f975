// SPDX-License-Identifier: GPL-2.0

//! Shared ownership.

use core::marker::PhantomData;
use core::mem::{offset_of, ManuallyDrop};
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{fence, AtomicU64};

use crate::alloc::{AllocError, Flags, KBox};

struct Counted<T> {
    /// The reference count. It cannot overflow: that would take centuries of cloning.
    owners: AtomicU64,
    value: T,
}

/// A reference-counted value on the heap. It never moves, and the task that drops the last
/// reference drops it.
///
/// # Invariants
///
/// The pointer comes from `KBox::into_raw`, and `owners` counts this `Arc`.
pub struct Arc<T>(NonNull<Counted<T>>, PhantomData<Counted<T>>);

// SAFETY: other tasks may use the value through their clones, and any of them may drop it.
unsafe impl<T: Send + Sync> Send for Arc<T> {}
// SAFETY: a shared `Arc` can be cloned, so this is as for `Send`.
unsafe impl<T: Send + Sync> Sync for Arc<T> {}

impl<T> Arc<T> {
    /// Moves `value` to the heap.
    pub fn new(value: T, flags: Flags) -> Result<Self, AllocError> {
        let owners = AtomicU64::new(1);
        let raw = KBox::into_raw(KBox::new(Counted { owners, value }, flags)?);
        Ok(Self(NonNull::new(raw).ok_or(AllocError)?, PhantomData))
    }

    /// Returns the value's address.
    pub fn as_ptr(this: &Self) -> *const T {
        // SAFETY: our reference keeps the allocation alive.
        unsafe { &raw const (*this.0.as_ptr()).value }
    }

    /// Returns the value's address, which takes over this reference.
    pub fn into_raw(self) -> *const T {
        Self::as_ptr(&ManuallyDrop::new(self))
    }

    /// # Safety
    ///
    /// `value` must be the address of an `Arc`'s value, with a count that the result may own.
    pub unsafe fn from_raw(value: *const T) -> Self {
        // SAFETY: by this function's requirements, the value lies within a `Counted`.
        let counted = unsafe {
            let start = value.byte_sub(offset_of!(Counted<T>, value));
            NonNull::new_unchecked(start.cast_mut().cast())
        };
        Self(counted, PhantomData)
    }

    fn owners(&self) -> &AtomicU64 {
        // SAFETY: our reference keeps the allocation alive.
        unsafe { &(*self.0.as_ptr()).owners }
    }
}

impl<T> Deref for Arc<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: our reference keeps the value alive.
        unsafe { &*Self::as_ptr(self) }
    }
}

impl<T> Clone for Arc<T> {
    fn clone(&self) -> Self {
        self.owners().fetch_add(1, Relaxed);
        Self(self.0, PhantomData)
    }
}

impl<T> Drop for Arc<T> {
    fn drop(&mut self) {
        // Each owner's uses of the value must come before the last owner drops it.
        if self.owners().fetch_sub(1, Release) == 1 {
            fence(Acquire);
            // SAFETY: there is no other owner.
            drop(unsafe { KBox::from_raw(self.0.as_ptr()) });
        }
    }
}
