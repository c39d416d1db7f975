//! Threads that start on demand, spin briefly while work keeps coming, sleep, and end when long idle.
//!
//! This is not a general-purpose pool, because it must survive `fork` and serve `atexit` handlers.
//!
//! A thread is *busy*, *idle* (its inbox is in `State::idle`), or *gone*. Two races are allowed:
//! - A thread is picked just as its idle time ends. It then finds its inbox missing from the list,
//!   and waits for the work that is on its way.
//! - Work in the backlog is taken by a thread other than the one that was started for it.

mod watchdog;

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::PerProcess;
use super::sync::{Oneshot, catch_panic, lock};
use super::thread::{self, Role};
use crate::types::FileId;

/// The threads for work that keeps a CPU busy.
pub(crate) static CPU_POOL: PerProcess<Pool> = PerProcess::new();
/// The threads for work that waits for storage, so that a stuck file slows no cached read.
pub(crate) static STORAGE_POOL: PerProcess<Pool> = PerProcess::new();
/// The threads for work that waits for a server, whose many calls would leave none for the disks.
pub(crate) static SERVER_POOL: PerProcess<Pool> = PerProcess::new();
/// The threads that open and read many files, whichever storage those turn out to be on.
pub(crate) static FILES_POOL: PerProcess<Pool> = PerProcess::new();

pub(crate) type Work = Box<dyn FnOnce() + Send>;
type Spawner = Box<dyn Fn(Work) -> io::Result<()> + Send + Sync>;
/// Work, and how long its thread spins for more afterwards.
type Assignment = (Work, Duration);

const MAX_THREADS: usize = 256;
const MAX_IDLE: Duration = Duration::from_secs(20);
/// The most extra threads for one stall: few, so that slow storage does not breed threads.
const MAX_NEW_RESCUERS: usize = 8;

pub(crate) struct Pool {
    /// Starts the threads, if the thread that needs one may not do so itself. It never ends.
    spawner: Option<Spawner>,
    max_threads: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    threads: usize,
    /// The inboxes of idle threads. The last thread is the likeliest to be still spinning.
    idle: Vec<Arc<Oneshot<Assignment>>>,
    /// Work that waits for a thread, each with the file that it is for, if any.
    backlog: VecDeque<(Assignment, Option<FileId>)>,
    /// Whether no thread has taken from the backlog since the watchdog saw work in it.
    stalled: bool,
    /// The files whose backlog has an extra thread, beyond `max_threads`.
    rescued: BTreeSet<Option<FileId>>,
}

/// What it took to get a thread.
#[derive(PartialEq)]
pub(crate) enum Started {
    /// The thread was spinning.
    AtOnce,
    /// It took a system call, which cost the caller some microseconds.
    Slowly,
    Never,
}

impl Default for Pool {
    fn default() -> Self {
        Pool {
            spawner: None,
            max_threads: MAX_THREADS,
            state: Mutex::default(),
        }
    }
}

impl Pool {
    /// A pool with no limit, for work whose callers each wait for it.
    pub(super) fn with_spawner(
        spawner: impl Fn(Work) -> io::Result<()> + Send + Sync + 'static,
    ) -> Pool {
        Pool {
            spawner: Some(Box::new(spawner)),
            max_threads: usize::MAX,
            state: Mutex::default(),
        }
    }

    /// Runs `work` on a thread of its own, or queues it once there are too many. The thread then
    /// spins for `spin`. Hands the work back if the system grants no thread at all.
    pub(crate) fn run(
        &'static self,
        file: Option<FileId>,
        work: Work,
        spin: Duration,
    ) -> Result<(), Work> {
        let mut state = lock(&self.state);
        if let Some(inbox) = state.idle.pop() {
            drop(state);
            inbox.put((work, spin));
            return Ok(());
        }
        // Spawning under the lock keeps the backlog from being left with no thread.
        if state.threads < self.max_threads && self.spawn(Box::new(|| self.serve())) {
            state.threads += 1;
        }
        if state.threads == 0 {
            return Err(work);
        }
        state.backlog.push_back(((work, spin), file));
        drop(state);
        watchdog::watch(self);
        Ok(())
    }

