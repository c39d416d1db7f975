//! The GPU's side of a route: by the driver on a stream of ours, or for a stream request by the
//! courier on the caller's.

use std::cell::RefCell;
use std::time::Duration;

use crate::Direction;
use crate::cuda::{Channel, Copy, Courier, Entered, Error, Ticket};
use crate::exec::Block;
use crate::sync::SPIN;

/// Every `unsafe` method queues work, whose ranges must stay valid until it has been waited for.
pub(super) enum Copier<'a> {
    Driver(&'a Entered, &'a Channel),
    Courier(&'a Courier, RefCell<Tickets>),
}

#[derive(Default)]
pub(super) struct Tickets {
    unmarked: Vec<Ticket>,
    marked: [Vec<Ticket>; 2],
}

fn wait_for(tickets: &mut Vec<Ticket>, spin: Duration) -> Result<(), Error> {
    tickets.drain(..).try_for_each(|ticket| ticket.wait(spin))
}

impl Copier<'_> {
    /// Copies between a block and the device.
    pub(super) unsafe fn copy(
        &self,
        direction: Direction,
        block: &Block,
        copies: &[Copy],
    ) -> Result<(), Error> {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            if let Copier::Driver(entered, channel) = self {
                return channel.stream.copy(entered, direction, copies);
            }
            copies.iter().try_for_each(|copy| {
                let (host, len) = (block.seen_by_gpu(copy.host), copy.len as u64);
                match direction {
                    Direction::Read => self.copy_on_device(copy.device, host, len),
                    Direction::Write => self.copy_on_device(host, copy.device, len),
                }
            })
        }
    }

    pub(super) unsafe fn copy_on_device(&self, to: u64, from: u64, len: u64) -> Result<(), Error> {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match self {
                Copier::Driver(entered, channel) => {
                    channel.stream.copy_on_device(entered, to, from, len)
                }
                Copier::Courier(courier, tickets) => {
                    tickets
                        .borrow_mut()
                        .unmarked
                        .extend(courier.post(to, from, len)?);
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
                Copier::Driver(entered, channel) => channel.stream.fill(entered, address, 0, len),
                // A courier's blocks keep no order among themselves.
                Copier::Courier(..) => self.copy_on_device(address, 0, len).and(self.drain()),
            }
        }
    }

    /// Gives the work queued so far to one half of a double buffer.
    pub(super) fn mark(&self, half: usize) -> Result<(), Error> {
        match self {
            Copier::Driver(entered, channel) => channel.events[half].mark(entered, &channel.stream),
            Copier::Courier(_, tickets) => {
                let Tickets { unmarked, marked } = &mut *tickets.borrow_mut();
                marked[half].append(unmarked);
                Ok(())
            }
        }
    }

    pub(super) fn wait(&self, half: usize, spin: Duration) -> Result<(), Error> {
        match self {
            Copier::Driver(entered, channel) => channel.events[half].wait(entered, spin),
            Copier::Courier(_, tickets) => wait_for(&mut tickets.borrow_mut().marked[half], spin),
        }
    }

    /// Waits for all work.
    pub(super) fn drain(&self) -> Result<(), Error> {
        match self {
            Copier::Driver(entered, channel) => channel.stream.drain(entered),
            Copier::Courier(..) => (self.mark(0).and(self.wait(0, SPIN))).and(self.wait(1, SPIN)),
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
