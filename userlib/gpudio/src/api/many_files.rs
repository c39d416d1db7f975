//! Many files in one call. The workers open, read and close them, each a few files at a time.

use std::fs::OpenOptions;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::process::{Resource, getrlimit};

use super::{Engine, File, Placement, Request};
use crate::error::{Error, Result};
use crate::sched::{ForEach, Waited};
use crate::stats::Transfer;
use crate::sys::sync::{Collector, catch_panic, report_each};
use crate::sys::usage;

/// A thread's reads of up to this size form one batch, in which copies are shared and overlap reads.
const MAX_SHARED_READ: u64 = 256 << 10;

/// The results of a run of files.
type Outcome<T> = (Vec<Result<T>>, Waited);

/// A range of a file that is not open yet, for [`Engine::submit_files`].
#[derive(Clone, Debug)]
pub struct FileRead {
    /// The file.
    pub path: Arc<Path>,
    /// The size that the file must still have, so that nobody takes a part of a file for all of it.
    pub file_size: u64,
    /// The range, and its place in the buffer.
    pub placement: Placement,
}

/// Makes the request for a range of a file that has just been opened. It holds the loan of the buffer.
pub(super) trait MakeRequest:
    Fn(&File, &Placement) -> Request + Send + Sync + 'static
{
}

impl<F: Fn(&File, &Placement) -> Request + Send + Sync + 'static> MakeRequest for F {}

impl Engine {
    /// The size of each regular file. Many are looked up at once, which hides a server's latency.
    pub fn file_sizes(&self, paths: &[impl AsRef<Path>]) -> Vec<Result<u64>> {
        let paths = Vec::from_iter(paths.iter().map(|path| path.as_ref().to_owned()));
        let count = paths.len();
        self.collect(count, move |run| {
            let sleeps = usage().sleeps;
            let sizes = paths[run].iter().map(|path| regular_size(path)).collect();
            (sizes, waited_if(usage().sleeps != sleeps))
        })
    }

    /// Lays whole files out in a buffer of `len` bytes, and reads each by its `request`.
    pub(super) fn read_whole_files(
        &self,
        paths: &[impl AsRef<Path>],
        (len, align): (u64, NonZeroU64),
        request: impl MakeRequest,
    ) -> Result<Vec<Result<Range<u64>>>> {
        let (mut places, mut reads, mut end) = (Vec::new(), Vec::new(), 0u64);
        for (path, size) in paths.iter().zip(self.file_sizes(paths)) {
            if let Ok(&file_size) = size.as_ref() {
                let start = end
                    .checked_next_multiple_of(align.get())
                    .unwrap_or(u64::MAX);
                end = start.saturating_add(file_size);
                let (path, buffer) = (path.as_ref().into(), start..end);
                let placement = Placement {
                    buffer,
                    file_offset: 0,
                };
                reads.push(FileRead {
                    path,
                    file_size,
                    placement,
                });
            }
            places.push(size.map(|size| end - size..end));
        }
        if end > len {
            return Err(Error::OutOfRange);
        }
        let (engine, count) = (self.clone(), reads.len());
        let results = self.collect(count, move |run| engine.read_run(&reads[run], &request));
        let found = Vec::from_iter(places.iter_mut().filter(|place| place.is_ok()));
        for (place, result) in found.into_iter().zip(results) {
            if let Err(error) = result {
                *place = Err(error);
            }
        }
        Ok(places)
    }

    /// Starts reads on workers, each by its `request`.
    pub(super) fn start_files(
        &self,
        reads: Vec<FileRead>,
        request: impl MakeRequest,
        done: impl Fn(usize, Result<Transfer>) + Send + Sync + 'static,
    ) {
        let (engine, count) = (self.clone(), reads.len());
        let read = move |run: Range<usize>| engine.read_run(&reads[run], &request);
        let report = move |run: Range<usize>, results: Vec<_>| report_each(run.zip(results), &done);
        ForEach::new(count, self.tuning(), reporting(read, report)).spawn();
    }

