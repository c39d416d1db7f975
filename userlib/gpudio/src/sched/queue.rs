//! The pieces of a job that wait for a thread, in one queue for each route.
//!
//! A job's threads all arrive within microseconds, so they take the lock only to claim. They read a
//! queue's size without it, and may find the queue changed when they get there.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use smallvec::SmallVec;

use super::task::Task;
use crate::error::Result;
use crate::plan::Piece;
use crate::sys::sync::lock;
use crate::types::Route;

const ROUTES: usize = Route::ALL.len();

/// A piece with what cutting it needs, since its task is likely to be in another core's cache.
#[derive(Clone, Copy)]
pub(super) struct TaskPiece {
    /// The index of the task in its job.
    pub task: usize,
    /// The offset in the file at which the task starts.
    pub origin: u64,
    pub piece: Piece,
}

impl TaskPiece {
    pub(super) fn file_offset(&self) -> u64 {
        self.origin + self.piece.offset
    }

    /// Splits off the first `len` bytes, or all if there are fewer, and keeps the rest.
    pub(super) fn split_off_front(&mut self, len: u64) -> TaskPiece {
        let mut front = *self;
        front.piece.len = len.min(self.piece.len);
        self.piece.offset += front.piece.len;
        self.piece.len -= front.piece.len;
        front
    }
}

pub(super) struct Queues {
    queues: Mutex<[VecDeque<TaskPiece>; ROUTES]>,
    /// The bytes and the pieces in each queue. They change only under the lock.
    backlogs: Backlogs,
}

type Backlogs = [(AtomicU64, AtomicUsize); ROUTES];

impl Queues {
    /// Queues all pieces of the tasks. Fails if there is no memory for that.
    pub(super) fn of(tasks: &[Task]) -> Result<Queues> {
        let (mut queues, mut backlogs): ([VecDeque<_>; ROUTES], Backlogs) = Default::default();
        for (index, task) in tasks.iter().enumerate() {
            for &piece in &task.pieces {
                let queue = &mut queues[piece.route as usize];
                let room = if queue.is_empty() {
                    tasks.len() - index
                } else {
                    1
                };
                queue.try_reserve(room)?;
                queue.push_back(TaskPiece {
                    task: index,
                    origin: task.file_offset,
                    piece,
                });
                let (bytes, pieces) = &mut backlogs[piece.route as usize];
                *bytes.get_mut() += piece.len;
                *pieces.get_mut() += 1;
            }
        }
        let queues = Mutex::new(queues);
        Ok(Queues { queues, backlogs })
    }

    /// Adds a piece to the queue of its route.
    pub(super) fn push(&self, queued: TaskPiece) -> Result<()> {
        let route = queued.piece.route as usize;
        let (queue, (bytes, pieces)) = (&mut lock(&self.queues)[route], &self.backlogs[route]);
        queue.try_reserve(1)?;
        queue.push_back(queued);
        bytes.fetch_add(queued.piece.len, SeqCst);
        pieces.store(queue.len(), SeqCst);
        Ok(())
    }

    /// The bytes and the pieces that wait for a route.
    pub(super) fn backlog(&self, route: Route) -> (u64, usize) {
        let (bytes, pieces) = &self.backlogs[route as usize];
        (bytes.load(SeqCst), pieces.load(SeqCst))
    }

    /// The first route that has pieces waiting.
    pub(super) fn next_route(&self) -> Option<Route> {
        let mut routes = Route::ALL.iter().copied();
        routes.find(|&route| self.backlog(route).1 > 0)
    }

    /// Runs `decide` while no piece can come or go.
    pub(super) fn frozen<T>(&self, decide: impl FnOnce() -> T) -> T {
        let _queues = lock(&self.queues);
        decide()
    }

    /// Takes up to `count` pieces that fit in `room` bytes when each is widened to whole blocks of
    /// `block(piece)` bytes. A piece is cut only where a block ends, and not at all if it
    /// `is_pointless`, which must stay true once it is.
    pub(super) fn take(
        &self,
        route: Route,
        (mut room, count): (u64, usize),
        block: impl Fn(&TaskPiece) -> u64,
        is_pointless: impl Fn(&TaskPiece) -> bool,
    ) -> SmallVec<[TaskPiece; 32]> {
        let mut taken = SmallVec::<[TaskPiece; 32]>::new();
        if self.backlog(route).1 == 0 {
            return taken;
        }
        let queue = &mut lock(&self.queues)[route as usize];
        while let Some(next) = queue.front_mut().filter(|_| taken.len() < count) {
            let (block, mut len) = (block(next).max(1), next.piece.len);
            let skew = next.file_offset() % block;
            let fits = (room - room % block).saturating_sub(skew);
            if len > fits {
                // Only a piece that no claim could hold is cut. Others wait for the next claim.
                if !taken.is_empty() {
                    break;
                }
                if !is_pointless(next) {
                    len = fits.max(block - skew).min(len);
                }
            }
            taken.push(next.split_off_front(len));
            if next.piece.len == 0 {
                queue.pop_front();
            }
            room = room.saturating_sub((skew + len).next_multiple_of(block));
        }
        let (bytes, pieces) = &self.backlogs[route as usize];
        bytes.fetch_sub(taken.iter().map(|one| one.piece.len).sum(), SeqCst);
        pieces.store(queue.len(), SeqCst);
        taken
    }
}
