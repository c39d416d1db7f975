//! The ranges of a gather: many ranges of one file, each with the memory that it is read into.

use std::collections::TryReserveError;
use std::ops::Range;

use super::CallerMemory;

/// One range of a file, and the memory that it is read into.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub file_offset: u64,
    pub memory: CallerMemory,
}

impl Segment {
    pub(crate) fn len(&self) -> u64 {
        self.memory.len()
    }

    /// The segment's bytes in the file.
    pub(crate) fn in_file(&self) -> Range<u64> {
        self.file_offset..self.file_offset + self.len()
    }

    fn slice(&self, offset: u64, len: u64) -> Segment {
        Segment {
            file_offset: self.file_offset + offset,
            memory: self.memory.slice(offset, len),
        }
    }
}

/// One dimension of a strided read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimension {
    /// The number of steps.
    pub count: u64,
    /// The bytes in the file from one step to the next.
    pub stride: u64,
}

/// The segments of a gather. There is at least one, none is empty, and none ends past 2^63.
///
/// The scheduler sees them as one run of bytes, the segments back to back. A *position* is an
/// offset in that run.
#[derive(Debug)]
pub(crate) enum Segments {
    /// Each segment, after its position.
    List(Vec<(u64, Segment)>),
    /// Runs of `run` bytes that fill the memory of `first`, the last dimension's steps first.
    Strided {
        first: Segment,
        run: u64,
        dimensions: Vec<Dimension>,
    },
}

impl Segments {
    /// Lists up to `max_count` segments that are not empty, and whose lengths add up to less than
    /// 2^64. Returns `None` if there is no segment.
    pub(crate) fn list(
        segments: impl Iterator<Item = Segment>,
        max_count: usize,
    ) -> Result<Option<Segments>, TryReserveError> {
        let (mut list, mut position) = (Vec::new(), 0);
        list.try_reserve_exact(max_count)?;
        for segment in segments {
            list.push((position, segment));
            position += segment.len();
        }
        Ok((position > 0).then_some(Segments::List(list)))
    }

    pub(crate) fn count(&self) -> u64 {
        match self {
            Segments::List(list) => list.len() as u64,
            Segments::Strided { first, run, .. } => first.len() / run,
        }
    }

    /// The bytes of all segments.
    pub(crate) fn len(&self) -> u64 {
        match self {
            Segments::List(list) => list.last().map_or(0, |(at, last)| at + last.len()),
            Segments::Strided { first, .. } => first.len(),
        }
    }

    /// The addresses from the lowest segment's to the highest one's, or `None` if they overflow.
    pub(crate) fn addresses(&self) -> Option<Range<u64>> {
        match self {
            Segments::List(list) => {
                list.iter()
                    .try_fold(self.get(0).memory.range()?, |all, one| {
                        let one = one.1.memory.range()?;
                        Some(all.start.min(one.start)..all.end.max(one.end))
                    })
            }
            Segments::Strided { first, .. } => first.memory.range(),
        }
    }

    pub(crate) fn get(&self, index: u64) -> Segment {
        match self {
            Segments::List(list) => list[index as usize].1,
            Segments::Strided {
                first,
                run,
                dimensions,
            } => {
                let (mut file_offset, mut rest) = (first.file_offset, index);
                for Dimension { count, stride } in dimensions.iter().rev() {
                    file_offset += rest % count * stride;
                    rest /= count;
                }
                let memory = first.memory.slice(index * run, *run);
                Segment {
                    file_offset,
                    memory,
                }
            }
        }
    }

    /// The segments at some positions. The first and the last are cut to fit.
    pub(crate) fn at(&self, positions: Range<u64>) -> impl Iterator<Item = Segment> {
        let (mut index, mut skipped) = match self {
            Segments::List(list) => {
                let index = list.partition_point(|(at, _)| *at <= positions.start) - 1;
                (index as u64, positions.start - list[index].0)
            }
            Segments::Strided { run, .. } => (positions.start / run, positions.start % run),
        };
        let mut left = positions.end - positions.start;
        std::iter::from_fn(move || {
            let whole = (left > 0).then(|| self.get(index))?;
            let part = whole.slice(skipped, left.min(whole.len() - skipped));
            (index, skipped, left) = (index + 1, 0, left - part.len());
            Some(part)
        })
    }
}
