// SPDX-License-Identifier: GPL-2.0

//! Errnos.

use core::ops::Range;

use crate::ffi::c_int;

const ERRNOS: Range<isize> = -4095..0;

/// A negative errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(i16);

/// A result whose error is an errno, unless another type is named.
pub type Result<T = (), E = Error> = core::result::Result<T, E>;

/// The errnos that the module names.
pub mod code {
    use super::Error;
    use crate::bindings;

    macro_rules! codes {
        ($($name:ident $(= $private:ident)?),*) => {$(
            #[allow(missing_docs)]
            pub const $name: Error = Error(-(codes!(@number $name $($private)?) as i16));
        )*};
        (@number $name:ident) => { bindings::$name };
        (@number $name:ident $private:ident) => { bindings::$private };
    }

    codes! {
        E2BIG, EACCES, EBADF, EBUSY, EFBIG, EINTR, EINVAL, EIO, ENODEV, ENOENT, ENOMEM, ENOSPC,
        ENOTTY, EPERM, ERANGE,
        ENOTSUPP = GPUDIO_ENOTSUPP,
        ERESTARTSYS = GPUDIO_ERESTARTSYS,
        ERESTARTNOINTR = GPUDIO_ERESTARTNOINTR,
        ERESTARTNOHAND = GPUDIO_ERESTARTNOHAND
    }
}

impl Error {
    /// Takes a negative errno. Any other number becomes `EINVAL`.
    pub fn from_errno(errno: c_int) -> Self {
        if ERRNOS.contains(&(errno as isize)) {
            Self(errno as i16)
        } else {
            code::EINVAL
        }
    }

    /// The negative errno.
    pub fn to_errno(self) -> c_int {
        self.0.into()
    }
}

/// Decodes the result of a C function that fails with a negative errno.
pub fn to_result(status: c_int) -> Result {
    if status < 0 {
        return Err(Error::from_errno(status));
    }
    Ok(())
}

/// Decodes the result of a C function that fails with an `ERR_PTR`.
pub fn from_err_ptr<T>(pointer: *mut T) -> Result<*mut T> {
    if ERRNOS.contains(&(pointer as isize)) {
        return Err(Error(pointer as i16));
    }
    Ok(pointer)
}

/// Encodes the result of `run` for C.
pub fn from_result<T: From<i16>>(run: impl FnOnce() -> Result<T>) -> T {
    run().unwrap_or_else(|error| error.0.into())
}
