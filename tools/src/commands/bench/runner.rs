//! Runs a workload on open files, and sums up what its threads did.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpudio::{Direction, Engine};
use gpudio_host::replace::flush;
use rustix::time::{ClockId, clock_gettime};

use super::backend::Handle;
use super::offsets::{Offsets, divide};
use super::outcome::{JobOutcome, Outcome};
use super::worker::{self, FilePart, Shared, Worker};
use super::workload::{Access, Job, RunLength, Target, Workload};
use crate::datafile::{self, BLOCK, DataFile};
use crate::exit::Status;
use crate::output::{progress, units};

/// A file, and the range of it that a job covers.
pub type Span<'a> = (&'a DataFile, Range<u64>);

/// Opens a job's files. Only a job that was told to write creates or changes any.
pub fn open(load: &Workload, job: &Job) -> Result<Vec<(DataFile, Range<u64>)>> {
    let direction = load.access.direction;
    let paths = match &job.target {
        Target::File(path) => vec![path.clone()],
        Target::Folder(folder) => (0..job.threads)
            .map(|n| folder.join(format!("gdsio.{n}")))
            .collect(),
    };
    let writes = direction == Direction::Write;
    let mut options = File::options();
    options
        .read(true)
        .write(writes)
        .create(writes && job.size.is_some());
    let open = |path: &std::path::PathBuf| {
        let advice = match (path.exists(), writes, job.size) {
            (false, false, _) => "; write it first, with -I 1",
            (false, true, None) => "; give the size of a new file with -s",
            _ => "",
        };
        let file =
            DataFile::open(path, &options).map_err(|error| anyhow::anyhow!("{error:#}{advice}"))?;
        let (len, name) = (datafile::len(&file.plain)?, &file.name);
        let mut end = job.size.map_or(len, |size| job.offset + size);
        if load.stops_at_end_of_file && !writes {
            end = end.min(len);
        }
        if end <= job.offset {
            return Err(Status::USAGE.because(format!(
                "there is nothing to {direction} in {name}: check -s and -o"
            )));
        } else if end > len && writes && path.is_file() {
            file.plain
                .set_len(end)
                .with_context(|| format!("cannot extend {name}"))?;
        } else if end > len {
            bail!("{name} has {len} bytes, and the job reaches to {end}: lower -s or -o");
        }
        Ok((file, job.offset..end))
    };
    paths.iter().map(open).collect()
}

/// Runs the jobs, each on its files. A verified write gives a second outcome, for reading it back.
pub fn run(
    engine: &Engine,
    load: &Workload,
    files: &[Vec<Span>],
    show_progress: bool,
) -> Result<Vec<Outcome>> {
    let adopt = |(data, _): &Span<'_>| anyhow::Ok(engine.adopt(data.uncached().try_clone()?)?);
    let mut handles = Vec::new();
    for spans in files {
        let own = spans.iter().map(|span| {
            Ok(Handle {
                data: span.0,
                library: adopt(span)?,
            })
        });
        handles.push(own.collect::<Result<Vec<_>>>()?);
    }
    let mut plans = Vec::new();
    for (index, job) in load.jobs.iter().enumerate() {
        let threads = assign(load, index, &files[index], &handles[index]);
        plans.extend(
            threads
                .into_iter()
                .map(|(parts, depth)| (job, parts, depth)),
        );
    }
    let mut workers = in_threads(
        plans,
        || (),
        |(job, parts, depth)| {
            worker::bind(job)?;
            Worker::new(engine, (load, job), parts, depth)
        },
    )?;

    let bench = Bench {
        engine,
        load,
        planned: files.iter().flatten().map(|(_, r)| r.end - r.start).sum(),
        show_progress,
    };
    let mut outcomes = vec![bench.pass(&mut workers, load.access.direction, load.length)?];
    if load.access.direction == Direction::Read {
        return Ok(outcomes);
    }
    for (file, _) in files.iter().flatten() {
        // A write that the disk refuses later must not count as a result.
        (flush(&file.plain).and_then(|()| datafile::evict(&file.plain)))
            .with_context(|| format!("cannot write {}", file.name))?;
    }
    if load.verify {
        workers.iter_mut().for_each(Worker::rewind);
        outcomes.push(bench.pass(&mut workers, Direction::Read, RunLength::OnePass)?);
    }
    Ok(outcomes)
}

