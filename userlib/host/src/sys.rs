//! The two libc calls that neither `std` nor `rustix` offers in a safe form.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::IntoRawFd;

/// Whether the program has more privilege than its caller, as a set-uid program does.
pub fn is_secure_execution() -> bool {
    // SAFETY: `getauxval` has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// Closes a file and returns the error of `close`, which dropping a `File` would hide.
pub(crate) fn close(file: File) -> io::Result<()> {
    // SAFETY: this function owns the descriptor, and does not use it again.
    if unsafe { libc::close(file.into_raw_fd()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
