//! The exported functions. Handles and device pointers are 64-bit numbers here.
//!
//! As in NVIDIA's driver, a name without its `_v2` is another, older function; those are left out.
//! Functions that take raw pointers trust them as far as the driver's documentation says.

mod context;
mod control;
mod copy;
mod device;
mod event;
mod host;
mod kernel;
mod lookup;
mod memory;
mod pointer;
mod stream;
mod virtual_memory;

use std::mem::MaybeUninit;

use crate::status::*;
pub use lookup::exists;

/// A result parameter, which may be null.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Stores what `make` gives, and does not run it if there is nowhere to store it.
fn put<T>(out: Out<T>, make: impl FnOnce() -> Result<T>) -> Result {
    out.ok_or(INVALID_VALUE)?.write(make()?);
    Ok(())
}

fn put_optional<T>(out: Out<T>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}

/// # Safety
/// `first` is null, or points to `count` items that outlive the result.
unsafe fn items<'a, T>(first: *const T, count: usize) -> Result<&'a [T]> {
    require(!first.is_null() && count > 0, INVALID_VALUE)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}
