//! The scheduler on a runner that moves no bytes. It needs neither CUDA nor storage.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::error::{Error, Result};
use crate::file::{Access, OpenFile};
use crate::peer::Peer;
use crate::plan::{Piece, Source};
use crate::settings::Settings;
use crate::stats::Transfer;
use crate::types::Direction::{Read, Write};
use crate::types::{CallerMemory, Dimension, Direction, Reason, Route, Segment, Segments};

const BLOCK: u64 = 64 << 10;
const THREADS: usize = 4;
const NO_PAUSE: Pause = Pause(Duration::ZERO);

/// An empty file, so that every write makes it grow.
fn file(settings: &Settings) -> Arc<OpenFile> {
    let (fd, peer) = (tempfile::tempfile().unwrap(), Peer::new(settings));
    Arc::new(OpenFile::new(Box::new(fd), settings, THREADS, Arc::new(peer)).unwrap())
}

/// Tasks of one piece each, for these ranges of one file.
fn tasks(direction: Direction, route: Route, ranges: &[Range<u64>]) -> Vec<Task> {
    let file = file(&Settings::default());
    let task = |(index, range): (usize, &Range<u64>)| Task {
        index,
        file: Arc::clone(&file),
        direction,
        file_offset: range.start,
        #[allow(unsafe_code)]
        // SAFETY: the range is empty.
        memory: unsafe { CallerMemory::new(0, 0, 0) },
        cancel: None,
        context: None,
        allocation_start: 0,
        identity: None,
        gather: None,
        pieces: [Piece {
            offset: 0,
            len: range.end - range.start,
            route,
            reason: None,
        }]
        .into(),
        path: IoPath {
        alignment: None,
        mapping: Weak::new(),
        access: Access::Cached,
        waits_for_storage: false,
},
        progress: Default::default(),
    };
    ranges.iter().enumerate().map(task).collect()
}

fn one_task(direction: Direction, route: Route, len: u64) -> Vec<Task> {
    tasks(direction, route, std::slice::from_ref(&(0..len)))
}

fn range_of(claim: &Claim<'_>) -> Range<u64> {
    claim.file_offset()..claim.file_offset() + claim.len()
}

impl<F: Fn(Route, &Arc<Job>) -> Result<()> + Send + Sync> Runner for F {
    fn run(&self, route: Route, job: &Arc<Job>) -> Result<()> {
        self(route, job)
    }
}

/// A runner that hands claims of up to a block to `handle`, on several threads.
fn each_claim(handle: impl Fn(Route, Claim<'_>) + Send + Sync) -> impl Runner {
    move |route: Route, job: &Arc<Job>| {
        loop {
            job.wake_workers(route, &Chunking::new(THREADS, BLOCK, 3));
            let claims = job.claim(route, BLOCK, 3, |_| 4096);
            if claims.is_empty() {
                return Ok(());
            }
            claims.into_iter().for_each(|claim| handle(route, claim));
        }
    }
}

/// Runs a job, checks that each task is reported exactly once, and returns the results in order.
fn run(tasks: Vec<Task>, runner: impl Runner + 'static) -> Vec<Result<Transfer>> {
    let (count, (sender, reports)) = (tasks.len(), mpsc::channel());
    let report = move |results: Results| sender.send(results).unwrap();
    let job = Job::new(tasks, Box::new(runner), Arc::new(report));
    job.unwrap().work();
    // The channel closes when the last thread has dropped the job.
    let mut results: Results = reports.iter().flatten().collect();
    results.sort_by_key(|(index, _)| *index);
    assert!(results.iter().map(|(index, _)| *index).eq(0..count));
    results.into_iter().map(|(_, result)| result).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn claims_tile_the_tasks_and_a_write_claims_its_last_block_last(
        write: bool,
        start in 0..BLOCK,
        lens in prop::collection::vec(prop_oneof![1..5000u64, 1..6 * BLOCK], 1..8),
    ) {
        let mut end = start;
        let next = |len| { end += len; end - len..end };
        let ranges: Vec<_> = lens.iter().copied().map(next).collect();
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&seen);
        let direction = if write { Write } else { Read };
        let results = run(tasks(direction, Route::Host, &ranges), each_claim(move |_, claim| {
            log.lock().unwrap().push(range_of(&claim));
            claim.complete_all(Ok(()));
        }));

        let counts: Vec<_> = results.into_iter().map(|result| result.unwrap().bytes).collect();
        prop_assert_eq!(counts, lens);
        let mut seen = seen.lock().unwrap().clone();
        prop_assert!(!write || seen.last().unwrap().end == end);
        seen.sort_by_key(|range| range.start);
        prop_assert_eq!((seen[0].start, seen.last().unwrap().end), (start, end));
        prop_assert!(seen.windows(2).all(|pair| pair[0].end == pair[1].start));
        for claim in seen {
            prop_assert!(claim.end - claim.start <= BLOCK);
            prop_assert!(claim.end % 4096 == 0 || ranges.iter().any(|task| task.end == claim.end));
        }
    }
}

