// SPDX-License-Identifier: GPL-2.0

//! Direct I/O between a file and peer memory.
//!
//! A [`InFlight`] is on the heap from [`Dio::prepare`] until it lands. `pending` counts the submitter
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
use super::pages::{PageMapRefs, Pages};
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
pub(crate) trait EndIo: Send + 'static {
    /// Runs in a task, after the file and the memory have been let go.
    fn end_io(self, report: Report);
}

/// A listener for [`Prepared::run`], which needs none.
impl EndIo for () {
    fn end_io(self, _: Report) {}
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
struct Subrequest {
    /// First, so that a pointer to it is a pointer to all.
    iocb: Opaque<bindings::gpudio_iocb>,
    segments: Range<usize>,
    len: usize,
    /// Written by the completion callback if the piece was queued, else by the submitter.
    result: Cell<i64>,
    /// The submitter writes these.
    io: Cell<*mut c_void>,
    queued: Cell<bool>,
    copied: Cell<bool>,
}

#[repr(C)]
struct InFlight<M, E> {
    /// First, so that a pointer to it is a pointer to all.
    work: Opaque<bindings::gpudio_work>,
    done: Opaque<bindings::gpudio_done>,
    pending: Atomic<usize>,
    /// Without one, the submitter waits on `done`.
    handler: Option<E>,
    segments: KVVec<bindings::gpudio_segment>,
    subreqs: KVVec<Subrequest>,
    /// Before `dio`, whose drop may wait for the locks of the driver that waits for these.
    _pagemaps: PageMapRefs,
    dio: Dio<M>,
}

/// A transfer that has all the memory that it needs, so that starting it cannot fail.
pub(crate) struct Prepared<M, E>(KBox<InFlight<M, E>>);

impl<M: AsRef<Pages> + Send + Sync + 'static> Dio<M> {
    /// `ENODEV` if the memory has no pages now.
    pub(crate) fn prepare<E: EndIo>(self) -> Result<Prepared<M, E>> {
        let pages: &Pages = (*self.memory).as_ref();
        let len = self.part.end.saturating_sub(self.part.start);
        if len == 0 || len > bindings::GPUDIO_MAX_LENGTH.into() || self.part.end > pages.len() {
            return Err(EINVAL);
        }
        // A block device builds one bio for a small request, and a bio ends with its pagemap.
        // File systems go on with another.
        let split = self.file.is_block_device();
        let mut pagemaps = PageMapRefs::default();
        let all = pages.segments(self.part.clone(), &mut pagemaps);
        let mut segments = KVVec::with_capacity(all.len(), gfp()?)?;
        let mut subreqs = KVVec::<Subrequest>::new();
        let mut last_map = 0;
        for (index, segment) in all.enumerate() {
            let segment = segment?;
            match subreqs.last_mut() {
                Some(subreq) if !split || segment.pagemap == last_map => {
                    subreq.segments.end += 1;
                    subreq.len += segment.len;
                }
                _ => subreqs.push(Subrequest::new(index, segment.len), gfp()?)?,
            }
            segments.push_within_capacity(segment.raw)?;
            last_map = segment.pagemap;
        }
        let io = InFlight {
            work: Opaque::zeroed(),
            done: Opaque::zeroed(),
            pending: Atomic::new(1),
            handler: None,
            segments,
            subreqs,
            _pagemaps: pagemaps,
            dio: self,
        };
        Ok(Prepared(KBox::new(io, gfp()?)?))
    }
}

impl<M: AsRef<Pages> + Send + Sync + 'static, E: EndIo> Prepared<M, E> {
    /// Transfers and waits. Like any direct I/O it cannot be interrupted.
    pub(crate) fn run(self) -> Report {
        let io = KBox::into_raw(self.0);
        // SAFETY: the flight stays in place until it lands, which is after `pending` reached zero:
        // here, or in a callback that then completes `done`.
        unsafe {
            bindings::gpudio_done_init((*io).done.get());
            if !InFlight::issue(io) {
                bindings::gpudio_done_wait_io((*io).done.get());
            }
            InFlight::finish(io).0
        }
    }

    /// Starts the transfer. The listener may be called before this returns.
    pub(crate) fn start(mut self, handler: E) {
        self.0.handler = Some(handler);
        let io = KBox::into_raw(self.0);
        // SAFETY: the flight stays in place until it lands, which is after `pending` reached zero:
        // here, or in a callback that then queues `work`.
        unsafe {
            bindings::gpudio_work_init((*io).work.get(), Some(InFlight::<M, E>::notify));
            if InFlight::issue(io) {
                InFlight::<M, E>::notify(io.cast());
            }
        }
    }
}

impl Subrequest {
    fn new(first_segment: usize, len: usize) -> Self {
        Self {
            iocb: Opaque::zeroed(),
            segments: first_segment..first_segment + 1,
            len,
            result: Cell::new(0),
            io: Cell::new(null_mut()),
            queued: Cell::new(false),
            copied: Cell::new(false),
        }
    }
}

