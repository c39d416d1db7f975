//! `staged`: system calls move data between the file and a pinned slot, and the GPU copies between
//! the slot and the caller's buffer. Each thread has two slots, so that the two steps overlap.
//! On a network, many threads overlap instead, and each uses its two slots as one.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::JobRunner;
use super::gather::GatherReader;
use crate::copy::{Copier, CopyResources, Pending, SMALL_SLOT, SlotPair};
use crate::cuda::{Context, Memcpy};
use crate::error::{Error, Result};
use crate::file::{Access, read_each};
use crate::sched::{Claim, Claims, FinishedRequests, Job, Task};
use crate::sys::arch;
use crate::types::{Direction, FileSpan, HostSpan, Route, Segment};

/// The largest read that [`read_small`] takes. Its whole blocks fit in two small slots.
pub(crate) const SMALL_READ: u64 = SMALL_SLOT;
/// Up to this size, a copy takes equally long whatever its size.
pub(crate) const SMALL_COPY: u64 = 16 << 10;

/// Runs one small read on the calling thread, without the cost of a job. Returns its count.
pub(crate) fn read_small(
    task: &Task,
    context: &'static Context,
    resources: &CopyResources,
) -> Result<u64> {
    let (file, copier) = (&task.file, resources.copier(context));
    let pair = resources.slots(context, SMALL_SLOT, file.tuning.max_pinned)?;
    let pinned = pair.pinned();
    let (io, data) = lay_out(task, pinned.span(), task.file_offset, task.len());
    let len = data.share_of(io, file.descriptor.read(task.path.access, io)?);
    if len > 0 {
        task.check_buffer()?;
        let data = data.memory.slice(0, len);
        let may_pay = len > SMALL_COPY && file.tuning.demotes && task.path.access == Access::Cached;
        if may_pay && copier.uses_copy_engine() && context.combiner.is_busy() {
            arch::demote(data);
        }
        copier.copy_now(pinned.memcpy(Direction::Read, data, task.memory.span(task)))?;
    }
    Ok(len)
}

/// Lays a range of the task's file out in `buffer`. Returns the span to read or write, which for
/// an uncached read is whole blocks, and the range's own bytes within it.
fn lay_out<'a>(
    task: &Task,
    buffer: HostSpan<'a>,
    offset: u64,
    len: u64,
) -> (FileSpan<'a>, FileSpan<'a>) {
    let (blocks, data) = FileSpan::in_blocks(buffer, offset, len, task.host_block());
    match (task.direction, task.path.access) {
        (Direction::Read, Access::Uncached) => (blocks, data),
        _ => (data, data),
    }
}

pub(super) fn run(
    job: &Arc<Job>,
    runner: &JobRunner,
    context: &'static Context,
    copier: &Copier<'_>,
) -> Result<()> {
    let (chunking, tuning) = (&runner.host_io, &job.tuning);
    job.wake_workers(Route::Staged, chunking);
    let (bytes, pieces) = job.backlog(Route::Staged);
    let slots_per_claim = if chunking.is_remote { 2 } else { 1 };
    let is_small =
        chunking.bytes <= SMALL_SLOT * slots_per_claim || (pieces == 1 && bytes <= SMALL_READ / 2);
    let large_slot = tuning.chunk_size.max(chunking.bytes) / slots_per_claim;
    let slot_len = if is_small { SMALL_SLOT } else { large_slot };
    let pair = &runner
        .resources
        .slots(context, slot_len, tuning.max_pinned)?;
    let stager = Stager {
        job,
        runner,
        copier,
        pair,
        reader: RefCell::default(),
    };
    let spin = tuning.spin / if chunking.naps { 10 } else { 1 };
    if chunking.is_remote {
        run_remote(job, &stager, spin);
        return Ok(());
    }

    let (slots, block) = (pair.slots(), runner.host_block);
    let room = chunking.bytes.min(slots[0].len());
    let (mut in_flight, mut slot, mut step) = ([None, None], 0, room.min(chunking.first_bytes));
    loop {
        stager.finish(in_flight[slot].take(), spin);
        let claims = job.claim(Route::Staged, step, chunking.pieces, |_| block);
        if claims.is_empty() {
            break;
        }
        step = room.min(2 * step);
        job.wake_workers(Route::Staged, chunking);
        let waits = claims
            .iter()
            .any(|claim| claim.task().path.waits_for_storage);
        in_flight[slot] = Some(stager.start(place(claims, slots[slot], block)));
        // Where storage is the slow step, overlap gains nothing, and would hold results back.
        if !waits {
            slot ^= 1;
        }
    }
    stager.finish(in_flight[slot ^ 1].take(), spin);
    Ok(())
}

