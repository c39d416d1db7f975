//! Finds runs of small cached reads in a batch, and makes one gather of each run where that pays.
//!
//! Each read still gets a result of its own. If a gather fails, its reads are tried again one by
//! one, so that only the one at fault fails.

use std::sync::Arc;

use super::gather::{self, Kind};
use super::jobs::JobBuilder;
use super::locate::{Location, LookupCache, locate};
use super::prepare::{Operation, prepare, validate};
use crate::error::{Error, Result};
use crate::plan::SMALL_RANGE;
use crate::sched::{Job, Report, Results, Task};
use crate::stats::Transfer;
use crate::sys::sync::catch_panic;
use crate::types::{Direction, Segment, Segments};

/// Fewer reads do not repay a gather's plan. More would keep the first ones' results waiting.
const MIN_READS: usize = 16;
const MAX_READS: usize = 4096;

pub(super) struct Coalescer {
    /// Whether the batch is long enough to hold a run.
    is_on: bool,
    /// Reads that follow each other in the batch, and share their file.
    run: Vec<Operation>,
    /// The index in the batch of the first of those.
    run_start: usize,
    /// The gathers so far. A task's index is its place here.
    gathers: Vec<(Coalesced, Task)>,
}

/// The reads that one gather stands for.
struct Coalesced {
    first_index: usize,
    /// The first read, from which the others differ only in their segment.
    first: Operation,
    location: Location,
    segments: Arc<Segments>,
}

impl Coalescer {
    pub(super) fn for_count(requests: usize) -> Coalescer {
        Coalescer {
            is_on: requests >= MIN_READS,
            run: Vec::new(),
            run_start: 0,
            gathers: Vec::new(),
        }
    }

    /// Takes a request of one range. What joins no gather goes to `others`, in the batch's order.
    pub(super) fn add(
        &mut self,
        index: usize,
        op: Operation,
        others: &mut JobBuilder,
        cache: &mut LookupCache,
    ) {
        let is_candidate = self.is_on
            && op.direction == Direction::Read
            && (1..=SMALL_RANGE).contains(&op.memory.len())
            && i64::try_from(op.file_offset).is_ok()
            && op.file.facts.filesystem.is_local();
        let goes_on = |first: &Operation| {
            let flag = |op: &Operation| op.cancel.as_ref().map(Arc::as_ptr);
            Arc::ptr_eq(&first.file, &op.file)
                && (first.forced, flag(first)) == (op.forced, flag(&op))
                && index == self.run_start + self.run.len()
        };
        if !(is_candidate && self.run.len() < MAX_READS && self.run.first().is_some_and(goes_on)) {
            self.end_run(others, cache);
            self.run_start = index;
        }
        if is_candidate && self.run.try_reserve(1).is_ok() {
            self.run.push(op);
            if self.run.len() == MIN_READS && !self.pays() {
                self.pass_on(others, cache);
            }
        } else {
            others.add_request(index, op, cache);
        }
    }

    /// Whether a gather of the run would save system calls: those for neighbours in the file, or
    /// those that ask the page cache about each read of an `O_DIRECT` file. Otherwise separate
    /// requests are faster, since the first ones start while the others are being prepared.
    fn pays(&self) -> bool {
        let pairs = (self.run.windows(2)).map(|pair| [pair[0].segment(), pair[1].segment()]);
        self.run[0].file.facts.direct || gather::spacing(pairs, true).is_some()
    }

    /// Gives the run's reads to `others`, as requests of their own.
    fn pass_on(&mut self, others: &mut JobBuilder, cache: &mut LookupCache) {
        for (index, op) in (self.run_start..).zip(self.run.drain(..)) {
            others.add_request(index, op, cache);
        }
    }

    fn end_run(&mut self, others: &mut JobBuilder, cache: &mut LookupCache) {
        let is_long = self.run.len() >= MIN_READS;
        let gather = is_long.then(|| catch_panic(|| self.gather(cache)));
        if let Some(gather) = gather.flatten().flatten() {
            self.gathers.push(gather);
            self.run.clear();
        }
        self.pass_on(others, cache);
    }

