//! One thread of a benchmark: its buffer, its parts of the files, and its timed loop.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result};
use crossbeam_utils::CachePadded;
use gpudio::{Direction, Engine};
use gpudio_host::numa;
use hdrhistogram::Histogram;

use super::backend::{Backend, Handle, Operation};
use super::offsets::Offsets;
use super::workload::{Job, Memory, RunLength, TransferType, Workload};
use crate::buffer::Buffer;
use crate::datafile::{Aligned, BLOCK};
use crate::exit::Status;
use crate::gpu;
use crate::output::units::{self, MIB};
use crate::pattern::{Pattern, first_difference};

/// A part of a file, and the requests that remain in it.
pub struct FilePart<'a> {
    file: &'a Handle<'a>,
    fresh: Offsets,
    rest: Offsets,
}

impl<'a> FilePart<'a> {
    pub fn new(file: &'a Handle<'a>, offsets: Offsets) -> FilePart<'a> {
        FilePart {
            file,
            fresh: offsets.clone(),
            rest: offsets,
        }
    }
}

/// The state that the threads of one pass share. Each field has a cache line of its own.
#[derive(Default)]
pub struct Shared {
    pub failed: CachePadded<AtomicBool>,
    pub bytes: CachePadded<AtomicU64>,
}

/// What one thread did in one pass.
pub struct Timing {
    pub bytes: u64,
    pub start: Instant,
    pub end: Instant,
    /// Nanoseconds from the submission of each request to its completion.
    pub latency: Histogram<u64>,
}

pub struct Worker<'a> {
    pub job: &'a Job,
    load: &'a Workload,
    // The backend is declared before the buffer, so that its copies end before the memory is freed.
    backend: Backend<'a>,
    buffer: Buffer,
    parts: Vec<FilePart<'a>>,
    /// The number of requests in one batch, which is also the number of slots in the buffer.
    pub depth: usize,
    random: fastrand::Rng,
    /// Host copies of one request, for filling and verifying.
    scratch: [Vec<u8>; 2],
}

/// The processors of the job's NUMA node; `None` if any will do.
pub fn cpus_of(job: &Job) -> Result<Option<Vec<usize>>> {
    let Some(node) = job.numa_node else {
        return Ok(None);
    };
    match numa::cpu_list(format!("/sys/devices/system/node/node{node}/cpulist").as_ref()) {
        Some(cpus) => Ok(Some(cpus)),
        // A kernel without NUMA has one node, and does not list it.
        None if node == 0 => Ok(None),
        None => Err(Status::USAGE.because(format!("this host has no NUMA node {node}"))),
    }
}

/// Keeps the calling thread on the processors of the job's NUMA node.
pub fn bind(job: &Job) -> Result<()> {
    let Some((cpus, node)) = cpus_of(job)?.zip(job.numa_node) else {
        return Ok(());
    };
    let mut set = rustix::thread::CpuSet::new();
    cpus.into_iter()
        .filter(|&cpu| cpu < rustix::thread::CpuSet::MAX_CPU)
        .for_each(|cpu| set.set(cpu));
    rustix::thread::sched_setaffinity(None, &set)
        .with_context(|| format!("this process may not run on NUMA node {node}"))
}

fn slot_len(load: &Workload) -> u64 {
    load.io_sizes.max.next_multiple_of(BLOCK)
}

