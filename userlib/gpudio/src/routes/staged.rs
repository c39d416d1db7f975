//! `staged`: between the file and a pinned slot by system call, between the slot and the GPU by
//! its copy engine. Each thread has two slots, so that the two steps overlap.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::carrier::{Carrier, Underway};
use crate::cuda::{Context, Copy};
use crate::exec::{Block, Claim, Claims, Job, LONG_READ, SMALL_SLOT, Settlement, Task};
use crate::file::Access;
use crate::process::Process;
use crate::sys::cache;
use crate::sys::io::{Ring, Span, read_without_waiting};
use crate::{Direction, Result, Route};

/// The largest read that [`read_small`] takes: its whole blocks fit in two small slots.
pub(crate) const SMALL_READ: u64 = SMALL_SLOT as u64;
/// Up to here a copy takes as long whatever its size.
pub(crate) const SMALL_COPY: u64 = 16 << 10;

/// A claim's place in a slot: whole blocks of the file, and the claim's bytes among them.
struct Placed<'a> {
    claim: Claim<'a>,
    span: Span,
    /// The bytes before the claim's own.
    skew: usize,
    /// The claim's bytes that are in the slot, or will be once the copy has run.
    filled: Result<usize>,
}

impl Placed<'_> {
    fn copy(&self) -> Copy {
        Copy {
            host: self.span.address + self.skew as u64,
            device: self.claim.address(),
            len: *self.filled.as_ref().unwrap_or(&0),
        }
    }
}

type Slot<'a> = SmallVec<[Placed<'a>; 2]>;

/// What to read or write for a range, in the memory at `slot`, and where the range starts in it.
/// Data lies in a slot as it lies in the file's blocks, which is what `O_DIRECT` needs.
fn lay_out(task: &Task, offset: u64, len: u64, slot: u64) -> (Span, usize) {
    let skew = offset % task.block();
    let span = Span {
        offset,
        address: slot + skew,
        len: len as usize,
    };
    if (task.request.direction, task.access) != (Direction::Read, Access::Uncached) {
        return (span, 0);
    }
    let (offset, len) = task.blocks_around(offset, len);
    let blocks = Span {
        offset,
        address: slot,
        len: len as usize,
    };
    (blocks, skew as usize)
}

/// Gives each claim whole units of `block`, the job's largest, so that all are aligned.
fn place(claims: Claims<'_>, mut free: u64, block: u64) -> Slot<'_> {
    let mut slot = Slot::with_capacity(claims.len());
    for claim in claims {
        let (span, skew) = lay_out(claim.task(), claim.file_offset(), claim.len(), free);
        free += (claim.file_offset() % block + claim.len()).next_multiple_of(block);
        slot.push(Placed {
            filled: Ok(claim.len() as usize),
            claim,
            span,
            skew,
        });
    }
    slot
}

/// One small read on the calling thread, without the cost of a job.
pub(crate) fn read_small(task: &Task, context: &'static Context) -> Result<u64> {
    let request = &task.request;
    let budget = request.file.0.engine.settings().max_pinned;
    let block = Process::get().pinned.take(context, SMALL_SLOT, budget)?;
    let (span, skew) = lay_out(task, request.file_offset, task.len(), block.slot(0));
    // SAFETY: the block is ours, and its two slots hold the span.
    let read = unsafe { task.descriptor().read(task.access, span) }?;
    let copy = Copy {
        host: span.address + skew as u64,
        device: request.address(),
        len: read.saturating_sub(skew).min(task.len() as usize),
    };
    if copy.len > 0 {
        task.check_buffer()?;
        let pays = copy.len as u64 > SMALL_COPY && request.file.0.tuning.demotes;
        if pays && task.access == Access::Cached && context.uploads_are_crowded() {
            cache::demote(copy.host, copy.len);
        }
        // SAFETY: the block is ours, and the request's maker vouches for its memory.
        unsafe { context.upload(copy) }?;
    }
    Ok(copy.len as u64)
}

pub(super) fn run(job: &Arc<Job>, context: &'static Context, carrier: Carrier<'_>) -> Result<()> {
    let pace = job.pace(Route::Staged);
    let (bytes, parts) = job.backlog(Route::Staged);
    let small = pace.bytes <= SMALL_SLOT as u64 || (parts == 1 && bytes <= SMALL_READ / 2);
    let slot_len = if small {
        SMALL_SLOT
    } else {
        job.tuning.chunk.max(pace.bytes) as usize
    };
    let budget = job.engine.settings().max_pinned;
    let block = match job.booking().and_then(|booking| booking.pinned.as_ref()) {
        Some(provided) => provided.take()?,
        None => Process::get().pinned.take(context, slot_len, budget)?,
    };
    let mut lane = Lane {
        job,
        carrier,
        block,
        // The courier reads as fast from any cache.
        demotes: pace.demotes && job.booking().is_none(),
    };
    let room = pace.bytes.min(lane.block.slot_len() as u64);
    // In a long read the link is the limit, and a thread that is ahead of it may as well nap.
    let spin = match job.direction == Direction::Read && bytes > LONG_READ {
        true => job.tuning.spin / 10,
        false => job.tuning.spin,
    };

    let mut busy = [None, None];
    let (mut index, mut step) = (0, room.min(pace.first_bytes));
    loop {
        lane.finish(busy[index].take(), spin);
        let claims = job.claim(Route::Staged, step, pace.parts, |_| job.block);
        if claims.is_empty() {
            break;
        }
        step = room.min(2 * step);
        job.recruit(Route::Staged);
        let mut slot = place(claims, lane.block.slot(index), job.block);
        let waits = slot.iter().any(|one| one.claim.task().waits);
        let underway = lane.start(&mut slot);
        busy[index] = Some((underway, slot));
        // Where storage is the slow step, overlap gains nothing, and would hold finished parts back.
        if !waits {
            index ^= 1;
        }
    }
    lane.finish(busy[index ^ 1].take(), job.tuning.spin);
    Ok(())
}

struct Lane<'a> {
    job: &'a Job,
    carrier: Carrier<'a>,
    block: Block,
    demotes: bool,
}

