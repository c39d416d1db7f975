//! How finely a route's work is cut, and how many threads share it.

use super::pause::Pause;
use super::task::Task;
use crate::copy::SMALL_SLOT;
use crate::file::Access;
use crate::plan::{MIN_THREADS_TO_DEMOTE, Source, Tuning};
use crate::sys::ring::Ring;
use crate::types::Direction;

/// This many large requests in flight keep a disk array busy.
const LARGE_QUEUE_DEPTH: usize = 32;
/// A thread keeps this many of a gather's short reads in flight.
const READS_PER_CLAIM: u64 = 32;
/// A system call takes about as long as copying this many bytes.
const CALL_COST: u64 = 12 << 10;
/// The same for one range of a copy from a mapping.
const MAPPED_RANGE_COST: u64 = 1 << 10;
/// A copy to the GPU takes as long for fewer bytes.
const MIN_CLAIM: u64 = 16 << 10;
/// A longer cached read is limited by the link: it takes double chunks, and spins less.
const LONG_READ: u64 = 256 << 20;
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
    /// Whether a thread that waits for its copies soon naps, rather than spins.
    pub naps: bool,
    /// Whether each claim waits for a server. Then every waiting claim gets a thread of its own,
    /// and fills a whole pair of slots.
    pub is_remote: bool,
}

/// The bytes in one large request to storage.
fn large_claim(tasks: &[Task], tuning: &Tuning, total: u64) -> u64 {
    // A few requests side by side finish sooner than one, unless they extend a file.
    let share = match tasks[0].direction {
        Direction::Read => total / 4,
        Direction::Write => total,
    };
    let bytes = share.next_power_of_two().max(2 * SMALL_SLOT);
    bytes.min(tuning.chunk_size)
}

/// Whether a job's host I/O will go to a server. The tasks of such a job share one file.
fn waits_for_server(tasks: &[Task]) -> bool {
    let is_cached = |task: &Task| {
        (task.direction, task.path.access) == (Direction::Read, Access::Cached)
            && (task.file.descriptor).is_cached_by_client(task.file_offset, task.len())
    };
    let (first, last) = (&tasks[0], &tasks[tasks.len() - 1]);
    first.file.facts.filesystem.is_remote()
        && !(is_cached(last) && (tasks.len() == 1 || is_cached(first)))
}

impl Chunking {
    pub(crate) fn new(threads: usize, bytes: u64, pieces: usize) -> Chunking {
        Chunking {
            threads,
            bytes,
            pieces,
            first_bytes: bytes,
            demotes: false,
            naps: false,
            is_remote: false,
        }
    }

    /// How many threads a backlog of these bytes and pieces can keep busy.
    pub(super) fn threads_for(&self, (bytes, pieces): (u64, usize)) -> usize {
        let claims = (bytes.div_ceil(self.bytes) as usize).max(pieces.div_ceil(self.pieces));
        claims.min(self.threads)
    }

    /// The chunking of a job's `pread`s or `pwrite`s, of which `max_writers` can run at once.
    pub(crate) fn for_host_io(tasks: &[Task], max_writers: usize, pause: Pause) -> Chunking {
        let (tuning, total) = (&tasks[0].file.tuning, tasks.iter().map(Task::len).sum());
        if let Some(chunking) = Chunking::for_cold_gather(&tasks[0]) {
            chunking
        } else if tasks[0].gather.is_some() {
            Chunking::for_cached_gathers(tasks, tuning, total, pause)
        } else if waits_for_server(tasks) {
            Chunking {
                is_remote: true,
                // These threads outnumber the CPUs, which the network's own threads need too.
                naps: true,
                ..Chunking::for_server(tasks, tuning, total)
            }
        } else if tasks.iter().any(|task| task.path.waits_for_storage) {
            Chunking::for_storage(tasks, tuning, total)
        } else if tasks[0].direction == Direction::Read {
            let count = tasks.len() as u64;
            let cost = total + CALL_COST * (count - 1);
            Chunking::for_cached_reads(tuning, (count, total, cost), pause)
        } else {
            let bytes = (total / 4).max(1).next_multiple_of(SMALL_SLOT);
            let threads = max_writers.min(tuning.threads);
            Chunking::new(threads, bytes.min(tuning.chunk_size), Ring::DEPTH)
        }
    }

    /// For I/O that waits for storage, where what counts is the number of requests in flight.
    fn for_storage(tasks: &[Task], tuning: &Tuning, total: u64) -> Chunking {
        let (depth, mean_len) = (tuning.queue_depth, total / tasks.len() as u64);
        if mean_len >= SMALL_SLOT {
            let threads = depth.min(LARGE_QUEUE_DEPTH).max(tuning.threads);
            return Chunking::new(threads, large_claim(tasks, tuning, total), 1);
        }
        Chunking::for_ring(tasks, tuning, mean_len).unwrap_or(Chunking::new(depth, SMALL_SLOT, 1))
    }

