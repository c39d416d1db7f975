//! Tells a program that reads now and then from one that reads as fast as it can.
//!
//! A program that has paused is likely to pause again. It then gets few threads, and none spins.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::time::ClockId;

use crate::sys;

/// A program that comes back sooner gets all threads.
const MIN_TO_SPARE_THREADS: Duration = Duration::from_millis(1);
/// A longer pause spares no further threads, so that no read takes much over a millisecond for it.
const MAX_TO_SPARE_THREADS: Duration = Duration::from_millis(2);
/// A thread's share of a read for each microsecond of the pause. It copies about twice as fast.
const SHARE_PER_MICROSECOND: u64 = 4 << 10;

/// When the process's last job ended, in microseconds of the monotonic clock.
static START: AtomicU64 = AtomicU64::new(0);

/// The time since the process's last job ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pause(pub(super) Duration);

impl Pause {
    /// Notes that a job has ended.
    pub(super) fn begin() {
        START.store(sys::clock(ClockId::Monotonic).as_micros() as u64, Relaxed);
    }

    pub(crate) fn so_far() -> Pause {
        let start = Duration::from_micros(START.load(Relaxed));
        Pause(sys::clock(ClockId::Monotonic).saturating_sub(start))
    }

    /// How long workers spin after the job that ends this pause. They outlast another brief pause by
    /// the `usual` time.
    pub(super) fn spin(self, usual: Duration) -> Duration {
        if self.0 <= 2 * usual {
            self.0 + usual
        } else {
            Duration::ZERO
        }
    }

    /// The most threads for a cached read that takes as long as copying `cost` bytes. Few threads
    /// need half the CPU time of many, so it gets just enough to finish in about half this pause.
    pub(super) fn max_threads(self, cost: u64) -> usize {
        if self.0 < MIN_TO_SPARE_THREADS {
            return usize::MAX;
        }
        let share = self.0.min(MAX_TO_SPARE_THREADS).as_micros() as u64 * SHARE_PER_MICROSECOND;
        (cost.saturating_add(share / 2) / share).max(1) as usize
    }
}
