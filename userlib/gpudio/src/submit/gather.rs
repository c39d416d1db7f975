//! A request with many ranges. It becomes one task, or else a task for each range.

use std::sync::{Arc, Mutex};

use smallvec::{SmallVec, smallvec};

use super::jobs::JobBuilder;
use super::locate::{Location, LookupCache, locate};
use super::prepare::{Operation, plan_located};
use super::probe::probe;
use crate::error::{Error, Result};
use crate::file::Access;
use crate::plan::{GatherFacts, Source, joins, plan_gather};
use crate::sched::{Gather, Job, Report, Results, Task};
use crate::stats::Transfer;
use crate::sys::sync::lock;
use crate::types::{Segment, Segments};

/// A gather is judged from one range in this many, within limits.
const RANGES_PER_SAMPLE: u64 = 16;
const MIN_SAMPLES: u64 = 8;
const MAX_SAMPLES: u64 = 16;

/// Where a gather comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Requested,
    /// From a batch's requests. Their file is not mapped, since programs written for cuFile expect
    /// that `close` gives it up, and that they can drop its pages from the cache.
    Coalesced,
}

/// Makes the one task of a gather, or returns `None` if its ranges are to be read separately. A
/// failure is counted here.
pub(super) fn prepare(
    op: &Operation,
    segments: &Arc<Segments>,
    index: usize,
    cache: &mut LookupCache,
) -> Result<Option<Task>> {
    let addresses = segments.addresses().ok_or(Error::OutOfRange);
    let location = addresses.and_then(|addresses| locate(op, addresses, cache));
    let location = location.inspect_err(|error| op.file.record(op.direction, Err(error), 1))?;
    Ok(plan(
        op,
        segments,
        (index, Kind::Requested),
        &location,
        cache,
    ))
}

/// Plans a gather whose memory has been located. Whatever would fail it is left to the separate
/// requests, each of which then gives its own error.
pub(super) fn plan(
    op: &Operation,
    segments: &Arc<Segments>,
    (index, kind): (usize, Kind),
    location: &Location,
    cache: &mut LookupCache,
) -> Option<Task> {
    let (file, count) = (&op.file, segments.count());
    if count < 2 || !file.facts.readable {
        return None;
    }
    let (descriptor, size) = (&file.descriptor, file.trusted_size());
    let samples = (count / RANGES_PER_SAMPLE)
        .clamp(MIN_SAMPLES, MAX_SAMPLES)
        .min(count - 1);
    let samples = (0..samples).map(|sample| count / samples * sample);
    let mut ranges: SmallVec<[_; MAX_SAMPLES as usize]> =
        samples.clone().map(|at| segments.get(at)).collect();
    ranges.retain(|range| size.is_none_or(|size| range.in_file().end <= size));

    let typical = op.for_segment(*ranges.iter().max_by_key(|range| range.len())?);
    let (mut facts, mut path) = probe(&typical, typical.memory.range()?.start, location, cache);
    facts.cached = descriptor.are_cached(&ranges, segments.len());
    let alone = plan_located(&typical, &mut facts, location).ok()?;
    let uses_ring = location.context.is_some() && file.tuning.uses_io_uring();
    let gather = GatherFacts {
        count,
        len: segments.len(),
        spacing: spacing(
            samples.map(|at| [at, at + 1].map(|at| segments.get(at))),
            false,
        ),
        may_map: kind == Kind::Requested && facts.cached && descriptor.may_map(),
        is_direct: file.facts.direct,
        overlaps_reads: match descriptor.access() {
            Access::Cached => descriptor.can_read_without_waiting(),
            Access::Uncached => uses_ring && file.facts.filesystem.is_local(),
        },
    };
    let (piece, source) = plan_gather(&gather, &facts, &alone)?;

    path.access = descriptor.access_for_reading(facts.cached);
    path.waits_for_storage = !facts.cached;
    let mapping = size.filter(|_| source == Source::Mapping);
    let mapping = mapping.and_then(|size| descriptor.read_mapping(size));
    let mut gather = Gather::new(Arc::clone(segments), source, mapping);
    gather.is_coalesced = kind == Kind::Coalesced;
    Some(Task {
        file_offset: 0,
        gather: Some(Box::new(gather)),
        ..typical.into_task(index, location, smallvec![piece], path)
    })
}

/// The mean distance between neighbours, if at least three pairs in four can be read as one.
pub(super) fn spacing(pairs: impl Iterator<Item = [Segment; 2]>, is_cached: bool) -> Option<u64> {
    let (mut count, mut joined, mut distance) = (0, 0, 0u64);
    for [first, next] in pairs {
        count += 1;
        if joins(&first.in_file(), &next.in_file(), is_cached) {
            joined += 1;
            distance = distance.saturating_add(next.file_offset - first.file_offset);
        }
    }
    (4 * joined >= 3 * count).then(|| distance / joined)
}

/// A gather whose ranges are requests of their own, and what those have reported so far.
struct Separate {
    index: usize,
    segments: Arc<Segments>,
    /// The index of its first range among those of all such gathers in the batch.
    first: usize,
    sum: Mutex<Sum>,
}

#[derive(Default)]
struct Sum {
    reported: u64,
    transfer: Transfer,
    /// The error of the first range that failed, with that range's index.
    failure: Option<(u64, Error)>,
}

/// Makes a request of each range of some gathers. Each gather is reported after its last range.
pub(super) fn jobs_for_separate_ranges(
    gathers: Vec<(usize, Operation, Arc<Segments>)>,
    cache: &mut LookupCache,
    report: Report,
) -> Vec<Arc<Job>> {
    if gathers.is_empty() {
        return Vec::new();
    }
    let mut count = 0;
    let separate = Vec::from_iter(gathers.iter().map(|(index, _, segments)| {
        let first = count;
        count += segments.count() as usize;
        Separate {
            index: *index,
            segments: Arc::clone(segments),
            first,
            sum: Mutex::default(),
        }
    }));
    let add_up = move |results: Results| {
        for (range, result) in results {
            let gather = &separate[separate.partition_point(|one| one.first <= range) - 1];
            if let Some(result) = gather.add((range - gather.first) as u64, result) {
                report(vec![(gather.index, result)]);
            }
        }
    };
    let mut builder = JobBuilder::new(count, Arc::new(add_up));
    let ops = gathers.iter().flat_map(|(_, op, segments)| {
        (0..segments.count()).map(|range| op.for_segment(segments.get(range)))
    });
    for (index, op) in ops.enumerate() {
        builder.add_request(index, op, cache);
    }
    builder.into_jobs().collect()
}

impl Separate {
    /// Takes in one range's result. The last one gets the gather's.
    fn add(&self, range: u64, result: Result<Transfer>) -> Option<Result<Transfer>> {
        let sum = &mut *lock(&self.sum);
        match result {
            Ok(part) => sum.transfer.add_range(&self.segments.get(range), &part),
            Err(_) if (sum.failure.as_ref()).is_some_and(|(first, _)| *first < range) => {}
            Err(error) => sum.failure = Some((range, error)),
        }
        sum.reported += 1;
        (sum.reported == self.segments.count()).then(|| match sum.failure.take() {
            Some((_, error)) => Err(error),
            None => Ok(std::mem::take(&mut sum.transfer)),
        })
    }
}