/// Divides a job's files among its threads. Returns each thread's parts and its batch size.
fn assign<'a>(
    load: &Workload,
    index: usize,
    spans: &[Span],
    handles: &'a [Handle<'a>],
) -> Vec<(Vec<FilePart<'a>>, usize)> {
    let job = &load.jobs[index];
    let unit = load.io_sizes.max.next_multiple_of(BLOCK);
    let ranges = spans.iter().zip(handles).flat_map(|((_, range), handle)| {
        let ranges = divide(range.clone(), job.threads / spans.len(), unit);
        ranges.into_iter().map(move |range| (handle, range))
    });
    let first_stream = (index as u64) << 32;
    let parts = (first_stream..).zip(ranges);
    let parts =
        parts.map(|(stream, (file, range))| FilePart::new(file, Offsets::new(range, load, stream)));
    match (load.transfer_type.is_batch(), load.batch) {
        (true, None) => vec![(parts.collect(), job.threads)],
        (true, Some(depth)) => parts.map(|part| (vec![part], depth)).collect(),
        (false, _) => parts.map(|part| (vec![part], 1)).collect(),
    }
}

/// Runs `work` on each item in a thread of its own, and calls `tick` now and then meanwhile.
fn in_threads<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    tick: impl Fn(),
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|scope| {
        let (running, all_ended) = mpsc::channel::<()>();
        let spawn = |item| {
            let (running, work) = (running.clone(), &work);
            let body = move || (work(item), drop(running)).0;
            thread::Builder::new().spawn_scoped(scope, body)
        };
        let threads: Result<Vec<_>, _> = items.into_iter().map(spawn).collect();
        drop(running);
        while all_ended.recv_timeout(Duration::from_millis(100))
            == Err(mpsc::RecvTimeoutError::Timeout)
        {
            tick();
        }
        let join = |thread: thread::ScopedJoinHandle<_>| {
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads
            .context("cannot start a thread")?
            .into_iter()
            .map(join)
            .collect()
    })
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

struct Bench<'a> {
    engine: &'a Engine,
    load: &'a Workload,
    planned: u64,
    show_progress: bool,
}

impl Bench<'_> {
    fn pass(
        &self,
        workers: &mut [Worker],
        direction: Direction,
        length: RunLength,
    ) -> Result<Outcome> {
        let shared = Shared::default();
        let bar = match length.time() {
            _ if !self.show_progress => indicatif::ProgressBar::hidden(),
            None => progress::bytes(self.planned, direction.name()),
            Some(time) => progress::steps(time.as_millis() as u64, direction.name()),
        };
        let tick = || match length.time() {
            None => bar.set_position(shared.bytes.load(Relaxed)),
            Some(_) => bar.set_position(bar.elapsed().as_millis() as u64),
        };
        let (counters, cpu) = (self.engine.stats(), cpu_seconds());
        let timings = in_threads(&mut *workers, tick, |worker| {
            let timing = worker::bind(worker.job)
                .and_then(|()| worker.pass(self.engine, direction, length, &shared));
            timing.inspect_err(|_| shared.failed.store(true, Relaxed))
        })?;
        let cpu_seconds = cpu_seconds() - cpu;

        let of_job = |job: &Job| {
            let own = workers
                .iter()
                .zip(&timings)
                .filter(|(worker, _)| std::ptr::eq(worker.job, job));
            JobOutcome::sum(&job.name, own.map(|(_, timing)| timing))
        };
        let total = JobOutcome::sum("all", timings.iter())?;
        let access = Access {
            direction,
            ..self.load.access
        };
        Ok(Outcome {
            io_type: access.label(),
            transfer_type: self.load.transfer_type.label(),
            io_depth: workers
                .iter()
                .map(|w| w.depth)
                .max()
                .filter(|_| self.load.transfer_type.is_batch()),
            planned_bytes: self.planned,
            io_sizes: self.load.io_sizes,
            cpu_seconds,
            cpu_seconds_per_gb: units::per(cpu_seconds, total.bytes as f64 / 1e9),
            total,
            jobs: self.load.jobs.iter().map(of_job).collect::<Result<_>>()?,
            stats: self.engine.stats().since(&counters),
        })
    }
}
