//! How finely a route's work is cut, and how many threads share it.

use super::task::Task;
use crate::copy::SMALL_SLOT;
use crate::file::Access;
use crate::plan::Tuning;
use crate::sys::ring::Ring;
use crate::types::Direction;

/// This many large requests in flight keep a disk array busy.
const LARGE_QUEUE_DEPTH: usize = 32;
/// A system call takes about as long as copying this many bytes.
const CALL_COST: u64 = 12 << 10;
/// A longer cached read is limited by the link: it takes double chunks, and spins less.
pub(crate) const LONG_READ: u64 = 256 << 20;
/// With less data, demoting it takes longer than the copies gain.
const MIN_BYTES_TO_DEMOTE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunking {
    /// The most threads that work on the route.
    pub threads: usize,
    /// The most bytes that a thread claims at once.
    pub bytes: u64,
    /// The most pieces that a thread claims at once.
    pub pieces: usize,
    /// The bytes that a thread claims first. It doubles from there, so that the link starts early.
    pub first_bytes: u64,
    /// Whether data is to leave the reading core's cache before the GPU copies it.
    pub demotes: bool,
}

impl Chunking {
    pub(crate) fn new(threads: usize, bytes: u64, pieces: usize) -> Chunking {
        Chunking {
            threads,
            bytes,
            pieces,
            first_bytes: bytes,
            demotes: false,
        }
    }

    /// How many threads a backlog of these bytes and pieces can keep busy.
    pub(super) fn threads_for(&self, (bytes, pieces): (u64, usize)) -> usize {
        let claims = (bytes.div_ceil(self.bytes) as usize).max(pieces.div_ceil(self.pieces));
        claims.min(self.threads)
    }

    /// The chunking of a job's `pread`s or `pwrite`s, of which `max_writers` can run at once.
    pub(crate) fn for_host_io(tasks: &[Task], max_writers: usize) -> Chunking {
        let (tuning, total) = (&tasks[0].file.tuning, tasks.iter().map(Task::len).sum());
        if tasks.iter().any(|task| task.path.waits_for_storage) {
            Chunking::for_storage(tasks, tuning, total)
        } else if tasks[0].direction == Direction::Read {
            Chunking::for_cached_reads(tasks.len() as u64, tuning, total)
        } else {
            let bytes = (total / 4).max(1).next_multiple_of(SMALL_SLOT);
            let threads = max_writers.min(tuning.threads);
            Chunking::new(threads, bytes.min(tuning.chunk_size), Ring::DEPTH)
        }
    }

    /// For I/O that waits for storage, where what counts is the number of requests in flight.
    fn for_storage(tasks: &[Task], tuning: &Tuning, total: u64) -> Chunking {
        let (depth, mean_len) = (tuning.queue_depth, total / tasks.len() as u64);
        let reads = tasks[0].direction == Direction::Read;
        if mean_len >= SMALL_SLOT {
            // A few requests side by side finish sooner than one, unless they extend a file.
            let share = if reads { total / 4 } else { total };
            let bytes = share.next_power_of_two().max(2 * SMALL_SLOT);
            let threads = depth.min(LARGE_QUEUE_DEPTH).max(tuning.threads);
            return Chunking::new(threads, bytes.min(tuning.chunk_size), 1);
        }
        let suits_ring =
            |task: &Task| task.path.access == Access::Uncached && task.context.is_some();
        if !(reads && tasks.iter().any(suits_ring) && tuning.uses_io_uring()) {
            return Chunking::new(depth, SMALL_SLOT, 1);
        }
        // With io_uring, one thread keeps a whole claim's reads in flight.
        let pieces = depth.min(Ring::DEPTH);
        let per_claim = ((tuning.chunk_size / mean_len.max(1)) as usize).clamp(1, pieces);
        Chunking::new(depth.div_ceil(per_claim), tuning.chunk_size, pieces)
    }

    /// For reads from the page cache, where what counts is to keep the cores and the link busy.
    fn for_cached_reads(count: u64, tuning: &Tuning, total: u64) -> Chunking {
        // Each thread gets several claims, so that one's copy overlaps the next one's read.
        let cost = total + CALL_COST * (count - 1);
        let share = (cost / (4 * tuning.threads as u64)).next_power_of_two();
        // In a long read, a double chunk pushes the one before out of the core's cache at no cost.
        let (is_long, are_small) = (total > LONG_READ, total / count < SMALL_SLOT);
        let max_bytes = tuning.chunk_size * if is_long { 2 } else { 1 };
        let bytes = share.max(SMALL_SLOT).min(max_bytes);
        Chunking {
            threads: tuning.threads,
            bytes,
            pieces: (2 * bytes / CALL_COST).max(1) as usize,
            first_bytes: if are_small { SMALL_SLOT / 2 } else { bytes },
            demotes: tuning.demotes && !is_long && total >= MIN_BYTES_TO_DEMOTE,
        }
    }
}
