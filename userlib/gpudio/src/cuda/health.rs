//! Finds out that a context has been destroyed or has faulted, of which CUDA tells nobody.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::{Allocation, Context, status};
use crate::sys::pool::STORAGE_POOL;
use crate::sys::sync::Cooldown;

#[derive(Default)]
pub(super) struct Health {
    /// The address of host memory that the context has pinned, and that loses its pin only when the
    /// context ends. Asking about it is always safe, while a dead context's handle must not be used.
    pub canary: OnceLock<u64>,
    /// Once set, this flag stays set.
    is_halted: AtomicBool,
    /// Whether a worker is asking about the canary now.
    is_checking: AtomicBool,
    pause: Cooldown,
}

impl Context {
    /// Whether the context is known to run no more work. Makes no CUDA call.
    pub(super) fn is_halted(&self) -> bool {
        self.health.is_halted.load(Relaxed)
    }

    /// Whether the context has been destroyed. Returns false if asking fails, and for a context
    /// that has had no stream request, and so has no canary.
    pub(super) fn has_ended(&self) -> bool {
        let canary = self.health.canary.get();
        let has_ended = canary.is_some_and(|&address| matches!(Allocation::at(address), Ok(None)));
        self.health.is_halted.fetch_or(has_ended, Relaxed);
        has_ended
    }

    /// Whether the context has been destroyed or has faulted. Only the program's own threads may
    /// ask: one of ours could be inside the context at the moment when the program destroys it.
    pub(crate) fn has_failed(&'static self) -> bool {
        if !self.has_ended() {
            let query = || self.enter()?.copy_and_wait(&[], Duration::ZERO);
            let is_fatal = query().is_err_and(|error| status::FATAL.contains(&error.code()));
            self.health.is_halted.fetch_or(is_fatal, Relaxed);
        }
        self.is_halted()
    }

    /// Has a worker ask whether the context has ended, at most once a second, for a thread that must
    /// not call CUDA itself. The answer shows in [`is_halted`](Self::is_halted).
    pub(super) fn check_in_background(&'static self) {
        let health = &self.health;
        if !health.pause.is_over() || health.is_checking.swap(true, Relaxed) {
            return;
        }
        let finish = || {
            health.pause.start();
            health.is_checking.store(false, Relaxed);
        };
        let check = Box::new(move || {
            self.has_ended();
            finish();
        });
        if STORAGE_POOL.get().run(None, check, Duration::ZERO).is_err() {
            finish();
        }
    }
}
