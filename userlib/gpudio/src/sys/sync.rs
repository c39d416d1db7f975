//! Locks that outlive a panic, and waits that spin before they sleep.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use rustix::time::ClockId;

/// How long a thread spins by default. Waking a sleeping one costs tens of microseconds.
pub(crate) const SPIN: Duration = Duration::from_micros(200);
const MIN_NAP: Duration = Duration::from_micros(40);
const MAX_NAP: Duration = Duration::from_millis(1);
const LOCK_TRIES: usize = 16;
const PAUSES_BETWEEN_TRIES: usize = 32;

/// Spaces out attempts at something costly. A failure is remembered for a second and no longer,
/// since a shortage of memory, threads or descriptors may pass.
#[derive(Default)]
pub(crate) struct Cooldown {
    /// The end, in milliseconds of the monotonic clock. It is 0 until the first start.
    ends: AtomicU64,
}

impl Cooldown {
    const MILLISECONDS: u64 = 1000;

    pub(crate) const fn new() -> Cooldown {
        Cooldown {
            ends: AtomicU64::new(0),
        }
    }

    pub(crate) fn start(&self) {
        let ends = Self::now() + Self::MILLISECONDS;
        self.ends.store(ends, Ordering::Relaxed);
    }

    pub(crate) fn is_over(&self) -> bool {
        let ends = self.ends.load(Ordering::Relaxed);
        ends == 0 || ends <= Self::now()
    }

    fn now() -> u64 {
        super::clock(ClockId::MonotonicCoarse).as_millis() as u64
    }
}

/// Locks a mutex, even one that a panic has poisoned.
///
/// It tries for some microseconds before it sleeps. Once one thread sleeps on a mutex, all that
/// follow do too, and each then waits for the one before it to be woken.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    for _ in 0..LOCK_TRIES {
        match try_lock(mutex) {
            Some(guard) => return guard,
            None => (0..PAUSES_BETWEEN_TRIES).for_each(|_| std::hint::spin_loop()),
        }
    }
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

pub(crate) fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn wait<'a, T>(signal: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
    signal.wait(guard).unwrap_or_else(PoisonError::into_inner)
}

/// Sleeps on `signal` while `is_blocked` holds, but no longer than `limit`.
pub(crate) fn wait_while<'a, T>(
    signal: &Condvar,
    guard: MutexGuard<'a, T>,
    limit: Duration,
    is_blocked: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    let woken = signal.wait_timeout_while(guard, limit, is_blocked);
    woken.unwrap_or_else(PoisonError::into_inner).0
}

/// Returns `None` if `work` panics.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// Calls `done` with each result. A panic over one must not lose the others.
pub(crate) fn report_each<T>(
    results: impl IntoIterator<Item = (usize, T)>,
    done: impl Fn(usize, T),
) {
    for (index, result) in results {
        catch_panic(|| done(index, result));
    }
}

/// Waits until `is_ready`, or returns false after `limit`. It yields between looks, because the
/// thread that it waits for may need this core.
pub fn yield_until(limit: Duration, mut is_ready: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !is_ready() {
        if start.elapsed() >= limit {
            return false;
        }
        std::thread::yield_now();
    }
    true
}

fn relax(waited: Duration) {
    // On a crowded machine, the thread that we wait for may need this core.
    if waited > Duration::from_micros(20) {
        std::thread::yield_now();
        (0..8).for_each(|_| std::hint::spin_loop());
    }
    // One pause only, as a small copy ends within microseconds and each pause delays the news.
    std::hint::spin_loop();
}

/// Repeats `attempt` until it gives a value, or returns `None` after `limit`. Between attempts it
/// spins for the first `spin`, and then naps ever longer.
pub(crate) fn poll<T>(
    spin: Duration,
    limit: Duration,
    mut attempt: impl FnMut() -> Option<T>,
) -> Option<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return Some(value);
        }
        match start.elapsed() {
            waited if waited >= limit => return None,
            waited if waited < spin => relax(waited),
            waited => std::thread::sleep((waited / 8).clamp(MIN_NAP, MAX_NAP)),
        }
    }
}

