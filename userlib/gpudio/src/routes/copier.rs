//! The GPU's side of the peer routes: by the driver on a stream of ours, or for a stream request by
//! the courier on the caller's.

use std::cell::RefCell;

use crate::cuda::{Courier, Entered, Error, Stream, Ticket};
use crate::sync::SPIN;

/// Every `unsafe` method queues work, whose ranges must stay valid until it has been drained.
pub(super) enum Copier<'a> {
    Driver(&'a Entered, &'a Stream),
    Courier(&'a Courier, RefCell<Vec<Ticket>>),
}

impl Copier<'_> {
    pub(super) unsafe fn copy_on_device(&self, to: u64, from: u64, len: u64) -> Result<(), Error> {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match self {
                Copier::Driver(entered, stream) => stream.copy_on_device(entered, to, from, len),
                Copier::Courier(courier, tickets) => {
                    tickets.borrow_mut().extend(courier.post(to, from, len)?);
                    Ok(())
                }
            }
        }
    }

    /// Later copies see the zeros.
    pub(super) unsafe fn zero(&self, address: u64, len: u64) -> Result<(), Error> {
        // SAFETY: the caller vouches for the range.
        unsafe {
            match self {
                Copier::Driver(entered, stream) => stream.fill(entered, address, 0, len),
                // A courier's blocks keep no order among themselves.
                Copier::Courier(..) => self.copy_on_device(address, 0, len).and(self.drain()),
            }
        }
    }

    /// Waits for all work.
    pub(super) fn drain(&self) -> Result<(), Error> {
        match self {
            Copier::Driver(entered, stream) => stream.drain(entered),
            Copier::Courier(_, tickets) => {
                (tickets.take().into_iter()).try_for_each(|ticket| ticket.wait(SPIN))
            }
        }
    }

    pub(super) fn flush_peer_writes(&self) -> Result<(), Error> {
        match self {
            Copier::Driver(entered, _) => entered.flush_peer_writes(),
            // On a GPU that needs it, stream requests do not go peer to peer.
            Copier::Courier(..) => Ok(()),
        }
    }
}
