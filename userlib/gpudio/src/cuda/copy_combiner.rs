//! Combines the small, blocking copies of many threads into one call and one wait.
//!
//! Small copies are bound by latency, so this carries twice as many as a
//! [copy queue](super::copy_queue) would.
//!
//! A thread is a *leader*, which copies on a stream of its own, or a *waiter*, which has left its
//! copy for the next leader. A leader that finishes hands its place and all waiters' copies to one
//! waiter. Places change hands under the lock, so there are waiters only while all are taken.

use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::{Context, Error, Memcpy};
use crate::sys::sync::{Oneshot, SPIN, lock};

/// Enough leaders that one group is on the link while the next is being queued.
const MAX_LEADERS: usize = 6;
/// With this many leaders at once, the link is the limit.
const BUSY_LEADERS: usize = 4;

#[derive(Default)]
pub(crate) struct CopyCombiner(Mutex<State>);

#[derive(Default)]
struct State {
    leaders: usize,
    waiters: Vec<Waiter>,
}

struct Waiter {
    copy: Memcpy<'static>,
    reply: Arc<Oneshot<Reply>>,
}

enum Reply {
    Done(Result<(), Error>),
    /// The waiter is now a leader, and copies for these others too.
    Lead(Vec<Waiter>),
}

impl CopyCombiner {
    /// Whether so many threads copy that the link is the limit.
    pub(crate) fn is_busy(&self) -> bool {
        lock(&self.0).leaders >= BUSY_LEADERS
    }

    /// Runs a copy in the context that owns this combiner, and waits for it.
    pub(crate) fn copy(&self, context: &'static Context, copy: Memcpy<'_>) -> Result<(), Error> {
        let others = match self.lead_or_wait(copy) {
            Reply::Done(result) => return result,
            Reply::Lead(others) => others,
        };
        let copies = others.iter().map(|other| other.copy).chain([copy]);
        let copies: SmallVec<[Memcpy<'_>; 16]> = copies.collect();
        let run = |copies: &[Memcpy<'_>]| context.enter()?.copy_and_wait(copies, SPIN);
        let result = run(&copies);
        self.hand_over();
        // After a failure each copy is tried alone, so that only the one at fault fails.
        let result_of = |copy| match &result {
            Err(_) if copies.len() > 1 => run(&[copy]),
            shared => shared.clone(),
        };
        for other in others {
            other.reply.put(Reply::Done(result_of(other.copy)));
        }
        result_of(copy)
    }

    fn lead_or_wait(&self, copy: Memcpy<'_>) -> Reply {
        let mut state = lock(&self.0);
        if state.leaders < MAX_LEADERS {
            state.leaders += 1;
            return Reply::Lead(Vec::new());
        }
        let reply = Arc::<Oneshot<_>>::default();
        state.waiters.push(Waiter {
            // SAFETY: we wait for the reply, which comes once no other thread uses the copy.
            copy: unsafe { copy.detached() },
            reply: Arc::clone(&reply),
        });
        drop(state);
        reply.take(SPIN)
    }

    fn hand_over(&self) {
        let mut state = lock(&self.0);
        let Some(next) = state.waiters.pop() else {
            state.leaders -= 1;
            return;
        };
        let others = std::mem::take(&mut state.waiters);
        drop(state);
        next.reply.put(Reply::Lead(others));
    }
}
