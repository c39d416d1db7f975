//! A hardware queue: a thread that runs work in order, and as late as it decently can.
//!
//! Work starts after the latency, or once somebody waits for it. So correct callers lose no time,
//! and a caller that does not wait finds that nothing has happened yet.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use crate::knobs;

const IDLE_EXIT: Duration = Duration::from_secs(1);

struct Job {
    due: Instant,
    work: Box<dyn FnOnce() + Send>,
}

/// Jobs are numbered from 1.
#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    submitted: u64,
    awaited: u64,
    done: u64,
    has_thread: bool,
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    work: Condvar,
    progress: Condvar,
}

impl Queue {
    /// Returns the job's number.
    pub fn push(self: &Arc<Self>, work: impl FnOnce() + Send + 'static) -> u64 {
        let due = Instant::now() + Duration::from_micros(knobs::LATENCY_US.get() as u64);
        let mut state = self.state.lock().unwrap();
        state.jobs.push_back(Job {
            due,
            work: Box::new(work),
        });
        state.submitted += 1;
        if !std::mem::replace(&mut state.has_thread, true) {
            let queue = self.clone();
            spawn_without_signals(move || queue.serve());
        } else if state.jobs.len() == 1 {
            self.work.notify_one();
        }
        state.submitted
    }

    fn serve(&self) {
        let mut state = self.state.lock().unwrap();
        loop {
            let Some(job) = state.jobs.front() else {
                let (next, wait) = self.work.wait_timeout(state, IDLE_EXIT).unwrap();
                state = next;
                if wait.timed_out() && state.jobs.is_empty() {
                    state.has_thread = false;
                    return;
                }
                continue;
            };
            let early = job.due.saturating_duration_since(Instant::now());
            if state.awaited <= state.done && !early.is_zero() {
                state = self.work.wait_timeout(state, early).unwrap().0;
            } else if let Some(job) = state.jobs.pop_front() {
                drop(state);
                (job.work)();
                state = self.state.lock().unwrap();
                state.done += 1;
                if state.awaited >= state.done {
                    self.progress.notify_all();
                }
            }
        }
    }
}

fn spawn_without_signals(body: impl FnOnce() + Send + 'static) {
    let (mut all, mut before) = (
        std::mem::MaybeUninit::uninit(),
        std::mem::MaybeUninit::uninit(),
    );
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = std::thread::Builder::new()
        .name("standin-queue".into())
        .spawn(body);
    // SAFETY: `before` was written above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread.expect("the CUDA stand-in cannot start a thread");
}

/// The end of one job, and so of all before it.
#[derive(Clone)]
pub struct Fence {
    pub queue: Arc<Queue>,
    pub job: u64,
}

impl Fence {
    pub fn is_done(&self) -> bool {
        self.queue.state.lock().unwrap().done >= self.job
    }

    /// Ends the latency of all up to here, and says whether it is done already.
    pub fn poll(&self) -> bool {
        let mut state = self.queue.state.lock().unwrap();
        if state.done < self.job && state.awaited < self.job {
            state.awaited = self.job;
            self.queue.work.notify_one();
        }
        state.done >= self.job
    }

    pub fn wait(&self) {
        if !self.poll() {
            let state = self.queue.state.lock().unwrap();
            drop(
                self.queue
                    .progress
                    .wait_while(state, |state| state.done < self.job),
            );
        }
    }
}

/// For watching memory: a plain store wakes nobody, so look again, soon at first and then seldom.
pub struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Self {
        Self(Duration::from_micros(20))
    }

    pub fn sleep(&mut self) {
        std::thread::sleep(self.0);
        self.0 = (self.0 * 5 / 4).min(Duration::from_millis(10));
    }
}
