//! A queue that carries the copies of many threads, with one thread in the driver at a time.
//!
//! The driver serialises its calls, polls included, so threads that each copy and wait would mostly
//! wait for each other. Here a thread only *posts* its copies. Whichever thread gets the stream's
//! lock *submits* all that has been posted, and *completes* all that has arrived, for everyone.
//!
//! One race is allowed: copies that are posted just as the lock's holder leaves may lie for a
//! moment. Their owner submits them itself as soon as it waits.
//!
//! One stream is faster than several. It takes the oldest data first, which has had time to leave
//! the cache of the core that wrote it (see `sys::arch`).

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use smallvec::SmallVec;

use super::{ContextGuard, Error, Event, Memcpy, Stream};
use crate::sys::sync::{poll_forever, try_lock};

/// The queue for one kind of copy in one context.
#[derive(Default)]
pub(super) struct CopyQueue {
    posted: SegQueue<CopyBatch>,
    /// The stream is made on first use. This lock is only ever tried, never waited for.
    stream: Mutex<Option<StreamState>>,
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

struct StreamState {
    stream: Stream,
    /// The submissions in flight, oldest first, each with the event that follows it.
    in_flight: VecDeque<(Submission, Event)>,
    spare_events: Vec<Event>,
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
            let Some(mut state) = try_lock(&self.stream) else {
                return;
            };
            if state.is_none() {
                match StreamState::new(guard) {
                    Ok(new) => *state = Some(new),
                    Err(error) => complete(self.take_posted(), &Err(error)),
                }
            }
            if let Some(state) = state.as_mut() {
                state.complete_arrived(guard);
                state.submit(guard, self.take_posted());
            }
            drop(state);
            if self.posted.is_empty() {
                return;
            }
        }
    }

    fn take_posted(&self) -> Submission {
        let posted = std::iter::from_fn(|| self.posted.pop());
        posted.take(self.posted.len()).collect()
    }
}

fn complete(submission: Submission, result: &Result<(), Error>) {
    for batch in submission {
        let _ = batch.outcome.set(result.clone());
    }
}

impl StreamState {
    fn new(guard: &ContextGuard) -> Result<StreamState, Error> {
        Ok(StreamState {
            stream: Stream::urgent(guard)?,
            in_flight: VecDeque::new(),
            spare_events: Vec::new(),
        })
    }

    fn submit(&mut self, guard: &ContextGuard, submission: Submission) {
        if submission.is_empty() {
            return;
        }
        match self.enqueue(guard, &submission) {
            Ok(event) => self.in_flight.push_back((submission, event)),
            Err(error) => {
                // Some of the copies may be in flight.
                let _ = self.stream.borrow().synchronize(guard);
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
        let spare = self.spare_events.pop();
        let event = spare.map_or_else(|| Event::new(guard), Ok)?;
        let copies = submission.iter().flat_map(|batch| &batch.copies);
        let copies: SmallVec<[Memcpy<'_>; 16]> = copies.copied().collect();
        // SAFETY: each batch's owner borrows its spans until its outcome is set.
        unsafe { self.stream.enqueue(guard, &copies) }?;
        event.mark(guard, self.stream.borrow())?;
        Ok(event)
    }

    fn complete_arrived(&mut self, guard: &ContextGuard) {
        while let Some((submission, event)) = self.in_flight.pop_front() {
            let is_reached = event.is_reached(guard);
            match is_reached {
                Ok(false) => return self.in_flight.push_front((submission, event)),
                Ok(true) => {}
                Err(_) => drop(self.stream.borrow().synchronize(guard)),
            }
            complete(submission, &is_reached.map(drop));
            self.spare_events.push(event);
        }
    }
}
