//! `gpudio bench --sweep`: compares cuFile with reading on the CPU and copying to the GPU, by
//! request size and thread count.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use gpudio::{Direction, Engine};
use gpudio_host::replace::flush;
use serde::Serialize;

use super::chart::{self, Panel};
use super::runner::{self, Span};
use super::workload::{IoSizes, RunLength, Target, TransferType, Workload};
use crate::datafile::{self, DataFile};
use crate::exit::Status;
use crate::gpu;
use crate::output::table::Table;
use crate::output::units::{self, GIB, KIB, MIB, per};
use crate::output::{Format, Page, Report, Shown, caution, good, progress, routes, shown, warn};
use crate::pattern::Pattern;

const SIZES: [u64; 7] = [
    4 * KIB,
    16 * KIB,
    64 * KIB,
    256 * KIB,
    MIB,
    4 * MIB,
    16 * MIB,
];
const TIME_PER_POINT: Duration = Duration::from_millis(200);
/// The most bytes that a sweep covers without `-s`. They must fit into the page cache.
const DEFAULT_SPAN: u64 = GIB;

/// Whether the file is in the page cache. Both transfer types are measured in the same state.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Cache {
    Cold,
    Cached,
}

#[derive(Serialize)]
struct Point {
    cache: Cache,
    threads: usize,
    io_size: u64,
    cufile: Figures,
    cpu_gpu: Figures,
    route: String,
}

#[derive(Serialize)]
struct Figures {
    bytes_per_second: f64,
    cpu_seconds_per_gb: f64,
}

#[derive(Serialize)]
struct Sweep {
    target: Shown,
    gpu: String,
    io_type: String,
    bytes: u64,
    points: Vec<Point>,
    svg: Option<Shown>,
}

pub fn run(
    engine: &Engine,
    mut load: Workload,
    max_threads: Option<usize>,
    svg: Option<&Path>,
    format: Format,
) -> Result<Status> {
    let [job] = &load.jobs.clone()[..] else {
        return Err(Status::USAGE.because("a sweep takes one -f or -D"));
    };
    if let Some(path) = svg.filter(|path| path.symlink_metadata().is_ok()) {
        return Err(Status::USAGE.because(format!(
            "{} exists: remove it, or name another file",
            shown(path)
        )));
    }
    let (file, range) = match &job.target {
        Target::Folder(folder) => {
            let size = job
                .size
                .unwrap_or(DEFAULT_SPAN.min(datafile::free_space(folder) / 4))
                .max(1);
            (
                DataFile::filled_scratch(folder, size, Pattern::fresh())?,
                0..size,
            )
        }
        Target::File(_) => {
            let (file, range) = runner::open(&load, job)?.remove(0);
            let len = job
                .size
                .unwrap_or(DEFAULT_SPAN)
                .min(range.end - range.start);
            (file, range.start..range.start + len)
        }
    };
    let max_threads =
        max_threads.unwrap_or(std::thread::available_parallelism().map_or(1, |n| n.get().min(16)));
    let per_thread = (range.end - range.start) / max_threads.max(1) as u64;
    if SIZES.iter().any(|&size| size > per_thread) {
        warn(format!(
            "on {}, each has only {} of the file, so larger requests are cut to that",
            units::count(max_threads, "thread"),
            units::size(per_thread)
        ));
    }
    let fewer = std::iter::successors(Some(1), |threads| Some(threads * 4));
    let thread_counts: Vec<usize> = fewer
        .take_while(|&threads| threads < max_threads)
        .chain([max_threads])
        .collect();
    let caches = match load.access.direction {
        Direction::Read => &[Cache::Cold, Cache::Cached][..],
        Direction::Write => &[Cache::Cold],
    };
    let time = load.length.time().unwrap_or(TIME_PER_POINT);
    let bar = progress::steps(
        (caches.len() * thread_counts.len() * SIZES.len()) as u64,
        "sweeping",
    );
    let (span, mut points) = ((&file, range.clone()), Vec::new());
    for &cache in caches {
        if cache == Cache::Cached {
            file.warm(range.clone())
                .with_context(|| format!("cannot read {}", file.name))?;
        }
        for &threads in &thread_counts {
            for io_size in SIZES {
                (load.jobs[0].threads, load.io_sizes) = (threads, IoSizes::fixed(io_size));
                points.push(measure(engine, &mut load, &span, cache, time)?);
                bar.inc(1);
            }
        }
    }
    drop(bar);
    let sweep = Sweep {
        target: file.name.clone(),
        gpu: gpu::model(&gpu::find(job.gpu)?),
        io_type: load.access.label().to_lowercase(),
        bytes: range.end - range.start,
        points,
        svg: svg.map(shown),
    };
    let save = |path| {
        let mut file = File::create_new(path)?;
        let written = file.write_all(sweep.chart().as_bytes());
        // Remove a partial chart, or the next try would refuse its name.
        (written.and_then(|()| flush(&file))).inspect_err(|_| drop(std::fs::remove_file(path)))
    };
    let saved = svg.map(|path| save(path).with_context(|| format!("cannot write {}", shown(path))));
    // The figures are worth printing even if the chart could not be saved.
    let svg = sweep.svg.clone().filter(|_| matches!(saved, Some(Ok(()))));
    format.print(&Sweep { svg, ..sweep })?;
    saved.transpose().map(|_| Status::DONE)
}

