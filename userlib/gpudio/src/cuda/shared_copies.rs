//! Lets small copies from many threads share one call and one wait.
//!
//! A few threads lead at a time, each on its own stream. One that finds no lead free leaves its
//! copy for the next. Small copies are bound by latency, so this carries twice as many as the
//! conveyor's one stream would.

use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::{Channel, Context, Copy, Error};
use crate::Direction;
use crate::sync::{Mailbox, SPIN, lock};

/// Enough that one group is on the link while the next is being queued.
const LEADERS: usize = 6;
/// With this many at once, the link is the limit.
const CROWD: usize = 4;

#[derive(Default)]
pub(super) struct SharedCopies(Mutex<Line>);

#[derive(Default)]
struct Line {
    leaders: usize,
    waiting: Vec<Waiter>,
}

struct Waiter {
    copy: Copy,
    mailbox: Arc<Mailbox<Word>>,
}

enum Word {
    Done(Result<(), Error>),
    /// Lead these others.
    Lead(Vec<Waiter>),
}

impl Context {
    pub(crate) fn uploads_are_crowded(&self) -> bool {
        lock(&self.shared_copies.0).leaders >= CROWD
    }

    /// Copies to the device, and waits.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid.
    pub(crate) unsafe fn upload(&'static self, copy: Copy) -> Result<(), Error> {
        let mut line = lock(&self.shared_copies.0);
        let mut others = Vec::new();
        if line.leaders < LEADERS {
            line.leaders += 1;
            drop(line);
        } else {
            let mailbox = Arc::<Mailbox<_>>::default();
            line.waiting.push(Waiter {
                copy,
                mailbox: Arc::clone(&mailbox),
            });
            drop(line);
            match mailbox.take(SPIN) {
                Word::Done(result) => return result,
                Word::Lead(group) => others = group,
            }
        }

        let copies = others.iter().map(|other| other.copy).chain([copy]);
        let copies: SmallVec<[Copy; 16]> = copies.collect();
        // SAFETY: each copy's owner vouches for it, and waits until it has its result.
        let run = |copies: &[Copy]| unsafe { self.upload_together(copies) };
        let result = run(&copies);
        self.hand_over_lead();
        // After a failure each is tried alone, so that only the one at fault fails.
        let result_of = |copy| match &result {
            Err(_) if copies.len() > 1 => run(&[copy]),
            shared => shared.clone(),
        };
        for other in others {
            other.mailbox.put(Word::Done(result_of(other.copy)));
        }
        result_of(copy)
    }

    /// # Safety
    ///
    /// All ranges must be valid.
    unsafe fn upload_together(&'static self, copies: &[Copy]) -> Result<(), Error> {
        let entered = self.enter()?;
        entered.with_channel(|Channel { stream, .. }| {
            // SAFETY: the caller vouches for the ranges, and we wait for the copies either way.
            unsafe { stream.copy(&entered, Direction::Read, copies) }
                .and_then(|()| stream.wait(&entered, SPIN))
                .inspect_err(|_| drop(stream.drain(&entered)))
        })?
    }

    fn hand_over_lead(&self) {
        let mut line = lock(&self.shared_copies.0);
        let Some(next) = line.waiting.pop() else {
            line.leaders -= 1;
            return;
        };
        let group = std::mem::take(&mut line.waiting);
        drop(line);
        next.mailbox.put(Word::Lead(group));
    }
}