impl<M, E: EndIo> InFlight<M, E> {
    /// Sends the pieces off, and gives up the submitter's count. True if that was the last.
    ///
    /// # Safety
    ///
    /// `io` must be new from `KBox::into_raw`, with `work` initialised if it has a listener and
    /// else `done`. After a false result it may be gone, if it has a listener.
    unsafe fn issue(io: *mut Self) -> bool {
        // SAFETY: our count keeps the flight from landing.
        let this = unsafe { &*io };
        let mut position = this.dio.file_offset;
        for subreq in &this.subreqs {
            let range = position..position + subreq.len as u64;
            position = range.end;
            subreq.io.set(io.cast());
            this.pending.add(1, Relaxed);
            // SAFETY: the piece is this flight's, and counted.
            let result = unsafe { this.call(subreq, range.start) };
            if result == -i64::from(bindings::GPUDIO_EIOCBQUEUED) {
                subreq.queued.set(true);
                continue;
            }
            this.pending.fetch_sub(1, Relaxed);
            subreq.result.set(result);
            // A fallback to the page cache always ends before the call returns.
            subreq
                .copied
                .set(result > 0 && this.fell_back(subreq, &range));
            if result != subreq.len as i64 || subreq.copied.get() {
                break;
            }
        }
        this.pending.fetch_sub(1, Full) == 1
    }

    /// # Safety
    ///
    /// `subreq` must be one of this flight's, unused, with `io` set and counted in `pending`.
    unsafe fn call(&self, subreq: &Subrequest, position: u64) -> i64 {
        let segments = &self.segments[subreq.segments.clone()];
        let dio = bindings::gpudio_dio {
            file: self.dio.file.as_raw(),
            position: position as i64,
            segments: segments.as_ptr(),
            count: segments.len(),
            len: subreq.len,
            complete: Some(Self::complete),
            priority: self.dio.priority.0,
            write: self.dio.direction == Direction::Write,
        };
        // SAFETY: the flight keeps the file, the kiocb, the segments and the pages under them until
        // the piece has completed.
        unsafe { bindings::gpudio_dio_start(subreq.iocb.get(), &dio) }
    }

    /// Whether a piece that ended at once shows the marks of buffered I/O.
    fn fell_back(&self, subreq: &Subrequest, range: &Range<u64>) -> bool {
        // SAFETY: the piece has ended, so nothing else uses its kiocb.
        let direct = unsafe { bindings::gpudio_dio_is_direct(subreq.iocb.get()) };
        !direct || (self.dio.direction == Direction::Write && self.dio.file.is_cached(range))
    }

    /// Runs in any context.
    ///
    /// # Safety
    ///
    /// Only the file system may call it, once, for the kiocb of a queued piece.
    unsafe extern "C" fn complete(iocb: *mut bindings::gpudio_iocb, result: i64) {
        // SAFETY: the piece's count keeps the flight until the subtraction. After that it is
        // touched only if the count was the last, and then nothing else can land it.
        unsafe {
            let subreq = iocb.cast::<Subrequest>();
            (*subreq).result.set(result);
            let io = (*subreq).io.get().cast::<Self>();
            if (*io).pending.fetch_sub(1, Full) != 1 {
                return;
            }
            if (*io).handler.is_some() {
                work::queue((*io).work.get());
            } else {
                bindings::gpudio_done_complete_all((*io).done.get());
            }
        }
    }

    /// # Safety
    ///
    /// `work` must point to a flight, on the terms of `finish`.
    unsafe extern "C" fn notify(work: *mut bindings::gpudio_work) {
        // SAFETY: the caller's promise.
        if let (report, Some(handler)) = unsafe { Self::finish(work.cast()) } {
            handler.end_io(report);
        }
    }

    /// Frees the flight, and with it the file and the memory.
    ///
    /// # Safety
    ///
    /// `pending` must be zero. Call it once, in a task.
    unsafe fn finish(io: *mut Self) -> (Report, Option<E>) {
        // SAFETY: the caller's promise.
        let mut this = unsafe { KBox::from_raw(io) };
        for subreq in this.subreqs.iter().filter(|subreq| subreq.queued.get()) {
            // SAFETY: the piece was queued and has completed, and we still hold its file.
            unsafe { bindings::gpudio_dio_end(subreq.iocb.get()) };
        }
        this.drop_stale_cache();
        (this.report(), this.handler.take())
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
        for subreq in &self.subreqs {
            let end = match usize::try_from(subreq.result.get()) {
                Err(_) => End::Failed(Error::from_errno(subreq.result.get() as c_int)),
                Ok(_) if subreq.copied.get() => End::Copied,
                Ok(moved) => {
                    bytes += moved.min(subreq.len) as u64;
                    if moved >= subreq.len {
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
