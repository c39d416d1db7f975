//! How `staged` and `host` read the claim of a gather.

use std::os::fd::AsFd;

use crate::error::Result;
use crate::file::{BounceBuffer, ScatteredRead};
use crate::sched::{Claim, Gather};
use crate::sys::map::MAX_SPANS;
use crate::sys::{self, ring::Ring};
use crate::types::{FileSpan, HostSpan, Segment};

/// A thread reads this many segments of a gather at first, and then ever more. A mapping's miss
/// blocks the thread, so data that is not cached after all should be found out early.
const FIRST_WINDOW: usize = 32;

/// The memory with which one thread reads gathers.
#[derive(Default)]
pub(super) struct GatherReader {
    bounce: BounceBuffer,
    segments: Vec<Segment>,
    counts: Vec<u64>,
    /// The index of the task that the thread has read last, and how many of its segments.
    task: usize,
    done: usize,
}

impl GatherReader {
    /// Reads a claim's segments: back to back into `slot`, or without one into their own memory.
    /// `arrived` is told of each segment, with the bytes that it got. Returns the sum of those.
    pub(super) fn read<'a>(
        &mut self,
        (claim, gather): (&Claim<'a>, &'a Gather),
        slot: Option<HostSpan<'a>>,
        mut ring: Option<&mut Option<Ring>>,
        mut arrived: impl FnMut(&Segment, HostSpan<'a>),
    ) -> Result<u64> {
        let (task, start) = (claim.task(), claim.file_offset());
        let mut segments = gather.segments.at(start..start + claim.len());
        if std::mem::replace(&mut self.task, task.index) != task.index {
            self.done = 0;
        }
        let (mut spans, mut placed, mut total) = (Vec::new(), 0, 0);
        while placed < claim.len() {
            let window = (8 * self.done).clamp(FIRST_WINDOW, MAX_SPANS);
            self.segments.clear();
            self.segments.extend(segments.by_ref().take(window));
            self.done += self.segments.len();
            spans.clear();
            spans.extend(self.segments.iter().map(|segment| {
                let own = || segment.memory.span(gather);
                let memory = slot.map_or_else(own, |slot| slot.slice(placed, segment.len()));
                placed += segment.len();
                let offset = segment.file_offset;
                FileSpan { offset, memory }
            }));

            let mapped = gather.mapping().map_or(0, |mapping| {
                let misses = sys::usage().major_faults;
                let whole = mapping.read(task.file.descriptor.as_fd(), &spans);
                if sys::usage().major_faults != misses {
                    gather.note_miss();
                }
                whole
            });
            self.counts.clear();
            (self.counts).extend(spans[..mapped].iter().map(|span| span.len()));
            let mut rest = ScatteredRead {
                file: &task.file,
                access: task.path.access,
                is_cached: gather.is_cached(),
                is_callers_memory: slot.is_none(),
                bounce: &mut self.bounce,
                ring: ring.as_deref_mut(),
            };
            rest.read(&spans[mapped..], &mut self.counts)?;

            for ((segment, span), &count) in self.segments.iter().zip(&spans).zip(&self.counts) {
                if count < span.len() {
                    gather.note_file_end(span.offset + count);
                }
                arrived(segment, span.memory.slice(0, count));
                total += count;
            }
        }
        gather.release(start..start + claim.len());
        Ok(total)
    }
}
