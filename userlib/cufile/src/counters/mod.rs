//! Counts calls for cuFile's statistics. While they are off, each hook costs one load.

mod layout;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crossbeam_utils::CachePadded;
use gpudio::cuda::Gpu;
use gpudio::internal::{PerProcess, current_cpu, lock};
use gpudio::{Direction, Extent, Transfer};

use self::layout::{Basic, Calls, Counters, PerGpu, Rates, SIZE_CLASSES};
use crate::status::Result;

const SHARDS: usize = 32;

/// Until [`Stats::totals`] converts them, all durations in a shard are in nanoseconds.
type Shard = CachePadded<Mutex<Option<Box<Counters>>>>;

pub static STATS: PerProcess<Stats> = PerProcess::new();

#[derive(Default)]
pub struct Stats {
    level: AtomicU8,
    stopped: AtomicBool,
    since: Mutex<Option<Instant>>,
    last_batch_bytes: [AtomicU64; 2],
    /// There is about one shard for each CPU, so that threads seldom meet.
    shards: [Shard; SHARDS],
}

/// A buffer's address and, if level 3 is being counted, its GPU.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub base: u64,
    gpu: Option<usize>,
}

/// A read or write that is being timed.
#[derive(Clone, Copy)]
pub struct Timed {
    direction: Direction,
    buffer: Buffer,
    extent: Option<Extent>,
    started: Instant,
}

impl Stats {
    pub fn level(&self) -> u8 {
        self.level.load(Relaxed)
    }

    pub fn set_level(&self, level: u8) {
        self.level.store(level, Relaxed);
    }

    pub fn set_stopped(&self, stopped: bool) {
        self.stopped.store(stopped, Relaxed);
    }

    pub fn restart(&self, level: u8) {
        self.reset();
        self.set_stopped(false);
        self.set_level(level);
    }

    pub fn reset(&self) {
        *lock(&self.since) = Some(Instant::now());
        self.shards.iter().for_each(|shard| *lock(shard) = None);
        self.last_batch_bytes
            .iter()
            .for_each(|bytes| bytes.store(0, Relaxed));
    }

    #[inline]
    fn collects(&self, level: u8) -> bool {
        self.level() >= level && !self.stopped.load(Relaxed)
    }

    /// The time, if calls are being counted.
    #[inline]
    pub fn clock(&self) -> Option<Instant> {
        self.collects(1).then(Instant::now)
    }

    /// Looks up a buffer's GPU. This may call CUDA, so a stream request does it when it is queued.
    #[inline]
    pub fn buffer(&self, base: u64) -> Buffer {
        let gpu = self
            .collects(3)
            .then(|| Gpu::of_address(base).ok().flatten());
        Buffer {
            base,
            gpu: gpu.flatten().map(|gpu| gpu.ordinal()),
        }
    }

    /// Starts timing a request, if calls are being counted.
    #[inline]
    pub fn start(
        &self,
        direction: Direction,
        buffer: Buffer,
        extent: Option<Extent>,
    ) -> Option<Timed> {
        self.clock().map(|started| Timed {
            direction,
            buffer,
            extent,
            started,
        })
    }

    fn update(&self, change: impl FnOnce(&mut Counters)) {
        if self.collects(1) {
            change(lock(&self.shards[current_cpu() % SHARDS]).get_or_insert_default());
        }
    }

    /// Counts a call, and passes its result on.
    pub fn call(&self, result: Result<()>, counter: fn(&mut Basic) -> &mut Calls) -> Result<()> {
        self.update(|all| counter(&mut all.basic).count(result.is_ok()));
        result
    }

    /// Changes the counters of the GPU that holds `address`, if one does.
    pub fn on_gpu(&self, address: u64, change: impl FnOnce(&mut PerGpu)) {
        if let Some(gpu) = self.buffer(address).gpu {
            self.update(|all| all.gpus.get_mut(gpu).map_or((), change));
        }
    }

    /// Counts a blocking or stream call.
    pub fn transfer(&self, io: Timed, result: &Result<Transfer>) {
        self.detail(io, result, |basic, nanos| {
            let side = io.direction as usize;
            basic.io_ops[side].count(result.is_ok());
            basic.io.bytes[side] += bytes(result);
            basic.io.lat_sum_us[side] += nanos;
        });
    }

    /// Counts a batch entry that has finished.
    pub fn batch_entry(&self, io: Timed, result: &Result<Transfer>) {
        self.detail(io, result, |basic, nanos| {
            let ok = result.is_ok();
            basic.batch_complete_ops.count(ok);
            basic.batch_processed_ops.count(ok);
            basic.batch.bytes[io.direction as usize] += bytes(result);
            basic.batch.lat_sum_us[1] += nanos;
            match result.as_ref().map_or((false, false), ways) {
                (true, true) => basic.batch_mixed_io_submit_ops.count(ok),
                (true, false) => basic.batch_p2p_submit_ops.count(ok),
                (false, true) => {
                    basic.batch_posix_enqueued_ops.count(ok);
                    basic.batch_posix_processed_ops.count(ok);
                }
                (false, false) => {}
            }
        });
    }

