//! Keeps buffered and direct writes to one file apart.
//!
//! A direct write ends by dropping the cached pages under it. If a buffered write has dirtied one
//! meanwhile, which a large folio makes possible even for disjoint ranges, the kernel records an
//! error that fails the next `fsync`.

use std::sync::{Condvar, Mutex};

use super::Access;
use crate::sync::{lock, wait};

const GATES: usize = 251;

/// Files share gates by hash, so that two handles for one file meet at the same one.
pub(crate) struct Gates([Gate; GATES]);

#[derive(Default)]
struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    inside: [usize; 2],
    waiting: [usize; 2],
    /// The side that goes next when both wait.
    turn: usize,
}

/// The right to write in one way. Any number of writers may hold it at once.
pub(crate) struct Pass<'a> {
    gate: &'a Gate,
    side: usize,
}

impl Default for Gates {
    fn default() -> Self {
        Gates(std::array::from_fn(|_| Gate::default()))
    }
}

impl Gates {
    pub(super) fn index(device: u64, inode: u64) -> usize {
        ((device ^ inode) % GATES as u64) as usize
    }

    /// A thread that holds several passes takes them in rising order of `index`.
    pub(crate) fn enter(&self, index: usize, access: Access) -> Pass<'_> {
        let (gate, side) = (&self.0[index], access as usize);
        let other = 1 - side;
        let mut state = lock(&gate.state);
        state.waiting[side] += 1;
        while state.inside[other] > 0 || (state.waiting[other] > 0 && state.turn != side) {
            state = wait(&gate.changed, state);
        }
        state.waiting[side] -= 1;
        state.inside[side] += 1;
        if state.waiting[side] == 0 {
            state.turn = other;
        }
        Pass { gate, side }
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.gate.state);
        state.inside[self.side] -= 1;
        if state.inside[self.side] == 0 && state.waiting != [0, 0] {
            self.gate.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn the_two_sides_never_meet_and_both_finish() {
        let (gates, inside) = (Gates::default(), [const { AtomicUsize::new(0) }; 2]);
        std::thread::scope(|scope| {
            for access in [Access::Cached, Access::Uncached].repeat(3) {
                let (gates, inside, side) = (&gates, &inside, access as usize);
                scope.spawn(move || {
                    for _ in 0..200 {
                        let _pass = gates.enter(7, access);
                        inside[side].fetch_add(1, SeqCst);
                        std::thread::yield_now();
                        assert_eq!(inside[1 - side].load(SeqCst), 0);
                        inside[side].fetch_sub(1, SeqCst);
                    }
                });
            }
        });
    }
}
