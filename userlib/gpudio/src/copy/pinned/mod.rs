//! The pinned host memory of the `staged` route, and the budget that `mapped` shares with it.
//!
//! Memory is lent as a [`SlotPair`]. An ordinary pair is *free*, on the list of the CPU that last
//! used it, or *lent*. It is never unpinned, because that would wait for the program's kernels.
//!
//! Returning a pair takes only its CPU's lock, and so races with a thread that is about to sleep
//! for one. The sleeper counts itself in `waiting` before its last look, and holds `state` from
//! then until it sleeps. So either it finds the pair, or the returner sees it and wakes it.

mod streams;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use scopeguard::ScopeGuard;

use self::streams::{ContextSlots, StreamPairId};
use crate::cuda::{Context, PinnedMap};
use crate::error::Result;
use crate::logging::log;
use crate::sys::map::Map;
use crate::sys::ring::Ring;
use crate::sys::sync::{Cooldown, lock};
use crate::sys::{PerProcess, cpu::current_cpu};
use crate::types::HostSpan;

pub(crate) use streams::{STREAM_SLOT, StreamSlots};

/// The size of a slot for small requests, which should not pay for pinning a large one.
pub(crate) const SMALL_SLOT: u64 = 128 << 10;
const SMALL_PAIR: u64 = 2 * SMALL_SLOT;
const FREE_LISTS: usize = 32;
/// If no pair comes back for this long, their borrowers may all be stuck on other files.
const MAX_WAIT: Duration = Duration::from_millis(250);

pub(crate) static PINNED: PerProcess<PinnedPool> = PerProcess::new();

#[derive(Default)]
pub(crate) struct PinnedPool {
    state: Mutex<State>,
    /// The free ordinary pairs, kept by CPU so that a job's threads seldom meet here.
    per_cpu_free: [CachePadded<Mutex<Vec<Memory>>>; FREE_LISTS],
    /// The number of threads that wait for a pair.
    waiting: AtomicUsize,
    returned: Condvar,
    pinning_refused: Cooldown,
    /// Set from when a wait has been in vain until a pair comes back. Nobody waits meanwhile.
    is_starved: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The bytes in ordinary pairs, free or lent.
    ordinary: u64,
    /// The bytes in the pairs of streams, and of page cache that `mapped` has pinned.
    other: u64,
    /// The pairs of streams, by their context's id.
    streams: HashMap<u64, ContextSlots>,
}

/// The memory of one pair of slots.
struct Memory {
    pinned: PinnedMap,
    node: Option<u32>,
    kind: Kind,
    /// An io_uring travels with the pair, so that no two threads share one.
    ring: RefCell<Option<Ring>>,
}

#[derive(Clone, Copy)]
enum Kind {
    Ordinary,
    ForStreams(StreamPairId),
    /// The pair goes on no list, and is unmapped after one use. It is lent unpinned, outside the
    /// budget. A stream's pair has this kind too, until it gets its number.
    Spare,
}

/// Two equal slots of host memory, so that one can fill while the other drains.
pub(crate) struct SlotPair(ScopeGuard<Memory, fn(Memory)>);

/// A number of bytes of the budget, which go back when this is dropped.
pub(crate) struct BudgetShare(u64);

impl State {
    /// Whether these further bytes fit in the budget. An eighth of it is kept for each kind of
    /// use, so that neither starves the other.
    fn has_room(&self, ordinary: u64, other: u64, budget: u64) -> bool {
        (self.ordinary + ordinary).max(budget / 8) + (self.other + other).max(budget / 8) <= budget
    }
}

impl PinnedPool {
    /// Lends a pair with slots of `slot_len`. At the budget it takes any free pair, or waits for
    /// one. If none comes back, it makes do with a small one that is not pinned.
    pub(super) fn take(
        &self,
        context: &'static Context,
        slot_len: u64,
        budget: u64,
    ) -> Result<SlotPair> {
        let mut memory = self.take_memory(context, slot_len, budget)?;
        let Memory { pinned, kind, .. } = &mut memory;
        let needs_pin = matches!(kind, Kind::Ordinary) && !pinned.is_pinned_for(context);
        if needs_pin && self.pinning_refused.is_over() {
            if let Err(error) = context.enter().and_then(|guard| pinned.pin(&guard)) {
                log!(
                    Warn,
                    "cannot pin host memory, so copies will be slower: {error}"
                );
                self.pinning_refused.start();
            }
        }
        Ok(SlotPair::new(memory))
    }

