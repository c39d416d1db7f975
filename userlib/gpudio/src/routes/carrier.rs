//! Copies between pinned slots and the GPU: by the context's conveyor, or for a stream request by
//! the courier on the caller's stream.

use std::time::Duration;

use crate::Direction;
use crate::cuda::{Conveyor, Copy, Courier, Entered, Error, Receipt, Ticket};
use crate::exec::Block;

pub(super) enum Carrier<'a> {
    Conveyor(&'a Conveyor, &'a Entered),
    Courier(&'a Courier, Direction),
}

/// Copies that may be in flight.
#[must_use]
pub(super) enum Underway<'a> {
    Conveyor(Receipt<'a>),
    /// And whether all were posted.
    Courier(Vec<Ticket>, Result<(), Error>),
}

impl<'a> Carrier<'a> {
    /// # Safety
    ///
    /// The host ranges lie in `block`. All ranges must stay valid until the wait has returned.
    pub(super) unsafe fn send(&self, block: &Block, copies: &[Copy]) -> Underway<'a> {
        let (courier, direction) = match *self {
            Carrier::Conveyor(conveyor, entered) => {
                // SAFETY: the caller vouches for the ranges.
                return Underway::Conveyor(unsafe { conveyor.post(entered, copies) });
            }
            Carrier::Courier(courier, direction) => (courier, direction),
        };
        let mut tickets = Vec::new();
        let posted = copies.iter().try_for_each(|copy| {
            let (to, from) = match (direction, block.seen_by_gpu(copy.host)) {
                (Direction::Read, host) => (copy.device, host),
                (Direction::Write, host) => (host, copy.device),
            };
            // SAFETY: as above.
            tickets.extend(unsafe { courier.post(to, from, copy.len as u64) }?);
            Ok(())
        });
        Underway::Courier(tickets, posted)
    }
}

impl Underway<'_> {
    /// Spins for `spin`, then naps.
    pub(super) fn wait(self, spin: Duration) -> Result<(), Error> {
        match self {
            Underway::Conveyor(receipt) => receipt.wait(spin),
            Underway::Courier(tickets, posted) => {
                (tickets.into_iter().try_for_each(|ticket| ticket.wait(spin))).and(posted)
            }
        }
    }
}
