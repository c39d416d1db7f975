//! Tasks that are worked on together, and the threads that join in.
//!
//! Each thread that joins a job has the runner work off one route's queue after another, until all
//! are empty. The runner wakes further workers while that pays. A request is reported when its
//! last claim has been completed, except that the job's last results wait (see below).
//!
//! # States
//!
//! A thread is *on its way*, *between routes*, *in a route*, or has *left*. It counts in `threads`
//! until it has left, and in `Ending::in_routes` while it is in a route.
//!
//! # Races
//!
//! - A worker may arrive after all the work has been claimed. It leaves at once.
//! - A piece may fall back to another queue while other threads are leaving. The thread that moves
//!   it has not left, and so finds it.
//! - A thread that cannot start a route leaves the work to the others, who may be leaving too. Both
//!   decide with the queues frozen, so that the last thread stays.
//! - The last request may finish while another thread is still in a route, perhaps inside a CUDA
//!   call. The caller may destroy its context or exit on getting that result, so the last thread
//!   to come out of a route delivers it.

use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::chunking::Chunking;
use super::claim::{Claim, Claims};
use super::last_block::LastBlock;
use super::pause::Pause;
use super::queue::{Queues, TaskPiece};
use super::task::{Report, Results, Task};
use crate::error::{Error, Result};
use crate::file::OpenFile;
use crate::plan::Tuning;
use crate::sys::cpu::{Node, yield_to_program};
use crate::sys::pool::{CPU_POOL, Pool, SERVER_POOL, STORAGE_POOL, Started};
use crate::sys::sync::{catch_panic, lock};
use crate::sys::thread;
use crate::types::{Direction, Reason, Route};

/// How many sleeping workers one thread wakes at a time. Those wake others, so nobody pays for all.
const MAX_WAKE_UPS: usize = 2;

/// What moves a job's bytes. The real one is `routes::JobRunner`; the scheduler's tests have others.
pub(crate) trait Runner: Send + Sync {
    /// Claims and completes pieces until the route's queue is empty. Several threads call this at
    /// once. It fails only if it could not start, and has claimed nothing.
    fn run(&self, route: Route, job: &Arc<Job>) -> Result<()>;
}

/// Tasks that share an engine, a direction and a CUDA context. Writes also share their file.
pub(crate) struct Job {
    pub direction: Direction,
    /// The tuning of the first task's file.
    pub tuning: Tuning,
    pub(super) tasks: Vec<Task>,
    pub(super) last_block: Option<LastBlock>,
    pub(super) queues: CachePadded<Queues>,
    runner: Box<dyn Runner>,
    report: Report,
    pool: &'static Pool,
    /// How long its workers spin for the next job.
    spin_after: Duration,
    node: Option<&'static Node>,
    threads: CachePadded<AtomicUsize>,
    /// How many of those threads wait for a server.
    waiting: CachePadded<AtomicUsize>,
    ending: CachePadded<Ending>,
}

#[derive(Default)]
struct Ending {
    in_routes: AtomicUsize,
    finished_tasks: AtomicUsize,
    /// The results that finished the job, until no thread is in a route.
    last_results: Mutex<Results>,
}

impl Job {
    /// `tasks` is not empty, and neither is any task. If there is no memory for the job, they are
    /// all reported as failed.
    pub(crate) fn new(
        tasks: Vec<Task>,
        runner: Box<dyn Runner>,
        report: Report,
    ) -> Option<Arc<Job>> {
        let Ok(queues) = Queues::of(&tasks) else {
            for task in tasks {
                task.report_alone(Err(Error::errno(libc::ENOMEM)), &report);
            }
            return None;
        };
        let first = &tasks[0];
        let pool = if first.file.facts.filesystem.is_remote() {
            &SERVER_POOL
        } else if tasks.iter().any(|task| task.path.waits_for_storage) {
            &STORAGE_POOL
        } else {
            &CPU_POOL
        };
        Some(Arc::new(Job {
            direction: first.direction,
            tuning: first.file.tuning,
            last_block: LastBlock::of(&tasks),
            queues: CachePadded::new(queues),
            runner,
            report,
            pool: pool.get(),
            spin_after: Pause::so_far().spin(first.file.tuning.spin),
            node: first.context.and_then(|context| context.node.as_ref()),
            threads: CachePadded::new(AtomicUsize::new(1)),
            waiting: CachePadded::default(),
            ending: CachePadded::default(),
            tasks,
        }))
    }

