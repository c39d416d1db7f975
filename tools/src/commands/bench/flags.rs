//! gdsio's flags, and the workload that they describe.

use std::path::PathBuf;

use anyhow::Result;

use super::NO_SOCKETS;
use super::workload::{
    self, Access, IoSizes, Job, Memory, NumaNode, RunLength, Target, TransferType, Workload,
};
use crate::exit::Status;
use crate::output::units::parse_size;
use crate::output::{self, shown};

#[derive(clap::Args, Debug)]
pub struct Flags {
    /// A file or block device, divided among the threads
    #[arg(
        short,
        value_name = "FILE",
        allow_hyphen_values = true,
        conflicts_with = "folders"
    )]
    files: Vec<PathBuf>,
    /// A folder with a file for each thread: gdsio.0, gdsio.1 and so on
    #[arg(short = 'D', value_name = "DIR", allow_hyphen_values = true)]
    folders: Vec<PathBuf>,
    /// The GPU, as CUDA numbers it [default: 0]
    #[arg(short = 'd', value_name = "GPU")]
    pub gpus: Vec<usize>,
    /// Keep the threads on this NUMA node; -1 for any
    #[arg(short, value_name = "NODE", allow_negative_numbers = true, value_parser = workload::parse_node)]
    pub nodes: Vec<NumaNode>,
    /// Threads; in a batch mode without -B, the size of the one batch [default: 1]
    #[arg(short = 'w', value_name = "THREADS", value_parser = workload::parse_threads)]
    pub threads: Vec<usize>,
    /// Memory: 0 device, 1 virtual memory API, 2 pinned, 3 malloc, 4 mmap
    #[arg(short, value_name = "TYPE", default_value = "0")]
    memory: Memory,
    /// Bytes of each file [default: all of it]
    #[arg(short, value_parser = parse_size)]
    size: Option<u64>,
    /// Where in the file to start
    #[arg(short, default_value = "0", value_parser = parse_size)]
    offset: u64,
    /// The size of a request, or MIN:MAX[:STEP]
    #[arg(short, value_name = "SIZE", default_value = "1M")]
    io_sizes: IoSizes,
    /// 0 cuFile, 1 CPU only, 2 CPU then GPU, 3 the same overlapped, 4 the same through the page
    /// cache, 5 stream, 6 batch, 7 batch on a stream
    #[arg(short = 'x', value_name = "TRANSFER", default_value = "0")]
    transfer_type: TransferType,
    /// 0 read, 1 write, 2 random read, 3 random write
    #[arg(short = 'I', value_name = "IO", default_value = "0")]
    access: Access,
    /// Run for this long, instead of one pass
    #[arg(short = 'T', value_name = "SECONDS", value_parser = workload::parse_run_length)]
    length: Option<RunLength>,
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
    #[arg(short = 'M', value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(0..=100))]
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
    /// The number of jobs, which is that of the files or folders.
    pub fn jobs(&self) -> usize {
        self.files.len() + self.folders.len()
    }

    pub fn workload(&self) -> Result<Workload> {
        if !self.url.is_empty() {
            return Err(Status::USAGE.because(format!("-P: {NO_SOCKETS}")));
        }
        let count = self.jobs();
        let job = |(index, path): (usize, &PathBuf)| {
            let target = if self.files.is_empty() {
                Target::Folder
            } else {
                Target::File
            };
            Ok(Job {
                gpu: for_job(&self.gpus, "-d", index, count)?.unwrap_or(0),
                numa_node: for_job(&self.nodes, "-n", index, count)?.flatten(),
                threads: for_job(&self.threads, "-w", index, count)?.unwrap_or(1),
                size: self.size,
                offset: self.offset,
                ..Job::new(shown(path).to_string(), target(path.clone()))
            })
        };
        let paths = self.files.iter().chain(&self.folders);
        Ok(Workload {
            jobs: paths.enumerate().map(job).collect::<Result<_>>()?,
            transfer_type: self.transfer_type,
            access: self.access,
            io_sizes: self.io_sizes,
            memory: self.memory,
            register: !self.unregistered,
            batch: self.batch,
            read_percent: self.read_percent.unwrap_or(0),
            length: self.length.unwrap_or(RunLength::OnePass),
            verify: self.verify,
            seed: self.seed,
            alignment: if self.unaligned { 1 } else { self.alignment },
            fill_random: self.fill_random,
            refill: self.refill,
            stops_at_end_of_file: false,
        })
    }
}
