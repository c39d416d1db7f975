//! A queue that carries the copies of many threads, with one thread in the driver at a time.
//!
//! The driver serialises its calls, polls included, so threads that each copy and wait would mostly
//! wait for each other. Here a thread only *posts* its copies. Whichever thread gets the streams'
//! lock *submits* what has been posted, and *completes* all that has arrived, for everyone.
//!
//! One race is allowed: copies that are posted just as the lock's holder leaves may lie for a
//! moment. Their owner submits them itself as soon as it waits.
//!
//! # Turns
//!
//! One stream is the fastest. It takes the oldest data first, which has had time to leave the cache
//! of the core that wrote it (see `sys::arch`). But a copy engine stays with a stream for as long as
//! that has work ready, and the program's own copies wait meanwhile. So in a long run of copies,
//! three streams take *turns*. Each turn waits on the GPU for the turn before the last. Its stream
//! thus has to let others in, while the turn in between keeps the link busy.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use smallvec::SmallVec;

use super::{ContextGuard, Error, Event, Memcpy, Stream};
use crate::sys::sync::{poll_forever, try_lock};

const STREAMS: usize = 3;
/// The bytes in a turn. With half as many, a large read loses a tenth of its speed.
const TURN: u64 = 2 << 20;
/// The bytes in the first turn after the queue has been empty.
const FIRST_TURN: u64 = 16 << 20;

/// The queue for one kind of copy in one context.
#[derive(Default)]
pub(super) struct CopyQueue {
    posted: SegQueue<CopyBatch>,
    /// This lock is only ever tried, never waited for.
    streams: Mutex<Streams>,
}

/// Is set once none of a batch's copies is in flight.
type Outcome = Arc<OnceLock<Result<(), Error>>>;

/// The copies that one thread has posted together.
struct CopyBatch {
    copies: SmallVec<[Memcpy<'static>; 1]>,
    outcome: Outcome,
}

/// The batches that go to the driver in one call.
type Submission = SmallVec<[CopyBatch; 2]>;

#[derive(Default)]
struct Streams {
    /// The streams, each of which is made on first use.
    all: Vec<Stream>,
    /// The number of the present turn, and the bytes that it still takes.
    turn: usize,
    room: u64,
    /// The submissions in flight, oldest first.
    in_flight: VecDeque<InFlight>,
    spare_events: Vec<Event>,
}

struct InFlight {
    submission: Submission,
    turn: usize,
    /// The event that follows the submission's copies.
    end: Event,
}

/// Copies in a [`CopyQueue`]. Dropping this waits for them, so it must never be leaked.
pub(crate) struct QueuedCopies<'a> {
    queue: &'a CopyQueue,
    guard: &'a ContextGuard,
    outcome: Outcome,
}

impl ContextGuard {
    /// Posts copies to the context's queue for their kind. There is at least one.
    pub(crate) fn queue_copies<'a>(&'a self, copies: &[Memcpy<'a>]) -> QueuedCopies<'a> {
        let queued = QueuedCopies {
            queue: &self.context.queues[copies[0].kind as usize],
            guard: self,
            outcome: Outcome::default(),
        };
        // SAFETY: `queued` borrows the spans, and waits for the copies before it goes.
        let detach = |copy: &Memcpy<'a>| unsafe { copy.detached() };
        queued.queue.posted.push(CopyBatch {
            copies: copies.iter().map(detach).collect(),
            outcome: Arc::clone(&queued.outcome),
        });
        queued.queue.make_progress(self);
        queued
    }
}

impl QueuedCopies<'_> {
    /// Waits for the copies: it spins for `spin`, and then naps.
    pub(crate) fn wait(&self, spin: Duration) -> Result<(), Error> {
        poll_forever(spin, || {
            if self.outcome.get().is_none() {
                self.queue.make_progress(self.guard);
            }
            self.outcome.get().cloned()
        })
    }
}

impl Drop for QueuedCopies<'_> {
    fn drop(&mut self) {
        let _ = self.wait(Duration::ZERO);
    }
}

