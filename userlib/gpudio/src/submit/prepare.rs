//! The steps from a request to its task: validate, locate, probe and plan.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use gpudio_host::Filesystem;

use super::handover::{connect, plan_with_nvidia};
use super::locate::{Location, LookupCache};
use super::probe::probe;
use crate::cuda::Context;
use crate::error::{Error, Result};
use crate::file::OpenFile;
use crate::plan::{Facts, Pieces, uses_nvidia};
use crate::sched::{IoPath, Task};
use crate::sys;
use crate::types::{CallerMemory, Direction, Route, Segment, Segments};

/// A request as the caller made it, before anything has been checked.
#[derive(Clone)]
pub(crate) struct Operation {
    pub file: Arc<OpenFile>,
    pub direction: Direction,
    pub file_offset: u64,
    pub memory: CallerMemory,
    /// The route to take wherever that is possible, whatever the settings say.
    pub forced: Option<Route>,
    /// The caller's flag for cancelling the request.
    pub cancel: Option<Arc<AtomicBool>>,
    /// The ranges, if the request has many. `memory` is then empty, and gives only the base address.
    pub segments: Option<Arc<Segments>>,
}

impl Operation {
    /// The range of a request that has only one.
    pub(super) fn segment(&self) -> Segment {
        Segment {
            file_offset: self.file_offset,
            memory: self.memory,
        }
    }

    /// A request like this one, for one range.
    pub(super) fn for_segment(&self, segment: Segment) -> Operation {
        Operation {
            file: Arc::clone(&self.file),
            file_offset: segment.file_offset,
            memory: segment.memory,
            cancel: self.cancel.clone(),
            segments: None,
            ..*self
        }
    }

    pub(super) fn into_task(
        self,
        index: usize,
        location: &Location,
        pieces: Pieces,
        path: IoPath,
    ) -> Task {
        Task {
            index,
            file: self.file,
            direction: self.direction,
            file_offset: self.file_offset,
            memory: self.memory,
            cancel: self.cancel,
            context: location.context,
            allocation_start: location.allocation_start,
            identity: location.identity,
            pieces,
            path,
            gather: None,
            progress: Default::default(),
        }
    }
}

/// Makes the task for the request at `index` of a batch. A failure is counted here.
///
/// `locate` finds out what memory lies at a range of addresses. Blocking and batch requests pass
/// [`locate`](super::locate::locate), which asks CUDA. A stream request may not, so
/// `StreamResources::into_queued` passes what was found when the request was queued.
pub(super) fn prepare(
    op: Operation,
    index: usize,
    cache: &mut LookupCache,
    locate: impl FnOnce(&Operation, Range<u64>, &mut LookupCache) -> Result<Location>,
) -> Result<Task> {
    let steps = || {
        let addresses = validate(&op)?;
        let location = if addresses.is_empty() {
            Location::default()
        } else {
            locate(&op, addresses.clone(), cache)?
        };
        let (mut facts, mut path) = probe(&op, addresses.start, &location, cache);
        let pieces = plan_located(&op, &mut facts, &location)?;
        path.waits_for_storage |= uses_nvidia(&pieces);
        Ok((location, path, pieces))
    };
    let count_failure = |error: &Error| op.file.record(op.direction, Err(error), 1);
    let (location, path, pieces) = steps().inspect_err(count_failure)?;
    Ok(op.into_task(index, &location, pieces, path))
}

/// Plans a request that has been probed. This loads NVIDIA's library if the plan needs that.
pub(super) fn plan_located(
    op: &Operation,
    facts: &mut Facts<'_>,
    location: &Location,
) -> Result<Pieces> {
    let forced = facts.forced;
    let connect_now = || {
        // In no context or another one, the library would use a GPU that the caller does not.
        let _guard = location.context.map(Context::enter);
        connect(&op.file, op.direction, forced).map(drop)
    };
    plan_with_nvidia(&op.file, facts, location.nvidia, connect_now)
}

/// Checks a request against its file, and returns the addresses of its memory.
pub(super) fn validate(op: &Operation) -> Result<Range<u64>> {
    let (facts, writes, len) = (
        op.file.facts,
        op.direction == Direction::Write,
        op.memory.len(),
    );
    if (writes && !facts.writable) || (!writes && !facts.readable) {
        return Err(Error::errno(libc::EBADF));
    }
    // The flag is read each time: if it was set after registration, the bytes would go elsewhere.
    if writes && op.file.descriptor.appends()? {
        return Err(Error::AppendOnly);
    }
    let end = op.file_offset.checked_add(len);
    let end = end.filter(|&end| end <= i64::MAX as u64);
    let end = end.ok_or(Error::InvalidSize)?;
    if len == 0 {
        return Ok(0..0);
    }
    // Past the limit the kernel would raise SIGXFSZ, and whether that ended the program would
    // depend on the thread that met the limit.
    let has_limit = !matches!(facts.filesystem, Filesystem::Block | Filesystem::UserSpace);
    if writes && has_limit && !sys::may_grow_files_to(end) {
        return Err(Error::errno(libc::EFBIG));
    }
    op.memory.range().ok_or(Error::OutOfRange)
}
