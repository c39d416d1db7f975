//! The scheduler, which shares out planned work among threads. It moves no data itself.
//!
//! The units of work nest like this:
//!
//! - A [`Task`] is one request, with the *pieces* that the planner has cut it into, one route each.
//! - A [`Job`] is the tasks that are worked on together. It queues their pieces by route.
//! - A [`Claim`] is a piece, or a stretch of one, that one thread has taken from such a queue.
//!
//! A job is given a [`Runner`], which claims pieces and moves their bytes. [`Chunking`] says how
//! much a thread claims at once, and how many threads join in.
//!
//! Work that cannot be planned before it has begun, such as that on files which are not open yet,
//! is shared out by [`ForEach`].

mod chunking;
mod claim;
mod each;
mod gather;
mod job;
mod last_block;
mod pause;
mod queue;
mod task;
#[cfg(test)]
mod tests;

pub(crate) use chunking::Chunking;
pub(crate) use claim::{Claim, Claims, FinishedRequests};
pub(crate) use each::{ForEach, Waited};
pub(crate) use gather::Gather;
pub(crate) use job::{Job, Runner};
pub(crate) use pause::Pause;
pub(crate) use task::{IoPath, Report, Results, Task};