    /// As [`run`](Self::run). With no thread to be had, the caller does the work itself.
    pub(crate) fn run_or_block(&'static self, file: Option<FileId>, work: Work, spin: Duration) {
        self.run(file, work, spin).unwrap_or_else(|work| work());
    }

    /// Runs `work` only if fewer than `limit` threads are busy.
    pub(crate) fn offer(&'static self, limit: usize, work: Work, spin: Duration) -> Started {
        let mut state = lock(&self.state);
        if state.threads - state.idle.len() >= limit.min(self.max_threads) {
            return Started::Never;
        }
        let inbox = state.idle.pop();
        drop(state);
        let Some(inbox) = inbox else {
            let queued = self.run(None, work, spin);
            return queued.map_or(Started::Never, |()| Started::Slowly);
        };
        if inbox.put((work, spin)) {
            Started::Slowly
        } else {
            Started::AtOnce
        }
    }

    fn spawn(&self, body: Work) -> bool {
        match &self.spawner {
            Some(spawner) => spawner(body).is_ok(),
            None => thread::spawn(Role::Worker, body).is_ok(),
        }
    }

    pub(super) fn has_threads(&self) -> bool {
        let state = lock(&self.state);
        state.threads + state.rescued.len() > 0
    }

    /// Whether any thread is alive for this pool's sake, its spawner included.
    fn keeps_threads(&self) -> bool {
        self.spawner.is_some() || self.has_threads()
    }

    fn is_idle(&self) -> bool {
        let state = lock(&self.state);
        state.threads == state.idle.len() && state.rescued.is_empty()
    }

    /// If the backlog has not moved since the last call, every thread may be stuck on a few files.
    /// Each other file in the backlog then gets an extra thread, the newest first.
    fn relieve_stall(&'static self) {
        let state = &mut *lock(&self.state);
        if !std::mem::replace(&mut state.stalled, !state.backlog.is_empty()) {
            return;
        }
        let max_rescued = state.rescued.len() + MAX_NEW_RESCUERS;
        for &(_, file) in state.backlog.iter().rev() {
            if !state.rescued.contains(&file) {
                let rescue = Box::new(move || self.rescue(file));
                if state.rescued.len() == max_rescued || !self.spawn(rescue) {
                    return;
                }
                state.rescued.insert(file);
            }
        }
    }

    /// Works off one file's share of the backlog.
    fn rescue(&self, file: Option<FileId>) {
        loop {
            let mut state = lock(&self.state);
            let place = state.backlog.iter().position(|(_, one)| *one == file);
            let Some(((work, _), _)) = place.and_then(|place| state.backlog.remove(place)) else {
                state.rescued.remove(&file);
                return;
            };
            drop(state);
            catch_panic(work);
        }
    }

    /// The body of each thread.
    fn serve(&self) {
        let (inbox, mut spin) = (Arc::default(), Duration::ZERO);
        while let Some((work, next_spin)) = self.next_assignment(&inbox, spin) {
            spin = next_spin;
            // The work reports its own failures. The thread must live on, to keep the count true.
            catch_panic(work);
        }
    }

    /// Returns `None` if the thread is to end.
    fn next_assignment(
        &self,
        inbox: &Arc<Oneshot<Assignment>>,
        spin: Duration,
    ) -> Option<Assignment> {
        let mut state = lock(&self.state);
        if let Some((assignment, _)) = state.backlog.pop_front() {
            state.stalled = false;
            return Some(assignment);
        }
        state.idle.push(Arc::clone(inbox));
        drop(state);
        inbox.take_within(spin, MAX_IDLE).or_else(|| {
            let mut state = lock(&self.state);
            let Some(place) = state.idle.iter().position(|one| Arc::ptr_eq(one, inbox)) else {
                drop(state);
                return Some(inbox.take(Duration::ZERO));
            };
            state.idle.remove(place);
            state.threads -= 1;
            None
        })
    }
}
