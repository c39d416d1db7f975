//! The queue of one batch's events.
//!
//! An event is *in flight*, *ready*, or taken. Waiters spin on copies of the two counts, which may
//! lag behind. They sleep only under the lock, where the counts are exact, so no wake-up is lost.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpudio::internal::{lock, yield_until};

use crate::status::{Code, Result};

/// A spin of about the time that going to sleep and waking again would cost.
pub const BRIEF_SPIN: Duration = Duration::from_micros(30);

/// `CUfileIOEvents_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Event {
    pub cookie: usize,
    pub status: c_int,
    pub result: isize,
}

#[derive(Default)]
pub struct EventQueue {
    state: Mutex<State>,
    woken: Condvar,
    /// Copies of the state's counts, for waiters that spin without the lock.
    ready: AtomicUsize,
    in_flight: AtomicUsize,
}

#[derive(Default)]
struct State {
    events: VecDeque<Event>,
    in_flight: usize,
    /// The fewest events that a sleeper waits for; none is woken before.
    wake_at: Option<usize>,
}

impl EventQueue {
    /// Announces `count` events, if they fit beside those that have not been taken yet.
    pub fn expect(&self, count: usize, capacity: usize) -> Result<()> {
        let mut state = lock(&self.state);
        Code::BatchFull.unless(state.events.len() + state.in_flight + count <= capacity)?;
        let in_flight = state.in_flight + count;
        state.events.try_reserve(in_flight)?;
        state.in_flight = in_flight;
        self.mirror(&state);
        Ok(())
    }

    pub fn push(&self, events: impl IntoIterator<Item = Event>) {
        let mut state = lock(&self.state);
        for event in events {
            state.events.push_back(event);
            state.in_flight -= 1;
        }
        self.mirror(&state);
        if state.wake_at.is_some_and(|wanted| state.satisfies(wanted)) {
            state.wake_at = None;
            drop(state);
            self.woken.notify_all();
        }
    }

    /// Waits until `wanted` events are ready, no more can come, or the time is up.
    pub fn wait(&self, wanted: usize, timeout: Option<Duration>, spin: Duration) {
        let started = Instant::now();
        let spin = timeout.map_or(spin, |timeout| timeout.min(spin));
        let has_ended = || {
            self.ready.load(Ordering::Acquire) >= wanted
                || self.in_flight.load(Ordering::Acquire) == 0
        };
        if !yield_until(spin, has_ended) {
            self.sleep(wanted, timeout.and_then(|time| started.checked_add(time)));
        }
    }

    fn sleep(&self, wanted: usize, deadline: Option<Instant>) {
        let mut state = lock(&self.state);
        while !state.satisfies(wanted) {
            let left = deadline.map_or(Duration::MAX, |at| at.duration_since(Instant::now()));
            if left.is_zero() {
                return;
            }
            state.wake_at = Some(state.wake_at.map_or(wanted, |other| other.min(wanted)));
            let woken = self.woken.wait_timeout(state, left);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Hands the oldest events, at most `max`, to `receive` and forgets them. They come in two
    /// runs, since joining those would move the whole queue.
    pub fn take(
        &self,
        max: usize,
        receive: impl FnOnce(&[Event], &[Event]) -> Result<()>,
    ) -> Result<usize> {
        let mut state = lock(&self.state);
        let count = max.min(state.events.len());
        let (first, second) = state.events.as_slices();
        let first = &first[..count.min(first.len())];
        receive(first, &second[..count - first.len()])?;
        state.events.drain(..count);
        self.mirror(&state);
        Ok(count)
    }

    fn mirror(&self, state: &State) {
        self.ready.store(state.events.len(), Ordering::Release);
        self.in_flight.store(state.in_flight, Ordering::Release);
    }
}

impl State {
    fn satisfies(&self, wanted: usize) -> bool {
        self.events.len() >= wanted || self.in_flight == 0
    }
}
