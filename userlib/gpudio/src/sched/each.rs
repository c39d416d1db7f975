//! Shares out items of work that each block a thread from start to end, such as opening a file.
//!
//! Threads take a *run* of items from one counter: several while items are quick, and else one. A
//! thread may arrive after the last item has been taken, and then leaves at once.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::pause::Pause;
use crate::plan::Tuning;
use crate::sys::pool::{FILES_POOL, Started};
use crate::sys::sync::catch_panic;

/// Waking a thread costs about as much as this many quick items.
const ITEMS_PER_THREAD: usize = 4;
/// A thread takes at most this many quick items at once. It may hold a descriptor for each.
const MAX_RUN: usize = 16;
/// Each thread may hold a descriptor and a pair of slots, so a deeper queue is not granted.
const MAX_THREADS: usize = 64;

/// Whether an item had to wait for storage. More threads than cores pay only then.
#[derive(PartialEq)]
pub(crate) enum Waited {
    Yes,
    No,
}

pub(crate) struct ForEach {
    count: usize,
    tuning: Tuning,
    /// How long its workers spin for further work.
    spin_after: Duration,
    work: Box<dyn Fn(Range<usize>) -> Waited + Send + Sync>,
    next: AtomicUsize,
    threads: AtomicUsize,
}

impl ForEach {
    /// `work` gets each index below `count` in one of its ranges, and reports its own results.
    pub(crate) fn new(
        count: usize,
        tuning: Tuning,
        work: impl Fn(Range<usize>) -> Waited + Send + Sync + 'static,
    ) -> Arc<ForEach> {
        Arc::new(ForEach {
            count,
            tuning,
            spin_after: Pause::so_far().spin(tuning.spin),
            work: Box::new(work),
            next: AtomicUsize::new(0),
            threads: AtomicUsize::new(1),
        })
    }

    /// Starts the work on a worker.
    pub(crate) fn spawn(self: Arc<Self>) {
        let (pool, spin) = (FILES_POOL.get(), self.spin_after);
        pool.run_or_block(None, Box::new(move || self.work()), spin);
    }

    /// Works until every item has been taken. Other threads may still be at theirs.
    pub(crate) fn work(self: &Arc<Self>) {
        let (mut waited, mut run) = (Waited::No, 1);
        loop {
            let start = self.next.fetch_add(run, Relaxed);
            if start >= self.count {
                return Pause::begin();
            }
            let items = start..self.count.min(start + run);
            let left = self.count - items.end;
            let Tuning { threads, .. } = self.tuning;
            let (limit, wanted) = match waited {
                Waited::Yes => (
                    self.tuning.queue_depth.min(MAX_THREADS).max(threads),
                    left + 1,
                ),
                Waited::No => (threads, left / ITEMS_PER_THREAD + 1),
            };
            self.wake_worker(limit, wanted);
            waited = catch_panic(|| (self.work)(items)).unwrap_or(Waited::No);
            // Runs get shorter towards the end, so that the threads finish together.
            run = match waited {
                Waited::Yes => 1,
                Waited::No => (left / (2 * threads)).clamp(1, (4 * run).min(MAX_RUN)),
            };
        }
    }

    /// Brings in one more thread if there are fewer than `wanted`, and fewer than `limit` are busy.
    fn wake_worker(self: &Arc<Self>, limit: usize, wanted: usize) {
        let one_more = |threads| (threads < wanted.min(limit)).then_some(threads + 1);
        if self
            .threads
            .fetch_update(Relaxed, Relaxed, one_more)
            .is_ok()
        {
            let this = Arc::clone(self);
            let work = Box::new(move || this.work());
            if FILES_POOL.get().offer(limit, work, self.spin_after) == Started::Never {
                self.threads.fetch_sub(1, Relaxed);
            }
        }
    }
}
