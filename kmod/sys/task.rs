// SPDX-License-Identifier: GPL-2.0

//! The calling task, and the clock.

use kernel::prelude::*;

use super::bindings;

/// The effective user, as the initial user namespace numbers it.
pub(crate) fn user() -> u32 {
    // SAFETY: callable from any task.
    unsafe { bindings::gpudio_current_euid() }
}

/// Whether it has `CAP_SYS_ADMIN` in the initial user namespace.
pub(crate) fn is_admin() -> bool {
    // SAFETY: callable from any task.
    unsafe { bindings::gpudio_is_admin() }
}

/// `RLIMIT_FSIZE`.
pub(crate) fn file_size_limit() -> u64 {
    // SAFETY: callable from any task.
    unsafe { bindings::gpudio_file_size_limit() }
}

/// Goes in each loop whose length a user chooses: lets others run, and ends at a fatal signal.
pub(crate) fn cond_resched_killable() -> Result {
    // SAFETY: both are callable from any task that may sleep.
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
    // SAFETY: callable from any task that may sleep.
    unsafe { bindings::gpudio_msleep(milliseconds) }
}

/// Monotonic nanoseconds.
pub(crate) fn now() -> u64 {
    // SAFETY: callable from any context but NMI.
    unsafe { bindings::gpudio_ktime_get_ns() }
}
