//! Null checks for the pointers that callers pass.

use std::ffi::{CStr, c_char};

use crate::status::{Code, Result};

/// A parameter that the caller promises is null or has room for a `T`.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Fails for null, so that a call can refuse before it has any effect.
    pub fn check(&self) -> Result<()> {
        Code::InvalidValue.unless(!self.0.is_null())
    }

    pub fn set(&self, value: T) -> Result<()> {
        self.check()?;
        // SAFETY: it is not null, and the caller promised room for a `T`.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

/// The elements of a C array, which may be null if it is empty.
///
/// # Safety
/// `start` is null or points to `len` elements that stay unchanged for `'a`.
pub unsafe fn slice<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    Code::InvalidValue.unless(!start.is_null() && start.is_aligned())?;
    // SAFETY: it is aligned and not null; the rest is the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// Copies `values` to the start of a C array.
///
/// # Safety
/// `start` is null or has room for `values`.
pub unsafe fn fill<T: Copy>(start: *mut T, values: &[T]) -> Result<()> {
    Code::InvalidValue.unless(!start.is_null())?;
    // SAFETY: it is not null and has room; bytes need no alignment.
    unsafe {
        std::ptr::copy(
            values.as_ptr().cast::<u8>(),
            start.cast(),
            size_of_val(values),
        )
    };
    Ok(())
}

/// # Safety
/// `text` is null or a C string that stays unchanged for `'a`.
pub unsafe fn string<'a>(text: *const c_char) -> Result<&'a CStr> {
    Code::InvalidValue.unless(!text.is_null())?;
    // SAFETY: it is not null; the rest is the caller's promise.
    Ok(unsafe { CStr::from_ptr(text) })
}
