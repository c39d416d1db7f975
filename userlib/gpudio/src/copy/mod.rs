//! The GPU's side of a request: the pinned host memory that it uses, and who makes its copies.
//!
//! Both depend on whether the request runs in the order of a CUDA stream. The entry point decides
//! that once, by giving the request its [`CopyResources`]. The routes only use what those give them.

mod copier;
mod pinned;

use std::sync::Arc;

use crate::cuda::{Context, CopyKernel};
use crate::error::Result;

pub(crate) use copier::{Copier, Pending};
pub(crate) use pinned::{BudgetShare, PINNED, SMALL_SLOT, STREAM_SLOT, SlotPair, StreamSlots};

/// Where a request gets its copier and its pinned slots.
#[derive(Clone)]
pub(crate) enum CopyResources {
    /// From the CUDA driver and the process's pool, when they are needed.
    OnDemand,
    /// From what was set aside when a stream request was queued. Such a request must not call CUDA.
    Reserved(Arc<ReservedForStream>),
}

/// What a stream request copies with.
pub(crate) struct ReservedForStream {
    pub kernel: CopyKernel,
    /// This is `None` for a buffer in host memory.
    pub slots: Option<StreamSlots>,
}

impl CopyResources {
    /// A copier for the calling thread.
    pub(crate) fn copier(&self, context: &'static Context) -> Copier<'_> {
        match self {
            CopyResources::OnDemand => Copier::Driver(context, Default::default()),
            CopyResources::Reserved(reserved) => Copier::Kernel(&reserved.kernel),
        }
    }

    /// Two slots. On demand they have `len` bytes each if `budget`, the limit on all pinned memory,
    /// allows, and else at least [`SMALL_SLOT`]. A stream request's always have [`STREAM_SLOT`].
    pub(crate) fn slots(
        &self,
        context: &'static Context,
        len: u64,
        budget: u64,
    ) -> Result<SlotPair> {
        let reserved = match self {
            CopyResources::OnDemand => None,
            CopyResources::Reserved(reserved) => reserved.slots.as_ref(),
        };
        reserved.map_or_else(
            || PINNED.get().take(context, len, budget),
            StreamSlots::take,
        )
    }
}
