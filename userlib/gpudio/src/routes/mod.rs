//! The routes. Each works off its queue of a job, on every thread that has joined the job.

mod direct;
mod host;
mod mapped;
mod relay;
mod staged;
mod write_mapping;

use std::sync::Arc;

use crate::exec::Job;
use crate::{Error, Result, Route};

pub(crate) use staged::{SMALL_READ, read_small};
pub(crate) use write_mapping::WriteMapping;

/// Returns once the route's queue is empty. Fails only before it has claimed anything.
pub(crate) fn run(route: Route, job: &Arc<Job>) -> Result<()> {
    if route == Route::Host {
        return host::run(job);
    }
    let entered = job.context.ok_or(Error::Internal)?.enter()?;
    entered.with_channel(|channel| match route {
        Route::Direct => direct::run(job, &entered, &channel.stream),
        Route::Relay => relay::run(job, &entered, &channel.stream),
        Route::Mapped => mapped::run(job, &entered, channel),
        _ => staged::run(job, &entered, channel),
    })?
}
