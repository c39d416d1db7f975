//! The pinned host memory of the `staged` route, and the budget that `mapped` shares with it.
//!
//! We map the memory ourselves and have CUDA pin it. If its context ends, or pinning fails, it is
//! still ours, and the driver's copies through it are slower but right.
//!
//! Stream requests have blocks of their own. They cannot pin one when their turn comes, nor wait
//! for one whose holder may be stuck in a CUDA call behind their stream.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex};

use crate::Result;
use crate::cuda::{Allocation, Context};
use crate::sync::{Apart, lock, wait};
use crate::sys::cpu;
use crate::sys::io::Ring;
use crate::sys::map::Map;

/// The slot of small requests, which should not pay for pinning a large one.
pub(crate) const SMALL_SLOT: usize = 128 << 10;
pub(crate) const STREAM_SLOT: usize = 512 << 10;
const MOST_STREAM_BLOCKS: usize = 32;
const SHELVES: usize = 32;

#[derive(Default)]
pub(crate) struct PinnedPool {
    state: Mutex<State>,
    /// Idle ordinary blocks, by the CPU that last used them, so that a job's threads seldom meet here.
    shelves: [Apart<Mutex<Vec<Memory>>>; SHELVES],
    /// Threads that wait for a block. They hold `state` from their last look until they sleep.
    waiting: AtomicUsize,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    /// Bytes in ordinary blocks, idle or lent.
    ordinary: u64,
    /// Bytes in the blocks of streams, and of page cache that `mapped` holds.
    other: u64,
    streams: HashMap<u64, StreamBlocks>,
}

/// One context's.
#[derive(Default)]
struct StreamBlocks {
    made: usize,
    wanted: usize,
    /// By serial.
    idle: BTreeMap<usize, Memory>,
}

struct Memory {
    map: Map,
    seen_by_gpu: u64,
    node: Option<u32>,
    /// The context whose streams it serves.
    for_streams: Option<u64>,
    /// How many that context had before it.
    serial: usize,
    /// The context that pinned it. The pin ends with that context.
    pinned_by: u64,
    ring: Option<Ring>,
}

/// Two slots: one fills while the other drains.
pub(crate) struct Block {
    pool: &'static PinnedPool,
    memory: Option<Memory>,
}

/// A share of the budget.
pub(crate) struct Reservation {
    pool: &'static PinnedPool,
    bytes: u64,
}

/// The blocks that a queued stream request could use.
pub(crate) struct Demand {
    pool: &'static PinnedPool,
    context: u64,
    blocks: usize,
    /// The blocks that existed at its launch. To `compute-sanitizer`, later ones are out of bounds.
    usable: usize,
}

impl State {
    /// An eighth of the budget is kept for each kind of use, so that neither starves the other.
    fn has_room(&self, ordinary: u64, other: u64, budget: u64) -> bool {
        (self.ordinary + ordinary).max(budget / 8) + (self.other + other).max(budget / 8) <= budget
    }
}

impl PinnedPool {
    /// A block with slots of `slot_len`. At the budget it takes any idle block, or waits for one.
    pub(crate) fn take(
        &'static self,
        context: &'static Context,
        slot_len: usize,
        budget: u64,
    ) -> Result<Block> {
        let mut memory = self.take_memory(context, slot_len, budget)?;
        let (address, len) = (memory.map.address(), memory.map.len());
        if memory.pinned_by != context.id && matches!(Allocation::at(address), Ok(None)) {
            // SAFETY: the pool never unmaps a block.
            let _ = context
                .enter()
                .and_then(|entered| unsafe { entered.pin(address, len) });
            memory.pinned_by = context.id;
        }
        Ok(self.lend(memory))
    }

    fn take_memory(
        &self,
        context: &'static Context,
        slot_len: usize,
        budget: u64,
    ) -> Result<Memory> {
        let largest = (budget as usize / 2) & !(2 * SMALL_SLOT - 1);
        let mut len = (2 * slot_len).min(largest).max(2 * SMALL_SLOT);
        let node = context.node.map(|node| node.id);

        let fits = |memory: &Memory| memory.map.len() == len && memory.node == node;
        if let Some(memory) = self.take_idle(fits) {
            return Ok(memory);
        }
        let idle = self.await_return(|state| {
            if state.ordinary == 0 && !state.has_room(len as u64, 0, budget) {
                len = ((budget as usize / 8) & !(2 * SMALL_SLOT - 1)).max(2 * SMALL_SLOT);
            }
            if state.ordinary == 0 || state.has_room(len as u64, 0, budget) {
                state.ordinary += len as u64;
                return Some(None);
            }
            self.take_idle(|_| true).map(Some)
        });
        idle.map(Ok).unwrap_or_else(|| {
            allocate(context, len, None).inspect_err(|_| {
                lock(&self.state).ordinary -= len as u64;
                self.returned.notify_all();
            })
        })
    }

