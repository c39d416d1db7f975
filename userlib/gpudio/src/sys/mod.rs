//! Thin wrappers for the system calls that `std` lacks.

pub(crate) mod cpu;
pub(crate) mod io;
pub(crate) mod map;

use std::io::{Error, ErrorKind, Result};

pub(crate) fn page_size() -> u64 {
    // SAFETY: no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// Runs a call that returns -1 on failure, again if a signal interrupts it.
pub(crate) fn retry<T: TryInto<usize>>(mut call: impl FnMut() -> T) -> Result<usize> {
    loop {
        match call().try_into().map_err(|_| Error::last_os_error()) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            other => return other,
        }
    }
}

/// Starts a detached thread that takes none of the process's signals.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    // SAFETY: an all-zero signal set is valid, and the pointers are to locals.
    let before = unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let spawned = std::thread::Builder::new().name(name.into()).spawn(body);
    // SAFETY: the pointer is to a local.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    spawned.map(drop)
}

/// Whether a write up to `size` stays within the limit past which the kernel sends `SIGXFSZ`.
pub(crate) fn may_grow_files_to(size: u64) -> bool {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the pointer is to a local.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    size <= limit.rlim_cur
}
