// SPDX-License-Identifier: GPL-2.0

//! Copies the ABI's structures, which may grow, from and to user memory.

use kernel::error::to_result;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

use super::bindings;

/// A structure that may cross to or from user memory.
///
/// # Safety
///
/// The type must have no padding, and every bit pattern must be a valid value of it.
pub(crate) unsafe trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: every bit pattern is a value.
        unsafe { core::mem::zeroed() }
    }
}

macro_rules! plain {
    ($($name:ty = $field_bytes:literal,)*) => {$(
        // SAFETY: the type holds only integers, and the assertion shows that it has no padding.
        unsafe impl Plain for $name {}
        const _: () = assert!(size_of::<$name>() == $field_bytes);
    )*};
}

plain! {
    u32 = 4,
    bindings::fiemap_extent = 56,
    bindings::gpudio_completion = 32,
    bindings::gpudio_deregister = 16,
    bindings::gpudio_device = 64,
    bindings::gpudio_info = 40,
    bindings::gpudio_query = 72,
    bindings::gpudio_reap = 40,
    bindings::gpudio_register = 48,
    bindings::gpudio_request = 48,
    bindings::gpudio_submit = 40,
    bindings::gpudio_transfer = 96,
}

/// An array in user memory, whose elements may be larger than `T`.
pub(crate) struct UserArray<T> {
    address: u64,
    stride: usize,
    _element: core::marker::PhantomData<T>,
}

impl<T: Plain> UserArray<T> {
    pub(crate) fn new(address: u64, stride: u32) -> Result<Self> {
        match stride as usize {
            stride if stride < size_of::<T>() => Err(EINVAL),
            stride if stride > PAGE_SIZE => Err(E2BIG),
            stride => Ok(Self {
                address,
                stride,
                _element: core::marker::PhantomData,
            }),
        }
    }

    /// Makes the array for an ioctl's argument: one element, whose first field is its own size.
    pub(crate) fn argument(address: u64) -> Result<Self> {
        Self::new(address, UserArray::<u32>::new(address, 4)?.read(0)?)
    }

    /// Copies an element in. Fails with `E2BIG` if the element is larger than `T` and the surplus
    /// is not zero.
    pub(crate) fn read(&self, index: u32) -> Result<T> {
        let mut value = T::zeroed();
        let (to, from) = ((&raw mut value).cast(), self.element(index));
        // SAFETY: `value` has the stated size and takes any bytes; the callee checks `from`.
        to_result(unsafe {
            bindings::gpudio_copy_struct_from_user(to, size_of::<T>(), from, self.stride)
        })?;
        Ok(value)
    }

    /// Copies an element out. If the element is larger than `T`, the surplus is zeroed.
    pub(crate) fn write(&self, index: u32, value: &T) -> Result {
        let (to, from) = (self.element(index), core::ptr::from_ref(value).cast());
        // SAFETY: `value` has the stated size and no padding; the callee checks `to`.
        to_result(unsafe {
            bindings::gpudio_copy_struct_to_user(to, self.stride, from, size_of::<T>())
        })
    }

    fn element(&self, index: u32) -> u64 {
        let offset = u64::from(index) * self.stride as u64;
        self.address.saturating_add(offset)
    }
}
