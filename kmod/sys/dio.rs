// SPDX-License-Identifier: GPL-2.0

//! Direct I/O between a file and peer memory.
//!
//! The iterator is a kvec, never a bvec: only bios built from extracted pages get `REQ_NOMERGE`,
//! and a request that mixes host and peer pages loses data.
//!
//! A [`Flight`] is on the heap from [`Dio::prepare`] until it lands. `pending` counts the submitter
//! and each piece at the disk. Whoever takes it to zero lands the flight or, since that may be an
//! interrupt handler, hands it to the waiting task or the work queue.

use core::cell::Cell;
use core::ops::Range;
use core::ptr::null_mut;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full, Relaxed};
use kernel::sync::Arc;
use kernel::types::Opaque;

use super::block::Priority;
use super::fault::gfp;
use super::file::File;
use super::pages::Pages;
use super::{bindings, work};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// How a transfer ended.
pub(crate) struct Report {
    /// Moved by DMA, from the start.
    pub(crate) bytes: u64,
    pub(crate) end: End,
}

pub(crate) enum End {
    Complete,
    Short,
    /// The file system fell back to the page cache, so the CPU may have moved what follows.
    Copied,
    Failed(Error),
}

/// Who waits for a transfer that was started with [`Prepared::start`].
pub(crate) trait Listener: Send + 'static {
    /// Runs in a task, after the file and the memory have been let go.
    fn landed(self, report: Report);
}

/// A listener for [`Prepared::run`], which needs none.
impl Listener for () {
    fn landed(self, _: Report) {}
}

/// What to transfer.
pub(crate) struct Dio<M> {
    pub(crate) file: File,
    pub(crate) file_offset: u64,
    pub(crate) memory: Arc<M>,
    pub(crate) part: Range<u64>,
    pub(crate) direction: Direction,
    pub(crate) priority: Priority,
}

/// One call into the file system.
#[repr(C)]
struct Piece {
    /// First, so that a pointer to it is a pointer to all.
    iocb: Opaque<bindings::kiocb>,
    segments: Range<usize>,
    len: usize,
    /// Written by the completion callback if the piece was queued, else by the submitter.
    result: Cell<isize>,
    /// The submitter writes these.
    flight: Cell<*mut c_void>,
    queued: Cell<bool>,
    copied: Cell<bool>,
}

#[repr(C)]
struct Flight<M, L> {
    /// First, so that a pointer to it is a pointer to all.
    work: Opaque<bindings::work_struct>,
    done: Opaque<bindings::completion>,
    pending: Atomic<usize>,
    /// Without one, the submitter waits on `done`.
    listener: Option<L>,
    segments: KVVec<bindings::kvec>,
    pieces: KVVec<Piece>,
    dio: Dio<M>,
}

/// A transfer that has all the memory that it needs, so that starting it cannot fail.
pub(crate) struct Prepared<M, L>(KBox<Flight<M, L>>);

impl<M: AsRef<Pages> + Send + Sync + 'static> Dio<M> {
    pub(crate) fn prepare<L: Listener>(self) -> Result<Prepared<M, L>> {
        let pages: &Pages = (*self.memory).as_ref();
        if self.part.is_empty() || self.part.end > pages.len() {
            return Err(EINVAL);
        }
        // A block device builds one bio for a small request, and a bio ends with its pagemap.
        // File systems go on with another.
        let split = self.file.is_block_device();
        let all = pages.segments(self.part.clone());
        let mut segments = KVVec::with_capacity(all.len(), gfp()?)?;
        let mut pieces = KVVec::<Piece>::new();
        let mut last_map = 0;
        for (index, (segment, map)) in all.enumerate() {
            match pieces.last_mut() {
                Some(piece) if !split || map == last_map => {
                    piece.segments.end += 1;
                    piece.len += segment.iov_len;
                }
                _ => pieces.push(Piece::new(index, segment.iov_len), gfp()?)?,
            }
            segments.push_within_capacity(segment)?;
            last_map = map;
        }
        let flight = Flight {
            work: Opaque::zeroed(),
            done: Opaque::zeroed(),
            pending: Atomic::new(1),
            listener: None,
            segments,
            pieces,
            dio: self,
        };
        Ok(Prepared(KBox::new(flight, gfp()?)?))
    }
}

