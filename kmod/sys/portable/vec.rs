// SPDX-License-Identifier: GPL-2.0

//! A vector whose growth can fail.

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use core::slice;

use crate::alloc::{allocate, free, AllocError, Flags};
use crate::error::{code::EINVAL, Error, Result};

/// A growable array on the heap.
///
/// # Invariants
///
/// Unless `capacity` is 0, `start` comes from [`allocate`] with that count. `len` is at most
/// `capacity`, and the first `len` values are valid and owned.
pub struct KVec<T> {
    start: NonNull<T>,
    len: usize,
    capacity: usize,
    _owned: PhantomData<T>,
}

// SAFETY: the vector owns its values, and any task may free the memory.
unsafe impl<T: Send> Send for KVec<T> {}
// SAFETY: a shared vector gives only shared values.
unsafe impl<T: Sync> Sync for KVec<T> {}

/// The error of a push to a full vector. It gives the value back.
pub struct PushError<T>(pub T);

impl<T> From<PushError<T>> for Error {
    fn from(_: PushError<T>) -> Self {
        EINVAL
    }
}

impl<T> KVec<T> {
    /// Makes an empty vector, without allocating.
    pub const fn new() -> Self {
        Self {
            start: NonNull::dangling(),
            len: 0,
            capacity: 0,
            _owned: PhantomData,
        }
    }

    /// Makes an empty vector with room for `capacity` values.
    pub fn with_capacity(capacity: usize, flags: Flags) -> Result<Self, AllocError> {
        let mut this = Self::new();
        this.reserve(capacity, flags)?;
        Ok(this)
    }

    /// Makes room for `more` values beyond those that it has. On failure nothing changes.
    pub fn reserve(&mut self, more: usize, _: Flags) -> Result<(), AllocError> {
        let wanted = self.len.checked_add(more).ok_or(AllocError)?;
        if wanted <= self.capacity {
            return Ok(());
        }
        let capacity = wanted.max(self.capacity.saturating_mul(2));
        let start = allocate(capacity)?;
        // SAFETY: the new memory has room for the values, and their old place is not used again.
        unsafe {
            start.copy_from_nonoverlapping(self.start, self.len);
            self.free_memory();
        }
        (self.start, self.capacity) = (start, capacity);
        Ok(())
    }

    /// Appends, and grows if need be.
    pub fn push(&mut self, value: T, flags: Flags) -> Result<(), AllocError> {
        self.reserve(1, flags)?;
        self.push_within_capacity(value).map_err(|_| AllocError)
    }

    /// Appends if there is room.
    pub fn push_within_capacity(&mut self, value: T) -> Result<(), PushError<T>> {
        if self.len == self.capacity {
            return Err(PushError(value));
        }
        // SAFETY: the slot is within the capacity, and holds no value.
        unsafe { self.start.add(self.len).write(value) };
        self.len += 1;
        Ok(())
    }

    /// Takes the last value.
    pub fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: the slot holds a value, which the vector no longer counts.
        Some(unsafe { self.start.add(self.len).read() })
    }

    /// Takes one value, and keeps the order of the rest.
    pub fn remove(&mut self, index: usize) -> Result<T> {
        let from_index = self.get_mut(index..).filter(|rest| !rest.is_empty());
        from_index.ok_or(EINVAL)?.rotate_left(1);
        self.pop().ok_or(EINVAL)
    }

    /// Drops the values that `keep` rejects, and keeps the order of the rest.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        let mut kept = 0;
        for index in 0..self.len {
            if keep(&mut self[index]) {
                self.swap(kept, index);
                kept += 1;
            }
        }
        self.truncate(kept);
    }

    /// Drops all values, and keeps the capacity.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    fn truncate(&mut self, len: usize) {
        let dropped = core::ptr::from_mut(&mut self[len..]);
        self.len = len;
        // SAFETY: these values are valid, and the vector no longer counts them.
        unsafe { dropped.drop_in_place() }
    }

    /// # Safety
    ///
    /// `start` must not be used again.
    unsafe fn free_memory(&mut self) {
        if self.capacity != 0 {
            // SAFETY: by the invariant `start` comes from `allocate`, and the caller will not use
            // it again.
            unsafe { free(self.start) }
        }
    }
}

impl<T> Default for KVec<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Deref for KVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` values are valid.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for KVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` values are valid, and owned.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T> Drop for KVec<T> {
    fn drop(&mut self) {
        self.clear();
        // SAFETY: this is the vector's last use.
        unsafe { self.free_memory() }
    }
}

impl<'a, T> IntoIterator for &'a KVec<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