    /// The run as a gather, if its reads are all valid, and go from the page cache into one
    /// allocation on a GPU. Host memory is left out, since a C caller's address may be wild.
    fn gather(&self, cache: &mut LookupCache) -> Option<(Coalesced, Task)> {
        let mut find = |op: &Operation| locate(op, validate(op).ok()?, cache).ok();
        let first = &self.run[0];
        let location = find(first).filter(|location| location.context.is_some())?;
        let is_alike = |other: Location| other.shares_allocation_with(&location);
        if !self.run[1..]
            .iter()
            .all(|op| find(op).is_some_and(is_alike))
        {
            return None;
        }
        let segments = self.run.iter().map(Operation::segment);
        let segments = Arc::new(Segments::list(segments, self.run.len()).ok()??);
        let place = (self.gathers.len(), Kind::Coalesced);
        let task = gather::plan(first, &segments, place, &location, cache)?;
        let coalesced = Coalesced {
            first_index: self.run_start,
            first: first.clone(),
            location,
            segments,
        };
        task.gather
            .as_ref()?
            .is_cached()
            .then_some((coalesced, task))
    }

    /// Ends the batch, and returns the gathers' jobs.
    pub(super) fn finish(
        mut self,
        others: &mut JobBuilder,
        cache: &mut LookupCache,
        report: &Report,
    ) -> Vec<Arc<Job>> {
        self.end_run(others, cache);
        if self.gathers.is_empty() {
            return Vec::new();
        }
        let (coalesced, tasks): (Vec<_>, Vec<_>) = self.gathers.into_iter().unzip();
        let report = Arc::clone(report);
        let answer = move |results: Results| {
            for (gather, result) in results {
                // A panic in the caller's callback must not lose the other gathers' results.
                catch_panic(|| match result {
                    Ok(transfer) => report(coalesced[gather].results(&transfer)),
                    Err(_) => coalesced[gather].start_one_by_one(&report),
                });
            }
        };
        let mut builder = JobBuilder::new(tasks.len(), Arc::new(answer));
        for task in tasks {
            builder.add(task.index, Ok(task));
        }
        builder.into_jobs().collect()
    }
}

impl Coalesced {
    fn reads(&self) -> impl Iterator<Item = (usize, Segment)> {
        let read = |at: u64| (self.first_index + at as usize, self.segments.get(at));
        (0..self.segments.count()).map(read)
    }

    /// Counts the reads, and returns each one's share of the gather's result.
    fn results(&self, whole: &Transfer) -> Results {
        let part = |(index, read): (usize, Segment)| (index, Ok(whole.of_range(&read)));
        let results: Results = self.reads().map(part).collect();
        let bytes = |result: &(usize, Result<Transfer>)| {
            result.1.as_ref().ok().map(|transfer| transfer.bytes)
        };
        for alike in results.chunk_by(|one, other| bytes(one) == bytes(other)) {
            let (result, times) = (alike[0].1.as_ref(), alike.len() as u64);
            // Logging runs the program's `tracing` subscriber, which may panic.
            catch_panic(|| self.first.file.record(Direction::Read, result, times));
        }
        results
    }

    fn start_one_by_one(&self, report: &Report) {
        let end = self.first_index + self.segments.count() as usize;
        let mut builder = JobBuilder::new(end, Arc::clone(report));
        let mut cache = LookupCache::default();
        for (index, read) in self.reads() {
            // The buffer may have been freed, and its address may have a new owner.
            let is_current = self.location.identity.is_some_and(|one| one.is_current());
            let known = is_current.then(|| self.location.clone());
            let locate = |_: &_, _, _: &mut _| known.ok_or(Error::errno(libc::EFAULT));
            builder.add(
                index,
                prepare(self.first.for_segment(read), index, &mut cache, locate),
            );
        }
        builder.into_jobs().for_each(Job::spawn);
    }
}