impl<'a> Lane<'a> {
    /// Reads the file if this is a read, and sends the slot's copies.
    fn start(&mut self, slot: &mut Slot<'_>) -> Underway<'a> {
        if self.job.direction == Direction::Read {
            self.fill(slot);
        }
        let mut copies = SmallVec::<[Copy; 16]>::new();
        let mut previous: Option<&Task> = None;
        for one in slot {
            let task = one.claim.task();
            if previous.is_none_or(|previous| previous.probe != task.probe) {
                if let Err(error) = task.check_buffer() {
                    one.filled = Err(error);
                    continue;
                }
            }
            let Copy { host, device, len } = one.copy();
            // One copy must not span two allocations, even if they touch.
            let joins = |last: &&mut Copy| {
                previous.is_some_and(|previous| previous.allocation == task.allocation)
                    && (last.host + last.len as u64, last.device + last.len as u64)
                        == (host, device)
            };
            match copies.last_mut().filter(joins) {
                Some(last) => last.len += len,
                None => copies.push(Copy { host, device, len }),
            }
            previous = Some(task);
        }

        if self.demotes {
            (copies.iter()).for_each(|copy| cache::demote(copy.host, copy.len));
        }
        // SAFETY: the slot is left alone until `finish`, and the requests' makers vouch for their
        // memory until we settle them there.
        unsafe { self.carrier.send(&self.block, &copies) }
    }

    /// Waits for the slot's copies, writes the file if this is a write, and settles the claims.
    fn finish(&self, busy: Option<(Underway<'_>, Slot<'a>)>, spin: Duration) {
        let Some((underway, slot)) = busy else {
            return;
        };
        let (copied, shared) = (underway.wait(spin), slot.len() > 1);
        let mut settlement = Settlement::new(self.job);
        for one in slot {
            let copied = match &copied {
                // Finds out whose copy is at fault, so that it fails alone.
                Err(_) if shared => self.copy_again(&one, spin),
                copied => copied.clone().map_err(Into::into),
            };
            let moved = copied.and(one.filled).and_then(|filled| {
                if self.job.direction == Direction::Write {
                    let descriptor = one.claim.task().descriptor();
                    self.job.write_mapping.write(descriptor, one.span)?;
                }
                Ok(filled as u64)
            });
            settlement.add(one.claim, moved);
        }
    }

    fn copy_again(&self, one: &Placed<'_>, spin: Duration) -> Result<()> {
        one.claim.task().check_buffer()?;
        // SAFETY: as in `start`.
        Ok(unsafe { self.carrier.send(&self.block, &[one.copy()]) }.wait(spin)?)
    }

    /// Reads every span. Several get a first try that does not wait, so that the disk sees them all.
    fn fill(&mut self, placed: &mut [Placed<'_>]) {
        let mut done = SmallVec::<[usize; 16]>::from_elem(0, placed.len());
        if placed.len() > 1 {
            self.try_together(placed, &mut done);
        }
        for (one, done) in placed.iter_mut().zip(done) {
            let task = one.claim.task();
            // After a short try, start over: `O_DIRECT` cannot resume inside a block.
            let read = match done == one.span.len {
                true => Ok(done),
                // SAFETY: the span lies in our slot.
                false => unsafe { task.descriptor().read(task.access, one.span) },
            };
            let own = |read: usize| read.saturating_sub(one.skew).min(one.claim.len() as usize);
            one.filled = read.map(own).map_err(Into::into);
        }
    }

    fn try_together(&mut self, placed: &[Placed<'_>], done: &mut [usize]) {
        let mut uncached = Vec::new();
        let mut twinned = Vec::new();
        for (index, one) in placed.iter().enumerate() {
            let (task, descriptor) = (one.claim.task(), one.claim.task().descriptor());
            match (task.access, descriptor.access()) {
                (Access::Uncached, _) => uncached.push((index, (descriptor.fd, one.span))),
                (Access::Cached, Access::Uncached) => {
                    twinned.extend(descriptor.twin().map(|twin| (index, (twin, one.span))));
                }
                _ if descriptor.can_read_without_waiting() => {
                    // SAFETY: the span lies in our slot.
                    done[index] =
                        unsafe { read_without_waiting(descriptor.fd, one.span) }.unwrap_or(0);
                }
                _ => {}
            }
        }
        let (mut indices, reads): (Vec<_>, Vec<_>) = twinned.into_iter().unzip();
        // SAFETY: the spans lie in our slot, and their files outlive the call.
        let mut counts = unsafe { Process::get().private_table.read_each(reads) };

        let engine = &self.job.engine;
        if let Some(kept) = self
            .block
            .ring()
            .filter(|_| uncached.len() > 1 && engine.uses_io_uring())
        {
            if let Some(ring) = kept.take().or_else(|| Ring::new().ok()) {
                let (more, reads): (Vec<_>, Vec<_>) = uncached.into_iter().unzip();
                // SAFETY: the spans lie in our slot.
                let (read, ring) = unsafe { ring.read(&reads) };
                *kept = ring;
                indices.extend(more);
                counts.extend(read);
            }
        }
        for (index, count) in indices.into_iter().zip(counts) {
            done[index] = count;
        }
    }
}
