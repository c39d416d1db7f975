//! Lets small copies from many threads share one call and one wait.
//!
//! The driver serialises its calls, so threads that each copy and wait mostly wait for each other.
//! Here a few threads lead at a time. One that finds no lead free leaves its copy for the next.

use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::{Context, Copy, Error};
use crate::Direction;
use crate::sync::{Mailbox, SPIN, lock};

/// Enough that one group is on the link while the next is being queued.
const LEADERS: usize = 4;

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
        let result = self.enter().and_then(|entered| {
            entered.with_channel(|channel| {
                // SAFETY: each copy's owner vouches for it, and waits until the stream has drained.
                let queued = unsafe { channel.stream.copy(&entered, Direction::Read, &copies) };
                // Polling an event answers half a microsecond sooner than synchronising.
                let event = &channel.events[0];
                (queued.and_then(|()| event.mark(&entered, &channel.stream)))
                    .and_then(|()| event.wait(&entered, SPIN))
                    .inspect_err(|_| drop(channel.stream.drain(&entered)))
            })?
        });
        self.hand_over_lead();
        for other in others {
            other.mailbox.put(Word::Done(result.clone()));
        }
        result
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
