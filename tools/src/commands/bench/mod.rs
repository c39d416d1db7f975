//! `gpudio bench`: gdsio's flags, job files and result line.
//!
//! [`flags`] or [`job_file`] gives a [`Workload`], which is a list of jobs. [`runner`] opens their
//! files and starts a [`worker`] for each thread. A worker draws its requests from [`offsets`] and
//! hands them to a [`backend`], which makes the calls that `-x` asks for. The workers' timings add
//! up to an [`Outcome`].

mod backend;
mod chart;
mod flags;
pub mod gdsio;
mod job_file;
mod offsets;
mod outcome;
pub mod runner;
mod sweep;
mod worker;
pub mod workload;

use std::path::PathBuf;

use anyhow::{Context, Result};
use gpudio::{Direction, Engine};
use serde::Serialize;

use crate::datafile;
use crate::exit::Status;
use crate::output::{Format, Page, Report};
use flags::Flags;
pub use outcome::Outcome;
use workload::{Memory, TransferType, Workload};

/// The line that gdsio prints between a write and the pass that reads it back.
const VERIFYING: &str = "Verifying data";
const NO_SOCKETS: &str = "gpudio has no user-space RDMA file system; name a file or a folder";

/// Measure I/O, with gdsio's flags and job files
///
/// Prints gdsio's result line, then the route really taken, the CPU used and latency percentiles.
/// Only -I 1 and -I 3 write to the files that you name. -f and -D may be repeated, one job each;
/// -d, -n and -w are then given once for all jobs, or once for each.
#[derive(clap::Args, Debug)]
#[command(
    args_override_self = true,
    after_help = "\
Examples:
  gpudio bench -f /mnt/nvme/test -s 1G -w 4 -I 1 -V    write 1 GiB, and verify it
  gpudio bench -f /mnt/nvme/test -i 4K -I 2 -T 10      random reads for ten seconds
  gpudio bench jobs.gdsio
  gpudio bench --sweep -D /mnt/nvme --svg sweep.svg"
)]
#[command(group = clap::ArgGroup::new("target").required(true).args(["job_file", "files", "folders"]))]
pub struct Args {
    /// A gdsio job file, instead of the flags
    #[arg(conflicts_with_all = ["Flags", "sweep"])]
    job_file: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
    /// Also print each job's figures
    #[arg(short = 'J')]
    per_job: bool,
    /// Read from the page cache, after loading the files into it, instead of from the disk
    #[arg(long, conflicts_with = "sweep")]
    cached: bool,
    /// Compare cuFile with the CPU-then-GPU way, from 4 KiB to 16 MiB and over thread counts. With
    /// -D it uses a scratch file; -w is the most threads, -T the seconds for each point
    #[arg(long, conflicts_with_all = ["transfer_type", "io_sizes", "verify", "memory", "batch", "read_percent"])]
    sweep: bool,
    /// Also draw the sweep, in this new file
    #[arg(long, value_name = "FILE", requires = "sweep")]
    svg: Option<PathBuf>,
}

/// Refuses what cannot run, before any file is created.
fn validate(load: &Workload) -> Result<()> {
    let on_gpu = matches!(load.memory, Memory::Device | Memory::Virtual);
    let fault = match load.transfer_type {
        TransferType::CpuGpu | TransferType::CpuAsyncGpu | TransferType::CpuCachedGpu
            if !on_gpu =>
        {
            "-x 2, 3 and 4 copy to the GPU: use -m 0 or -m 1"
        }
        transfer_type
            if load.read_percent > 0
                && (!transfer_type.is_batch() || load.access.direction == Direction::Read) =>
        {
            "-M mixes reads into a batch of writes: use it with -x 6 or 7, and -I 1 or 3"
        }
        _ if load.read_percent > 0 && load.verify => "-V cannot verify a mix: leave out -M or -V",
        _ if load.jobs.iter().any(|job| job.size == Some(0)) => "the size must be at least 1 byte",
        _ => "",
    };
    if !fault.is_empty() {
        return Err(Status::USAGE.because(fault));
    }
    for job in &load.jobs {
        worker::cpus_of(job)?;
        if on_gpu && load.transfer_type != TransferType::CpuOnly {
            crate::gpu::find(job.gpu)?;
        }
    }
    Ok(())
}

#[derive(Serialize)]
struct Results {
    /// The outcome of each pass. A verified write has a second pass, which reads the data back.
    passes: Vec<Outcome>,
    verified: bool,
    #[serde(skip)]
    per_job: bool,
}

pub fn run(args: &Args, format: Format) -> Result<Status> {
    let load = match &args.job_file {
        Some(path) => job_file::load(path)?,
        None => args.flags.workload()?,
    };
    validate(&load)?;
    if args.sweep {
        let (engine, max_threads) = (Engine::from_env()?, args.flags.threads.first().copied());
        return sweep::run(&engine, load, max_threads, args.svg.as_deref(), format);
    }
    let reads_the_cache =
        load.transfer_type.uses_library() || load.transfer_type == TransferType::CpuCachedGpu;
    if args.cached && (load.access.direction == Direction::Write || !reads_the_cache) {
        return Err(Status::USAGE.because("--cached is for reads, and -x 1 to 3 bypass the cache"));
    }
    format.print(&Results {
        passes: measure(&load, args.cached)?,
        verified: load.verify,
        per_job: args.per_job,
    })?;
    Ok(Status::DONE)
}

/// Opens the files of a valid workload, and runs it.
fn measure(load: &Workload, cached: bool) -> Result<Vec<Outcome>> {
    let engine = Engine::from_env()?;
    // Raise the limit on open files: a folder job holds several for each of up to 1,024 threads.
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, limit);

    let files = load.jobs.iter().map(|job| runner::open(load, job));
    let files: Vec<_> = files.collect::<Result<_>>()?;
    for (file, range) in files.iter().flatten() {
        // The library serves cached data from memory, which would pass for the speed of the disk.
        let prepared = if cached {
            file.warm(range.clone())
        } else if load.transfer_type.uses_library() {
            datafile::evict(&file.plain)
        } else {
            Ok(())
        };
        prepared.with_context(|| format!("cannot prepare {}", file.name))?;
    }
    let spans: Vec<Vec<_>> = (files.iter())
        .map(|job| {
            job.iter()
                .map(|(file, range)| (file, range.clone()))
                .collect()
        })
        .collect();
    runner::run(&engine, load, &spans, true)
}

impl Report for Results {
    fn render(&self, page: &mut Page) {
        for (index, pass) in self.passes.iter().enumerate() {
            if index > 0 {
                page.line(VERIFYING);
            }
            page.line(pass.result_line());
            if self.per_job {
                pass.render_jobs(page);
            }
            pass.render_details(page);
        }
        if self.verified {
            page.line("Every byte read is correct. Throughput and CPU include that check.");
        }
    }
}