    /// Provides blocks for a stream request, beside those for the ones already queued: as many as
    /// the budget allows, and at least one.
    pub(crate) fn demand(
        &'static self,
        context: &'static Context,
        blocks: usize,
        budget: u64,
    ) -> Result<Demand> {
        const LEN: u64 = 2 * STREAM_SLOT as u64;
        let mut state = lock(&self.state);
        state.streams.entry(context.id).or_default().wanted += blocks;
        let mut demand = Demand {
            pool: self,
            context: context.id,
            blocks,
            usable: 0,
        };
        loop {
            let StreamBlocks { made, wanted, .. } = *state.streams.entry(context.id).or_default();
            demand.usable = made;
            if made > 0
                && (made >= wanted.min(MOST_STREAM_BLOCKS) || !state.has_room(0, LEN, budget))
            {
                return Ok(demand);
            }
            state.other += LEN;
            drop(state);
            let memory = allocate(context, LEN as usize, Some(context.id));
            state = lock(&self.state);
            match memory {
                Ok(memory) => {
                    let StreamBlocks { made, idle, .. } =
                        state.streams.entry(context.id).or_default();
                    let serial = std::mem::replace(made, *made + 1);
                    idle.insert(serial, Memory { serial, ..memory });
                    self.returned.notify_all();
                }
                Err(error) => {
                    state.other -= LEN;
                    drop(state);
                    return if made > 0 { Ok(demand) } else { Err(error) };
                }
            }
        }
    }

    /// The size of which two reservations fit beside the ordinary blocks, which are never freed.
    pub(crate) fn step(&self, budget: u64) -> u64 {
        (budget.saturating_sub(lock(&self.state).ordinary) / 2).clamp(budget / 8, budget / 4)
    }

    /// `None` if the budget has no room now.
    pub(crate) fn reserve(&'static self, bytes: u64, budget: u64) -> Option<Reservation> {
        let mut state = lock(&self.state);
        state.has_room(0, bytes, budget).then(|| {
            state.other += bytes;
            Reservation { pool: self, bytes }
        })
    }

    fn lend(&'static self, memory: Memory) -> Block {
        Block {
            pool: self,
            memory: Some(memory),
        }
    }

    /// Looks on this CPU's shelf first.
    fn take_idle(&self, suits: impl Fn(&Memory) -> bool) -> Option<Memory> {
        let (before, from_own) = self.shelves.split_at(cpu::current() % SHELVES);
        from_own.iter().chain(before).find_map(|shelf| {
            let mut shelf = lock(shelf);
            let place = shelf.iter().rposition(&suits)?;
            Some(shelf.remove(place))
        })
    }

    fn put_back(&self, memory: Memory) {
        if let Some(context) = memory.for_streams {
            let streams = &mut lock(&self.state).streams;
            (streams.entry(context).or_default().idle).insert(memory.serial, memory);
        } else {
            lock(&self.shelves[cpu::current() % SHELVES]).push(memory);
        }
        if self.waiting.load(SeqCst) > 0 {
            drop(lock(&self.state));
            self.returned.notify_all();
        }
    }

    /// Repeats `attempt` whenever a block has come back.
    fn await_return<T>(&self, mut attempt: impl FnMut(&mut State) -> Option<T>) -> T {
        let mut state = lock(&self.state);
        self.waiting.fetch_add(1, SeqCst);
        loop {
            if let Some(found) = attempt(&mut state) {
                self.waiting.fetch_sub(1, SeqCst);
                return found;
            }
            state = wait(&self.returned, state);
        }
    }
}

fn allocate(context: &'static Context, len: usize, for_streams: Option<u64>) -> Result<Memory> {
    let node = context.node.map(|node| node.id);
    let map = Map::anonymous(len, node)?;
    // SAFETY: the pool never unmaps a block.
    let seen_by_gpu = match unsafe { context.enter()?.pin(map.address(), len) } {
        Ok(address) => address,
        Err(error) if for_streams.is_some() => return Err(error.into()),
        Err(error) => {
            tracing::warn!("cannot pin host memory, so copies will be slower: {error}");
            map.address()
        }
    };
    Ok(Memory {
        map,
        seen_by_gpu,
        node,
        for_streams,
        serial: 0,
        pinned_by: context.id,
        ring: None,
    })
}

impl Demand {
    /// The newest of the blocks that it may use, since earlier requests have only the older ones.
    /// Makes no CUDA call.
    pub(crate) fn take(&self) -> Block {
        self.pool.lend(self.pool.await_return(|state| {
            let idle = &mut state.streams.get_mut(&self.context)?.idle;
            let (&serial, _) = idle.range(..self.usable).next_back()?;
            idle.remove(&serial)
        }))
    }
}

impl Block {
    pub(crate) fn slot_len(&self) -> usize {
        self.memory
            .as_ref()
            .map_or(0, |memory| memory.map.len() / 2)
    }

    pub(crate) fn slot(&self, index: usize) -> u64 {
        let base = self
            .memory
            .as_ref()
            .map_or(0, |memory| memory.map.address());
        base + (index * self.slot_len()) as u64
    }

    /// Where a kernel finds an address of this block.
    pub(crate) fn seen_by_gpu(&self, address: u64) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.seen_by_gpu) + (address - self.slot(0))
    }

    /// The io_uring that travels with this block, so that no two threads share one.
    pub(crate) fn ring(&mut self) -> Option<&mut Option<Ring>> {
        self.memory.as_mut().map(|memory| &mut memory.ring)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take() {
            self.pool.put_back(memory);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.pool.state).other -= self.bytes;
    }
}

impl Drop for Demand {
    fn drop(&mut self) {
        lock(&self.pool.state)
            .streams
            .entry(self.context)
            .or_default()
            .wanted -= self.blocks;
    }
}
