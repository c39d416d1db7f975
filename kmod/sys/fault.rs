// SPDX-License-Identifier: GPL-2.0

//! Fault injection: root can make the n-th fallible step fail, to test every error path.

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

/// The steps that are left until one fails, or 0. All tasks share it, and exactly one takes it to
/// 0.
static COUNTDOWN: Atomic<u64> = Atomic::new(0);

/// Makes the `nth` step from now fail, once. 0 disarms.
pub(crate) fn arm(nth: u64) {
    COUNTDOWN.store(nth, Relaxed);
}

pub(crate) fn remaining() -> u64 {
    COUNTDOWN.load(Relaxed)
}

/// Counts one step, and fails with `ENOMEM` if it is the chosen one. Call it before each operation
/// that can fail.
pub(crate) fn step() -> Result {
    let mut left = remaining();
    while left != 0 {
        match COUNTDOWN.cmpxchg(left, left - 1, Relaxed) {
            Ok(1) => return Err(ENOMEM),
            Ok(_) => break,
            Err(now) => left = now,
        }
    }
    Ok(())
}

/// Returns the GFP flags for an allocation, which charge the caller's cgroup. It counts as a step.
pub(crate) fn gfp() -> Result<Flags> {
    step().map(|()| GFP_KERNEL_ACCOUNT | __GFP_NOWARN)
}