    /// The first task's file. All tasks share its engine, and writes share the file itself.
    pub(crate) fn file(&self) -> &OpenFile {
        &self.tasks[0].file
    }

    /// Starts the job on a worker.
    pub(crate) fn spawn(self: Arc<Job>) {
        let (pool, spin) = (self.pool, self.spin_after);
        let file = Some(self.file().descriptor.id);
        pool.run_or_block(file, Box::new(move || self.work_as_worker()), spin);
    }

    fn work_as_worker(self: &Arc<Job>) {
        if thread::is_ours() {
            Node::place_worker(self.node);
            // Threads that wait for storage use little CPU time, and must be quick to wake.
            if std::ptr::eq(self.pool, CPU_POOL.get()) {
                yield_to_program();
            }
        }
        self.work();
    }

    /// Works until every piece has been claimed. Other threads may still be completing theirs.
    pub(crate) fn work(self: &Arc<Job>) {
        let mut stays = true;
        while stays && !self.leave_if_idle() {
            // The count comes first, so whoever then finds a piece holds the last results back.
            self.ending.in_routes.fetch_add(1, SeqCst);
            if let Some(route) = self.queues.next_route() {
                let ran = catch_panic(|| self.runner.run(route, self));
                if let Err(error) = ran.unwrap_or(Err(Error::Internal)) {
                    stays = self.leave_or_fail(route, error);
                }
            }
            if self.ending.in_routes.fetch_sub(1, SeqCst) == 1 {
                self.deliver_last();
            }
        }
    }

    /// Leaves the job if no piece waits, and returns whether this thread has left.
    fn leave_if_idle(&self) -> bool {
        let is_idle = || self.queues.next_route().is_none();
        let leave = || is_idle().then(|| self.threads.fetch_sub(1, Relaxed));
        is_idle() && self.queues.frozen(leave).is_some()
    }

    /// Deals with a route that could not start, for want of memory or a stream. The thread leaves
    /// the work to the others. The last one stays, and fails a piece, which stops that piece's
    /// request. Returns whether this thread stays.
    fn leave_or_fail(&self, route: Route, error: Error) -> bool {
        let one_fewer = |threads: usize| (threads > 1).then(|| threads - 1);
        let leave = || self.threads.fetch_update(Relaxed, Relaxed, one_fewer);
        let stays = self.queues.frozen(leave).is_err();
        if let Some(claim) = stays.then(|| self.claim_whole(route)).flatten() {
            claim.complete(Err(error));
        }
        stays
    }

    /// Brings in workers for the claims that wait beyond the calling thread's next one.
    pub(crate) fn wake_workers(self: &Arc<Job>, route: Route, chunking: &Chunking) {
        if self.threads.load(Relaxed) >= chunking.threads {
            return;
        }
        let mut wanted = chunking.threads_for(self.backlog(route));
        if chunking.is_remote && wanted > 0 {
            wanted = chunking.threads.min(wanted + self.waiting.load(Relaxed));
        }
        let one_more = |threads| (threads < wanted).then_some(threads + 1);
        let count_one_more = || self.threads.fetch_update(Relaxed, Relaxed, one_more);
        let mut woken = 0;
        while woken < MAX_WAKE_UPS && count_one_more().is_ok() {
            let job = Arc::clone(self);
            let work = Box::new(move || job.work_as_worker());
            let limit = chunking.threads.max(self.tuning.threads);
            match self.pool.offer(limit, work, self.spin_after) {
                Started::AtOnce => {}
                Started::Slowly => woken += 1,
                Started::Never => {
                    self.threads.fetch_sub(1, Relaxed);
                    return;
                }
            }
        }
    }