/// Moves one claim after another, each through the whole pair.
fn run_remote(job: &Arc<Job>, stager: &Stager<'_>, spin: Duration) {
    let (chunking, block) = (&stager.runner.host_io, stager.runner.host_block);
    let memory = stager.pair.pinned().span();
    let room = chunking.bytes.min(memory.len());
    loop {
        let claims = (stager.job).claim(Route::Staged, room, chunking.pieces, |_| block);
        if claims.is_empty() {
            return;
        }
        let _waiting = job.count_as_waiting();
        job.wake_workers(Route::Staged, chunking);
        stager.finish(Some(stager.start(place(claims, memory, block))), spin);
    }
}

/// A claim, and its place in a slot.
struct Placed<'a> {
    claim: Claim<'a>,
    /// The span to read or write.
    io: FileSpan<'a>,
    /// The claim's own bytes within `io`.
    data: FileSpan<'a>,
    /// How many of those are in the slot, or will be once the copy has run.
    filled: Result<u64>,
}

type SlotContents<'a> = SmallVec<[Placed<'a>; 2]>;

/// Gives each claim whole units of `block`, the job's largest, so that all are aligned.
fn place<'a>(claims: Claims<'a>, mut free: HostSpan<'a>, block: u64) -> SlotContents<'a> {
    let mut slot = SlotContents::with_capacity(claims.len());
    for claim in claims {
        let (offset, len) = (claim.file_offset(), claim.len());
        let (io, data) = lay_out(claim.task(), free, offset, len);
        let used = (offset % block + len).next_multiple_of(block);
        free = free.slice(used, free.len() - used);
        slot.push(Placed {
            claim,
            io,
            data,
            filled: Ok(len),
        });
    }
    slot
}

/// What one thread stages a job's data with.
struct Stager<'a> {
    job: &'a Job,
    runner: &'a JobRunner,
    copier: &'a Copier<'a>,
    pair: &'a SlotPair,
    reader: RefCell<GatherReader>,
}

