//! What a task has besides, if it reads many ranges.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::file::ReadMapping;
use crate::plan::Source;
use crate::types::Segments;

/// The ranges of a gather, and what its threads have found out.
///
/// Such a task has one piece, whose offsets are the [`Segments`]' positions. A claim that meets the
/// end of the file does not stop the task, since later ranges may lie before that end.
pub(crate) struct Gather {
    pub segments: Arc<Segments>,
    pub source: Source,
    /// Whether the segments are requests of their own. Whoever answers those also counts them.
    pub is_coalesced: bool,
    mapping: Option<ReadMapping>,
    /// Whether the data has turned out not to be cached. A mapping would read it a page at a time.
    has_missed: AtomicBool,
    /// The least offset at which a read has found no more data, or `u64::MAX`.
    file_end: AtomicU64,
}

impl Gather {
    pub(crate) fn new(
        segments: Arc<Segments>,
        source: Source,
        mapping: Option<ReadMapping>,
    ) -> Self {
        Gather {
            segments,
            source,
            is_coalesced: false,
            mapping,
            has_missed: AtomicBool::new(false),
            file_end: AtomicU64::new(u64::MAX),
        }
    }

    /// The mapping to copy from, while that pays.
    pub(crate) fn mapping(&self) -> Option<&ReadMapping> {
        (self.mapping.as_ref()).filter(|_| !self.has_missed.load(Relaxed))
    }

    /// Unmaps the pages behind some positions of a strided gather, which passes over them once. That
    /// keeps the resident size small, and spares `munmap` a long walk on one thread.
    pub(crate) fn release(&self, positions: Range<u64>) {
        let (Some(mapping), Segments::Strided { run, .. }) = (&self.mapping, &*self.segments)
        else {
            return;
        };
        let [first, last] =
            [positions.start, positions.end - 1].map(|at| self.segments.get(at / run));
        mapping.release(first.file_offset..last.in_file().end);
    }

    pub(crate) fn note_miss(&self) {
        self.has_missed.store(true, Relaxed);
    }

    pub(crate) fn is_cached(&self) -> bool {
        matches!(self.source, Source::Mapping | Source::Cache)
    }

    /// Notes a short range, before its claim is completed. The task's lock then publishes this.
    pub(crate) fn note_file_end(&self, offset: u64) {
        self.file_end.fetch_min(offset, Relaxed);
    }

    pub(super) fn file_end(&self) -> Option<u64> {
        Some(self.file_end.load(Relaxed)).filter(|&end| end != u64::MAX)
    }
}
