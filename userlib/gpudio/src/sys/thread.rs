//! The library's own threads, and whether the program has any left.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CStr, OsString, c_void};
use std::fs;
use std::io::{Error, ErrorKind, Result};
use std::ptr::{null, null_mut};

use super::proc_field;
use super::sync::catch_panic;

/// What a thread of ours is for. Its name in `ps` says so.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Worker,
    PrivateTable,
    Watchdog,
}

impl Role {
    const ALL: [Role; 3] = [Role::Worker, Role::PrivateTable, Role::Watchdog];

    fn name(self) -> &'static CStr {
        match self {
            Role::Worker => c"gpudio-io",
            Role::PrivateTable => c"gpudio-file",
            Role::Watchdog => c"gpudio-watchdog",
        }
    }
}

/// The signals that a thread's own faults raise. If they were blocked, they would kill the process
/// without a call of the program's crash reporter or seccomp handler.
const FAULTS: [i32; 6] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGSYS,
    libc::SIGTRAP,
];

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

/// Whether the calling thread is one of ours, and not the program's.
pub(crate) fn is_ours() -> bool {
    IS_OURS.get()
}

/// Starts a detached thread that takes none of the process's signals.
///
/// `std::thread` will not do: it needs thread-local state that is gone when `atexit` handlers run.
pub(super) fn spawn(role: Role, body: impl FnOnce() + Send + 'static) -> Result<()> {
    type Start = (Role, Box<dyn FnOnce() + Send>);

    extern "C" fn run(start: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` leaked this box for this thread, and the name is a C string.
        let body = unsafe {
            let (role, body) = *Box::from_raw(start.cast::<Start>());
            libc::prctl(libc::PR_SET_NAME, role.name().as_ptr());
            body
        };
        IS_OURS.set(true);
        catch_panic(body);
        null_mut()
    }

    let start = Box::into_raw(Box::<Start>::new((role, Box::new(body))));
    // SAFETY: all-zero signal sets are valid, and the other pointers are to locals. The box goes to
    // the new thread, or back to us if there is none.
    unsafe {
        let (mut blocked, mut before, mut thread) = (std::mem::zeroed(), std::mem::zeroed(), 0);
        libc::sigfillset(&mut blocked);
        for signal in FAULTS {
            libc::sigdelset(&mut blocked, signal);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, &mut before);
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

/// The main thread's status, which also counts the process's threads.
const STATUS: &str = "/proc/self/status";

/// Whether `main` has left by `pthread_exit`, and all of the program's other threads have ended.
pub(super) fn only_ours_remain() -> bool {
    // This link vanishes with the main thread, and reading it takes none of the program's descriptors.
    if !fs::read_link("/proc/self/cwd").is_err_and(|error| error.kind() == ErrorKind::NotFound)
        || !proc_field(STATUS, "State:").is_some_and(|state| state.starts_with('Z'))
    {
        return false;
    }
    // A listing can miss threads that come and go, so ours are compared with the kernel's count.
    let (before, count, after) = (our_threads(), thread_count(), our_threads());
    // The main thread stays in that count as a zombie.
    count == Some(before.intersection(&after).count() + 1)
}

/// The ids of our threads, and of the kernel's workers for io_uring, which keep no process alive.
fn our_threads() -> BTreeSet<OsString> {
    let is_ours = |name: &[u8]| {
        name.starts_with(b"iou-") || (Role::ALL.iter()).any(|role| role.name().to_bytes() == name)
    };
    let tasks = fs::read_dir("/proc/self/task").into_iter().flatten();
    let ours = tasks.flatten().filter(|task| {
        fs::read(task.path().join("comm")).is_ok_and(|name| is_ours(name.trim_ascii_end()))
    });
    ours.map(|task| task.file_name()).collect()
}

fn thread_count() -> Option<usize> {
    proc_field(STATUS, "Threads:")?.parse().ok()
}
