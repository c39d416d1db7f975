// SPDX-License-Identifier: GPL-2.0

//! Fault injection: root can make the n-th fallible step fail, to test every way out.

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

static COUNTDOWN: Atomic<u64> = Atomic::new(0);

/// Makes the `nth` step from now fail, once. 0 disarms.
pub(crate) fn arm(nth: u64) {
    COUNTDOWN.store(nth, Relaxed);
}

pub(crate) fn remaining() -> u64 {
    COUNTDOWN.load(Relaxed)
}

/// Goes before each step that can fail.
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

/// The flags of every allocation, each of which is a step. The caller's cgroup pays.
pub(crate) fn gfp() -> Result<Flags> {
    step().map(|()| GFP_KERNEL_ACCOUNT | __GFP_NOWARN)
}
