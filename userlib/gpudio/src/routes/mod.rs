//! The routes, one in each file. Each works off its queue of a job, on every thread that has joined
//! the job. `direct`, `relay`, `nvidia` and `mapped` state their own limits; `staged` and `host` share
//! [`Chunking::for_host_io`], and `gather` is how those two read a request with many ranges.

mod direct;
mod gather;
mod host;
mod mapped;
mod nvidia;
mod relay;
mod staged;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::copy::CopyResources;
use crate::cuda::Context;
use crate::error::Result;
use crate::file::WriteMapping;
use crate::sched::{Chunking, Job, Pause, Runner, Task};
use crate::types::{Direction, Route};

pub(crate) use nvidia::{len_before_last_block, reason_for_shortfall, sync_if_asked};
pub(crate) use staged::{SMALL_COPY, SMALL_READ, read_small};

/// The [`Runner`] of real jobs, with what the threads of one job share.
pub(crate) struct JobRunner {
    /// The buffers' CUDA context, or `None` for host memory.
    context: Option<&'static Context>,
    resources: CopyResources,
    /// The chunking of `staged` and `host`.
    host_io: Chunking,
    /// The largest of the tasks' blocks for host I/O.
    host_block: u64,
    writes: WriteMapping,
    /// The size of the job's file, if that is remote and `host` has needed it.
    remote_size: OnceLock<Option<u64>>,
}

impl JobRunner {
    pub(crate) fn for_tasks(tasks: &[Task], resources: CopyResources) -> JobRunner {
        let writes = match tasks[0].direction {
            Direction::Read => WriteMapping::default(),
            Direction::Write => {
                let starts = tasks.iter().map(|task| task.file_offset);
                let start = starts.fold(u64::MAX, u64::min);
                let end = tasks.iter().map(Task::last_block).fold(start, u64::max);
                WriteMapping::new(
                    &tasks[0].file,
                    start..end,
                    tasks.iter().flat_map(host_ranges),
                )
            }
        };
        JobRunner {
            context: tasks[0].context,
            resources,
            host_io: Chunking::for_host_io(tasks, writes.max_writers(), Pause::so_far()),
            host_block: tasks.iter().map(Task::host_block).fold(1, u64::max),
            writes,
            remote_size: OnceLock::new(),
        }
    }
}

/// The ranges of its file that a task is planned to move through host memory.
fn host_ranges(task: &Task) -> impl Iterator<Item = Range<u64>> + Clone {
    let pieces = task.pieces.iter();
    let through_host = pieces.filter(|piece| !piece.route.is_peer_to_peer());
    through_host.map(|piece| {
        let start = task.file_offset + piece.offset;
        start..start + piece.len
    })
}

impl Runner for JobRunner {
    fn run(&self, route: Route, job: &Arc<Job>) -> Result<()> {
        let Some(context) = self.context else {
            return host::run(job, self);
        };
        let copier = self.resources.copier(context);
        match route {
            Route::Direct => direct::run(job, &copier),
            Route::Relay => relay::run(job, context, &copier),
            Route::Mapped => mapped::run(job, context),
            Route::Nvidia => nvidia::run(job, &copier),
            Route::Staged | Route::Host => staged::run(job, self, context, &copier),
        }
    }
}