#[test]
fn the_last_block_waits_for_a_slow_claim_and_is_skipped_if_that_fails() {
    for fails in [false, true] {
        let (is_first_done, ends) = (AtomicBool::new(false), Arc::new(AtomicUsize::new(0)));
        let seen_ends = Arc::clone(&ends);
        let runner = each_claim(move |_, claim| {
            let range = range_of(&claim);
            if range.start == 0 {
                std::thread::sleep(Duration::from_millis(30));
                is_first_done.store(true, SeqCst);
            } else if range.end == 4 * BLOCK {
                assert!(is_first_done.load(SeqCst));
                seen_ends.fetch_add(1, SeqCst);
            }
            let is_good = !fails || range.start > 0;
            claim.complete_all(is_good.then_some(()).ok_or(Error::errno(libc::EIO)));
        });
        let results = run(one_task(Write, Route::Host, 4 * BLOCK), runner);
        assert_eq!(matches!(results[0], Err(Error::Io(_))), fails);
        assert_eq!(ends.load(SeqCst), usize::from(!fails));
    }
}

#[test]
fn bytes_past_a_short_claim_do_not_count() {
    let runner = each_claim(|_, claim| {
        let len = claim.len();
        let moved = if claim.file_offset() == BLOCK { 7 } else { len };
        claim.complete(Ok(moved));
    });
    let results = run(one_task(Read, Route::Host, 8 * BLOCK), runner);
    assert_eq!(results[0].as_ref().unwrap().bytes, BLOCK + 7);
}

#[test]
fn a_dropped_claim_or_a_panic_fails_its_request_alone() {
    let ranges = [0..BLOCK, BLOCK..2 * BLOCK, 2 * BLOCK..3 * BLOCK];
    let runner = each_claim(|_, claim| match claim.task().index {
        0 => drop(claim),
        _ => claim.complete_all(Ok(())),
    });
    let results = run(tasks(Read, Route::Host, &ranges), runner);
    assert!(matches!(results[..], [Err(Error::Internal), Ok(_), Ok(_)]));

    let runner = each_claim(|_, claim| match claim.task().index {
        2 => std::panic::resume_unwind(Box::new(())),
        _ => claim.complete_all(Ok(())),
    });
    let results = run(tasks(Read, Route::Host, &ranges), runner);
    assert!(matches!(results[..], [Ok(_), Ok(_), Err(Error::Internal)]));
}

fn half_falls_back(reason: Reason) -> impl Runner {
    each_claim(move |route, mut claim| {
        if route == Route::Direct {
            claim.split_off_front(BLOCK / 2).complete_all(Ok(()));
            return claim.fall_back(Route::Staged, Some(reason));
        }
        claim.complete_all(Ok(()));
    })
}

#[test]
fn bytes_that_fall_back_are_counted_under_their_new_route_and_reason() {
    let runner = half_falls_back(Reason::ModuleError);
    let transfer = run(one_task(Read, Route::Direct, 4 * BLOCK), runner).remove(0);
    let transfer = transfer.unwrap();
    assert_eq!(transfer.bytes_by(Route::Direct), 2 * BLOCK);
    assert_eq!(transfer.bytes_by(Route::Staged), 2 * BLOCK);
    assert_eq!(transfer.reason(), Some(Reason::ModuleError));
}

#[test]
fn with_compat_mode_off_only_unavoidable_bytes_fall_back() {
    let strict = file(&Settings {
        allow_compat_mode: false,
        ..Settings::default()
    });
    let outcome = |reason| {
        let mut tasks = one_task(Read, Route::Direct, BLOCK);
        tasks[0].file = Arc::clone(&strict);
        run(tasks, half_falls_back(reason)).remove(0)
    };
    assert_eq!(outcome(Reason::EndOfFile).unwrap().bytes, BLOCK);
    let refused = outcome(Reason::ModuleError);
    assert!(matches!(
        refused,
        Err(Error::CompatModeOff(Reason::ModuleError))
    ));
}

#[test]
fn no_claim_starts_after_a_cancel() {
    let (flag, claims) = (
        Arc::new(AtomicBool::new(false)),
        Arc::new(AtomicUsize::new(0)),
    );
    let mut tasks = one_task(Read, Route::Host, 1000 * BLOCK);
    tasks[0].cancel = Some(Arc::clone(&flag));
    let counted = Arc::clone(&claims);
    let runner = each_claim(move |_, claim| {
        flag.store(true, SeqCst);
        counted.fetch_add(1, SeqCst);
        claim.complete_all(Ok(()));
    });
    assert!(matches!(run(tasks, runner)[..], [Err(Error::Cancelled)]));
    assert!(claims.load(SeqCst) <= THREADS);
}

#[test]
fn a_route_that_cannot_start_fails_every_request_and_hangs_none() {
    let runner = |route: Route, job: &Arc<Job>| {
        job.wake_workers(route, &Chunking::new(THREADS, BLOCK, 1));
        Err(Error::errno(libc::ENOMEM))
    };
    let ranges: Vec<_> = (0..20).map(|at| at * BLOCK..(at + 1) * BLOCK).collect();
    let results = run(tasks(Read, Route::Host, &ranges), runner);
    assert!(results.iter().all(|one| matches!(one, Err(Error::Io(_)))));
}

