//! Turns a batch of requests into jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::exec::{Job, Report, Task};
use crate::request::Recent;
use crate::routes::SMALL_COPY;
use crate::sync::shielded;
use crate::{Direction, Error, Request, Route};

/// The fewest requests, and threads, for which a batch is started in two halves.
const SPLIT_FROM: usize = 64;
const THREADS_TO_SPLIT: usize = 4;

/// Plans requests, reports those that need no work, and groups the rest. If the first half of a
/// batch is quick, it starts while the second is planned.
pub(crate) fn jobs_for(requests: Vec<Request>, report: Report) -> Vec<Arc<Job>> {
    let mut groups = BTreeMap::<_, Vec<Task>>::new();
    let (mut recent, count) = (Recent::default(), requests.len());
    for (index, request) in requests.into_iter().enumerate() {
        if index == count / 2 && count >= SPLIT_FROM {
            groups.retain(|_, tasks| {
                let is_early = tasks.len() == index && tasks.iter().all(is_quick);
                if is_early {
                    Job::new(std::mem::take(tasks), Arc::clone(&report)).spawn();
                }
                !is_early
            });
        }
        // Nothing may unwind from here: the first half may be writing to the caller's memory.
        let answer = |result| _ = shielded(|| report(vec![(index, result)]));
        match shielded(|| request.prepare(index, &mut recent)).unwrap_or(Err(Error::Internal)) {
            Err(error) => answer(Err(error)),
            Ok(task) if task.pieces.is_empty() => {
                let result = Ok(task.empty_transfer());
                shielded(|| task.request.file.record(task.request.direction, &result));
                answer(result);
            }
            Ok(task) => {
                let file = &task.request.file.0;
                let written =
                    (task.request.direction == Direction::Write).then_some(Arc::as_ptr(file));
                let context = task.context.map(|context| context.id);
                // Mostly there is one group, which should not be moved as it grows.
                let room = if groups.is_empty() { count - index } else { 1 };
                groups
                    .entry((Arc::as_ptr(&file.engine.0), context, written))
                    .or_insert_with(|| Vec::with_capacity(room))
                    .push(task);
            }
        }
    }
    (groups
        .into_values()
        .map(|tasks| Job::new(tasks, Arc::clone(&report))))
    .collect()
}

/// Whether planning a task takes a good part of the time that its I/O will.
fn is_quick(task: &Task) -> bool {
    let request = &task.request;
    matches!(task.pieces[..], [piece] if piece.route == Route::Staged && piece.len <= SMALL_COPY)
        && (request.direction, task.waits) == (Direction::Read, false)
        && request.file.0.tuning.threads >= THREADS_TO_SPLIT
}
