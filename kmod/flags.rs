// SPDX-License-Identifier: GPL-2.0

//! Checks the `flags` field of an ioctl's argument or of a request.

use kernel::prelude::*;

use crate::sys::{task, uapi};

/// Checks the flags of a call for which none are defined.
pub(crate) fn no_flags(flags: u32) -> Result {
    match flags {
        0 => Ok(()),
        _ => Err(EINVAL),
    }
}

/// Checks the flags of a call that accepts `GPUDIO_FLAG_TRIAL`, and returns whether that is set.
pub(crate) fn is_trial(flags: u32) -> Result<bool> {
    match flags {
        0 => Ok(false),
        uapi::GPUDIO_FLAG_TRIAL if task::is_admin() => Ok(true),
        uapi::GPUDIO_FLAG_TRIAL => Err(EPERM),
        _ => Err(EINVAL),
    }
}
