//! Requests that are worked on together.
//!
//! A job keeps one queue of parts for each route. Every thread that joins it claims parts until
//! none is left, and recruits more threads while that pays. A part that its route cannot finish
//! moves to a later route's queue. The thread that settles a request's last part reports it.

use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex};

use super::claim::{Claim, Claims, Part};
use super::last_block::LastBlock;
use super::pace::Pace;
use super::pool::{Pool, Started};
use super::queue::{Limit, Queues};
use super::{Task, Tuning};
use crate::cuda::Context;
use crate::process::Process;
use crate::routes::{self, WriteMapping};
use crate::stats::Transfer;
use crate::stream::Booking;
use crate::sync::{Apart, lock, shielded};
use crate::sys::cpu::Node;
use crate::{Direction, Engine, Error, Reason, Result, Route};

/// The indices and results of requests that have finished together.
pub(crate) type Results = Vec<(usize, Result<Transfer>)>;
/// Takes each request's result once.
pub(crate) type Report = Arc<dyn Fn(Results) + Send + Sync>;

/// Sleeping threads that one thread wakes at a time. Those wake others, so nobody pays for all.
const WAKE_UPS: usize = 2;

/// Its tasks share an engine, a direction and a context, and writes share a file.
pub(crate) struct Job {
    pub engine: Engine,
    pub direction: Direction,
    pub context: Option<&'static Context>,
    pub tuning: Tuning,
    pub write_mapping: WriteMapping,
    /// The largest of its tasks' blocks.
    pub block: u64,
    pub(super) tasks: Vec<Task>,
    pub(super) last_block: Option<LastBlock>,
    pool: &'static Pool,
    host_pace: Pace,
    queues: Apart<Queues>,
    /// Threads that have joined, or are on their way.
    threads: Apart<AtomicUsize>,
    ending: Apart<Ending>,
    report: Report,
}

/// The last results wait until no thread is in a route, since on receiving them the caller may
/// destroy its context or exit, which CUDA does not allow during a call.
#[derive(Default)]
struct Ending {
    in_routes: AtomicUsize,
    finished: AtomicUsize,
    last: Mutex<Results>,
}

impl Job {
    /// `tasks` is not empty, and neither is any task. If there is no memory for the job, they are
    /// all reported as failed.
    pub(crate) fn new(tasks: Vec<Task>, report: Report) -> Option<Arc<Job>> {
        let Ok(queues) = Queues::of(&tasks) else {
            (tasks.iter()).for_each(|task| task.fail_for_want_of_memory(&report));
            return None;
        };
        let (first, process) = (&tasks[0], Process::get());
        let file = &first.request.file.0;
        let write_mapping = WriteMapping::for_tasks(&tasks);
        Some(Arc::new(Job {
            engine: file.engine.clone(),
            direction: first.request.direction,
            context: first.context,
            tuning: file.tuning,
            host_pace: Pace::of_host_io(&tasks, &file.tuning, write_mapping.writers()),
            write_mapping,
            block: tasks.iter().map(Task::block).fold(1, u64::max),
            last_block: LastBlock::of(&tasks),
            pool: if tasks.iter().any(|task| task.waits) {
                &process.waiters
            } else {
                &process.workers
            },
            queues: Apart(queues),
            threads: Apart(AtomicUsize::new(1)),
            ending: Apart::default(),
            tasks,
            report,
        }))
    }

    /// Starts the job on a worker.
    pub(crate) fn spawn(self: Arc<Job>) {
        let (pool, linger) = (self.pool, self.tuning.spin);
        let file = Some(self.tasks[0].descriptor().id);
        if let Err(work) = pool.run(file, Box::new(move || self.work_as_worker()), linger) {
            // With no thread to be had, late is better than never.
            work();
        }
    }

    fn work_as_worker(self: &Arc<Job>) {
        Node::place_worker(self.context.and_then(|context| context.node.as_ref()));
        self.work();
    }

    /// Works until every part is claimed. Other threads may still be settling theirs.
    pub(crate) fn work(self: &Arc<Job>) {
        let mut stays = true;
        while stays && !self.leaves_for_want_of_work() {
            // Counted first: whoever then finds a part waiting holds the last results back.
            self.ending.in_routes.fetch_add(1, SeqCst);
            if let Some(route) = self.queues.next_route() {
                let ran = shielded(|| {
                    self.recruit(route);
                    routes::run(route, self)
                });
                if let Err(error) = ran.unwrap_or(Err(Error::Internal)) {
                    stays = self.fail_alone(route, error);
                }
            }
            if self.ending.in_routes.fetch_sub(1, SeqCst) == 1 {
                self.deliver_last();
            }
        }
    }

    fn leaves_for_want_of_work(&self) -> bool {
        let is_idle = || self.queues.next_route().is_none();
        // Under the lock, or `fail_alone` could count on this thread for a part that came since.
        let leave = || is_idle().then(|| self.threads.fetch_sub(1, Relaxed));
        is_idle() && self.queues.frozen(leave).is_some()
    }

