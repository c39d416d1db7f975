//! Threads that start on demand, spin briefly after work, sleep, and end when long idle.

use std::collections::VecDeque;
use std::io;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::sync::{Mailbox, lock, shielded};
use crate::sys;

pub(crate) type Work = Box<dyn FnOnce() + Send>;
type Spawn = Box<dyn Fn(Work) -> io::Result<()> + Send + Sync>;
/// Work, and how long to spin for more afterwards.
type Order = (Work, Duration);

const MOST_THREADS: usize = 256;
const IDLE_LIFE: Duration = Duration::from_secs(20);

pub(crate) struct Pool {
    spawn: Spawn,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    threads: usize,
    /// The last is the likeliest to be still spinning.
    idle: Vec<Arc<Mailbox<Order>>>,
    backlog: VecDeque<Order>,
}

/// What it took to get a thread.
#[derive(PartialEq)]
pub(crate) enum Started {
    AtOnce,
    /// By a system call, which took the caller some microseconds.
    Slowly,
    Never,
}

impl Default for Pool {
    fn default() -> Self {
        Pool::spawning_with(|body| sys::spawn(c"gpudio-io", body))
    }
}

impl Pool {
    pub(crate) fn spawning_with(
        spawn: impl Fn(Work) -> io::Result<()> + Send + Sync + 'static,
    ) -> Pool {
        Pool {
            spawn: Box::new(spawn),
            state: Mutex::default(),
        }
    }

    /// Runs `work` on a thread of its own, or queues it once there are too many. Hands it back if
    /// the system grants no thread at all.
    pub(crate) fn run(&'static self, work: Work, linger: Duration) -> Result<(), Work> {
        let mut state = lock(&self.state);
        if let Some(mailbox) = state.idle.pop() {
            drop(state);
            mailbox.put((work, linger));
            return Ok(());
        }
        // Spawning under the lock keeps the backlog from being left with no thread.
        if state.threads < MOST_THREADS && (self.spawn)(Box::new(|| self.serve())).is_ok() {
            state.threads += 1;
        }
        if state.threads == 0 {
            return Err(work);
        }
        state.backlog.push_back((work, linger));
        Ok(())
    }

    /// Runs `work` only if fewer than `limit` threads are busy.
    pub(crate) fn offer(&'static self, limit: usize, work: Work, linger: Duration) -> Started {
        let mut state = lock(&self.state);
        if state.threads - state.idle.len() >= limit.min(MOST_THREADS) {
            return Started::Never;
        }
        let Some(mailbox) = state.idle.pop() else {
            drop(state);
            return self
                .run(work, linger)
                .map_or(Started::Never, |()| Started::Slowly);
        };
        drop(state);
        match mailbox.put((work, linger)) {
            true => Started::Slowly,
            false => Started::AtOnce,
        }
    }

    fn serve(&self) {
        let mailbox = Arc::default();
        let mut linger = Duration::ZERO;
        while let Some((work, then)) = self.next_order(&mailbox, linger) {
            linger = then;
            // The work reports its own failures; the thread must live to keep the count true.
            shielded(work);
        }
    }

    fn next_order(&self, mailbox: &Arc<Mailbox<Order>>, linger: Duration) -> Option<Order> {
        let mut state = lock(&self.state);
        if let Some(order) = state.backlog.pop_front() {
            return Some(order);
        }
        state.idle.push(Arc::clone(mailbox));
        drop(state);
        mailbox.take_within(linger, IDLE_LIFE).or_else(|| {
            let mut state = lock(&self.state);
            let Some(place) = state
                .idle
                .iter()
                .position(|idle| Arc::ptr_eq(idle, mailbox))
            else {
                // Someone has just picked this thread, and the order is on its way.
                drop(state);
                return Some(mailbox.take(Duration::ZERO));
            };
            state.idle.remove(place);
            state.threads -= 1;
            None
        })
    }
}
