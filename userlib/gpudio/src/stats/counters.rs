//! A flat block of counters, and its meaning.
//!
//! Each direction has operations and errors, then bytes and operations for each route. After both
//! come bytes and operations for each reason.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

use super::{Count, Snapshot, Traffic, Transfer};
use crate::types::{Direction, Reason, Route};

const PER_DIRECTION: usize = 2 + 2 * Route::ALL.len();
const REASONS: usize = 2 * PER_DIRECTION;
/// The number of counters in a block, rounded up so that no two blocks share 128 bytes of cache.
pub(super) const BLOCK_LEN: usize = (REASONS + 2 * Reason::COUNT).next_multiple_of(16);

/// A block of counters, wherever it lies. All zeros is a valid, empty block.
#[derive(Clone, Copy)]
pub(crate) struct Counters<'a>(pub(super) &'a [AtomicU64]);

/// A block of counters in this process's own memory.
pub(crate) struct OwnedCounters(CachePadded<[AtomicU64; BLOCK_LEN]>);

impl Default for OwnedCounters {
    fn default() -> Self {
        OwnedCounters(CachePadded::new([const { AtomicU64::new(0) }; BLOCK_LEN]))
    }
}

impl OwnedCounters {
    pub(crate) fn get(&self) -> Counters<'_> {
        Counters(&*self.0)
    }
}

impl Counters<'_> {
    /// Counts `times` equal requests. The transfer is `None` if they failed.
    pub(crate) fn record(&self, direction: Direction, transfer: Option<&Transfer>, times: u64) {
        let base = direction as usize * PER_DIRECTION;
        let Some(transfer) = transfer else {
            self.0[base + 1].fetch_add(times, Relaxed);
            return;
        };
        self.0[base].fetch_add(times, Relaxed);
        let add = |at: usize, bytes: u64, first: bool| {
            self.0[at].fetch_add(times * bytes, Relaxed);
            self.0[at + 1].fetch_add(times * u64::from(first), Relaxed);
        };
        for (index, share) in transfer.shares().iter().enumerate() {
            let earlier = &transfer.shares()[..index];
            let first = earlier.iter().all(|other| other.route != share.route);
            add(base + 2 + 2 * share.route as usize, share.bytes, first);
            if let Some(reason) = share.reason {
                let first = earlier.iter().all(|other| other.reason != share.reason);
                add(REASONS + 2 * reason.index(), share.bytes, first);
            }
        }
    }

    /// Adds these counts to another block, and zeroes them here.
    pub(super) fn move_into(&self, other: Counters<'_>) {
        for (from, to) in self.0.iter().zip(other.0) {
            to.fetch_add(from.swap(0, Relaxed), Relaxed);
        }
    }

    /// Whether no request has had this reason yet.
    pub(crate) fn is_new(&self, reason: Reason) -> bool {
        self.0[REASONS + 2 * reason.index() + 1].load(Relaxed) == 0
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let values: Vec<u64> = self.0.iter().map(|value| value.load(Relaxed)).collect();
        let routes: Vec<_> = Route::ALL.iter().copied().map(Some).collect();
        decode(&values, &routes, &Vec::from_iter(Reason::all()))
    }
}

/// Reads a block that may come from another version, with other routes and reasons.
pub(super) fn decode(values: &[u64], routes: &[Option<Route>], reasons: &[Reason]) -> Snapshot {
    let mut pairs = values.chunks_exact(2).map(|pair| (pair[0], pair[1]));
    let mut next = || pairs.next().unwrap_or_default();
    let count = |(bytes, operations)| Count { bytes, operations };
    let [read, write] = Direction::ALL.map(|_| {
        let (operations, errors) = next();
        let counts = routes.iter().map(|route| (*route, count(next())));
        Traffic {
            operations,
            errors,
            routes: (counts.filter_map(|(route, count)| Some((route?, count)))).collect(),
        }
    });
    let counts = reasons.iter().map(|reason| (*reason, count(next())));
    Snapshot {
        read,
        write,
        reasons: counts.filter(|(_, count)| count.operations > 0).collect(),
    }
}