impl CopyQueue {
    /// Completes and submits batches for all threads, unless another thread is doing so.
    fn make_progress(&self, guard: &ContextGuard) {
        // The second round takes the batches that were posted during the first.
        for _ in 0..2 {
            let Some(mut streams) = try_lock(&self.streams) else {
                return;
            };
            streams.complete_arrived(guard);
            let posted = std::iter::from_fn(|| self.posted.pop());
            streams.submit_in_turns(guard, posted.take(self.posted.len()));
            drop(streams);
            if self.posted.is_empty() {
                return;
            }
        }
    }
}

fn complete(submission: Submission, result: &Result<(), Error>) {
    for batch in submission {
        let _ = batch.outcome.set(result.clone());
    }
}

impl Streams {
    /// Submits batches, those of one turn together.
    fn submit_in_turns(&mut self, guard: &ContextGuard, batches: impl Iterator<Item = CopyBatch>) {
        if self.in_flight.is_empty() {
            self.room = FIRST_TURN;
        }
        let mut submission = Submission::new();
        for batch in batches {
            if self.room == 0 {
                self.submit(guard, std::mem::take(&mut submission));
                (self.turn, self.room) = (self.turn + 1, TURN);
            }
            let len = batch.copies.iter().map(|copy| copy.len).sum();
            self.room = self.room.saturating_sub(len);
            submission.push(batch);
        }
        self.submit(guard, submission);
    }

    fn submit(&mut self, guard: &ContextGuard, submission: Submission) {
        if submission.is_empty() {
            return;
        }
        match self.enqueue(guard, &submission) {
            Ok(end) => self.in_flight.push_back(InFlight {
                submission,
                turn: self.turn,
                end,
            }),
            Err(error) => {
                self.synchronize(guard);
                if submission.len() == 1 {
                    return complete(submission, &Err(error));
                }
                // Each batch is tried alone, so that only the one at fault fails.
                for batch in submission {
                    self.submit(guard, Submission::from_iter([batch]));
                }
            }
        }
    }

    fn enqueue(&mut self, guard: &ContextGuard, submission: &Submission) -> Result<Event, Error> {
        let own = self.turn % STREAMS;
        if self.all.len() <= own {
            match Stream::urgent(guard) {
                Ok(stream) => self.all.push(stream),
                // With fewer streams the copies are still right, and only take no turns.
                Err(error) if self.all.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
        let stream = &self.all[own % self.all.len()];
        let starts_turn = (self.in_flight.back()).is_some_and(|last| last.turn != self.turn);
        if starts_turn {
            let before_last = self.in_flight.iter().rfind(|one| one.turn + 2 <= self.turn);
            before_last.map_or(Ok(()), |one| stream.borrow().wait_for(guard, &one.end))?;
        }
        let spare = self.spare_events.pop();
        let event = spare.map_or_else(|| Event::new(guard), Ok)?;
        let copies = submission.iter().flat_map(|batch| &batch.copies);
        let copies: SmallVec<[Memcpy<'_>; 16]> = copies.copied().collect();
        // SAFETY: each batch's owner borrows its spans until its outcome is set.
        unsafe { stream.enqueue(guard, &copies) }?;
        event.mark(guard, stream.borrow())?;
        Ok(event)
    }

    /// Waits for all copies. After an error, some may be in flight with no event to tell of it.
    fn synchronize(&self, guard: &ContextGuard) {
        for stream in &self.all {
            let _ = stream.borrow().synchronize(guard);
        }
    }

    fn complete_arrived(&mut self, guard: &ContextGuard) {
        while let Some(oldest) = self.in_flight.pop_front() {
            let is_reached = oldest.end.is_reached(guard);
            match is_reached {
                Ok(false) => return self.in_flight.push_front(oldest),
                Ok(true) => {}
                Err(_) => self.synchronize(guard),
            }
            complete(oldest.submission, &is_reached.map(drop));
            self.spare_events.push(oldest.end);
        }
    }
}
