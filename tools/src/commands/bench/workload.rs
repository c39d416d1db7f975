//! What a benchmark is to do, in gdsio's terms.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use gpudio::Direction;

use crate::datafile::BLOCK;
use crate::output::units::{GIB, MIB, parse_size};

pub const MAX_THREADS: usize = 1024;
pub const MAX_BATCH: usize = 4096;
const MAX_IO_SIZE: u64 = 64 * GIB;

/// The calls that move the data: gdsio's `-x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferType {
    CuFile,
    CpuOnly,
    CpuGpu,
    CpuAsyncGpu,
    CpuCachedGpu,
    Stream,
    Batch,
    BatchStream,
}

impl TransferType {
    /// The name in gdsio's result line.
    pub fn label(self) -> &'static str {
        match self {
            TransferType::CuFile => "GPUD",
            TransferType::CpuOnly => "CPUONLY",
            TransferType::CpuGpu => "CPU_GPU",
            TransferType::CpuAsyncGpu => "CPU_ASYNC_GPU",
            TransferType::CpuCachedGpu => "CPU_CACHED_GPU",
            TransferType::Stream => "ASYNC",
            TransferType::Batch => "GPU_BATCH",
            TransferType::BatchStream => "GPU_BATCH_STREAM",
        }
    }

    pub fn is_batch(self) -> bool {
        matches!(self, TransferType::Batch | TransferType::BatchStream)
    }

    /// Whether the I/O goes through the library, not through plain system calls.
    pub fn uses_library(self) -> bool {
        matches!(self, TransferType::CuFile | TransferType::Stream) || self.is_batch()
    }
}

impl FromStr for TransferType {
    type Err = String;

    fn from_str(text: &str) -> Result<TransferType, String> {
        use TransferType::*;
        let types = [
            CuFile,
            CpuOnly,
            CpuGpu,
            CpuAsyncGpu,
            CpuCachedGpu,
            Stream,
            Batch,
            BatchStream,
        ];
        numbered(text, &types, "transfer type")
    }
}

/// The kind of memory that holds the buffers: gdsio's `-m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Device,
    Virtual,
    Pinned,
    Heap,
    Mapped,
}

impl FromStr for Memory {
    type Err = String;

    fn from_str(text: &str) -> Result<Memory, String> {
        use Memory::*;
        numbered(
            text,
            &[Device, Virtual, Pinned, Heap, Mapped],
            "memory type",
        )
    }
}

fn numbered<T: Copy>(text: &str, all: &[T], what: &str) -> Result<T, String> {
    let found = text.parse().ok().and_then(|index: usize| all.get(index));
    let wrong = || format!("{text:?} is not a {what}: use 0 to {}", all.len() - 1);
    found.copied().ok_or_else(wrong)
}

/// The direction and the order of the requests: gdsio's `-I`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub direction: Direction,
    pub random: bool,
}

impl Access {
    pub const READ: Access = Access {
        direction: Direction::Read,
        random: false,
    };

    pub fn label(self) -> String {
        let prefix = if self.random { "RAND" } else { "" };
        format!("{prefix}{}", self.direction.name().to_uppercase())
    }
}

impl FromStr for Access {
    type Err = String;

    fn from_str(text: &str) -> Result<Access, String> {
        let (direction, random) = match text.to_ascii_lowercase().as_str() {
            "0" | "read" => (Direction::Read, false),
            "1" | "write" => (Direction::Write, false),
            "2" | "randread" => (Direction::Read, true),
            "3" | "randwrite" => (Direction::Write, true),
            _ => {
                return Err(format!(
                    "{text:?} is not an I/O type: use read, write, randread or randwrite (0 to 3)"
                ));
            }
        };
        Ok(Access { direction, random })
    }
}

/// The sizes of the requests, which cycle from `min` to `max`: gdsio's `-i`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct IoSizes {
    pub min: u64,
    pub max: u64,
    pub step: u64,
}

impl IoSizes {
    pub const fn fixed(size: u64) -> IoSizes {
        IoSizes {
            min: size,
            max: size,
            step: size,
        }
    }

    pub fn nth(self, index: u64) -> u64 {
        self.min + index % ((self.max - self.min) / self.step + 1) * self.step
    }
}

impl FromStr for IoSizes {
    type Err = String;

