//! `relay`: the disk exchanges data with a pooled GPU buffer, and the GPU copies between that and
//! the caller's. The disk's side is that of [`direct`](super::direct).

use std::os::fd::AsFd;
use std::sync::Arc;

use super::direct::{complete, finish_on_gpu, lock_write_mode};
use crate::copy::Copier;
use crate::cuda::{Context, Memcpy};
use crate::error::{Error, Result};
use crate::peer::{Dma, DmaResult, RELAY_LEN, RelayBuffer};
use crate::sched::{Chunking, Claim, Claims, Job, Task};
use crate::sys::page_size;
use crate::sys::sync::SPIN;
use crate::types::{Direction, Route};

const MAX_THREADS: usize = 8;

/// Claims lie in the relay buffer at this spacing, which suits any disk.
fn spacing(task: &Task) -> u64 {
    task.dma_block().max(page_size())
}

pub(super) fn run(job: &Arc<Job>, context: &'static Context, copier: &Copier<'_>) -> Result<()> {
    let (peer, depth) = (&job.file().peer, job.tuning.queue_depth);
    let chunking = Chunking::new(MAX_THREADS, RELAY_LEN, depth);
    job.wake_workers(Route::Relay, &chunking);
    let module = peer.module.get().map_err(|_| Error::Internal)?;
    let buffer = match peer.relays.take(module, context, copier.context()?) {
        Ok(buffer) => buffer,
        Err(reason) => {
            job.fall_back_all(Route::Relay, Route::Staged, Some(reason));
            return Ok(());
        }
    };
    loop {
        let claims = job.claim(Route::Relay, buffer.memory.span().len(), depth, spacing);
        if claims.is_empty() {
            return Ok(());
        }
        job.wake_workers(Route::Relay, &chunking);
        peer.relays.note_progress(context);
        let mut placed = place(claims, &buffer);
        if job.direction == Direction::Write {
            placed = copy_in(copier, placed);
        }

        let (mut placed, mut ended) = (placed.into_iter(), Vec::new());
        let (mode, next) = (lock_write_mode(job), |_| placed.next());
        module.run_dma(job.direction, depth, next, |dma, claim, result| {
            ended.push((dma, claim, result));
        });
        drop(mode);
        copy_out_and_complete(job.direction, copier, ended);
    }
}

/// Gives each claim the whole blocks around it in the relay buffer.
fn place<'a>(claims: Claims<'a>, buffer: &'a RelayBuffer) -> Vec<(Dma<'a>, Claim<'a>)> {
    let (memory, mut used) = (buffer.memory.span(), 0);
    let place_one = |claim: Claim<'a>| {
        let (task, start) = (claim.task(), claim.file_offset());
        let (block, spacing) = (task.dma_block(), spacing(task));
        let file_offset = start - start % block;
        let len = (start + claim.len()).next_multiple_of(block) - file_offset;
        let dma = Dma {
            fd: task.file.descriptor.as_fd(),
            file_offset,
            block,
            memory: memory.slice(used + file_offset % spacing, len),
            mapping: Arc::clone(&buffer.mapping),
        };
        used += (start % spacing + claim.len()).next_multiple_of(spacing);
        (dma, claim)
    };
    claims.into_iter().map(place_one).collect()
}

/// Copies the data of writes into the relay buffer. Returns those that are ready for the disk, and
/// fails the others.
fn copy_in<'a>(
    copier: &Copier<'_>,
    placed: Vec<(Dma<'a>, Claim<'a>)>,
) -> Vec<(Dma<'a>, Claim<'a>)> {
    let (mut ready, mut copies) = (Vec::new(), Vec::new());
    for (dma, claim) in placed {
        if let Err(error) = claim.task().check_buffer() {
            claim.complete(Err(error));
            continue;
        }
        copies.push(Memcpy::on_device(dma.memory, claim.device_span()));
        ready.push((dma, claim));
    }
    if let Err(error) = copier.start(&copies).wait(SPIN) {
        for (_, claim) in ready.drain(..) {
            claim.complete(Err(error.clone().into()));
        }
    }
    ready
}

/// Completes transfers that have ended. For reads, it first copies what has arrived in the relay
/// buffer to the caller's.
fn copy_out_and_complete(
    direction: Direction,
    copier: &Copier<'_>,
    ended: Vec<(Dma<'_>, Claim<'_>, DmaResult)>,
) {
    let (mut copies, mut waiting) = (Vec::new(), Vec::new());
    for (dma, claim, result) in ended {
        let skew = claim.file_offset() - dma.file_offset;
        let mut is_ready = finish_on_gpu(direction, copier, &dma, &result);
        if direction == Direction::Read {
            is_ready = is_ready.and_then(|()| claim.task().check_buffer());
            let arrived = dma.memory.slice(skew, result.len.saturating_sub(skew));
            let copy = Memcpy::on_device(claim.device_span(), arrived);
            copies.extend(is_ready.is_ok().then_some(copy));
        }
        waiting.push((claim, skew, result, is_ready));
    }
    let copied = copier.start(&copies).wait(SPIN);
    for (claim, skew, result, is_ready) in waiting {
        let copied = copied.clone().map_err(Error::from);
        complete(claim, skew, result, is_ready.and(copied));
    }
}