#[test]
fn a_thread_that_cannot_start_leaves_the_work_to_another() {
    let (caller, has_joined) = (std::thread::current().id(), AtomicBool::new(false));
    let (works, gave_up) = (
        each_claim(|_, claim| claim.complete_all(Ok(()))),
        mpsc::channel(),
    );
    let (give_up, has_given_up) = (gave_up.0, Mutex::new(gave_up.1));
    let runner = move |route: Route, job: &Arc<Job>| {
        if std::thread::current().id() != caller {
            if !has_joined.swap(true, SeqCst) {
                has_given_up.lock().unwrap().recv().unwrap();
                // The caller must have left before this thread, so that it is not the last.
                std::thread::sleep(Duration::from_millis(50));
            }
            return works.run(route, job);
        }
        // Other tests share the pool, and may keep it too busy for a moment.
        while !has_joined.load(SeqCst) {
            job.wake_workers(route, &Chunking::new(2, BLOCK, 1));
            std::thread::yield_now();
        }
        give_up.send(()).unwrap();
        Err(Error::errno(libc::ENOMEM))
    };
    let results = run(one_task(Read, Route::Host, 8 * BLOCK), runner);
    assert_eq!(results[0].as_ref().unwrap().bytes, 8 * BLOCK);
}

#[test]
fn the_last_result_waits_until_no_thread_is_in_a_route() {
    let inside = Arc::new(AtomicUsize::new(0));
    let (seen, (sender, reports)) = (Arc::clone(&inside), mpsc::channel());
    let works = each_claim(|_, claim| claim.complete_all(Ok(())));
    let runner = move |route: Route, job: &Arc<Job>| {
        inside.fetch_add(1, SeqCst);
        works.run(route, job)?;
        std::thread::sleep(Duration::from_millis(10));
        inside.fetch_sub(1, SeqCst);
        Ok(())
    };
    let report = move |_: Results| sender.send(seen.load(SeqCst)).unwrap();
    let tasks = one_task(Read, Route::Host, 64 * BLOCK);
    let job = Job::new(tasks, Box::new(runner), Arc::new(report));
    job.unwrap().work();
    assert_eq!(Vec::from_iter(reports), [0]);
}

#[test]
fn small_cached_reads_wake_nobody_and_large_ones_wake_all() {
    let threads = |len| {
        let chunking = Chunking::for_host_io(&one_task(Read, Route::Host, len), 1, NO_PAUSE);
        chunking.threads_for((len, 1))
    };
    assert_eq!([threads(4096), threads(1 << 30)], [1, THREADS]);
}

#[test]
fn a_gathers_claims_follow_the_cost_of_its_ranges() {
    let claim_len = |count: u64, run: u64, source| {
        let mut tasks = one_task(Read, Route::Host, count * run);
        #[allow(unsafe_code)]
        // SAFETY: nothing here touches the memory.
        let memory = unsafe { CallerMemory::new(0, 0, count * run) };
        let segments = Segments::Strided {
            first: Segment {
                file_offset: 0,
                memory,
            },
            run,
            dimensions: vec![Dimension {
                count,
                stride: 8192,
            }],
        };
        tasks[0].gather = Some(Box::new(Gather::new(Arc::new(segments), source, None)));
        Chunking::for_host_io(&tasks, 1, NO_PAUSE).bytes
    };
    assert_eq!(claim_len(128, 4096, Source::Cache), 16 * 4096);
    assert_eq!(claim_len(128, 4096, Source::Mapping), 32 * 4096);
    assert_eq!(claim_len(128, 4096, Source::Queued), 32 * 4096);
    assert_eq!(
        claim_len(1000, 2, Source::Joined { spacing: 8192 }),
        128 * 2
    );
}

#[test]
fn a_program_that_pauses_gets_fewer_threads_unless_it_has_set_their_number() {
    let threads = |settings: &Settings, len: u64, micros| {
        let mut tasks = one_task(Read, Route::Host, len);
        tasks[0].file = file(settings);
        Chunking::for_host_io(&tasks, 1, Pause(Duration::from_micros(micros))).threads
    };
    let mut settings = Settings::default();
    let after = [0, 900, 1300, 3000, u64::MAX];
    let by_pause = after.map(|pause| threads(&settings, 16 << 20, pause));
    assert_eq!(by_pause, [THREADS, THREADS, 3, 2, 2]);
    let by_len = [1, 1 << 30].map(|len| threads(&settings, len, 3000));
    assert_eq!(by_len, [1, THREADS]);
    settings.threads = 7;
    assert_eq!(threads(&settings, 16 << 20, 3000), 7);
}

#[test]
fn workers_spin_through_brief_pauses_only() {
    let micros = Duration::from_micros;
    let spins = [0, 300, 500].map(|pause| Pause(micros(pause)).spin(micros(200)));
    assert_eq!(spins, [200, 500, 0].map(micros));
    assert_eq!(Pause(micros(1)).spin(Duration::ZERO), Duration::ZERO);
}
