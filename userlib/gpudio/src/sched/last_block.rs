//! Keeps a growing file short of its full size until all of its other bytes are in place.
//!
//! A job's pieces are written in any order, and readers take the full size for the sign that the
//! write is complete. So the job's last block is held back while any other byte is incomplete.
//!
//! The block is *queued*, perhaps *held*, and queued again by the thread that completes the last
//! other byte. That thread may finish while the block is being cut off, so the test whether other
//! bytes remain is repeated under the lock.

use std::sync::Mutex;

use super::queue::TaskPiece;
use super::task::Task;
use crate::sys::sync::lock;
use crate::types::Direction;

/// The last block of a job that writes.
pub(super) struct LastBlock {
    /// The index of the task that reaches furthest into the file.
    task: usize,
    state: Mutex<State>,
}

struct State {
    /// The job's bytes that are queued, claimed or held.
    incomplete: u64,
    held: Option<TaskPiece>,
}

impl LastBlock {
    /// Returns `None` for reads.
    pub(super) fn of(tasks: &[Task]) -> Option<LastBlock> {
        if tasks[0].direction == Direction::Read {
            return None;
        }
        let task = (0..tasks.len()).max_by_key(|&task| tasks[task].file_end())?;
        let incomplete = tasks.iter().map(Task::len).fold(0, u64::wrapping_add);
        let held = None;
        let state = Mutex::new(State { incomplete, held });
        Some(LastBlock { task, state })
    }

    /// Cuts the last block off a piece that is about to be claimed, if the block must wait. A piece
    /// that is all that is left keeps it, since one piece is written in order.
    pub(super) fn hold_back(&self, task: &Task, taken: &mut TaskPiece) {
        let piece = taken.piece;
        let is_alone = |state: &State| state.incomplete == piece.len;
        if taken.task != self.task
            || piece.offset + piece.len != task.len()
            || is_alone(&lock(&self.state))
            || !task.file.may_be_shorter_than(task.file_end())
        {
            return;
        }
        let mut state = lock(&self.state);
        if !is_alone(&state) {
            let before = task.last_block().saturating_sub(taken.file_offset());
            *taken = state.held.insert(*taken).split_off_front(before);
        }
    }

    /// Accounts for bytes that have been written or have failed. Gives up the last block once it
    /// is all that is left.
    pub(super) fn release_after(&self, completed: u64) -> Option<TaskPiece> {
        let State { incomplete, held } = &mut *lock(&self.state);
        *incomplete = incomplete.wrapping_sub(completed);
        held.take_if(|last| last.piece.len == *incomplete)
    }
}