/// As [`poll`], for as long as it takes.
pub(crate) fn poll_forever<T>(spin: Duration, attempt: impl FnMut() -> Option<T>) -> T {
    poll(spin, Duration::MAX, attempt).expect("the time is never up")
}

/// Hands a value to one waiting thread. Once the value has been taken, it can carry another.
///
/// It is *empty* or *full*, and its receiver *awake* or *asleep*. Both change under the lock, so
/// a sender never misses a sleeper. `is_full` is only a hint that ends the receiver's spinning.
pub(crate) struct Oneshot<T> {
    is_full: AtomicBool,
    /// The value, and whether the receiver is asleep.
    state: Mutex<(Option<T>, bool)>,
    filled: Condvar,
}

impl<T> Default for Oneshot<T> {
    fn default() -> Self {
        Oneshot {
            is_full: AtomicBool::new(false),
            state: Mutex::new((None, false)),
            filled: Condvar::new(),
        }
    }
}

impl<T> Oneshot<T> {
    /// Returns whether the receiver had to be woken.
    pub(crate) fn put(&self, value: T) -> bool {
        let mut state = lock(&self.state);
        state.0 = Some(value);
        let is_asleep = state.1;
        self.is_full.store(true, Ordering::Release);
        drop(state);
        if is_asleep {
            self.filled.notify_one();
        }
        is_asleep
    }

    /// Waits for the value: it spins for `spin`, and then sleeps for at most `sleep`.
    pub(crate) fn take_within(&self, spin: Duration, sleep: Duration) -> Option<T> {
        poll(spin, spin, || {
            self.is_full.load(Ordering::Acquire).then_some(())
        });
        let mut state = lock(&self.state);
        if state.0.is_none() {
            state.1 = true;
            state = wait_while(&self.filled, state, sleep, |state| state.0.is_none());
            state.1 = false;
        }
        self.is_full.store(false, Ordering::Relaxed);
        state.0.take()
    }

    /// Waits for a value that a thread on this very CPU makes: it yields for `limit`, and then
    /// sleeps. A thread that slept at once would often be woken on another CPU.
    pub(crate) fn take_yielding(&self, limit: Duration) -> T {
        yield_until(limit, || self.is_full.load(Ordering::Acquire));
        self.take(Duration::ZERO)
    }

    /// Waits for the value as long as it takes.
    pub(crate) fn take(&self, spin: Duration) -> T {
        loop {
            if let Some(value) = self.take_within(spin, Duration::MAX) {
                return value;
            }
        }
    }
}

/// Hands values that several threads make to one waiting thread, in the order of their indices.
pub(crate) struct Collector<T> {
    values: Mutex<Vec<T>>,
    missing: AtomicUsize,
    all_there: Oneshot<()>,
}

impl<T> Collector<T> {
    /// Each of the `placeholders` is to be replaced once.
    pub(crate) fn new(placeholders: Vec<T>) -> Collector<T> {
        let all_there = Oneshot::default();
        if placeholders.is_empty() {
            all_there.put(());
        }
        Collector {
            missing: AtomicUsize::new(placeholders.len()),
            values: Mutex::new(placeholders),
            all_there,
        }
    }

    pub(crate) fn add(&self, more: impl IntoIterator<Item = (usize, T)>) {
        let (mut values, mut count) = (lock(&self.values), 0);
        for (index, value) in more {
            (values[index], count) = (value, count + 1);
        }
        drop(values);
        if self.missing.fetch_sub(count, Ordering::AcqRel) == count {
            self.all_there.put(());
        }
    }

    pub(crate) fn wait(&self, spin: Duration) -> Vec<T> {
        self.all_there.take(spin);
        std::mem::take(&mut lock(&self.values))
    }
}