    /// Calls `work` for runs of the first `count` indices, here and on workers, and joins the results.
    fn collect<T: Send + 'static>(
        &self,
        count: usize,
        work: impl Fn(Range<usize>) -> Outcome<T> + Send + Sync + 'static,
    ) -> Vec<Result<T>> {
        let results = (0..count).map(|_| Err(Error::Internal)).collect();
        let (collector, tuning) = (Arc::new(Collector::new(results)), self.tuning());
        let sender = Arc::clone(&collector);
        let report = move |run: Range<usize>, results| sender.add(run.zip(results));
        ForEach::new(count, tuning, reporting(work, report)).work();
        collector.wait(tuning.spin)
    }

    /// Opens some files, runs the request that `request` makes for each, and closes them.
    fn read_run(&self, reads: &[FileRead], request: &impl MakeRequest) -> Outcome<Transfer> {
        let (blocks, mut are_local) = (usage().blocks_read, true);
        let mut results = Vec::with_capacity(reads.len());
        let max_open = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let (mut places, mut requests) = (Vec::new(), Vec::new());
        for (place, read) in reads.iter().enumerate() {
            let mut opened = self.open_listed(read);
            if let Ok(file) = &mut opened {
                are_local &= file.facts().filesystem.is_local();
                // Descriptors are numbered from the lowest free one, so half are always left.
                let may_wait = (file.0.descriptor.as_fd().as_raw_fd() as u64) < max_open / 2;
                if reads.len() > 1 && read.placement.len() <= MAX_SHARED_READ && may_wait {
                    file.keep_to_one_thread();
                    places.push(place);
                    requests.push(request(file, &read.placement));
                    results.push(Err(Error::Internal));
                    continue;
                }
            }
            results.push(opened.and_then(|file| self.run(request(&file, &read.placement))));
        }
        for (place, result) in places.into_iter().zip(self.run_all(requests)) {
            results[place] = result;
        }
        let results = reads.iter().zip(results).map(require_whole).collect();
        let waited = !are_local || usage().blocks_read != blocks;
        (results, waited_if(waited))
    }

    /// Opens a file that still has its listed size.
    fn open_listed(&self, read: &FileRead) -> Result<File> {
        // A named pipe that has taken the file's place would block a plain `open`.
        let mut options = OpenOptions::new();
        let file = (options.read(true).custom_flags(libc::O_NONBLOCK)).open(&read.path)?;
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
        let file = self.adopt(file)?;
        if file.size()? != read.file_size {
            return Err(changed_size());
        }
        Ok(file)
    }
}

impl File {
    /// Keeps the jobs of a file that has just been opened on one thread, as the others have files
    /// of their own.
    fn keep_to_one_thread(&mut self) {
        if let Some(file) = Arc::get_mut(&mut self.0) {
            file.tuning.threads = 1;
        }
    }
}

/// Has `work` hand each run's results to `report`, even if it panics.
fn reporting<T>(
    work: impl Fn(Range<usize>) -> Outcome<T>,
    report: impl Fn(Range<usize>, Vec<Result<T>>),
) -> impl Fn(Range<usize>) -> Waited {
    move |run| {
        let failed = || {
            (
                run.clone().map(|_| Err(Error::Internal)).collect(),
                Waited::No,
            )
        };
        let (results, waited) = catch_panic(|| work(run.clone())).unwrap_or_else(failed);
        report(run, results);
        waited
    }
}

/// A short read means that the file has shrunk since it was opened.
fn require_whole((read, result): (&FileRead, Result<Transfer>)) -> Result<Transfer> {
    match result {
        Ok(transfer) if transfer.bytes != read.placement.len() => Err(changed_size()),
        result => result,
    }
}

fn waited_if(waited: bool) -> Waited {
    if waited { Waited::Yes } else { Waited::No }
}

fn regular_size(path: &Path) -> Result<u64> {
    let metadata = std::fs::metadata(path)?;
    if metadata.is_dir() {
        return Err(Error::errno(libc::EISDIR));
    }
    let not_regular = || io::Error::other("this is not a regular file").into();
    (metadata.is_file().then_some(metadata.len())).ok_or_else(not_regular)
}

fn changed_size() -> Error {
    io::Error::other("the file has changed its size since it was listed").into()
}
