//! Keeps buffered and direct writes to one file apart.
//!
//! A direct write ends by dropping the cached pages under it. If a buffered write has dirtied one
//! meanwhile, which a large folio makes possible even for disjoint ranges, the kernel records an
//! error that fails the next `fsync`.
//!
//! A file's lock is *free*, held by any number of *buffered* writers, or held by any number of
//! *direct* ones. When both kinds wait they take turns, so that neither starves.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex};

use crate::sys::PerProcess;
use crate::sys::sync::{lock, wait};
use crate::types::FileId;

const SHARDS: usize = 61;

pub(super) static LOCKS: PerProcess<WriteModeLocks> = PerProcess::new();

/// The lock of each file that is being written. Two handles for one file meet at the same lock.
pub(super) struct WriteModeLocks([Shard; SHARDS]);

#[derive(Default)]
struct Shard {
    locks: Mutex<BTreeMap<FileId, WriteModeLock>>,
    changed: Condvar,
}

/// The arrays are indexed by mode: 0 for buffered writers, and 1 for direct ones.
#[derive(Default)]
struct WriteModeLock {
    holders: [usize; 2],
    waiters: [usize; 2],
    /// The mode that goes next when both wait.
    turn: usize,
}

/// The right to write one file in one mode.
pub(crate) struct WriteModeGuard<'a> {
    shard: &'a Shard,
    file: FileId,
    mode: usize,
}

impl Default for WriteModeLocks {
    fn default() -> Self {
        WriteModeLocks(std::array::from_fn(|_| Shard::default()))
    }
}

impl WriteModeLocks {
    /// Waits until the file has no writer of the other mode.
    pub(super) fn lock(&self, file: FileId, is_direct: bool) -> WriteModeGuard<'_> {
        let shard = &self.0[((file.device ^ file.inode) % SHARDS as u64) as usize];
        let (mode, other) = (usize::from(is_direct), usize::from(!is_direct));
        let mut locks = lock(&shard.locks);
        locks.entry(file).or_default().waiters[mode] += 1;
        loop {
            let own = locks.entry(file).or_default();
            if own.holders[other] == 0 && (own.waiters[other] == 0 || own.turn == mode) {
                own.waiters[mode] -= 1;
                own.holders[mode] += 1;
                if own.waiters[mode] == 0 {
                    own.turn = other;
                }
                return WriteModeGuard { shard, file, mode };
            }
            locks = wait(&shard.changed, locks);
        }
    }
}

impl Drop for WriteModeGuard<'_> {
    fn drop(&mut self) {
        let mut locks = lock(&self.shard.locks);
        let own = locks.entry(self.file).or_default();
        own.holders[self.mode] -= 1;
        match (own.holders[self.mode], own.waiters) {
            (0, [0, 0]) => drop(locks.remove(&self.file)),
            (0, _) => self.shard.changed.notify_all(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    fn file(inode: u64) -> FileId {
        FileId { device: 8, inode }
    }

    #[test]
    fn the_two_modes_never_meet_and_both_finish() {
        let (locks, inside) = (
            WriteModeLocks::default(),
            [const { AtomicUsize::new(0) }; 2],
        );
        std::thread::scope(|scope| {
            for is_direct in [false, true].repeat(3) {
                let (locks, inside, mode) = (&locks, &inside, usize::from(is_direct));
                scope.spawn(move || {
                    for _ in 0..200 {
                        let _guard = locks.lock(file(7), is_direct);
                        inside[mode].fetch_add(1, SeqCst);
                        std::thread::yield_now();
                        assert_eq!(inside[1 - mode].load(SeqCst), 0);
                        inside[mode].fetch_sub(1, SeqCst);
                    }
                });
            }
        });
    }

    #[test]
    fn a_writer_that_never_leaves_keeps_nobody_from_another_file() {
        let locks = WriteModeLocks::default();
        let _stuck = locks.lock(file(0), false);
        (1..1000).for_each(|inode| drop(locks.lock(file(inode), true)));
        let held = locks.0.iter().map(|shard| lock(&shard.locks).len());
        assert_eq!(held.sum::<usize>(), 1);
    }
}
