//! A planned request, and its progress.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, Weak};

use super::Report;
use crate::cuda::{Context, Mapping};
use crate::file::{Access, Descriptor, MIN_BLOCK};
use crate::peer::Window;
use crate::plan::{Pieces, Terms};
use crate::stats::Transfer;
use crate::sync::{lock, shielded};
use crate::{Direction, Error, Reason, Request, Result, Route};

/// Small, because other cores read what one has planned, and a batch has many.
pub(crate) struct Task {
    /// Its place among the requests that were submitted together.
    pub index: usize,
    pub request: Request,
    /// `None` for host memory.
    pub context: Option<&'static Context>,
    /// Where the buffer's allocation starts.
    pub allocation: u64,
    /// Tells whether the buffer has been freed since. A stream request has none: freeing waits for it.
    pub probe: Option<Mapping>,
    pub pieces: Pieces,
    pub terms: Option<Terms>,
    /// Weak, so that deregistering waits only for DMA that is under way.
    pub window: Weak<Window>,
    /// How host routes read the file.
    pub access: Access,
    /// Whether host I/O is expected to wait for storage.
    pub waits: bool,
    pub progress: Progress,
}

#[derive(Default)]
pub(crate) struct Progress {
    state: Mutex<State>,
    /// One more than the offset from which work is pointless; 0 while there is none.
    stop: AtomicU64,
    cancelled: AtomicBool,
}

#[derive(Default)]
struct State {
    settled: u64,
    transfer: Transfer,
    error: Option<Box<Error>>,
}

impl Task {
    pub(crate) fn descriptor(&self) -> &Descriptor {
        &self.request.file.0.descriptor
    }

    /// The unit in which its host I/O is cut, and laid out in memory.
    pub(crate) fn block(&self) -> u64 {
        match (self.request.direction, self.access) {
            (Direction::Write, _) => self.descriptor().block,
            (Direction::Read, Access::Uncached) => self.descriptor().read_block,
            (Direction::Read, Access::Cached) => MIN_BLOCK,
        }
    }

    /// The start and length of the whole blocks around a range of the file.
    pub(crate) fn blocks_around(&self, offset: u64, len: u64) -> (u64, u64) {
        let block = self.block();
        let start = offset - offset % block;
        (start, (offset + len).next_multiple_of(block) - start)
    }

    pub(crate) fn len(&self) -> u64 {
        self.pieces.last().map_or(0, |last| last.offset + last.len)
    }

    /// Where it ends in the file.
    pub(crate) fn file_end(&self) -> u64 {
        self.request.file_offset + self.len()
    }

    /// Where the block that holds its last byte starts in the file.
    pub(crate) fn last_block(&self) -> u64 {
        let block = (self.descriptor().block).max(self.terms.map_or(1, |terms| terms.block));
        (self.file_end() - 1) / block * block
    }

    /// Fails if the buffer is gone. Its address may have a new owner, which a copy must not reach.
    pub(crate) fn check_buffer(&self) -> Result<()> {
        match self.probe.is_none_or(|probe| probe.is_current()) {
            true => Ok(()),
            false => Err(Error::errno(libc::EFAULT)),
        }
    }

    /// Counts and reports the failure of a task that no job has taken.
    pub(crate) fn fail_for_want_of_memory(&self, report: &Report) {
        let result = Err(Error::errno(libc::ENOMEM));
        shielded(|| self.request.file.record(self.request.direction, &result));
        shielded(|| report(vec![(self.index, result)]));
    }

    pub(crate) fn empty_transfer(&self) -> Transfer {
        let mut transfer = Transfer::default();
        transfer.gpu = self.context.map(|context| context.gpu.ordinal());
        transfer
    }

    /// Once true, always true, even if the caller lowers the flag: its parts are no longer cut to fit.
    pub(super) fn is_cancelled(&self) -> bool {
        if self.request.is_cancelled() {
            self.progress.cancelled.store(true, Relaxed);
        }
        self.progress.cancelled.load(Relaxed)
    }

    /// Whether the file has ended before `offset`, or the request has failed.
    pub(crate) fn has_stopped_before(&self, offset: u64) -> bool {
        (1..=offset + 1).contains(&self.progress.stop.load(Relaxed))
    }

    /// Accounts for a part, of which `moved` bytes arrived. The last part gets the request's result.
    pub(super) fn settle(
        &self,
        (offset, len): (u64, u64),
        (route, reason): (Route, Option<Reason>),
        moved: Result<u64>,
    ) -> Option<Result<Transfer>> {
        let mut state = lock(&self.progress.state);
        let stop_at = match moved {
            Ok(moved) => {
                state.transfer.add(route, reason, moved);
                (moved < len).then_some(offset + moved)
            }
            Err(error) => {
                state.error.get_or_insert_with(|| Box::new(error));
                Some(0)
            }
        };
        if let Some(at) = stop_at.filter(|&at| !self.has_stopped_before(at)) {
            self.progress.stop.store(at + 1, Relaxed);
        }
        state.settled += len;
        (state.settled == self.len()).then(|| {
            let mut transfer = std::mem::take(&mut state.transfer);
            transfer.gpu = self.empty_transfer().gpu;
            // If the file changed size meanwhile, parts past the first gap do not count.
            if let Some(end) = self.progress.stop.load(Relaxed).checked_sub(1) {
                transfer.bytes = transfer.bytes.min(end);
            }
            state.error.take().map_or(Ok(transfer), |error| Err(*error))
        })
    }
}
