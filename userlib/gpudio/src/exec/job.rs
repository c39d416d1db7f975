//! Requests that are worked on together.
//!
//! A job keeps one queue of parts for each route. Every thread that joins it claims parts until
//! none is left, and recruits more threads while that pays. A part that its route cannot finish
//! moves to a later route's queue. The thread that settles a request's last part reports it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::claim::{Claim, Claims, Part};
use super::pace::Pace;
use super::pool::Started;
use super::{Task, Tuning};
use crate::cuda::Context;
use crate::process::Process;
use crate::routes::{self, WriteMapping};
use crate::stats::Transfer;
use crate::stream::Booking;
use crate::sync::lock;
use crate::sys::cpu::Node;
use crate::{Direction, Engine, Error, Result, Route};

/// Takes each request's index and result, once.
pub(crate) type Report = Arc<dyn Fn(usize, Result<Transfer>) + Send + Sync>;

/// Sleeping threads that one thread wakes at a time. Those wake others, so nobody pays for all.
const WAKE_UPS: usize = 2;
const ROUTES: usize = Route::ALL.len();

/// Its tasks share an engine, a direction and a context, and writes share a file.
pub(crate) struct Job {
    pub engine: Engine,
    pub direction: Direction,
    pub context: Option<&'static Context>,
    pub tuning: Tuning,
    pub write_mapping: WriteMapping,
    pub(super) tasks: Vec<Task>,
    host_pace: Pace,
    queues: Mutex<[Queue; ROUTES]>,
    /// Threads that have joined, or are on their way.
    threads: AtomicUsize,
    ending: Mutex<Ending>,
    report: Report,
}

/// The last result waits until no thread is in a route, since on receiving it the caller may
/// destroy its context or exit, which CUDA does not allow during a call.
#[derive(Default)]
struct Ending {
    in_routes: usize,
    reported: usize,
    last: Option<(usize, Result<Transfer>)>,
}

#[derive(Default)]
struct Queue {
    parts: VecDeque<Part>,
    bytes: u64,
}

impl Queue {
    fn push(&mut self, part: Part) {
        self.bytes += part.len;
        self.parts.push_back(part);
    }
}

impl Job {
    /// `tasks` is not empty, and neither is any task.
    pub(crate) fn new(tasks: Vec<Task>, report: Report) -> Arc<Job> {
        let mut queues: [Queue; ROUTES] = Default::default();
        for (index, task) in tasks.iter().enumerate() {
            for piece in &task.pieces {
                queues[piece.route as usize].push(Part {
                    task: index,
                    offset: piece.offset,
                    len: piece.len,
                    reason: piece.reason,
                });
            }
        }
        let first = &tasks[0];
        let file = &first.request.file.0;
        let write_mapping = WriteMapping::for_tasks(&tasks);
        Arc::new(Job {
            engine: file.engine.clone(),
            direction: first.request.direction,
            context: first.context,
            tuning: file.tuning,
            host_pace: Pace::of_host_io(&tasks, &file.tuning, write_mapping.writers()),
            write_mapping,
            queues: Mutex::new(queues),
            threads: AtomicUsize::new(1),
            ending: Mutex::default(),
            tasks,
            report,
        })
    }

    /// Starts the job on a worker.
    pub(crate) fn spawn(self: Arc<Job>) {
        let linger = self.tuning.spin;
        if let Err(work) = Process::get()
            .workers
            .run(Box::new(move || self.work_as_worker()), linger)
        {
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
        while let Some(route) = stays.then(|| self.enter_route()).flatten() {
            let ran = catch_unwind(AssertUnwindSafe(|| {
                self.recruit(route);
                routes::run(route, self)
            }));
            if let Err(error) = ran.unwrap_or(Err(Error::Internal)) {
                stays = self.fail_alone(route, error);
            }
            let mut ending = lock(&self.ending);
            ending.in_routes -= 1;
            let is_last = ending.in_routes == 0;
            let last = ending.last.take_if(|_| is_last);
            drop(ending);
            last.into_iter()
                .for_each(|(index, result)| self.deliver(index, result));
        }
    }

    /// The next route with work. If there is none, the thread has left the job.
    fn enter_route(&self) -> Option<Route> {
        let queues = lock(&self.queues);
        let route =
            (Route::ALL.iter().copied()).find(|&route| !queues[route as usize].parts.is_empty());
        match route {
            Some(_) => lock(&self.ending).in_routes += 1,
            None => _ = self.threads.fetch_sub(1, Relaxed),
        }
        route
    }

    /// For a thread that could not start a route, for want of memory or a stream. It leaves the
    /// work to the others. The last one stays, and fails a part, which stops that part's request.
    fn fail_alone(&self, route: Route, error: Error) -> bool {
        let queues = lock(&self.queues);
        let one_fewer = |threads: usize| (threads > 1).then(|| threads - 1);
        let stays = self
            .threads
            .fetch_update(Relaxed, Relaxed, one_fewer)
            .is_err();
        drop(queues);
        if let Some(claim) = stays
            .then(|| self.claim(route, u64::MAX, 1, |_| 1).pop())
            .flatten()
        {
            claim.settle(Err(error));
        }
        stays
    }

    pub(super) fn requeue(&self, route: Route, part: Part) {
        lock(&self.queues)[route as usize].push(part);
    }

    pub(super) fn finish(&self, task: &Task, result: Result<Transfer>) {
        task.request.file.record(self.direction, &result);
        let mut ending = lock(&self.ending);
        ending.reported += 1;
        if ending.reported == self.tasks.len() {
            ending.last = Some((task.index, result));
            return;
        }
        drop(ending);
        self.deliver(task.index, result);
    }

    fn deliver(&self, index: usize, result: Result<Transfer>) {
        // A caller's panic must not unwind past copies that are still in flight.
        let _ = catch_unwind(AssertUnwindSafe(|| (self.report)(index, result)));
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
        let queue = &lock(&self.queues)[route as usize];
        (queue.bytes, queue.parts.len())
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
            match Process::get().workers.offer(limit, work, self.tuning.spin) {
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
        mut room: u64,
        most: usize,
        block: impl Fn(&Task) -> u64,
    ) -> Claims<'_> {
        let (mut claims, mut dropped) = (Claims::new(), Vec::new());
        let mut queues = lock(&self.queues);
        let queue = &mut queues[route as usize];
        while let Some(waiting) = queue.parts.front_mut().filter(|_| claims.len() < most) {
            let task = &self.tasks[waiting.task];
            let (block, mut part) = (block(task).max(1), *waiting);
            let skew = (task.request.file_offset + part.offset) % block;
            let fits = (room - room % block).saturating_sub(skew);
            let over = task.request.is_cancelled() || task.has_stopped_before(part.offset);
            if !over && part.len > fits {
                // Cutting is for parts that no claim could hold; others wait for the next claim.
                if !claims.is_empty() {
                    break;
                }
                part.len = fits.max(block - skew).min(part.len);
            }
            (waiting.offset, waiting.len) = (waiting.offset + part.len, waiting.len - part.len);
            if waiting.len == 0 {
                queue.parts.pop_front();
            }
            queue.bytes -= part.len;
            let claim = Claim {
                job: self,
                route,
                part,
            };
            if over {
                dropped.push(claim);
            } else {
                room = room.saturating_sub((skew + part.len).next_multiple_of(block));
                claims.push(claim);
            }
        }
        drop(queues);
        for claim in dropped {
            let cancelled = claim.task().request.is_cancelled();
            claim.settle(if cancelled {
                Err(Error::Cancelled)
            } else {
                Ok(0)
            });
        }
        claims
    }
}
