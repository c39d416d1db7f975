//! The ways to name many ranges of a file.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::types::{Dimension, Segment, Segments};

/// No file reaches past this offset.
const MAX_OFFSET: u64 = i64::MAX as u64;

/// A range of a buffer, and where it lies in the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The bytes of the buffer.
    pub buffer: Range<u64>,
    /// The offset in the file at which those bytes start.
    pub file_offset: u64,
}

impl Placement {
    pub(super) fn len(&self) -> u64 {
        self.buffer.end.saturating_sub(self.buffer.start)
    }
}

/// Fails unless all ranges lie in a buffer of `len` bytes.
pub(super) fn check_fit(ranges: &[Placement], len: u64) -> Result<()> {
    let fits = |one: &Placement| one.buffer.start <= one.buffer.end && one.buffer.end <= len;
    ranges
        .iter()
        .all(fits)
        .then_some(())
        .ok_or(Error::OutOfRange)
}

/// Drops empty ranges, and makes one of those that follow each other in both file and buffer.
pub(super) fn join_placements(ranges: &[Placement]) -> Result<impl Iterator<Item = Placement>> {
    let mut total = 0u64;
    for range in ranges.iter().filter(|range| range.len() > 0) {
        total = total.saturating_add(range.len());
        if total.max(range.file_offset.saturating_add(range.len())) > MAX_OFFSET {
            return Err(Error::InvalidSize);
        }
    }
    let touch = |one: &Placement, next: &Placement| {
        one.len().min(next.len()) > 0
            && (one.file_offset + one.len(), one.buffer.end)
                == (next.file_offset, next.buffer.start)
    };
    let join = |run: &[Placement]| Placement {
        buffer: run[0].buffer.start..run[run.len() - 1].buffer.end,
        file_offset: run[0].file_offset,
    };
    Ok(ranges
        .chunk_by(touch)
        .map(join)
        .filter(|range| range.len() > 0))
}

/// Ranges of one size at even steps, in any number of dimensions.
///
/// These are the first 100 bytes of each of a matrix's 50 rows of 800:
///
/// ```
/// use gpudio::{Dimension, Strided};
///
/// let dimensions = vec![Dimension { count: 50, stride: 800 }];
/// let columns = Strided { file_offset: 0, run: 100, dimensions };
/// assert_eq!(columns.len(), Some(5000));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Strided {
    /// The offset in the file of the first range.
    pub file_offset: u64,
    /// The bytes in each range.
    pub run: u64,
    /// The steps, the outermost first. Without any, there is one range.
    pub dimensions: Vec<Dimension>,
}

impl Strided {
    /// The bytes of all ranges, or `None` if those or the ranges' offsets exceed what a file can have.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> Option<u64> {
        if self.run == 0 || self.dimensions.iter().any(|one| one.count == 0) {
            return Some(0);
        }
        let (mut len, mut end) = (self.run, self.file_offset.checked_add(self.run)?);
        for Dimension { count, stride } in &self.dimensions {
            len = len.checked_mul(*count)?;
            end = end.checked_add(stride.checked_mul(count - 1)?)?;
        }
        (len.max(end) <= MAX_OFFSET).then_some(len)
    }

    /// The segments of ranges that are not empty. Steps that leave no gap make the runs longer.
    pub(super) fn segments(&self, first: Segment) -> Segments {
        let (mut run, mut dimensions) = (self.run, self.dimensions.clone());
        dimensions.retain(|one| one.count > 1);
        while let Some(inner) = dimensions.last().filter(|inner| inner.stride == run) {
            run *= inner.count;
            dimensions.pop();
        }
        Segments::Strided {
            first,
            run,
            dimensions,
        }
    }
}
