//! A part of a request in the hands of one thread.

use smallvec::SmallVec;

use super::{Job, Task};
use crate::plan::is_unavoidable;
use crate::{Error, Reason, Result, Route};

#[derive(Clone, Copy)]
pub(super) struct Part {
    pub task: usize,
    pub offset: u64,
    pub len: u64,
    pub reason: Option<Reason>,
}

/// A part that one thread must settle or pass on. If it is dropped instead, its request fails.
pub(crate) struct Claim<'a> {
    pub(super) job: &'a Job,
    pub(super) route: Route,
    pub(super) part: Part,
}

pub(crate) type Claims<'a> = SmallVec<[Claim<'a>; 2]>;

impl<'a> Claim<'a> {
    pub(crate) fn task(&self) -> &'a Task {
        &self.job.tasks[self.part.task]
    }

    pub(crate) fn len(&self) -> u64 {
        self.part.len
    }

    pub(crate) fn file_offset(&self) -> u64 {
        self.task().request.file_offset + self.part.offset
    }

    pub(crate) fn address(&self) -> u64 {
        self.task().request.address() + self.part.offset
    }

    /// Splits off the first `len` bytes, or all if there are fewer.
    pub(crate) fn split(&mut self, len: u64) -> Claim<'a> {
        let len = len.min(self.part.len);
        let part = Part { len, ..self.part };
        (self.part.offset, self.part.len) = (part.offset + len, self.part.len - len);
        Claim { part, ..*self }
    }

    /// Counts the bytes under another route, which has already dealt with them.
    pub(crate) fn counted_as(mut self, route: Route, reason: Reason) -> Self {
        (self.route, self.part.reason) = (route, Some(reason));
        self
    }

    /// Reports how many bytes arrived. Fewer than all means that the file ended there.
    pub(crate) fn settle(mut self, moved: Result<u64>) {
        self.settle_in_place(moved);
    }

    pub(crate) fn settle_whole(self, result: Result<()>) {
        let len = self.len();
        self.settle(result.map(|()| len));
    }

    /// Leaves the part to a later route, with a new reason or the one that it has.
    pub(crate) fn pass_on(mut self, route: Route, reason: Option<Reason>) {
        let reason = reason.or(self.part.reason);
        let allowed = route.is_peer_to_peer() || self.job.tuning.policy.allow_compat;
        match reason.filter(|&reason| !allowed && !is_unavoidable(self.job.direction, reason)) {
            Some(reason) => self.settle(Err(Error::CompatModeOff(reason))),
            None if self.part.len == 0 => {}
            None => {
                self.job.requeue(
                    route,
                    Part {
                        reason,
                        ..self.part
                    },
                );
                self.part.len = 0;
            }
        }
    }

    fn settle_in_place(&mut self, moved: Result<u64>) {
        let (task, len) = (self.task(), std::mem::take(&mut self.part.len));
        if len == 0 {
            return;
        }
        if let Some(result) = task.settle(
            (self.part.offset, len),
            (self.route, self.part.reason),
            moved,
        ) {
            self.job.finish(task, result);
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if self.part.len != 0 {
            self.settle_in_place(Err(Error::Internal));
        }
    }
}