    /// For a thread that could not start a route, for want of memory or a stream. It leaves the
    /// work to the others. The last one stays, and fails a part, which stops that part's request.
    fn fail_alone(&self, route: Route, error: Error) -> bool {
        let one_fewer = |threads: usize| (threads > 1).then(|| threads - 1);
        let leave = || self.threads.fetch_update(Relaxed, Relaxed, one_fewer);
        let stays = self.queues.frozen(leave).is_err();
        if let Some(claim) = stays
            .then(|| self.claim(route, u64::MAX, 1, |_| 1).pop())
            .flatten()
        {
            claim.settle(Err(error));
        }
        stays
    }

    pub(super) fn requeue(&self, route: Route, part: Part) -> Result<()> {
        self.queues.push(route, part)
    }

    /// Leaves all that waits for one route to a later one.
    pub(crate) fn pass_on_all(&self, from: Route, to: Route, reason: Option<Reason>) {
        while let Some(claim) = self.claim(from, u64::MAX, 1, |_| 1).pop() {
            claim.pass_on(to, reason);
        }
    }

    /// Counts and reports requests, given by their place in `tasks`.
    pub(super) fn finish(&self, mut results: Results) {
        let file = |place: &usize| &self.tasks[*place].request.file;
        let alike = results.chunk_by(|(one, first), (other, second)| {
            Arc::ptr_eq(&file(one).0, &file(other).0)
                && matches!((first, second), (Ok(first), Ok(second)) if first == second)
        });
        for run in alike {
            let (place, result) = &run[0];
            // The log's subscriber is the caller's code too.
            shielded(|| file(place).record_times(self.direction, result, run.len() as u64));
        }
        for (place, _) in &mut results {
            *place = self.tasks[*place].index;
        }
        let count = results.len();
        match self.ending.finished.fetch_add(count, SeqCst) + count == self.tasks.len() {
            true => *lock(&self.ending.last) = results,
            false => self.deliver(results),
        }
    }

    fn deliver_last(&self) {
        let mut last = lock(&self.ending.last);
        // A thread that has entered a route since will come here too.
        if self.ending.in_routes.load(SeqCst) == 0 && !last.is_empty() {
            let results = std::mem::take(&mut *last);
            drop(last);
            self.deliver(results);
        }
    }

    fn deliver(&self, results: Results) {
        // A caller's panic must not unwind past copies that are still in flight.
        shielded(|| (self.report)(results));
    }

    /// That of a stream request, which has a job to itself.
    pub(crate) fn booking(&self) -> Option<&Booking> {
        self.tasks[0].request.booking.as_deref()
    }

    pub(crate) fn pace(&self, route: Route) -> Pace {
        Pace::of_route(route, &self.tuning).unwrap_or(self.host_pace)
    }

    /// The bytes and parts that wait for a route.
    pub(crate) fn backlog(&self, route: Route) -> (u64, usize) {
        self.queues.backlog(route)
    }

    /// Brings in threads for the claims that wait beyond the caller's next one.
    pub(crate) fn recruit(self: &Arc<Job>, route: Route) {
        let pace = self.pace(route);
        if self.threads.load(Relaxed) >= pace.width {
            return;
        }
        let (bytes, parts) = self.backlog(route);
        let claims = (bytes.div_ceil(pace.bytes) as usize).max(parts.div_ceil(pace.parts));
        let wanted = claims.min(pace.width);
        let mut woken = 0;
        let one_more = |threads| (threads < wanted).then_some(threads + 1);
        while woken < WAKE_UPS
            && self
                .threads
                .fetch_update(Relaxed, Relaxed, one_more)
                .is_ok()
        {
            let job = Arc::clone(self);
            let work = Box::new(move || job.work_as_worker());
            let limit = pace.width.max(self.tuning.threads);
            match self.pool.offer(limit, work, self.tuning.spin) {
                Started::AtOnce => {}
                Started::Slowly => woken += 1,
                Started::Never => {
                    self.threads.fetch_sub(1, Relaxed);
                    return;
                }
            }
        }
    }

    /// Takes parts that fit in `room` bytes, each widened to whole blocks of `block(task)` bytes.
    /// A part is cut only where a block ends. `room` is at least a block.
    pub(crate) fn claim(
        &self,
        route: Route,
        room: u64,
        parts: usize,
        block: impl Fn(&Task) -> u64,
    ) -> Claims<'_> {
        let block = |part: &Part| block(&self.tasks[part.task]);
        let is_over = |part: &Part| {
            let task = &self.tasks[part.task];
            task.is_cancelled() || task.has_stopped_before(part.offset)
        };
        let mut claims = Claims::new();
        while claims.is_empty() {
            let taken = (self.queues).take(route, Limit { room, parts }, block, is_over);
            if taken.is_empty() {
                break;
            }
            claims.reserve(taken.len());
            for mut part in taken {
                if let Some(last_block) = self.last_block.as_ref().filter(|_| !is_over(&part)) {
                    last_block.hold_back(&self.tasks[part.task], route, &mut part);
                    if part.len == 0 {
                        continue;
                    }
                }
                let claim = Claim {
                    job: self,
                    route,
                    part,
                };
                match is_over(&part) {
                    false => claims.push(claim),
                    true if claim.task().is_cancelled() => {
                        claim.settle(Err(Error::Cancelled));
                    }
                    true => claim.settle(Ok(0)),
                }
            }
        }
        claims
    }
}
