//! `mapped`: the GPU's copy engine reads the page cache, and the CPU copies nothing.
//!
//! Each step maps and pins a range of the file, copies it, and unpins it. Unpinning waits for the
//! program's kernels and blocks every CUDA call meanwhile, so a worker does it once the context has
//! no long work. Until then the range counts against the pinned budget. Whatever goes wrong,
//! `staged` takes over. Stream requests, which must not call CUDA, never take this route.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::time::ClockId;

use crate::copy::{BudgetShare, PINNED};
use crate::cuda::{self, Context, ContextGuard, Event, PinnedMap, status};
use crate::error::{Error, Result};
use crate::logging::log;
use crate::sched::{Chunking, Claim, Job};
use crate::sys::pool::CPU_POOL;
use crate::sys::sync::{self, Oneshot};
use crate::sys::{self, map::Map, page_size};
use crate::types::{Direction, Route};

/// With two threads, one pins while the other's copy runs.
const MAX_THREADS: usize = 2;
const MAX_STEP: u64 = 64 << 20;
/// Unpinning takes less time than this, unless it is waiting for a kernel.
const MAX_UNPIN_TIME: Duration = Duration::from_millis(20);
/// Our own copies take less time than this.
const SHORT_WORK: Duration = Duration::from_millis(10);
/// The kernel's coarse clock stands still for less time than this.
const MAX_TICK: Duration = Duration::from_millis(20);

pub(super) fn run(job: &Arc<Job>, context: &'static Context) -> Result<()> {
    let chunking = Chunking::new(MAX_THREADS, MAX_STEP, job.tuning.queue_depth);
    job.wake_workers(Route::Mapped, &chunking);
    let (guard, budget) = (context.enter()?, job.tuning.max_pinned);
    let step = MAX_STEP.min(PINNED.get().max_share(budget));
    while let Some(claim) = job.claim(Route::Mapped, step, 1, |_| page_size()).pop() {
        job.wake_workers(Route::Mapped, &chunking);
        let before = Version::at_rest(&claim);
        let is_readable = before.ok_or(Error::errno(libc::EBUSY));
        let range = match is_readable.and_then(|_| PinnedRange::new(&claim, &guard, budget)) {
            Ok(range) => range,
            Err(error) => {
                log!(
                    Info,
                    "the mapped route is not available, so staged takes over: {error}"
                );
                claim.fall_back(Route::Staged, None);
                job.fall_back_all(Route::Mapped, Route::Staged, None);
                break;
            }
        };
        let (pages, skew) = (&range.pages, claim.file_offset() % page_size());
        let data = pages.span().slice(skew, claim.len());
        let copy = [pages.memcpy(Direction::Read, data, claim.device_span())];
        let is_there = claim.task().check_buffer();
        let copied = is_there.and_then(|()| Ok(guard.copy_and_wait(&copy, Duration::ZERO)?));
        let is_unchanged = Version::of(&claim) == before;
        range.unpin_on_worker();
        if is_unchanged {
            claim.complete_all(copied);
        } else {
            claim.fall_back(Route::Staged, None);
        }
    }
    Ok(())
}

/// A range of the page cache that the GPU can read.
struct PinnedRange {
    context: &'static Context,
    pages: PinnedMap,
    _budget: BudgetShare,
}

impl PinnedRange {
    /// Maps and pins the pages that hold a claim.
    fn new(claim: &Claim<'_>, guard: &ContextGuard, budget: u64) -> Result<PinnedRange> {
        let (context, skew) = (guard.context, claim.file_offset() % page_size());
        let len = (skew + claim.len()).next_multiple_of(page_size());
        let reserve = || PINNED.get().reserve(len, budget);
        let share = sync::poll(Duration::ZERO, MAX_UNPIN_TIME, reserve);
        let _budget = share.ok_or(Error::errno(libc::ENOMEM))?;
        let fd = claim.task().file.descriptor.as_fd();
        let map = Map::file(fd, claim.file_offset() - skew, len, false)?;
        map.populate()?;
        let mut pages = PinnedMap::new(map);
        pages.pin_read_only(guard).inspect_err(|error| {
            if error.code() == status::NOT_SUPPORTED {
                context.pins_page_cache.store(false, Relaxed);
            }
        })?;
        Ok(PinnedRange {
            context,
            pages,
            _budget,
        })
    }

    /// Has a worker drop the range, and waits for that only if it is quick.
    fn unpin_on_worker(self) {
        let finished = Arc::<Oneshot<()>>::default();
        let sender = Arc::clone(&finished);
        let work = Box::new(move || {
            drop(self);
            sender.put(());
        });
        CPU_POOL.get().run_or_block(None, work, Duration::ZERO);
        finished.take_within(Duration::ZERO, MAX_UNPIN_TIME);
    }
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        let is_quiet = self.context.enter().and_then(|guard| await_quiet(&guard));
        if is_quiet.is_err_and(|error| error.code() == status::STREAM_CAPTURE_UNSUPPORTED) {
            self.context.pins_page_cache.store(false, Relaxed);
            log!(
                Error,
                "CUDA cancelled a graph capture because of the mapped route, which this context no \
                 longer takes; fix: set GPUDIO_ROUTE=staged"
            );
        }
        self.pages.unpin();
    }
}

/// Returns once all of the context's work has just been seen to finish quickly.
///
/// The only call that can tell this cancels any graph capture in the context, and no call says
/// beforehand whether there is one.
fn await_quiet(guard: &ContextGuard) -> Result<(), cuda::Error> {
    let event = Event::new(guard)?;
    loop {
        let start = Instant::now();
        event.mark_context(guard)?;
        event.wait(guard, Duration::ZERO)?;
        if start.elapsed() < SHORT_WORK {
            return Ok(());
        }
    }
}

/// A file's size and change time, which tell whether it has changed during a copy. Pinned pages that
/// are cut from a file hold bytes that it never did, and it may have its old size again afterwards.
#[derive(Clone, Copy, PartialEq)]
struct Version {
    size: u64,
    changed: Duration,
}

impl Version {
    /// Returns `None` unless the file holds all of the claim.
    fn of(claim: &Claim<'_>) -> Option<Version> {
        let stat = sys::io::stat(claim.task().file.descriptor.as_fd()).ok()?;
        let changed = Duration::new(stat.st_ctime as u64, stat.st_ctime_nsec as u32);
        let size = stat.st_size as u64;
        (size >= claim.file_offset() + claim.len()).then_some(Version { size, changed })
    }

    /// A version that the next change is sure to replace. Changes within one tick of the file
    /// system's clock can share a time, so this waits for the next tick.
    fn at_rest(claim: &Claim<'_>) -> Option<Version> {
        let version @ Version { changed, .. } = Version::of(claim)?;
        let is_past = || {
            let now = sys::clock(ClockId::RealtimeCoarse);
            // Some file systems keep whole seconds only.
            now != changed && (changed.subsec_nanos() != 0 || now.as_secs() != changed.as_secs())
        };
        sync::poll(Duration::ZERO, MAX_TICK, || is_past().then_some(version))
    }
}
