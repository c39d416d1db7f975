//! Has the GPU copy, by the driver or by the copy kernel. `docs/architecture.md` has the facts about
//! CUDA for which both are needed. Only `mapped`, whose copies must not be batched, goes round this.

use std::cell::OnceCell;
use std::time::Duration;

use crate::cuda::{Context, ContextGuard, CopyKernel, Error, Memcpy, PostedCopy, QueuedCopies};
use crate::sys::sync::SPIN;

pub(crate) enum Copier<'a> {
    /// The CUDA driver copies, on streams of ours. The context is entered on first need.
    Driver(&'static Context, OnceCell<ContextGuard>),
    /// The copy kernel copies, on the program's stream.
    Kernel(&'a CopyKernel),
}

/// Copies that may be in flight. Dropping this waits for them, so their spans outlast them.
#[must_use]
pub(crate) enum Pending<'a> {
    ByDriver(QueuedCopies<'a>),
    /// The copies that the kernel has been given, and the error that kept it from getting the rest.
    ByKernel(Vec<PostedCopy<'a>>, Result<(), Error>),
    /// Nothing is in flight: there were no copies, or they could not be started.
    Ended(Result<(), Error>),
}

impl Copier<'_> {
    /// The entered context, or `None` if this thread must not call CUDA.
    pub(crate) fn context(&self) -> Result<Option<&ContextGuard>, Error> {
        let Copier::Driver(context, guard) = self else {
            return Ok(None);
        };
        if guard.get().is_none() {
            let _ = guard.set(context.enter()?);
        }
        Ok(guard.get())
    }

    /// Starts copies of one kind. They may run in any order.
    pub(crate) fn start<'a>(&'a self, copies: &[Memcpy<'a>]) -> Pending<'a> {
        if let Copier::Kernel(kernel) = self {
            let mut posted = Vec::new();
            let post = |copy| kernel.post(copy).map(|one| posted.push(one));
            let result = copies.iter().try_for_each(post);
            return Pending::ByKernel(posted, result);
        }
        match self.context() {
            Ok(Some(guard)) if !copies.is_empty() => Pending::ByDriver(guard.queue_copies(copies)),
            entered => Pending::Ended(entered.map(drop)),
        }
    }

    /// Runs one small copy and waits for it, with the least latency.
    pub(crate) fn copy_now(&self, copy: Memcpy<'_>) -> Result<(), Error> {
        match self {
            Copier::Driver(context, _) => context.combiner.copy(context, copy),
            Copier::Kernel(kernel) => kernel.post(&copy)?.wait(SPIN),
        }
    }

    /// Whether a copy engine reads the host's memory. Only that is slowed by data which is still in
    /// a core's own cache (see `sys::arch::demote`).
    pub(crate) fn uses_copy_engine(&self) -> bool {
        matches!(self, Copier::Driver(..))
    }

    /// Makes what a disk has written visible to later copies and kernels. A stream request has
    /// nothing to do here: on a GPU that needs the flush, it never reads peer to peer.
    pub(crate) fn flush_peer_writes(&self) -> Result<(), Error> {
        self.context()?
            .map_or(Ok(()), ContextGuard::flush_peer_writes)
    }
}

impl Pending<'_> {
    /// Waits for the copies: it spins for `spin`, and then naps.
    pub(crate) fn wait(self, spin: Duration) -> Result<(), Error> {
        match self {
            Pending::Ended(result) => result,
            Pending::ByDriver(queued) => queued.wait(spin),
            Pending::ByKernel(mut posted, result) => {
                let waited = posted.iter_mut().try_for_each(|copy| copy.wait(spin));
                // After a failure the kernel is dead, and each further wait would only time out.
                posted.into_iter().for_each(std::mem::forget);
                waited.and(result)
            }
        }
    }
}
