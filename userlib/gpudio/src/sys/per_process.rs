//! Statics that a forked child starts afresh.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A number that differs between this process and the children that it forks from now on.
#[inline]
pub(crate) fn generation() -> u32 {
    static IS_COUNTING: AtomicBool = AtomicBool::new(false);
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, Relaxed);
    }
    // Threads that race here each register the handler, which is harmless. Waiting for each other
    // would hang a child that is forked meanwhile.
    if !IS_COUNTING.load(Acquire) {
        // SAFETY: the handler only adds to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
        IS_COUNTING.store(true, Release);
    }
    FORKS.load(Relaxed)
}

/// A value that each process makes on first use, and never drops.
///
/// It stays intact for `atexit` handlers and destructors. A forked child abandons its parent's
/// value, whose locks may belong to threads that the child does not have.
pub struct PerProcess<T> {
    /// Null, or a leaked box with the [`generation`] that made the value.
    current: AtomicPtr<(u32, T)>,
    _shared: PhantomData<T>,
}

impl<T: Default> PerProcess<T> {
    /// A static that has no value yet.
    #[allow(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        PerProcess {
            current: AtomicPtr::new(null_mut()),
            _shared: PhantomData,
        }
    }

    /// This process's value.
    #[inline]
    pub fn get(&self) -> &T {
        let seen = self.current.load(Acquire);
        // SAFETY: the pointer is null or comes from a box that is never freed.
        match unsafe { seen.as_ref() } {
            Some((made_in, value)) if *made_in == FORKS.load(Relaxed) => value,
            _ => self.replace(seen),
        }
    }

    #[cold]
    fn replace(&self, seen: *mut (u32, T)) -> &T {
        let fresh = Box::into_raw(Box::new((generation(), T::default())));
        let stored = self.current.compare_exchange(seen, fresh, AcqRel, Acquire);
        if stored.is_err() {
            // SAFETY: another thread came first, so nobody else has seen this box.
            drop(unsafe { Box::from_raw(fresh) });
        }
        self.get()
    }
}
