//! Signal dispositions and the signal mask. Nothing here installs a handler.

use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;

/// Gives a signal its default action.
pub fn reset(signal: Signal) {
    // SAFETY: `SIG_DFL` runs no code of ours.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_DFL) };
}

/// Makes this process ignore a signal.
pub fn ignore(signal: Signal) {
    // SAFETY: `SIG_IGN` runs no code of ours.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_IGN) };
}

/// Signals that the calling thread has blocked, in order to wait for them.
pub struct Blocked(libc::sigset_t);

/// A signal that [`Blocked::wait`] has taken.
pub struct Received {
    pub signal: Signal,
    /// Whether the kernel sent it, as it does for the terminal, rather than a process.
    pub is_from_kernel: bool,
}

impl Blocked {
    /// Blocks `signals` and `SIGCHLD` for good. `child` starts with the earlier signal state.
    pub fn for_parent_of(child: &mut Command, signals: &[Signal]) -> Blocked {
        let (mut blocked, mut original) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: all zeros is a valid set, and the calls write only to these two sets.
        let (blocked, original) = unsafe {
            libc::sigemptyset(blocked.as_mut_ptr());
            for signal in signals.iter().chain([&Signal::CHILD]) {
                libc::sigaddset(blocked.as_mut_ptr(), signal.as_raw());
            }
            libc::sigprocmask(libc::SIG_BLOCK, blocked.as_ptr(), original.as_mut_ptr());
            (blocked.assume_init(), original.assume_init())
        };
        // This process may have inherited an ignored SIGCHLD, which would never be delivered.
        // SAFETY: `SIG_DFL` runs no code of ours.
        let on_child_exit = unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        // SAFETY: both calls are async-signal-safe, and put back what this process started with.
        unsafe {
            child.pre_exec(move || {
                libc::signal(libc::SIGCHLD, on_child_exit);
                libc::sigprocmask(libc::SIG_SETMASK, &original, std::ptr::null_mut());
                Ok(())
            })
        };
        Blocked(blocked)
    }

    /// Waits for one of the signals. Returns `None` if the wait was interrupted.
    pub fn wait(&self) -> Option<Received> {
        let mut info = MaybeUninit::uninit();
        // SAFETY: `info` is read only after the call has filled it.
        let info = unsafe {
            (libc::sigwaitinfo(&self.0, info.as_mut_ptr()) > 0).then(|| info.assume_init())
        }?;
        Some(Received {
            signal: Signal::from_named_raw(info.si_signo)?,
            is_from_kernel: info.si_code == libc::SI_KERNEL,
        })
    }
}