    /// Lets `first_level` count the request, then counts it for levels 2 and 3.
    fn detail(
        &self,
        io: Timed,
        result: &Result<Transfer>,
        first_level: impl FnOnce(&mut Basic, u64),
    ) {
        let (nanos, level) = (nanos_since(io.started), self.level());
        self.update(|all| {
            first_level(&mut all.basic, nanos);
            if let Some(extent) = io.extent.filter(|_| level >= 2) {
                let class = (extent.len >> 11).max(1).ilog2() as usize;
                all.size_histogram[io.direction as usize][class.min(SIZE_CLASSES - 1)] += 1;
            }
            let Some(gpu) = io.buffer.gpu.and_then(|gpu| all.gpus.get_mut(gpu)) else {
                return;
            };
            let (traffic, errors) = match io.direction {
                Direction::Read => (&mut gpu.reads, &mut gpu.read_errors),
                Direction::Write => (&mut gpu.writes, &mut gpu.write_errors),
            };
            let (peer_to_peer, through_host) = result.as_ref().map_or((false, false), ways);
            let edges = |at: Extent| {
                at.file_offset | at.len | io.buffer.base.wrapping_add(at.buffer_offset)
            };
            *errors += u64::from(result.is_err());
            traffic.total += 1;
            traffic.bytes += bytes(result);
            traffic.duration_us += nanos;
            traffic.p2p += u64::from(peer_to_peer);
            traffic.posix += u64::from(through_host);
            traffic.unaligned += u64::from(io.extent.is_some_and(|at| edges(at) % 4096 != 0));
        });
    }

    /// Runs and counts a vectored call.
    pub fn vector(&self, direction: Direction, run: impl FnOnce() -> Result<u64>) -> Result<u64> {
        let (started, side) = (self.clock(), direction as usize);
        let result = run();
        self.update(|all| {
            all.vectored.ops[side].count(result.is_ok());
            all.vectored.rates.bytes[side] += result.unwrap_or(0);
            all.vectored.rates.lat_sum_us[side] += started.map_or(0, nanos_since);
        });
        result
    }

    /// Counts the entries of one submit: those that went to the engine, and the others.
    pub fn batch_entries(&self, accepted: impl Iterator<Item = Timed>, refused: u64) {
        if !self.collects(1) {
            return;
        }
        let (mut bytes, mut count) = ([0u64; 2], 0);
        for io in accepted {
            count += 1;
            let total = &mut bytes[io.direction as usize];
            *total = total.saturating_add(io.extent.map_or(0, |extent| extent.len));
        }
        for (last, bytes) in self.last_batch_bytes.iter().zip(bytes) {
            last.store(bytes, Relaxed);
        }
        self.update(|Counters { basic, .. }| {
            for calls in [
                &mut basic.batch_enqueued_ops,
                &mut basic.batch_total_submit_ops,
            ] {
                calls.ok += count;
                calls.err += refused;
            }
            basic.batch_complete_ops.err += refused;
        });
    }

    pub fn batch_submit(&self, result: Result<()>, started: Option<Instant>) -> Result<()> {
        self.update(|all| {
            all.basic.batch_submit_ops.count(result.is_ok());
            all.basic.batch.lat_sum_us[0] += started.map_or(0, nanos_since);
        });
        result
    }

    /// The sum of the shards, with averages and rates filled in.
    pub fn totals(&self) -> Counters {
        let mut all = Counters::default();
        for shard in &self.shards {
            if let Some(counters) = lock(shard).as_mut() {
                for (sum, word) in all.words().iter_mut().zip(counters.words()) {
                    *sum = sum.wrapping_add(*word);
                }
            }
        }
        let elapsed = lock(&self.since).map_or(0, nanos_since);
        let basic = &mut all.basic;
        basic.last_batch_bytes = self
            .last_batch_bytes
            .each_ref()
            .map(|bytes| bytes.load(Relaxed));
        finish(&mut basic.io, basic.io_ops, elapsed);
        finish(
            &mut basic.batch,
            [basic.batch_submit_ops, basic.batch_complete_ops],
            elapsed,
        );
        finish(&mut all.vectored.rates, all.vectored.ops, elapsed);
        for traffic in all
            .gpus
            .iter_mut()
            .flat_map(|gpu| [&mut gpu.reads, &mut gpu.writes])
        {
            traffic.bytes_per_sec = per_second(traffic.bytes, elapsed);
            traffic.utilization = (traffic.duration_us / (elapsed / 100).max(1)).min(100);
            traffic.duration_us = traffic.duration_us.div_ceil(1000);
        }
        all
    }
}

/// Turns the sums of a set of calls into microseconds, and derives their averages and rates.
fn finish(rates: &mut Rates, calls: [Calls; 2], elapsed_nanos: u64) {
    for (side, calls) in calls.into_iter().enumerate() {
        let count = calls.ok + calls.err;
        rates.lat_sum_us[side] = rates.lat_sum_us[side].div_ceil(1000);
        rates.lat_avg_us[side] = rates.lat_sum_us[side] / count.max(1);
        rates.bytes_per_sec[side] = per_second(rates.bytes[side], elapsed_nanos);
        rates.ops_per_sec[side] = per_second(count, elapsed_nanos);
    }
}

fn per_second(amount: u64, nanos: u64) -> u64 {
    (amount as f64 * 1e9 / nanos.max(1) as f64).round() as u64
}

fn nanos_since(start: Instant) -> u64 {
    start.elapsed().as_nanos() as u64
}

fn bytes(result: &Result<Transfer>) -> u64 {
    result.as_ref().map_or(0, |transfer| transfer.bytes)
}

/// Whether any bytes went peer to peer, and whether any went through host memory.
fn ways(transfer: &Transfer) -> (bool, bool) {
    let any = |wanted| {
        transfer
            .shares()
            .iter()
            .any(|share| share.route.is_peer_to_peer() == wanted)
    };
    (any(true), any(false))
}
