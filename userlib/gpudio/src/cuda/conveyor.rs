//! Carries the copies of many threads, with one thread in the driver at a time.
//!
//! The driver serialises its calls, polls included, so threads that each copy and wait mostly wait
//! for each other. Here a thread posts its copies and gets a receipt. Whoever finds the conveyor
//! free turns it: signs the receipts of what has arrived, and submits all that was posted.
//!
//! One stream is faster than several. It takes the oldest data first, which has had time to leave
//! the cache of the core that wrote it (see `sys::cache`).

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use smallvec::SmallVec;

use super::{Copy, Entered, Error, Event, Stream};
use crate::Direction;
use crate::sync::{back_off, try_lock};

/// It belongs to one context, which is the one that its callers have entered.
pub(crate) struct Conveyor {
    direction: Direction,
    posted: SegQueue<Order>,
    /// Made on first use.
    belt: Mutex<Option<Belt>>,
}

/// Set once none of an order's copies is in flight.
type Signature = Arc<OnceLock<Result<(), Error>>>;

pub(crate) struct Receipt<'a> {
    conveyor: &'a Conveyor,
    entered: &'a Entered,
    signature: Signature,
}

struct Order {
    copies: SmallVec<[Copy; 1]>,
    signature: Signature,
}

/// Orders that are submitted together.
type Load = SmallVec<[Order; 2]>;

struct Belt {
    stream: Stream,
    /// Oldest first, each with the event that follows it.
    loads: VecDeque<(Load, Event)>,
    spare_events: Vec<Event>,
}

impl Conveyor {
    pub(super) fn new(direction: Direction) -> Conveyor {
        Conveyor {
            direction,
            posted: SegQueue::new(),
            belt: Mutex::default(),
        }
    }

    /// # Safety
    ///
    /// The ranges must stay valid until the receipt's wait has returned.
    pub(crate) unsafe fn post<'a>(&'a self, entered: &'a Entered, copies: &[Copy]) -> Receipt<'a> {
        let signature = Signature::default();
        self.posted.push(Order {
            copies: copies.into(),
            signature: Arc::clone(&signature),
        });
        self.turn(entered);
        Receipt {
            conveyor: self,
            entered,
            signature,
        }
    }

    /// Does nothing while another thread is at it.
    fn turn(&self, entered: &Entered) {
        // An order that is posted during a turn would otherwise lie until the next one.
        for _ in 0..2 {
            let Some(mut belt) = try_lock(&self.belt) else {
                return;
            };
            let take_load = || {
                (0..self.posted.len())
                    .map_while(|_| self.posted.pop())
                    .collect()
            };
            if belt.is_none() {
                match Belt::new(entered) {
                    Ok(new) => *belt = Some(new),
                    Err(error) => sign(take_load(), &Err(error)),
                }
            }
            if let Some(belt) = belt.as_mut() {
                belt.unload(entered);
                belt.submit(entered, self.direction, take_load());
            }
            drop(belt);
            if self.posted.is_empty() {
                return;
            }
        }
    }
}

impl Receipt<'_> {
    /// Spins for `spin`, then naps.
    pub(crate) fn wait(&self, spin: Duration) -> Result<(), Error> {
        let start = Instant::now();
        loop {
            if self.signature.get().is_none() {
                self.conveyor.turn(self.entered);
            }
            match self.signature.get() {
                Some(result) => return result.clone(),
                None => back_off(start, spin),
            }
        }
    }
}

/// Otherwise a panic would leave the order for another request to submit, at any later time.
impl Drop for Receipt<'_> {
    fn drop(&mut self) {
        let _ = self.wait(Duration::ZERO);
    }
}

fn sign(load: Load, result: &Result<(), Error>) {
    for order in load {
        let _ = order.signature.set(result.clone());
    }
}

impl Belt {
    fn new(entered: &Entered) -> Result<Belt, Error> {
        Ok(Belt {
            stream: entered.urgent_stream()?,
            loads: VecDeque::new(),
            spare_events: Vec::new(),
        })
    }

    fn submit(&mut self, entered: &Entered, direction: Direction, load: Load) {
        if load.is_empty() {
            return;
        }
        match self.queue(entered, direction, &load) {
            Ok(event) => self.loads.push_back((load, event)),
            Err(error) => {
                // Some of its copies may be in flight.
                let _ = self.stream.drain(entered);
                if load.len() == 1 {
                    return sign(load, &Err(error));
                }
                // Only the order at fault is to fail.
                for order in load {
                    self.submit(entered, direction, Load::from_iter([order]));
                }
            }
        }
    }

    fn queue(
        &mut self,
        entered: &Entered,
        direction: Direction,
        load: &Load,
    ) -> Result<Event, Error> {
        let event = (self.spare_events.pop()).map_or_else(|| Event::new(entered), Ok)?;
        let copies = load.iter().flat_map(|order| order.copies.iter().copied());
        let copies: SmallVec<[Copy; 16]> = copies.collect();
        // SAFETY: each order's owner vouches for its ranges until its receipt is signed.
        unsafe { self.stream.copy(entered, direction, &copies) }?;
        event.mark(entered, &self.stream)?;
        Ok(event)
    }

    /// Signs for the loads that have arrived.
    fn unload(&mut self, entered: &Entered) {
        while let Some((load, event)) = self.loads.pop_front() {
            let result = match event.is_reached(entered) {
                Ok(false) => return self.loads.push_front((load, event)),
                Ok(true) => Ok(()),
                Err(error) => {
                    let _ = self.stream.drain(entered);
                    Err(error)
                }
            };
            sign(load, &result);
            self.spare_events.push(event);
        }
    }
}
