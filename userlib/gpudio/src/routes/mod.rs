//! The routes. Each works off its queue of a job, on every thread that has joined the job.

mod copier;
mod direct;
mod host;
mod mapped;
mod relay;
mod staged;
mod write_mapping;

use std::sync::Arc;

use self::copier::Copier;
use crate::cuda::Context;
use crate::exec::Job;
use crate::{Error, Result, Route};

pub(crate) use staged::{SMALL_READ, read_small};
pub(crate) use write_mapping::WriteMapping;

/// Returns once the route's queue is empty. Fails only before it has claimed anything.
pub(crate) fn run(route: Route, job: &Arc<Job>) -> Result<()> {
    if route == Route::Host {
        return host::run(job);
    }
    let context = job.context.ok_or(Error::Internal)?;
    if let Some(booking) = job.booking() {
        return run_with(
            route,
            job,
            context,
            &Copier::Courier(&booking.courier, Default::default()),
        );
    }
    let entered = context.enter()?;
    entered
        .with_channel(|channel| run_with(route, job, context, &Copier::Driver(&entered, channel)))?
}

fn run_with(
    route: Route,
    job: &Arc<Job>,
    context: &'static Context,
    copier: &Copier<'_>,
) -> Result<()> {
    match (route, copier) {
        (Route::Direct, _) => direct::run(job, copier),
        (Route::Relay, _) => relay::run(job, context, copier),
        (Route::Mapped, Copier::Driver(entered, channel)) => mapped::run(job, entered, channel),
        (Route::Staged, _) => staged::run(job, context, copier),
        _ => Err(Error::Internal),
    }
}