impl<M: AsRef<Pages> + Send + Sync + 'static, L: Listener> Prepared<M, L> {
    /// Transfers and waits. Like any direct I/O it cannot be interrupted.
    pub(crate) fn run(self) -> Report {
        let flight = KBox::into_raw(self.0);
        // SAFETY: the flight stays in place until it lands, which is after `pending` reached zero:
        // here, or in a callback that then completes `done`.
        unsafe {
            bindings::gpudio_completion_init((*flight).done.get());
            if !Flight::issue(flight) {
                bindings::wait_for_completion_io((*flight).done.get());
            }
            Flight::land(flight).0
        }
    }

    /// Starts the transfer. The listener may be called before this returns.
    pub(crate) fn start(mut self, listener: L) {
        self.0.listener = Some(listener);
        let flight = KBox::into_raw(self.0);
        // SAFETY: the flight stays in place until it lands, which is after `pending` reached zero:
        // here, or in a callback that then queues `work`.
        unsafe {
            bindings::gpudio_work_init((*flight).work.get(), Some(Flight::<M, L>::notify));
            if Flight::issue(flight) {
                Flight::<M, L>::notify(flight.cast());
            }
        }
    }
}

impl Piece {
    fn new(first_segment: usize, len: usize) -> Self {
        Self {
            iocb: Opaque::zeroed(),
            segments: first_segment..first_segment + 1,
            len,
            result: Cell::new(0),
            flight: Cell::new(null_mut()),
            queued: Cell::new(false),
            copied: Cell::new(false),
        }
    }
}

impl<M, L: Listener> Flight<M, L> {
    /// Sends the pieces off, and gives up the submitter's count. True if that was the last.
    ///
    /// # Safety
    ///
    /// `flight` must be new from `KBox::into_raw`, with `work` initialised if it has a listener and
    /// else `done`. After a false result it may be gone, if it has a listener.
    unsafe fn issue(flight: *mut Self) -> bool {
        // SAFETY: our count keeps the flight from landing.
        let this = unsafe { &*flight };
        let mut position = this.dio.file_offset;
        for piece in &this.pieces {
            let range = position..position + piece.len as u64;
            position = range.end;
            piece.flight.set(flight.cast());
            this.pending.add(1, Relaxed);
            // SAFETY: the piece is this flight's, and counted.
            let result = unsafe { this.call(piece, range.start) };
            if result == -(bindings::EIOCBQUEUED as isize) {
                piece.queued.set(true);
                continue;
            }
            this.pending.fetch_sub(1, Relaxed);
            piece.result.set(result);
            // A fallback to the page cache always ends before the call returns.
            piece
                .copied
                .set(result > 0 && this.fell_back(piece, &range));
            if result != piece.len as isize || piece.copied.get() {
                break;
            }
        }
        this.pending.fetch_sub(1, Full) == 1
    }

    /// # Safety
    ///
    /// `piece` must be one of this flight's, unused, with `flight` set and counted in `pending`.
    unsafe fn call(&self, piece: &Piece, position: u64) -> isize {
        let (file, iocb) = (self.dio.file.as_raw(), piece.iocb.get());
        let segments = &self.segments[piece.segments.clone()];
        let mut iter = bindings::iov_iter::default();
        let way = match self.dio.direction {
            Direction::Read => bindings::READ,
            Direction::Write => bindings::WRITE,
        };
        // SAFETY: the flight keeps the file, the kiocb, the segments and the pages under them until
        // the piece has completed. The iterator is needed only during the call.
        unsafe {
            bindings::gpudio_kiocb_init(iocb, file);
            (*iocb).ki_pos = position as i64;
            (*iocb).ki_flags |= bindings::GPUDIO_IOCB_DIRECT as c_int;
            // The caller saw no O_APPEND; a racing `fcntl` counts as coming afterwards.
            (*iocb).ki_flags &= !(bindings::GPUDIO_IOCB_APPEND as c_int);
            (*iocb).ki_ioprio = self.dio.priority.0;
            (*iocb).ki_complete = Some(Self::complete);
            bindings::iov_iter_kvec(&mut iter, way, segments.as_ptr(), segments.len(), piece.len);
            if self.dio.direction == Direction::Read {
                return bindings::vfs_iocb_iter_read(file, iocb, &mut iter);
            }
            let result = bindings::vfs_iocb_iter_write(file, iocb, &mut iter);
            // A queued write holds off the freezing of the file system that its inode is on. For a
            // device node that protects nothing, and the next piece could deadlock with a freezer.
            if result == -(bindings::EIOCBQUEUED as isize) && self.dio.file.is_block_device() {
                bindings::gpudio_kiocb_end_write(iocb);
            }
            result
        }
    }

