//! The routes. Each works off its queue of a job, on every thread that has joined the job.

mod carrier;
mod copier;
mod direct;
mod host;
mod mapped;
mod relay;
mod staged;
mod write_mapping;

use std::sync::Arc;

use self::carrier::Carrier;
use self::copier::Copier;
use crate::exec::Job;
use crate::{Direction, Error, Result, Route};

pub(crate) use staged::{SMALL_COPY, SMALL_READ, read_small};
pub(crate) use write_mapping::WriteMapping;

/// Returns once the route's queue is empty. Fails only before it has claimed anything.
pub(crate) fn run(route: Route, job: &Arc<Job>) -> Result<()> {
    if route == Route::Host {
        return host::run(job);
    }
    let context = job.context.ok_or(Error::Internal)?;
    let run_peer = |copier: &Copier<'_>| match route {
        Route::Direct => direct::run(job, copier),
        Route::Relay => relay::run(job, context, copier),
        _ => Err(Error::Internal),
    };
    if let Some(courier) = job.booking().map(|booking| &booking.courier) {
        return match route {
            Route::Staged => staged::run(job, context, Carrier::Courier(courier, job.direction)),
            _ => run_peer(&Copier::Courier(courier, Default::default())),
        };
    }
    let entered = context.enter()?;
    match route {
        Route::Staged => {
            let conveyor = match job.direction {
                Direction::Read => &context.uploads,
                Direction::Write => &context.downloads,
            };
            staged::run(job, context, Carrier::Conveyor(conveyor, &entered))
        }
        Route::Mapped => entered.with_channel(|channel| mapped::run(job, &entered, channel))?,
        _ => entered.with_channel(|one| run_peer(&Copier::Driver(&entered, &one.stream)))?,
    }
}
