//! The result of a benchmark: gdsio's line, and what gdsio leaves out.

use anyhow::{Context, Result};
use gpudio::stats::Snapshot;
use hdrhistogram::Histogram;
use serde::Serialize;

use super::worker::Timing;
use super::workload::IoSizes;
use crate::output::units::{self, GIB, KIB, per};
use crate::output::{Page, listed, routes};

#[derive(Serialize)]
pub struct Outcome {
    pub io_type: String,
    pub transfer_type: &'static str,
    pub io_depth: Option<usize>,
    pub io_sizes: IoSizes,
    /// The bytes of one pass over the files.
    pub planned_bytes: u64,
    pub total: JobOutcome,
    pub jobs: Vec<JobOutcome>,
    pub cpu_seconds: f64,
    pub cpu_seconds_per_gb: f64,
    /// The library's counters, which are empty for the transfer types that bypass it.
    pub stats: Snapshot,
}

#[derive(Serialize)]
pub struct JobOutcome {
    name: String,
    threads: usize,
    pub bytes: u64,
    operations: u64,
    seconds: f64,
    pub bytes_per_second: f64,
    latency_seconds: Latency,
    /// The bytes a second and the mean latency of each thread.
    #[serde(skip)]
    by_thread: Vec<[f64; 2]>,
}

#[derive(Serialize)]
struct Latency {
    mean: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl JobOutcome {
    pub fn sum<'a>(name: &str, timings: impl Iterator<Item = &'a Timing>) -> Result<JobOutcome> {
        let timings: Vec<&Timing> = timings.collect();
        let mut latency = Histogram::<u64>::new(3)?;
        timings
            .iter()
            .try_for_each(|timing| latency.add(&timing.latency))?;
        let start = timings.iter().map(|timing| timing.start).min();
        let end = timings.iter().map(|timing| timing.end).max();
        let (start, end) = start.zip(end).context("a job has no thread")?;
        let (bytes, seconds) = (
            timings.iter().map(|t| t.bytes).sum(),
            (end - start).as_secs_f64(),
        );
        let quantile = |quantile| latency.value_at_quantile(quantile) as f64 / 1e9;
        let of_thread = |timing: &&Timing| {
            let seconds = (timing.end - timing.start).as_secs_f64();
            [
                per(timing.bytes as f64, seconds),
                timing.latency.mean() / 1e9,
            ]
        };
        Ok(JobOutcome {
            by_thread: timings.iter().map(of_thread).collect(),
            name: name.to_owned(),
            threads: timings.len(),
            bytes,
            operations: latency.len(),
            seconds,
            bytes_per_second: per(bytes as f64, seconds),
            latency_seconds: Latency {
                mean: latency.mean() / 1e9,
                p50: quantile(0.5),
                p90: quantile(0.9),
                p99: quantile(0.99),
                p999: quantile(0.999),
                max: quantile(1.0),
            },
        })
    }
}

impl Outcome {
    /// The line that scripts parse, in gdsio's format to the letter.
    pub fn result_line(&self) -> String {
        let (total, sizes) = (&self.total, self.io_sizes);
        let kib = |bytes: u64| bytes as f64 / KIB as f64;
        let io_size = if sizes.min == sizes.max {
            kib(sizes.min).to_string()
        } else {
            format!("{}-{}-{}", kib(sizes.min), kib(sizes.max), kib(sizes.step))
        };
        format!(
            "IoType: {} XferType: {} Threads: {}{} DataSetSize: {}/{}(KiB) IOSize: {io_size}(KiB) \
             Throughput: {:.6} GiB/sec, Avg_Latency: {:.6} usecs ops: {} total_time {:.6} secs",
            self.io_type,
            self.transfer_type,
            total.threads,
            self.io_depth
                .map_or(String::new(), |depth| format!(" IoDepth: {depth}")),
            total.bytes / KIB,
            self.planned_bytes / KIB,
            total.bytes_per_second / GIB as f64,
            total.latency_seconds.mean * 1e6,
            total.operations,
            total.seconds,
        )
    }

    /// The figures of each job, in the format of gdsio's `-J`.
    pub fn render_jobs_as_gdsio(&self, page: &mut Page) {
        page.line("Per Job Statistics:");
        for (id, job) in self.jobs.iter().enumerate() {
            page.line(format_args!(
                "- Job ID: {id} Threads: {} DataSetSize :{} (KiB) Throughput: {:.6} GiB/sec, \
                 Avg_Latency: {:.6}",
                job.threads,
                job.bytes / KIB,
                job.bytes_per_second / GIB as f64,
                job.latency_seconds.mean * 1e6
            ));
            let extremes = |figure: usize, unit: f64| {
                let values = || job.by_thread.iter().map(|thread| thread[figure] / unit);
                let (min, max) = (
                    values().fold(f64::MAX, f64::min),
                    values().fold(0.0, f64::max),
                );
                format!("{min:.6}/{max:.6}")
            };
            page.line(format_args!(
                "-- Per Thread Throughput(Min/Max): {} GiB/sec, Per Thread Latency(Min/Max): {}",
                extremes(0, GIB as f64),
                extremes(1, 1e-6)
            ));
        }
    }

    pub fn render_jobs(&self, page: &mut Page) {
        for job in &self.jobs {
            page.line(format_args!(
                "  job {}: {}, {} at {}, mean latency {}",
                job.name,
                units::count(job.threads, "thread"),
                units::size(job.bytes),
                units::speed(job.bytes_per_second),
                units::time(job.latency_seconds.mean)
            ));
        }
    }

    pub fn render_details(&self, page: &mut Page) {
        let route = routes::shares(&self.stats);
        page.hanging(
            "  route    ",
            route
                .as_deref()
                .unwrap_or("none: plain system calls, without the library"),
        );
        for (reason, _) in routes::reasons(&self.stats) {
            page.hanging("  why      ", reason.describe());
        }
        page.line(format_args!(
            "  CPU      {:.2} cores, {:.3} CPU-seconds per GB",
            per(self.cpu_seconds, self.total.seconds),
            self.cpu_seconds_per_gb
        ));
        let Latency {
            p50,
            p90,
            p99,
            p999,
            max,
            ..
        } = self.total.latency_seconds;
        let points = [
            ("p50", p50),
            ("p90", p90),
            ("p99", p99),
            ("p99.9", p999),
            ("max", max),
        ];
        let points = points.map(|(name, seconds)| format!("{name} {}", units::time(seconds)));
        page.line(format_args!("  latency  {}", listed(points)));
    }
}