    fn take_memory(&self, context: &Context, slot_len: u64, budget: u64) -> Result<Memory> {
        let pair_within = |bytes: u64| (bytes - bytes % SMALL_PAIR).max(SMALL_PAIR);
        let mut len = (2 * slot_len).clamp(SMALL_PAIR, pair_within(budget / 2));
        let node = context.node.map(|node| node.id);
        let fits = |memory: &Memory| memory.pinned.span().len() == len && memory.node == node;
        if let Some(memory) = self.take_free(fits) {
            return Ok(memory);
        }
        let is_starved = self.is_starved.load(SeqCst);
        let limit = if is_starved { Duration::ZERO } else { MAX_WAIT };
        // The result is a free pair, or `None` for room in the budget to make one.
        let found = self.await_return(limit, |state| {
            if state.ordinary == 0 && !state.has_room(len, 0, budget) {
                len = pair_within(budget / 8);
            }
            if state.ordinary == 0 || state.has_room(len, 0, budget) {
                state.ordinary += len;
                return Some(None);
            }
            self.take_free(|_| true).map(Some)
        });
        match found {
            Some(Some(memory)) => Ok(memory),
            Some(None) => Memory::new(context, len, Kind::Ordinary).inspect_err(|_| {
                lock(&self.state).ordinary -= len;
                self.returned.notify_all();
            }),
            None => {
                // Only a full wait shows starvation: a pair may have come back since a short one.
                if !is_starved {
                    self.is_starved.store(true, SeqCst);
                }
                Memory::new(context, SMALL_PAIR, Kind::Spare)
            }
        }
    }

    /// The size of which two shares fit beside the ordinary pairs.
    pub(crate) fn max_share(&self, budget: u64) -> u64 {
        (budget.saturating_sub(lock(&self.state).ordinary) / 2).clamp(budget / 8, budget / 4)
    }

    /// Sets aside a share of the budget, or returns `None` if it has no room now.
    pub(crate) fn reserve(&self, bytes: u64, budget: u64) -> Option<BudgetShare> {
        let mut state = lock(&self.state);
        state.has_room(0, bytes, budget).then(|| {
            state.other += bytes;
            BudgetShare(bytes)
        })
    }

    /// Takes a free pair that suits. It looks on this CPU's list first.
    fn take_free(&self, suits: impl Fn(&Memory) -> bool) -> Option<Memory> {
        let (before, from_own) = self.per_cpu_free.split_at(current_cpu() % FREE_LISTS);
        from_own.iter().chain(before).find_map(|list| {
            let mut list = lock(list);
            let place = list.iter().rposition(&suits)?;
            Some(list.remove(place))
        })
    }

    fn put_back(&self, memory: Memory) {
        match memory.kind {
            Kind::Ordinary => {
                lock(&self.per_cpu_free[current_cpu() % FREE_LISTS]).push(memory);
                if self.is_starved.load(SeqCst) {
                    self.is_starved.store(false, SeqCst);
                }
            }
            Kind::ForStreams(id) => lock(&self.state).put_back_stream_pair(id, memory),
            Kind::Spare => return,
        }
        if self.waiting.load(SeqCst) > 0 {
            drop(lock(&self.state));
            self.returned.notify_all();
        }
    }

    /// Repeats `attempt` whenever a pair has come back. Returns `None` if none has for `limit`.
    fn await_return<T>(
        &self,
        limit: Duration,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let (mut state, mut gives_up) = (lock(&self.state), false);
        self.waiting.fetch_add(1, SeqCst);
        loop {
            let found = attempt(&mut state);
            if found.is_some() || gives_up {
                self.waiting.fetch_sub(1, SeqCst);
                return found;
            }
            let woken = self.returned.wait_timeout(state, limit);
            let woken = woken.unwrap_or_else(PoisonError::into_inner);
            (state, gives_up) = (woken.0, woken.1.timed_out());
        }
    }
}

impl Memory {
    /// Maps memory on the context's NUMA node. It is not pinned yet.
    fn new(context: &Context, len: u64, kind: Kind) -> Result<Memory> {
        let node = context.node.map(|node| node.id);
        Ok(Memory {
            pinned: PinnedMap::new(Map::anonymous(len, node)?),
            node,
            kind,
            ring: RefCell::default(),
        })
    }
}

impl SlotPair {
    /// Lends memory, which goes back to the pool when the pair is dropped.
    fn new(memory: Memory) -> SlotPair {
        SlotPair(scopeguard::guard(memory, |memory| {
            PINNED.get().put_back(memory)
        }))
    }

    /// Both slots as one piece of memory.
    pub(crate) fn pinned(&self) -> &PinnedMap {
        &self.0.pinned
    }

    pub(crate) fn slots(&self) -> [HostSpan<'_>; 2] {
        let both = self.pinned().span();
        [0, both.len() / 2].map(|start| both.slice(start, both.len() / 2))
    }

    pub(crate) fn ring(&self) -> &RefCell<Option<Ring>> {
        &self.0.ring
    }
}

impl Drop for BudgetShare {
    fn drop(&mut self) {
        lock(&PINNED.get().state).other -= self.0;
    }
}