impl<'a> Stager<'a> {
    /// Reads the file into the slot, if the job reads, and starts the slot's copies. The copies come
    /// first in the result, so that in a panic they end before their claims do.
    fn start(&self, mut slot: SlotContents<'a>) -> (Pending<'a>, SlotContents<'a>) {
        if slot[0].claim.task().gather.is_some() {
            return self.start_gathers(slot);
        }
        if self.job.direction == Direction::Read {
            self.read(&mut slot);
        }
        let mut copies = SmallVec::<[Memcpy<'a>; 16]>::new();
        let mut previous: Option<&Task> = None;
        for placed in &mut slot {
            let task = placed.claim.task();
            if previous.is_none_or(|previous| previous.identity != task.identity) {
                if let Err(error) = task.check_buffer() {
                    placed.filled = Err(error);
                    continue;
                }
            }
            self.demote(placed);
            // One copy must not span two allocations, even if they touch.
            let may_join =
                previous.is_some_and(|previous| previous.allocation_start == task.allocation_start);
            let copy = self.copy_for(placed);
            if !(may_join && copies.last_mut().is_some_and(|last| last.join(&copy))) {
                copies.push(copy);
            }
            previous = Some(task);
        }
        (self.copier.start(&copies), slot)
    }

    /// As [`start`](Self::start), for a job of gathers. Ranges that lie back to back in the buffer
    /// share a copy.
    fn start_gathers(&self, mut slot: SlotContents<'a>) -> (Pending<'a>, SlotContents<'a>) {
        let (mut reader, mut ring) = (self.reader.borrow_mut(), self.pair.ring().borrow_mut());
        let mut copies = Vec::<Memcpy<'a>>::new();
        for placed in &mut slot {
            let (task, first) = (placed.claim.task(), copies.len());
            let gather = task
                .gather
                .as_deref()
                .expect("gathers share jobs only with gathers");
            let add_copy = |segment: &Segment, arrived: HostSpan<'a>| {
                let device = segment.memory.span(task);
                let copy = self.pair.pinned().memcpy(Direction::Read, arrived, device);
                let own = &mut copies[first..];
                if arrived.len() > 0 && !own.last_mut().is_some_and(|last| last.join(&copy)) {
                    copies.push(copy);
                }
            };
            let (memory, ring) = (Some(placed.data.memory), Some(&mut *ring));
            let filled = reader.read((&placed.claim, gather), memory, ring, add_copy);
            placed.filled = filled.and_then(|filled| task.check_buffer().map(|()| filled));
            if placed.filled.is_err() {
                copies.truncate(first);
            }
            self.demote(placed);
        }
        (self.copier.start(&copies), slot)
    }

    fn demote(&self, placed: &Placed<'a>) {
        if self.runner.host_io.demotes && self.copier.uses_copy_engine() {
            arch::demote(placed.data.memory);
        }
    }

    /// Waits for a slot's copies, writes the file if the job writes, and completes the claims.
    fn finish(&self, in_flight: Option<(Pending<'a>, SlotContents<'a>)>, spin: Duration) {
        let Some((pending, slot)) = in_flight else {
            return;
        };
        let (copied, is_shared) = (pending.wait(spin), slot.len() > 1);
        // Dropping this at the end reports the requests that have finished, all at once.
        let mut finished = FinishedRequests::new(self.job);
        for placed in slot {
            let copied = match &copied {
                // Each copy is tried again alone, so that only the one at fault fails.
                Err(_) if is_shared && placed.claim.task().gather.is_none() => {
                    self.copy_again(&placed, spin)
                }
                copied => copied.clone().map_err(Error::from),
            };
            let moved = copied.and(placed.filled).and_then(|filled| {
                if self.job.direction == Direction::Write {
                    let descriptor = &placed.claim.task().file.descriptor;
                    self.runner.writes.write(descriptor, placed.io)?;
                }
                Ok(filled)
            });
            finished.add(placed.claim, moved);
        }
    }

    fn copy_for(&self, placed: &Placed<'a>) -> Memcpy<'a> {
        let len = *placed.filled.as_ref().unwrap_or(&0);
        let (host, device) = (placed.data.memory.slice(0, len), placed.claim.device_span());
        self.pair.pinned().memcpy(self.job.direction, host, device)
    }

    fn copy_again(&self, placed: &Placed<'a>, spin: Duration) -> Result<()> {
        placed.claim.task().check_buffer()?;
        Ok(self.copier.start(&[self.copy_for(placed)]).wait(spin)?)
    }

    /// Fills a slot from its claims' files.
    fn read(&self, slot: &mut SlotContents<'a>) {
        let describe = |placed: &Placed<'a>| {
            let task = placed.claim.task();
            (&task.file.descriptor, task.path.access, placed.io)
        };
        let reads: SmallVec<[_; 16]> = slot.iter().map(describe).collect();
        let mut ring = self.pair.ring().borrow_mut();
        let counts = read_each(&reads, &self.job.tuning, Some(&mut ring));
        for (placed, count) in slot.iter_mut().zip(counts) {
            let filled = count.map(|count| placed.data.share_of(placed.io, count));
            placed.filled = filled.map_err(Error::from);
        }
    }
}