    /// For a gather from storage, or `None` for any other task. A claim is one long read, or many
    /// short ones. Its size is a power of two, and only gathers that agree on it share a job.
    pub(crate) fn for_cold_gather(task: &Task) -> Option<Chunking> {
        let (gather, tuning) = (task.gather.as_ref()?, &task.file.tuning);
        let (ranges, threads) = match gather.source {
            Source::Mapping | Source::Cache => return None,
            Source::Queued => (
                READS_PER_CLAIM,
                tuning.queue_depth.div_ceil(READS_PER_CLAIM as usize),
            ),
            Source::Joined { spacing } => {
                let threads = if task.file.facts.filesystem.is_remote() {
                    tuning.remote_calls(2 * tuning.chunk_size)
                } else {
                    tuning.queue_depth.min(LARGE_QUEUE_DEPTH)
                };
                (tuning.chunk_size / spacing.max(1), threads)
            }
        };
        let mean_len = gather.segments.len() / gather.segments.count();
        let bytes = (ranges.max(1) * mean_len).min(tuning.chunk_size);
        Some(Chunking::new(
            threads.max(tuning.threads),
            1 << bytes.ilog2(),
            1,
        ))
    }

    /// For small uncached reads with io_uring, where one thread keeps a whole claim in flight.
    fn for_ring(tasks: &[Task], tuning: &Tuning, mean_len: u64) -> Option<Chunking> {
        let (depth, reads) = (tuning.queue_depth, tasks[0].direction == Direction::Read);
        let suits_ring =
            |task: &Task| task.path.access == Access::Uncached && task.context.is_some();
        (reads && tasks.iter().any(suits_ring) && tuning.uses_io_uring()).then(|| {
            let pieces = depth.min(Ring::DEPTH);
            // Each read takes whole blocks of the slot, which matters where pages are large.
            let room = mean_len.max(tasks[0].host_block());
            let per_claim = ((tuning.chunk_size / room) as usize).clamp(1, pieces);
            Chunking::new(depth.div_ceil(per_claim), tuning.chunk_size, pieces)
        })
    }

    /// For I/O that waits for a server, where what counts is the number of round trips. Many calls
    /// beat fewer long ones, since a buffered call keeps only one readahead window in flight.
    fn for_server(tasks: &[Task], tuning: &Tuning, total: u64) -> Chunking {
        let (small_pair, mean_len) = (2 * SMALL_SLOT, total / tasks.len() as u64);
        let small = Chunking::new(tuning.remote_calls(small_pair), small_pair, 1);
        let with_edges = |task: &Task| task.len() + 2 * task.host_block();
        let are_all_small = tasks.iter().all(|task| with_edges(task) <= small_pair);
        // Small entries, such as a model's biases, must not have its weights cut as small.
        let needs_large_pairs = !are_all_small && total > small.threads as u64 * small_pair;
        if mean_len < SMALL_SLOT && !needs_large_pairs {
            return Chunking::for_ring(tasks, tuning, mean_len).unwrap_or(small);
        }
        if are_all_small {
            return small;
        }
        let threads = tuning.remote_calls(tuning.chunk_size.max(small_pair));
        Chunking::new(threads, large_claim(tasks, tuning, total), 1)
    }

    /// For gathers from the page cache. The more their ranges cost beside their bytes, the fewer
    /// bytes make a claim.
    fn for_cached_gathers(tasks: &[Task], tuning: &Tuning, total: u64, pause: Pause) -> Chunking {
        let gathers = tasks.iter().filter_map(|task| task.gather.as_ref());
        let overheads = gathers.map(|gather| match gather.source {
            Source::Mapping => gather.segments.count() * MAPPED_RANGE_COST,
            _ => gather.segments.count() * CALL_COST,
        });
        let cost = overheads.fold(total, u64::saturating_add);
        let usual = Chunking::for_cached_reads(tuning, (tasks.len() as u64, total, cost), pause);
        let claims = (cost / (2 * SMALL_SLOT)).clamp(1, 4 * usual.threads as u64);
        let bytes = total.div_ceil(claims).clamp(MIN_CLAIM, usual.bytes);
        Chunking {
            bytes,
            first_bytes: bytes,
            ..usual
        }
    }

    /// For `count` reads of `total` bytes from the page cache, which take as long as copying `cost`
    /// bytes. What counts is to keep the cores and the link busy, or after a pause to spare the cores.
    fn for_cached_reads(
        tuning: &Tuning,
        (count, total, cost): (u64, u64, u64),
        pause: Pause,
    ) -> Chunking {
        let enough = pause.max_threads(cost);
        let is_sparing = tuning.spares_threads && enough < tuning.threads;
        let threads = if is_sparing { enough } else { tuning.threads };
        // Each thread gets several claims, so that one's copy overlaps the next one's read.
        let share = (cost / (4 * threads as u64)).next_power_of_two();
        // In a long read, a double chunk pushes the one before out of the core's cache at no cost.
        let (is_long, are_small) = (total > LONG_READ, total / count < SMALL_SLOT);
        let max_bytes = tuning.chunk_size * if is_long { 2 } else { 1 };
        let bytes = share.max(SMALL_SLOT).min(max_bytes);
        let demoting_pays =
            total >= MIN_BYTES_TO_DEMOTE && (threads >= MIN_THREADS_TO_DEMOTE || !is_sparing);
        Chunking {
            threads,
            bytes,
            pieces: (2 * bytes / CALL_COST).max(1) as usize,
            first_bytes: if are_small { SMALL_SLOT / 2 } else { bytes },
            demotes: tuning.demotes && demoting_pays && !is_long,
            // In a long read the link is the limit, and a thread that is ahead of it gains nothing.
            naps: is_long || (is_sparing && threads > 1),
            is_remote: false,
        }
    }
}