    /// Whether a piece that ended at once shows the marks of buffered I/O.
    fn fell_back(&self, piece: &Piece, range: &Range<u64>) -> bool {
        // SAFETY: the piece has ended, so nothing else uses its kiocb.
        let flags = unsafe { (*piece.iocb.get()).ki_flags };
        flags & bindings::GPUDIO_IOCB_DIRECT as c_int == 0
            || (self.dio.direction == Direction::Write && self.dio.file.is_cached(range))
    }

    /// Runs in any context.
    ///
    /// # Safety
    ///
    /// Only the file system may call it, once, for the kiocb of a queued piece.
    unsafe extern "C" fn complete(iocb: *mut bindings::kiocb, result: c_long) {
        // SAFETY: the piece's count keeps the flight until the subtraction. After that it is
        // touched only if the count was the last, and then nothing else can land it.
        unsafe {
            let piece = iocb.cast::<Piece>();
            (*piece).result.set(result);
            let flight = (*piece).flight.get().cast::<Self>();
            if (*flight).pending.fetch_sub(1, Full) != 1 {
                return;
            }
            if (*flight).listener.is_some() {
                bindings::gpudio_work_queue(work::as_raw(), (*flight).work.get());
            } else {
                bindings::complete((*flight).done.get());
            }
        }
    }

    /// # Safety
    ///
    /// `work` must point to a flight, on the terms of `land`.
    unsafe extern "C" fn notify(work: *mut bindings::work_struct) {
        // SAFETY: the caller's promise.
        if let (report, Some(listener)) = unsafe { Self::land(work.cast()) } {
            listener.landed(report);
        }
    }

    /// Frees the flight, and with it the file and the memory.
    ///
    /// # Safety
    ///
    /// `pending` must be zero. Call it once, in a task.
    unsafe fn land(flight: *mut Self) -> (Report, Option<L>) {
        // SAFETY: the caller's promise.
        let mut this = unsafe { KBox::from_raw(flight) };
        let file = &this.dio.file;
        for piece in this.pieces.iter().filter(|piece| piece.queued.get()) {
            // SAFETY: we hold the file, and a queued write to a regular file still owes its end.
            unsafe {
                if this.dio.direction == Direction::Read {
                    bindings::gpudio_fsnotify_access(file.as_raw());
                    continue;
                }
                if !file.is_block_device() {
                    bindings::gpudio_kiocb_end_write(piece.iocb.get());
                }
                bindings::gpudio_fsnotify_modify(file.as_raw());
            }
        }
        this.drop_stale_cache();
        (this.report(), this.listener.take())
    }

    /// Read-ahead may have cached the old data while a write was at the disk. File systems drop it
    /// themselves, but a block device does so only after a synchronous call.
    fn drop_stale_cache(&self) {
        let Dio {
            file,
            file_offset,
            part,
            direction,
            ..
        } = &self.dio;
        let range = *file_offset..file_offset + (part.end - part.start);
        if *direction == Direction::Write && file.is_block_device() && file.is_cached(&range) {
            file.drop_cache(&range);
        }
    }

    fn report(&self) -> Report {
        let mut bytes = 0;
        for piece in &self.pieces {
            let end = match usize::try_from(piece.result.get()) {
                Err(_) => End::Failed(Error::from_errno(piece.result.get() as c_int)),
                Ok(_) if piece.copied.get() => End::Copied,
                Ok(moved) => {
                    bytes += moved.min(piece.len) as u64;
                    if moved >= piece.len {
                        continue;
                    }
                    End::Short
                }
            };
            return Report { bytes, end };
        }
        Report {
            bytes,
            end: End::Complete,
        }
    }
}