fn measure(
    engine: &Engine,
    load: &mut Workload,
    span: &Span,
    cache: Cache,
    time: Duration,
) -> Result<Point> {
    // A second pass over a cold file might find it cached.
    let (length, cpu_type) = match cache {
        Cache::Cold => (RunLength::OnePassWithin(time), TransferType::CpuGpu),
        Cache::Cached => (RunLength::For(time), TransferType::CpuCachedGpu),
    };
    let mut run = |transfer_type, length| {
        (load.transfer_type, load.length) = (transfer_type, length);
        if cache == Cache::Cold {
            datafile::evict(&span.0.plain)?;
        }
        anyhow::Ok(runner::run(engine, load, &[vec![span.clone()]], false)?.remove(0))
    };
    // The CPU-then-GPU types pin their memory before the clock starts. To be fair, warm up the
    // library's pools too.
    run(TransferType::CuFile, RunLength::OnePassWithin(time / 8))?;
    let (cufile, cpu_gpu) = (run(TransferType::CuFile, length)?, run(cpu_type, length)?);
    let figures = |outcome: &super::Outcome| Figures {
        bytes_per_second: outcome.total.bytes_per_second,
        cpu_seconds_per_gb: outcome.cpu_seconds_per_gb,
    };
    Ok(Point {
        cache,
        threads: load.jobs[0].threads,
        io_size: load.io_sizes.max,
        cufile: figures(&cufile),
        cpu_gpu: figures(&cpu_gpu),
        route: routes::names(&cufile.stats),
    })
}

impl Point {
    fn group(&self) -> String {
        let cache = match self.cache {
            Cache::Cold => "not cached",
            Cache::Cached => "cached",
        };
        format!("{cache}, {}", units::count(self.threads, "thread"))
    }
}

impl Sweep {
    fn subtitle(&self) -> String {
        format!(
            "{} of {} in {}, {}",
            self.io_type,
            units::size(self.bytes),
            self.target,
            self.gpu
        )
    }

    fn chart(&self) -> String {
        let panel = |points: &[Point]| Panel {
            title: points[0].group(),
            points: (points.iter())
                .map(|p| {
                    (
                        p.io_size,
                        [p.cufile.bytes_per_second, p.cpu_gpu.bytes_per_second],
                    )
                })
                .collect(),
        };
        let rows = self.points.chunk_by(|a, b| a.cache == b.cache);
        let rows: Vec<Vec<Panel>> = rows
            .map(|row| row.chunks(SIZES.len()).map(panel).collect())
            .collect();
        chart::draw(
            "Speed by request size",
            &self.subtitle(),
            ["cuFile (gpudio)", "CPU, then GPU"],
            &rows,
        )
    }
}

impl Report for Sweep {
    fn render(&self, page: &mut Page) {
        page.line(self.subtitle());
        for points in self.points.chunks(SIZES.len()) {
            page.heading(points[0].group());
            let mut table = Table::new([
                ">request",
                ">cuFile",
                ">CPU, then GPU",
                ">ratio",
                ">CPU s/GB",
                "route",
            ]);
            for Point {
                io_size,
                cufile,
                cpu_gpu,
                route,
                ..
            } in points
            {
                let ratio = per(cufile.bytes_per_second, cpu_gpu.bytes_per_second);
                let paint = if ratio >= 0.95 { good } else { caution };
                table.row([
                    units::size(*io_size),
                    units::speed(cufile.bytes_per_second),
                    units::speed(cpu_gpu.bytes_per_second),
                    paint(format!("{ratio:.2}")),
                    format!(
                        "{:.2} / {:.2}",
                        cufile.cpu_seconds_per_gb, cpu_gpu.cpu_seconds_per_gb
                    ),
                    route.clone(),
                ]);
            }
            page.table(2, &table);
        }
        if let Some(path) = &self.svg {
            page.gap();
            page.line(format_args!("The chart is in {path}."));
        }
    }
}
