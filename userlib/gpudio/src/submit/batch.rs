//! Many requests at once, grouped into as few jobs as can safely share their threads.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::locate::{LookupCache, locate};
use super::new_job;
use super::prepare::{Operation, prepare};
use crate::copy::CopyResources;
use crate::error::{Error, Result};
use crate::routes::SMALL_COPY;
use crate::sched::{Job, Report, Results, Task};
use crate::stats::Transfer;
use crate::sys::sync::{Oneshot, catch_panic, lock};
use crate::types::{Direction, Route};

/// With at least this many requests and threads, a batch of quick tasks is started in two halves.
const MIN_REQUESTS_TO_SPLIT: usize = 64;
const MIN_THREADS_TO_SPLIT: usize = 4;

/// Starts requests on workers, and returns.
pub(crate) fn submit(ops: impl ExactSizeIterator<Item = Operation>, report: Report) {
    prepare_and_group(ops, report)
        .into_iter()
        .for_each(Job::spawn);
}

/// Runs requests side by side, and waits. Their results replace the contents of `results`.
pub(crate) fn run_all(
    ops: impl ExactSizeIterator<Item = Operation>,
    results: &mut Vec<Result<Transfer>>,
) {
    results.clear();
    let mut ops = ops.peekable();
    let Some(spin) = ops.peek().map(|first| first.file.tuning.spin) else {
        return;
    };
    results.resize_with(ops.len(), || Err(Error::Internal));
    let shared = Arc::new(Gathered {
        results: Mutex::new(std::mem::take(results)),
        missing: AtomicUsize::new(ops.len()),
        all_there: Oneshot::default(),
    });
    let sender = Arc::clone(&shared);
    let mut jobs = prepare_and_group(ops, Arc::new(move |results| sender.add(results)));
    let own = jobs.pop();
    jobs.into_iter().for_each(Job::spawn);
    own.iter().for_each(Job::work);
    shared.all_there.take(spin);
    *results = std::mem::take(&mut lock(&shared.results));
}

/// The results of [`run_all`], as its threads hand them in.
struct Gathered {
    results: Mutex<Vec<Result<Transfer>>>,
    missing: AtomicUsize,
    all_there: Oneshot<()>,
}

impl Gathered {
    fn add(&self, more: Results) {
        let (mut results, count) = (lock(&self.results), more.len());
        for (index, result) in more {
            results[index] = result;
        }
        drop(results);
        if self.missing.fetch_sub(count, Ordering::AcqRel) == count {
            self.all_there.put(());
        }
    }
}

/// Prepares requests, reports those that need no work, and groups the rest into jobs. If the first
/// half of a batch is all quick tasks, it starts while the second half is being prepared.
fn prepare_and_group(
    ops: impl ExactSizeIterator<Item = Operation>,
    report: Report,
) -> Vec<Arc<Job>> {
    let job = |tasks| new_job(tasks, CopyResources::OnDemand, Arc::clone(&report));
    let mut groups = BTreeMap::<_, Vec<Task>>::new();
    let (mut cache, count) = (LookupCache::default(), ops.len());
    for (index, op) in ops.enumerate() {
        if index == count / 2 && count >= MIN_REQUESTS_TO_SPLIT {
            let is_first_half = |tasks: &[Task]| tasks.len() == index && tasks.iter().all(is_quick);
            let only_group = groups.first_entry().filter(|one| is_first_half(one.get()));
            let early = only_group.and_then(|group| job(group.remove()));
            early.into_iter().for_each(Job::spawn);
        }
        // Nothing may unwind from here on: the first half may be writing to the caller's memory.
        let prepared = catch_panic(|| prepare(op, index, &mut cache, locate));
        match prepared.unwrap_or(Err(Error::Internal)) {
            Err(error) => _ = catch_panic(|| report(vec![(index, Err(error))])),
            Ok(task) if task.pieces.is_empty() => {
                task.report_alone(Ok(task.empty_transfer()), &report);
            }
            Ok(task) => {
                // Mostly there is one group, which should not be moved as it grows.
                let room = if groups.is_empty() { count - index } else { 1 };
                let group = groups.entry(group_of(&task)).or_default();
                match group.try_reserve(room) {
                    Ok(()) => group.push(task),
                    Err(error) => task.report_alone(Err(error.into()), &report),
                }
            }
        }
    }
    let groups = groups.into_values().filter(|tasks| !tasks.is_empty());
    groups.filter_map(job).collect()
}

/// A key that is equal for the tasks that may share a job.
fn group_of(task: &Task) -> impl Ord + use<> {
    // Reads of different local files share jobs. A file on a server may stop answering, and would
    // then hold up the rest of its job.
    let keeps_apart = task.direction == Direction::Write || !task.file.facts.filesystem.is_local();
    let file = keeps_apart.then_some(Arc::as_ptr(&task.file));
    let context = task.context.map(|context| context.id);
    (Arc::as_ptr(&task.file.peer), context, task.direction, file)
}

/// Whether preparing a task takes a good part of the time that its I/O will.
fn is_quick(task: &Task) -> bool {
    matches!(task.pieces[..], [piece] if piece.route == Route::Staged && piece.len <= SMALL_COPY)
        && (task.direction, task.path.waits_for_storage) == (Direction::Read, false)
        && task.file.tuning.threads >= MIN_THREADS_TO_SPLIT
}
