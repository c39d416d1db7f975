//! Requests that are worked on together.
//!
//! A job keeps one queue of parts for each route. Every thread that joins it claims parts until
//! none is left, and recruits more threads while that pays. A part that its route cannot finish
//! moves to a later route's queue. The thread that settles a request's last part reports it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::pace::Pace;
use super::pool::Started;
use super::{Task, Tuning};
use crate::cuda::{Context, Courier};
use crate::plan::is_unavoidable;
use crate::process::Process;
use crate::routes::{self, WriteMapping};
use crate::stats::Transfer;
use crate::sync::lock;
use crate::sys::cpu::Node;
use crate::{Direction, Engine, Error, Reason, Result, Route};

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
    tasks: Vec<Task>,
    host_pace: Pace,
    queues: Mutex<[Queue; ROUTES]>,
    threads: AtomicUsize,
    report: Report,
}

#[derive(Default)]
struct Queue {
    parts: VecDeque<Part>,
    bytes: u64,
}

#[derive(Clone, Copy)]
struct Part {
    task: usize,
    offset: u64,
    len: u64,
    reason: Option<Reason>,
}

/// A part that one thread must settle or pass on. If it is dropped instead, its request fails.
pub(crate) struct Claim<'a> {
    job: &'a Job,
    route: Route,
    part: Part,
}

pub(crate) type Claims<'a> = SmallVec<[Claim<'a>; 2]>;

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
            host_pace: Pace::of_host_io(&tasks, &file.tuning, write_mapping.is_wanted()),
            write_mapping,
            queues: Mutex::new(queues),
            threads: AtomicUsize::new(1),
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
        while let Some(route) = self.next_route() {
            self.recruit(route);
            let ran = catch_unwind(AssertUnwindSafe(|| routes::run(route, self)));
            // The route could not start, for want of memory or a context. One part pays for that,
            // which stops its request; the next may have more luck.
            if let Err(error) = ran.unwrap_or(Err(Error::Internal)) {
                if let Some(claim) = self.claim(route, u64::MAX, 1, |_| 0).pop() {
                    claim.settle(Err(error));
                }
            }
        }
        self.threads.fetch_sub(1, Relaxed);
    }

    fn next_route(&self) -> Option<Route> {
        let queues = lock(&self.queues);
        (Route::ALL.iter().copied()).find(|&route| !queues[route as usize].parts.is_empty())
    }

    /// The courier of a stream request, which has a job to itself.
    pub(crate) fn courier(&self) -> Option<&Courier> {
        self.tasks[0]
            .request
            .booking
            .as_ref()
            .map(|booking| &booking.courier)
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

impl<'a> Claim<'a> {
    pub(crate) fn task(&self) -> &'a Task {
        &self.job.tasks[self.part.task]
    }

    pub(crate) fn len(&self) -> u64 {
        self.part.len
    }

    pub(crate) fn file_offset(&self) -> u64 {
        self.task().request.file_offset + self.part.offset
    }

    pub(crate) fn address(&self) -> u64 {
        self.task().request.address() + self.part.offset
    }

    /// Splits off the first `len` bytes, or all if there are fewer.
    pub(crate) fn split(&mut self, len: u64) -> Claim<'a> {
        let len = len.min(self.part.len);
        let part = Part { len, ..self.part };
        (self.part.offset, self.part.len) = (part.offset + len, self.part.len - len);
        Claim { part, ..*self }
    }

    /// Counts the bytes under another route, which has already dealt with them.
    pub(crate) fn counted_as(mut self, route: Route, reason: Reason) -> Self {
        (self.route, self.part.reason) = (route, Some(reason));
        self
    }

    /// Reports how many bytes arrived. Fewer than all means that the file ended there.
    pub(crate) fn settle(mut self, moved: Result<u64>) {
        self.settle_in_place(moved);
    }

    pub(crate) fn settle_whole(self, result: Result<()>) {
        let len = self.len();
        self.settle(result.map(|()| len));
    }

    /// Leaves the part to a later route, with a new reason or the one that it has.
    pub(crate) fn pass_on(mut self, route: Route, reason: Option<Reason>) {
        let reason = reason.or(self.part.reason);
        let allowed = route.is_peer_to_peer() || self.job.tuning.policy.allow_compat;
        match reason.filter(|&reason| !allowed && !is_unavoidable(self.job.direction, reason)) {
            Some(reason) => self.settle(Err(Error::CompatModeOff(reason))),
            None if self.part.len == 0 => {}
            None => {
                lock(&self.job.queues)[route as usize].push(Part {
                    reason,
                    ..self.part
                });
                self.part.len = 0;
            }
        }
    }

    fn settle_in_place(&mut self, moved: Result<u64>) {
        let (task, len) = (self.task(), std::mem::take(&mut self.part.len));
        if len == 0 {
            return;
        }
        if let Some(result) = task.settle(
            (self.part.offset, len),
            (self.route, self.part.reason),
            moved,
        ) {
            task.request.file.record(self.job.direction, &result);
            // A caller's panic must not unwind past copies that are still in flight.
            let _ = catch_unwind(AssertUnwindSafe(|| (self.job.report)(task.index, result)));
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if self.part.len != 0 {
            self.settle_in_place(Err(Error::Internal));
        }
    }
}
