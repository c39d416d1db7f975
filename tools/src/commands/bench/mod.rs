//! `gpudio bench`: gdsio's flags, job files and result line.

mod chart;
mod job_file;
mod mover;
mod offsets;
mod outcome;
pub mod runner;
mod sweep;
mod worker;
pub mod workload;

use std::path::PathBuf;

use anyhow::Result;
use gpudio::{Direction, Engine};
use serde::Serialize;

use crate::exit::Status;
use crate::output::units::parse_size;
use crate::output::{self, Format, Page, Report, shown};
pub use outcome::Outcome;
use workload::{Access, IoSizes, Job, Length, Memory, Target, Way, Workload};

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
    /// Compare cuFile with the CPU-then-GPU way, from 4 KiB to 16 MiB and over thread counts. With
    /// -D it uses a scratch file; -w is the most threads, -T the seconds for each point
    #[arg(long, conflicts_with_all = ["way", "io_sizes", "verify", "memory", "batch", "read_percent"])]
    sweep: bool,
    /// Also draw the sweep, in this new file
    #[arg(long, value_name = "FILE", requires = "sweep")]
    svg: Option<PathBuf>,
}

#[derive(clap::Args, Debug)]
struct Flags {
    /// A file or block device, divided among the threads
    #[arg(short, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A folder with a file for each thread: gdsio.0, gdsio.1 and so on
    #[arg(short = 'D', value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// The GPU, as CUDA numbers it [default: 0]
    #[arg(short = 'd', value_name = "GPU")]
    gpus: Vec<usize>,
    /// Keep the threads on this NUMA node
    #[arg(short, value_name = "NODE")]
    nodes: Vec<u32>,
    /// Threads; in a batch mode without -B, the size of the one batch [default: 1]
    #[arg(short = 'w', value_name = "THREADS", value_parser = workload::parse_threads)]
    threads: Vec<usize>,
    /// Memory: 0 device, 1 virtual memory API, 2 pinned, 3 malloc, 4 mmap
    #[arg(short, value_name = "TYPE", default_value = "0")]
    memory: Memory,
    /// Bytes of each file [default: all of it]
    #[arg(short, value_parser = parse_size)]
    size: Option<u64>,
    /// Where in the file to start
    #[arg(short, default_value = "0", value_parser = parse_size)]
    offset: u64,
    /// The size of a request, or MIN:MAX:STEP
    #[arg(short, value_name = "SIZE", default_value = "1M")]
    io_sizes: IoSizes,
    /// 0 cuFile, 1 CPU only, 2 CPU then GPU, 3 the same overlapped, 4 the same through the page
    /// cache, 5 stream, 6 batch, 7 batch on a stream
    #[arg(short = 'x', value_name = "TRANSFER", default_value = "0")]
    way: Way,
    /// 0 read, 1 write, 2 random read, 3 random write
    #[arg(short = 'I', value_name = "IO", default_value = "0")]
    access: Access,
    /// Run for this long, instead of one pass
    #[arg(short = 'T', value_name = "SECONDS", value_parser = workload::parse_length)]
    length: Option<Length>,
    /// Write a pattern and read it back, or check the pattern while reading
    #[arg(short = 'V')]
    verify: bool,
    /// Do not register the buffers
    #[arg(short = 'b')]
    unregistered: bool,
    /// Requests in each thread's batch
    #[arg(short = 'B', value_name = "COUNT", value_parser = workload::parse_batch)]
    batch: Option<usize>,
    /// Turn this share of a batch of writes into reads
    #[arg(short = 'M', value_name = "PERCENT", conflicts_with = "verify")]
    #[arg(value_parser = clap::value_parser!(u8).range(0..=100))]
    read_percent: Option<u8>,
    /// The seed of random offsets and of -V's pattern
    #[arg(short = 'k', default_value = "0")]
    seed: u64,
    /// Random offsets are multiples of this
    #[arg(short, value_name = "SIZE", default_value = "4K", value_parser = workload::parse_alignment)]
    alignment: u64,
    /// Random offsets are not aligned at all
    #[arg(short = 'U')]
    unaligned: bool,
    /// Fill the buffers with random data
    #[arg(short = 'R')]
    fill_random: bool,
    /// Refill the buffer with random data before each write
    #[arg(short = 'F')]
    refill: bool,
    /// No effect: gpudio does not route over NVLink
    #[arg(short = 'p')]
    nvlinks: bool,
    #[arg(short = 'P', hide = true)]
    url: Vec<String>,
}

/// The value of a per-job flag that is given never, once, or once for each job.
fn for_job<T: Copy>(values: &[T], flag: &str, job: usize, jobs: usize) -> Result<Option<T>> {
    match values.len() {
        0 | 1 => Ok(values.first().copied()),
        count if count == jobs => Ok(Some(values[job])),
        count => Err(Status::USAGE.because(format!(
            "{flag} is given {count} times for {}: give it once, or once for each",
            output::units::count(jobs, "job")
        ))),
    }
}

