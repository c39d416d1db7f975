//! Runs a child to its end, and hands it the signals that were meant for it.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};

const FORWARDED: [i32; 6] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
];

/// The caller must have no other thread. The signals stay blocked, so that it can still report.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    let (watched, original) = block_signals();
    // SAFETY: an ignored SIGCHLD, which may be inherited, would never be delivered.
    let on_child_exit = unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    // SAFETY: both calls are async-signal-safe, and put back what this process started with.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGCHLD, on_child_exit);
            libc::sigprocmask(libc::SIG_SETMASK, &original, std::ptr::null_mut());
            Ok(())
        })
    };
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let Some(signal) = next_signal(&watched) else {
            continue;
        };
        // The terminal sends Ctrl-C and Ctrl-\ to the child as well.
        let from_keyboard = signal.si_code == libc::SI_KERNEL && signal.si_signo != libc::SIGHUP;
        if signal.si_signo != libc::SIGCHLD && !from_keyboard {
            // SAFETY: the child has not been reaped, so the ID is still its own.
            unsafe { libc::kill(child.id() as i32, signal.si_signo) };
        }
    }
}

/// Blocks the signals that we wait for. Returns them, and the mask from before.
fn block_signals() -> (libc::sigset_t, libc::sigset_t) {
    let (mut watched, mut original) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: all zeros is a valid set, and the calls write only to the sets that they are given.
    unsafe {
        libc::sigemptyset(watched.as_mut_ptr());
        for signal in FORWARDED.into_iter().chain([libc::SIGCHLD]) {
            libc::sigaddset(watched.as_mut_ptr(), signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, watched.as_ptr(), original.as_mut_ptr());
        (watched.assume_init(), original.assume_init())
    }
}

fn next_signal(watched: &libc::sigset_t) -> Option<libc::siginfo_t> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `info` is read only after the call has filled it.
    unsafe { (libc::sigwaitinfo(watched, info.as_mut_ptr()) > 0).then(|| info.assume_init()) }
}