    /// Counts the calling thread as waiting for a server, until the result is dropped. Its next
    /// claim is a round trip away, so [`wake_workers`](Self::wake_workers) leaves none for it.
    pub(crate) fn count_as_waiting(&self) -> impl Drop + '_ {
        self.waiting.fetch_add(1, Relaxed);
        scopeguard::guard(&self.waiting, |count| _ = count.fetch_sub(1, Relaxed))
    }

    /// The bytes and the pieces that wait for a route.
    pub(crate) fn backlog(&self, route: Route) -> (u64, usize) {
        self.queues.backlog(route)
    }

    /// Claims up to `count` pieces that fit in `room` bytes when each is widened to whole blocks of
    /// `block(task)` bytes. A piece is cut only where a block ends. `room` is at least a block.
    ///
    /// Pieces of requests that have stopped are completed on the way, and never returned.
    pub(crate) fn claim(
        &self,
        route: Route,
        room: u64,
        count: usize,
        block: impl Fn(&Task) -> u64,
    ) -> Claims<'_> {
        let block = |queued: &TaskPiece| block(&self.tasks[queued.task]);
        let is_pointless = |queued: &TaskPiece| {
            let task = &self.tasks[queued.task];
            task.is_cancelled() || task.has_stopped_before(queued.piece.offset)
        };
        let mut claims = Claims::new();
        while claims.is_empty() {
            let taken = self.queues.take(route, (room, count), block, is_pointless);
            if taken.is_empty() {
                break;
            }
            claims.reserve(taken.len());
            for held in taken {
                let mut claim = Claim { job: self, held };
                if !is_pointless(&held) {
                    if let Some(last_block) = &self.last_block {
                        last_block.hold_back(claim.task(), &mut claim.held);
                    }
                    claims.extend((claim.len() > 0).then_some(claim));
                } else if claim.task().is_cancelled() {
                    claim.complete(Err(Error::Cancelled));
                } else {
                    claim.complete(Ok(0));
                }
            }
        }
        claims
    }

    fn claim_whole(&self, route: Route) -> Option<Claim<'_>> {
        self.claim(route, u64::MAX, 1, |_| 1).pop()
    }

    /// Leaves all pieces that wait for one route to a later one.
    pub(crate) fn fall_back_all(&self, from: Route, to: Route, reason: Option<Reason>) {
        while let Some(claim) = self.claim_whole(from) {
            claim.fall_back(to, reason);
        }
    }

    /// Counts and reports finished requests, which are given by their index in `tasks`.
    pub(super) fn finish(&self, mut results: Results) {
        let file = |task: &usize| &self.tasks[*task].file;
        let alike = results.chunk_by(|(one, first), (other, second)| {
            Arc::ptr_eq(file(one), file(other))
                && matches!((first, second), (Ok(first), Ok(second)) if first == second)
        });
        for run in alike {
            self.tasks[run[0].0].record(run[0].1.as_ref(), run.len() as u64);
        }
        for (task, _) in &mut results {
            *task = self.tasks[*task].index;
        }
        let count = results.len();
        if self.ending.finished_tasks.fetch_add(count, SeqCst) + count == self.tasks.len() {
            Pause::begin();
            *lock(&self.ending.last_results) = results;
        } else {
            self.deliver(results);
        }
    }

    fn deliver_last(&self) {
        let mut last = lock(&self.ending.last_results);
        // A thread that has entered a route meanwhile will come here too.
        if self.ending.in_routes.load(SeqCst) == 0 && !last.is_empty() {
            let results = std::mem::take(&mut *last);
            drop(last);
            self.deliver(results);
        }
    }

    fn deliver(&self, results: Results) {
        // A panic in the caller's callback must not unwind past copies that are still in flight.
        catch_panic(|| (self.report)(results));
    }
}
