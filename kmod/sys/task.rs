// SPDX-License-Identifier: GPL-2.0

//! The calling task, and the clock.

use kernel::prelude::*;

use super::bindings;

/// Returns the effective user ID, as the initial user namespace numbers it.
pub(crate) fn user() -> u32 {
    // SAFETY: any task may call the function.
    unsafe { bindings::gpudio_current_euid() }
}

/// Returns whether the task has `CAP_SYS_ADMIN` in the initial user namespace.
pub(crate) fn is_admin() -> bool {
    // SAFETY: any task may call the function.
    unsafe { bindings::gpudio_is_admin() }
}

/// Returns the task's `RLIMIT_FSIZE`.
pub(crate) fn file_size_limit() -> u64 {
    // SAFETY: any task may call the function.
    unsafe { bindings::gpudio_file_size_limit() }
}

/// Calls `cond_resched`, and fails with `EINTR` if a fatal signal is pending. Call it in each loop
/// whose length a user chooses.
pub(crate) fn cond_resched_killable() -> Result {
    // SAFETY: any task that may sleep may call both functions.
    let killed = unsafe {
        bindings::gpudio_cond_resched();
        bindings::gpudio_fatal_signal_pending()
    };
    if killed {
        return Err(EINTR);
    }
    Ok(())
}

pub(crate) fn sleep_ms(milliseconds: u32) {
    // SAFETY: any task that may sleep may call the function.
    unsafe { bindings::gpudio_msleep(milliseconds) }
}

/// Returns the monotonic clock, in nanoseconds.
pub(crate) fn now() -> u64 {
    // SAFETY: the function may be called in any context but NMI.
    unsafe { bindings::gpudio_ktime_get_ns() }
}
