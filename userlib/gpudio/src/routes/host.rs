//! `host`: plain I/O for host buffers, on several threads.
//!
//! `O_DIRECT` needs aligned memory and moves whole blocks, so other ranges pass through a bounce
//! buffer.

use std::io;
use std::sync::Arc;

use crate::exec::{Claim, Job, Task};
use crate::file::Access;
use crate::sys::io::Span;
use crate::sys::map::{Map, copy_checked};
use crate::sys::{self, page_size};
use crate::{Direction, Result, Route};

pub(super) fn run(job: &Arc<Job>) -> Result<()> {
    let pace = job.pace(Route::Host);
    let mut bounce = Bounce(None);
    loop {
        let claims = job.claim(Route::Host, pace.bytes, pace.parts, Task::block);
        if claims.is_empty() {
            return Ok(());
        }
        job.recruit(Route::Host);
        for claim in claims {
            let moved = match job.direction {
                Direction::Read => read(&claim, &mut bounce),
                Direction::Write => write(job, &claim, &mut bounce),
            };
            claim.settle(moved.map(|moved| moved as u64).map_err(Into::into));
        }
    }
}

struct Bounce(Option<Map>);

impl Bounce {
    /// Aligned memory for the whole blocks around a span.
    fn around(&mut self, task: &Task, span: Span) -> io::Result<Span> {
        let (offset, len) = task.blocks_around(span.offset, span.len as u64);
        let map = match self.0.take() {
            Some(map) if map.len() >= len as usize => map,
            _ => Map::anonymous(len as usize, None)?,
        };
        Ok(Span {
            offset,
            address: self.0.insert(map).address(),
            len: len as usize,
        })
    }
}

fn span_of(claim: &Claim<'_>) -> Span {
    Span {
        offset: claim.file_offset(),
        address: claim.address(),
        len: claim.len() as usize,
    }
}

fn read(claim: &Claim<'_>, bounce: &mut Bounce) -> io::Result<usize> {
    let (task, span) = (claim.task(), span_of(claim));
    let descriptor = task.descriptor();
    // A block that the file ends in would be written to memory whole.
    let in_place = || {
        (span.offset | span.len as u64) % task.block() == 0
            && span.address % task.block().min(page_size()) == 0
            && sys::io::size(descriptor.fd).is_ok_and(|size| span.offset + span.len as u64 <= size)
    };
    if task.access == Access::Cached || in_place() {
        // SAFETY: the request's maker vouches for its memory.
        return unsafe { descriptor.read(task.access, span) };
    }
    let blocks = bounce.around(task, span)?;
    let skew = (span.offset - blocks.offset) as usize;
    // SAFETY: the bounce buffer is ours.
    let read = unsafe { descriptor.read(task.access, blocks) }?;
    let len = read.saturating_sub(skew).min(span.len);
    // SAFETY: as above for both.
    unsafe { copy_checked(span.address, blocks.address + skew as u64, len) }?;
    Ok(len)
}

fn write(job: &Job, claim: &Claim<'_>, bounce: &mut Bounce) -> io::Result<usize> {
    let (descriptor, mut span) = (claim.task().descriptor(), span_of(claim));
    let skewed = span.address.wrapping_sub(span.offset) % page_size() != 0;
    if descriptor.access() == Access::Uncached && skewed && span.len as u64 >= descriptor.block {
        let blocks = bounce.around(claim.task(), span)?;
        let address = blocks.address + (span.offset - blocks.offset);
        // SAFETY: the bounce buffer is ours, and the request's maker vouches for its memory.
        unsafe { copy_checked(address, span.address, span.len) }?;
        span.address = address;
    }
    job.write_mapping.write(descriptor, span)?;
    Ok(span.len)
}