    fn from_str(text: &str) -> Result<IoSizes, String> {
        let parts: Vec<u64> = text.split(':').map(parse_size).collect::<Result<_, _>>()?;
        let sizes = match parts[..] {
            [size] => IoSizes::fixed(size),
            [min, max] => IoSizes {
                min,
                max,
                step: min,
            },
            [min, max, step] => IoSizes { min, max, step },
            _ => return Err(format!("{text:?} is neither SIZE nor MIN:MAX[:STEP]")),
        };
        if sizes.min == 0 || sizes.step == 0 || sizes.min > sizes.max || sizes.max > MAX_IO_SIZE {
            return Err(format!(
                "{text:?} is out of range: sizes go from 1 byte to 64 GiB, smallest first"
            ));
        }
        Ok(sizes)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// One file or device, divided among the threads.
    File(PathBuf),
    /// A folder with one file for each thread: `gdsio.0`, `gdsio.1` and so on.
    Folder(PathBuf),
}

/// The node that a job's threads stay on, if any.
pub type NumaNode = Option<u32>;

/// Threads that share a target and a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub name: String,
    pub target: Target,
    pub gpu: usize,
    pub numa_node: NumaNode,
    pub threads: usize,
    /// The bytes to cover in each file. When absent, the job covers all that lies past `offset`.
    pub size: Option<u64>,
    /// Whether the job's own section of a job file gave `size`, rather than `[global]` or `-s`.
    pub has_own_size: bool,
    pub offset: u64,
}

impl Job {
    pub fn new(name: impl Into<String>, target: Target) -> Job {
        Job {
            name: name.into(),
            target,
            gpu: 0,
            numa_node: None,
            threads: 1,
            size: None,
            has_own_size: false,
            offset: 0,
        }
    }
}

/// A whole benchmark: its jobs, and the options that they share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workload {
    pub jobs: Vec<Job>,
    pub transfer_type: TransferType,
    pub access: Access,
    pub io_sizes: IoSizes,
    pub memory: Memory,
    pub register: bool,
    /// Requests in each thread's batch. When absent, a job's threads become one batch.
    pub batch: Option<usize>,
    /// The share of a batch of writes that is turned into reads.
    pub read_percent: u8,
    pub length: RunLength,
    pub verify: bool,
    pub seed: u64,
    /// Random offsets are multiples of this.
    pub alignment: u64,
    pub fill_random: bool,
    pub refill: bool,
    /// Whether a read that would pass the end of a file is cut to fit, rather than refused.
    pub stops_at_end_of_file: bool,
}

/// When a run ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunLength {
    OnePass,
    /// The run ends after one pass or after this time, whichever comes first.
    OnePassWithin(Duration),
    /// The run ends after this time, and starts over as often as needed.
    For(Duration),
}

impl RunLength {
    pub fn time(self) -> Option<Duration> {
        match self {
            RunLength::OnePass => None,
            RunLength::OnePassWithin(time) | RunLength::For(time) => Some(time),
        }
    }
}

impl Default for Workload {
    fn default() -> Workload {
        Workload {
            jobs: Vec::new(),
            transfer_type: TransferType::CuFile,
            access: Access::READ,
            io_sizes: IoSizes::fixed(MIB),
            memory: Memory::Device,
            register: true,
            batch: None,
            read_percent: 0,
            length: RunLength::OnePass,
            verify: false,
            seed: 0,
            alignment: BLOCK,
            fill_random: false,
            refill: false,
            stops_at_end_of_file: false,
        }
    }
}

/// Parses gdsio's `-T`, where 0 means one pass.
pub fn parse_run_length(text: &str) -> Result<RunLength, String> {
    match text.trim_end_matches('s').trim().parse::<f64>() {
        Ok(0.0) => Ok(RunLength::OnePass),
        Ok(seconds) if (0.0..=1e7).contains(&seconds) => {
            Ok(RunLength::For(Duration::from_secs_f64(seconds)))
        }
        _ => Err(format!("{text:?} is not a time from 0 to 10000000 seconds")),
    }
}

pub fn parse_threads(text: &str) -> Result<usize, String> {
    parse_count(text, MAX_THREADS)
}

pub fn parse_batch(text: &str) -> Result<usize, String> {
    parse_count(text, MAX_BATCH)
}

fn parse_count(text: &str, limit: usize) -> Result<usize, String> {
    let count = text.parse().ok().filter(|n| (1..=limit).contains(n));
    count.ok_or_else(|| format!("{text:?} is not a number from 1 to {limit}"))
}

/// Parses gdsio's `-a`, where 0 means the default.
pub fn parse_alignment(text: &str) -> Result<u64, String> {
    parse_size(text).map(|size| if size == 0 { BLOCK } else { size })
}

/// Parses gdsio's `-n`. Scripts pass on the -1 that sysfs gives for a device without a node.
pub fn parse_node(text: &str) -> Result<NumaNode, String> {
    let wrong = |_| format!("{text:?} is not a NUMA node: use its number, or -1 for any");
    (text != "-1")
        .then(|| text.parse().map_err(wrong))
        .transpose()
}
