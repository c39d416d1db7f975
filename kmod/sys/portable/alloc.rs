// SPDX-License-Identifier: GPL-2.0

//! Allocation that can fail, and boxes.

use core::marker::{PhantomData, Unsize};
use core::mem::ManuallyDrop;
use core::ops::{BitOr, CoerceUnsized, Deref, DerefMut};
use core::pin::Pin;
use core::ptr::NonNull;

use crate::bindings;
use crate::error::{code::ENOMEM, Error, Result};

/// The error of an allocation that failed.
#[derive(Clone, Copy, Debug)]
pub struct AllocError;

impl From<AllocError> for Error {
    fn from(_: AllocError) -> Self {
        ENOMEM
    }
}

/// Stands for GFP flags, and holds none. Their bits differ between kernels, so `runtime.c` supplies
/// them: always `GFP_KERNEL_ACCOUNT | __GFP_NOWARN`.
#[derive(Clone, Copy)]
pub struct Flags(());

/// The allocation may sleep, and is charged to the caller's cgroup.
pub const GFP_KERNEL_ACCOUNT: Flags = Flags(());
/// The allocation logs nothing if it fails.
pub const __GFP_NOWARN: Flags = Flags(());

impl BitOr for Flags {
    type Output = Self;

    fn bitor(self, _: Self) -> Self {
        self
    }
}

/// Allocates uninitialised memory for `count` values. Release it with [`free`].
pub(crate) fn allocate<T>(count: usize) -> Result<NonNull<T>, AllocError> {
    const { assert!(align_of::<T>() <= 8) };
    let size = size_of::<T>().checked_mul(count).ok_or(AllocError)?;
    // The size is at least 1: for 0 the kernel returns `ZERO_SIZE_PTR`, which is not a real
    // allocation.
    // SAFETY: any task that may sleep may call the function, with any size.
    NonNull::new(unsafe { bindings::gpudio_alloc(size.max(1)) }.cast()).ok_or(AllocError)
}

/// # Safety
///
/// `memory` must come from [`allocate`], and must not be used again.
pub(crate) unsafe fn free<T: ?Sized>(memory: NonNull<T>) {
    // SAFETY: the caller meets this function's requirements.
    unsafe { bindings::gpudio_free(memory.as_ptr().cast()) }
}

/// An initialiser that builds a value in place, for a value that must never move.
///
/// # Safety
///
/// `init` must leave a valid `T` in its slot.
pub unsafe trait PinInit<T> {
    /// # Safety
    ///
    /// `slot` must be valid for writes, and the value must stay there until it is dropped.
    unsafe fn init(self, slot: *mut T);
}

/// A value on the heap.
///
/// # Invariants
///
/// The pointer comes from [`allocate`], and points to a valid value that the box owns.
pub struct KBox<T: ?Sized>(NonNull<T>, PhantomData<T>);

// SAFETY: the box owns its value, and any task may free the memory.
unsafe impl<T: ?Sized + Send> Send for KBox<T> {}
// SAFETY: a shared box gives only a shared value.
unsafe impl<T: ?Sized + Sync> Sync for KBox<T> {}

impl<T: ?Sized + Unsize<U>, U: ?Sized> CoerceUnsized<KBox<U>> for KBox<T> {}

impl<T> KBox<T> {
    /// Moves `value` to the heap.
    pub fn new(value: T, _: Flags) -> Result<Self, AllocError> {
        let memory = allocate::<T>(1)?;
        // SAFETY: the memory is new, and fits a `T`.
        unsafe { memory.write(value) };
        Ok(Self(memory, PhantomData))
    }

    /// Moves `value` to the heap, and pins it there.
    pub fn pin(value: T, flags: Flags) -> Result<Pin<Self>, AllocError> {
        // SAFETY: the value is never moved out of a pinned box, and is dropped where it is.
        Self::new(value, flags).map(|this| unsafe { Pin::new_unchecked(this) })
    }

    /// Makes a value in its place on the heap.
    pub fn pin_init(init: impl PinInit<T>, _: Flags) -> Result<Pin<Self>> {
        let memory = allocate::<T>(1)?;
        // SAFETY: the memory is new, `init` fills it, and the pinned box keeps the value there.
        unsafe {
            init.init(memory.as_ptr());
            Ok(Pin::new_unchecked(Self(memory, PhantomData)))
        }
    }

    /// Gives up the box, without dropping its value.
    pub fn into_raw(this: Self) -> *mut T {
        ManuallyDrop::new(this).0.as_ptr()
    }

    /// # Safety
    ///
    /// `raw` must come from [`into_raw`](Self::into_raw), and be taken back only once.
    pub unsafe fn from_raw(raw: *mut T) -> Self {
        // SAFETY: the caller meets this function's requirements.
        Self(unsafe { NonNull::new_unchecked(raw) }, PhantomData)
    }
}

impl<T: ?Sized> Deref for KBox<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the box owns a valid value.
        unsafe { self.0.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for KBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the box owns a valid value.
        unsafe { self.0.as_mut() }
    }
}

impl<T: ?Sized> Drop for KBox<T> {
    fn drop(&mut self) {
        // SAFETY: the box owns the value and its memory, and this is their last use.
        unsafe {
            self.0.drop_in_place();
            free(self.0);
        }
    }
}