impl<'a> Worker<'a> {
    pub fn new(
        engine: &Engine,
        (load, job): (&'a Workload, &'a Job),
        parts: Vec<FilePart<'a>>,
        depth: usize,
    ) -> Result<Worker<'a>> {
        let (len, gpu) = (slot_len(load) * depth as u64, || gpu::find(job.gpu));
        let allocate = |len: usize| {
            anyhow::Ok(match load.memory {
                Memory::Device | Memory::Virtual if load.transfer_type == TransferType::CpuOnly => {
                    Buffer::host(Aligned::new(len)?)
                }
                Memory::Device => Buffer::device(gpu()?.alloc(len)?),
                Memory::Virtual => Buffer::device(gpu()?.alloc_virtual(len)?),
                Memory::Pinned => Buffer::host(gpu()?.alloc_pinned(len)?),
                Memory::Heap => Buffer::host(Aligned::new(len)?),
                Memory::Mapped => Buffer::host(memmap2::MmapMut::map_anon(len)?),
            })
        };
        let mut buffer = allocate(len as usize)
            .with_context(|| format!("cannot allocate a buffer of {}", units::size(len)))?;
        // Never write out what an earlier user of the memory left there.
        buffer.fill(0xa5)?;
        if load.fill_random {
            let content = Pattern::fresh();
            for offset in (0..len).step_by(MIB as usize) {
                buffer.store(
                    offset,
                    &content.bytes(offset, MIB.min(len - offset) as usize),
                )?;
            }
        }
        if load.register && load.transfer_type.uses_library() {
            buffer = buffer.registered(engine)?;
        }
        Ok(Worker {
            job,
            load,
            backend: Backend::new(load.transfer_type, &gpu, load.io_sizes.max)?,
            buffer,
            parts,
            depth,
            random: fastrand::Rng::with_seed(load.seed),
            scratch: Default::default(),
        })
    }

    /// Makes the next pass visit the ranges of the last one.
    pub fn rewind(&mut self) {
        for part in &mut self.parts {
            part.rest = part.fresh.up_to(&part.rest);
        }
    }

    pub fn pass(
        &mut self,
        engine: &Engine,
        direction: Direction,
        length: RunLength,
        shared: &Shared,
    ) -> Result<Timing> {
        let mut latency = Histogram::new(3)?;
        let (mut bytes, mut unreported, mut batch) = (0, 0, Vec::with_capacity(self.depth));
        let start = Instant::now();
        let deadline = length.time().map(|time| start + time);
        while !shared.failed.load(Relaxed) && self.next_batch(direction, &mut batch) {
            batch.iter().try_for_each(|op| self.prepare(op))?;
            let before = Instant::now();
            let ends = self.backend.run(engine, &mut self.buffer, &batch)?;
            let after = Instant::now();
            // A single request's latency lasts until the call returns, as its caller would see it.
            let ends = if ends.len() > 1 { &ends[..] } else { &[after] };
            for end in ends {
                latency.record((*end - before).as_nanos() as u64)?;
            }
            if self.load.verify && direction == Direction::Read {
                self.backend.finish()?;
                batch.iter().try_for_each(|op| self.verify(op))?;
            }
            let moved: u64 = batch.iter().map(Operation::len).sum();
            (bytes, unreported) = (bytes + moved, unreported + moved);
            if unreported >= MIB {
                shared
                    .bytes
                    .fetch_add(std::mem::take(&mut unreported), Relaxed);
            }
            if deadline.is_some_and(|deadline| after >= deadline) {
                break;
            }
        }
        self.backend.finish()?;
        Ok(Timing {
            bytes,
            start,
            end: Instant::now(),
            latency,
        })
    }

    /// Fills `batch` with a request for each slot, taken from the parts in turn. Returns false if
    /// none is left.
    fn next_batch(&mut self, direction: Direction, batch: &mut Vec<Operation<'a>>) -> bool {
        batch.clear();
        let (count, read_percent) = (self.parts.len(), self.load.read_percent);
        for slot in 0..self.depth {
            let part = &mut self.parts[slot % count];
            let is_read = read_percent > 0 && self.random.u8(0..100) < read_percent;
            batch.extend(part.rest.next().map(|range| Operation {
                file: part.file,
                direction: if is_read { Direction::Read } else { direction },
                range,
                slot: slot as u64 * slot_len(self.load),
            }));
        }
        !batch.is_empty()
    }

    /// Fills the slot with the data for a write. Before a verified read it fills in wrong data, so
    /// that a read which moves nothing is caught.
    fn prepare(&mut self, op: &Operation) -> Result<()> {
        let content = match op.direction {
            Direction::Write if self.load.verify => Pattern(self.load.seed),
            Direction::Write if self.load.refill => Pattern::fresh(),
            Direction::Read if self.load.verify => Pattern(!self.load.seed),
            _ => return Ok(()),
        };
        let [bytes, _] = &mut self.scratch;
        bytes.resize(op.len() as usize, 0);
        content.fill(op.range.start, bytes);
        self.buffer.store(op.slot, bytes)
    }

    fn verify(&mut self, op: &Operation) -> Result<()> {
        self.scratch
            .iter_mut()
            .for_each(|bytes| bytes.resize(op.len() as usize, 0));
        let [expected, found] = &mut self.scratch;
        Pattern(self.load.seed).fill(op.range.start, expected);
        self.buffer.load(op.slot, found)?;
        let Some(at) = first_difference(expected, found) else {
            return Ok(());
        };
        let advice = match self.load.access.direction {
            Direction::Read => "; -V reads only files that gpudio wrote with -V and the same -k",
            Direction::Write => "",
        };
        let (at, name) = (op.range.start + at as u64, &op.file.data.name);
        Err(Status::NO.because(format!(
            "verification failed at byte {at} of {name}{advice}"
        )))
    }
}
