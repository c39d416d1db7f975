//! Thin wrappers for the system calls that `std` lacks.

pub(crate) mod cache;
pub(crate) mod cpu;
pub(crate) mod io;
pub(crate) mod map;

use std::ffi::{CStr, c_void};
use std::io::{Error, ErrorKind, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};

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
///
/// Not through `std`, which needs thread-local state that is gone when `atexit` handlers run.
pub(crate) fn spawn(name: &'static CStr, body: impl FnOnce() + Send + 'static) -> Result<()> {
    type Start = (&'static CStr, Box<dyn FnOnce() + Send>);

    extern "C" fn run(start: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` leaked this box for this thread, and the name is a C string.
        let body = unsafe {
            let (name, body) = *Box::from_raw(start.cast::<Start>());
            libc::prctl(libc::PR_SET_NAME, name.as_ptr());
            body
        };
        let _ = catch_unwind(AssertUnwindSafe(body));
        null_mut()
    }

    let start = Box::into_raw(Box::<Start>::new((name, Box::new(body))));
    // SAFETY: all-zero signal sets are valid, and the other pointers are to locals. The box goes to
    // the new thread, or back to us if there is none.
    unsafe {
        let (mut all, mut before, mut thread) = (std::mem::zeroed(), std::mem::zeroed(), 0);
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let status = libc::pthread_create(&mut thread, null(), run, start.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        if status != 0 {
            drop(Box::from_raw(start));
            return Err(Error::from_raw_os_error(status));
        }
        libc::pthread_detach(thread);
    }
    Ok(())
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
