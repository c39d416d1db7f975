//! The pinned host memory of the `staged` route, and the budget that `mapped` shares with it.
//!
//! We map the memory ourselves and have CUDA pin it. If its context ends, or pinning fails, it is
//! still ours, and copies through it are slower but right.

use std::sync::{Condvar, Mutex};

use crate::Result;
use crate::cuda::Context;
use crate::sync::{lock, wait};
use crate::sys::io::Ring;
use crate::sys::map::Map;

/// The slot of small requests, which should not pay for pinning a large one.
pub(crate) const SMALL_SLOT: usize = 128 << 10;

#[derive(Default)]
pub(crate) struct PinnedPool {
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    idle: Vec<Memory>,
    /// Bytes in blocks, idle or lent.
    in_blocks: u64,
    /// Bytes of page cache that `mapped` holds.
    reserved: u64,
    waiting: usize,
}

struct Memory {
    map: Map,
    node: Option<u32>,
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

impl PinnedPool {
    /// A block with slots of `slot_len`. At the budget it takes any idle block, or waits for one.
    pub(crate) fn take(
        &'static self,
        context: &'static Context,
        slot_len: usize,
        budget: u64,
    ) -> Result<Block> {
        let len = (2 * slot_len)
            .min(budget as usize & !(2 * SMALL_SLOT - 1))
            .max(2 * SMALL_SLOT);
        let node = context.node.map(|node| node.id);
        let mut state = lock(&self.state);
        let memory = loop {
            let fits = |memory: &Memory| memory.map.len() == len && memory.node == node;
            if let Some(place) = state.idle.iter().rposition(fits) {
                break state.idle.remove(place);
            }
            if state.in_blocks == 0 || state.in_blocks + state.reserved + len as u64 <= budget {
                state.in_blocks += len as u64;
                drop(state);
                break allocate(context, len, node).inspect_err(|_| {
                    lock(&self.state).in_blocks -= len as u64;
                    self.returned.notify_all();
                })?;
            }
            if let Some(memory) = state.idle.pop() {
                break memory;
            }
            state.waiting += 1;
            state = wait(&self.returned, state);
            state.waiting -= 1;
        };
        Ok(Block {
            pool: self,
            memory: Some(memory),
        })
    }

    /// `None` if the budget has no room now.
    pub(crate) fn reserve(&'static self, bytes: u64, budget: u64) -> Option<Reservation> {
        let mut state = lock(&self.state);
        // Room for one block stays free, so that `staged` can always take over.
        let blocks = state.in_blocks.max(budget / 8);
        (blocks + state.reserved + bytes <= budget).then(|| {
            state.reserved += bytes;
            Reservation { pool: self, bytes }
        })
    }
}

fn allocate(context: &'static Context, len: usize, node: Option<u32>) -> Result<Memory> {
    let map = Map::anonymous(len, node)?;
    // SAFETY: the pool never unmaps a block.
    if let Err(error) = unsafe { context.enter()?.pin(map.address(), len) } {
        tracing::warn!("cannot pin host memory, so copies will be slower: {error}");
    }
    Ok(Memory {
        map,
        node,
        ring: None,
    })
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

    /// The io_uring that travels with this block, so that no two threads share one.
    pub(crate) fn ring(&mut self) -> Option<&mut Option<Ring>> {
        self.memory.as_mut().map(|memory| &mut memory.ring)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        state.idle.extend(self.memory.take());
        if state.waiting > 0 {
            self.pool.returned.notify_one();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.pool.state).reserved -= self.bytes;
    }
}