impl Flags {
    fn workload(&self) -> Result<Workload> {
        if !self.url.is_empty() {
            return Err(Status::USAGE.because(format!("-P: {NO_SOCKETS}")));
        }
        let count = self.files.len() + self.folders.len();
        let job = |(index, path): (usize, &PathBuf)| {
            let target = if self.files.is_empty() {
                Target::Folder
            } else {
                Target::File
            };
            Ok(Job {
                name: shown(path).to_string(),
                target: target(path.clone()),
                gpu: for_job(&self.gpus, "-d", index, count)?.unwrap_or(0),
                numa_node: for_job(&self.nodes, "-n", index, count)?,
                threads: for_job(&self.threads, "-w", index, count)?.unwrap_or(1),
                size: self.size,
                offset: self.offset,
            })
        };
        let paths = self.files.iter().chain(&self.folders);
        Ok(Workload {
            jobs: paths.enumerate().map(job).collect::<Result<_>>()?,
            way: self.way,
            access: self.access,
            io_sizes: self.io_sizes,
            memory: self.memory,
            register: !self.unregistered,
            batch: self.batch,
            read_percent: self.read_percent.unwrap_or(0),
            length: self.length.unwrap_or(Length::OnePass),
            verify: self.verify,
            seed: self.seed,
            alignment: if self.unaligned { 1 } else { self.alignment },
            fill_random: self.fill_random,
            refill: self.refill,
        })
    }
}

/// Refuses what cannot run, before any file is created.
fn validate(load: &Workload) -> Result<()> {
    let on_gpu = matches!(load.memory, Memory::Device | Memory::Virtual);
    let fault = match load.way {
        Way::CpuGpu | Way::CpuAsyncGpu | Way::CpuCachedGpu if !on_gpu => {
            "-x 2, 3 and 4 copy to the GPU: use -m 0 or -m 1"
        }
        way if load.read_percent > 0
            && (!way.is_batch() || load.access.direction == Direction::Read) =>
        {
            "-M mixes reads into a batch of writes: use it with -x 6 or 7, and -I 1 or 3"
        }
        _ => "",
    };
    if !fault.is_empty() {
        return Err(Status::USAGE.because(fault));
    }
    for job in &load.jobs {
        if on_gpu && load.way != Way::CpuOnly {
            crate::gpu::find(job.gpu)?;
        }
    }
    Ok(())
}

#[derive(Serialize)]
struct Results {
    /// One pass, or two for a verified write.
    passes: Vec<Outcome>,
    verified: bool,
    #[serde(skip)]
    per_job: bool,
    #[serde(skip)]
    details: bool,
}

/// Called as gdsio, it keeps standard output to gdsio's lines, and puts the rest on standard error.
pub fn run(args: &Args, format: Format, as_gdsio: bool) -> Result<Status> {
    let load = match &args.job_file {
        Some(path) => job_file::load(path)?,
        None => args.flags.workload()?,
    };
    validate(&load)?;
    let engine = Engine::from_env()?;
    if args.sweep {
        let most_threads = args.flags.threads.first().copied();
        return sweep::run(&engine, load, most_threads, args.svg.as_deref(), format);
    }
    // A folder job holds several descriptors for each of up to 1,024 threads.
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, limit);

    let files = load
        .jobs
        .iter()
        .map(|job| runner::open(job, load.access.direction));
    let files: Vec<_> = files.collect::<Result<_>>()?;
    let spans: Vec<Vec<_>> = (files.iter())
        .map(|job| {
            job.iter()
                .map(|(file, range)| (file, range.clone()))
                .collect()
        })
        .collect();
    let results = Results {
        passes: runner::run(&engine, &load, &spans, true)?,
        verified: load.verify,
        per_job: args.per_job,
        details: !as_gdsio,
    };
    format.print(&results)?;
    if as_gdsio && format == Format::Text {
        let mut page = Page::default();
        results
            .passes
            .iter()
            .for_each(|pass| pass.render_details(&mut page));
        output::eprint(&page.into_text());
    }
    Ok(Status::DONE)
}

impl Report for Results {
    fn render(&self, page: &mut Page) {
        for (index, pass) in self.passes.iter().enumerate() {
            if index > 0 {
                page.line("Verifying data");
            }
            page.line(pass.result_line());
            if self.per_job {
                pass.render_jobs(page);
            }
            if self.details {
                pass.render_details(page);
            }
        }
        if self.verified && self.details {
            page.line("Every byte read is correct. Throughput and CPU include that check.");
        }
    }
}
