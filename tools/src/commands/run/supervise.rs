//! Runs a child to its end, and forwards the signals that were meant for it.

use std::io;
use std::process::{Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};

use crate::sys::signals::Blocked;

const FORWARDED: [Signal; 6] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

/// Starts the command and waits for it. The calling process must have no other thread.
///
/// The forwarded signals stay blocked afterwards, so that the caller can still print its report.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    let signals = Blocked::for_parent_of(command, &FORWARDED);
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let Some(received) = signals.wait() else {
            continue;
        };
        // The terminal sends Ctrl-C and Ctrl-\ to the child as well.
        let from_keyboard = received.is_from_kernel && received.signal != Signal::HUP;
        if received.signal != Signal::CHILD && !from_keyboard {
            // The child has not been reaped, so the ID is still its own.
            let _ = kill_process(Pid::from_child(&child), received.signal);
        }
    }
}
