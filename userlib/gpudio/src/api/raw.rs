//! The API's one door for `unsafe`: every call by which a caller lends memory, a descriptor or a
//! stream. Each turns the caller's promise into a type, so that the layers below are safe code.

use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use super::ranges::{check_fit, join_placements};
use super::{Engine, Extent, File, FileRead, Placement, Registered, Request, StreamOp, Strided};
use crate::cuda::{BorrowedStream, DeviceBuffer, PinnedBuffer, RawStream};
use crate::error::{Error, Result};
use crate::file::Callbacks;
use crate::stats::Transfer;
use crate::submit::stream::{self, StreamRequest};
use crate::submit::{self, Operation, batch};
use crate::sys::callback::{Callback, CallbackFn};
use crate::types::{CallerMemory, Direction, Segment, Segments};

impl Request {
    /// A request for `len` bytes at `base + buffer_offset`.
    ///
    /// If `base` is the start of a registration, the range must stay within it.
    ///
    /// # Safety
    ///
    /// From when the request is run or submitted until it has its result, the range must be valid
    /// memory that nothing else writes, nor reads if this is a read.
    pub unsafe fn new(
        file: &File,
        direction: Direction,
        file_offset: u64,
        base: u64,
        buffer_offset: u64,
        len: u64,
    ) -> Request {
        Request(Operation {
            file: Arc::clone(&file.0),
            direction,
            file_offset,
            // SAFETY: the caller vouches for the range.
            memory: unsafe { CallerMemory::new(base, buffer_offset, len) },
            forced: None,
            cancel: None,
            segments: None,
        })
    }

    /// One read of many ranges, each into its own part of the buffer at `base`.
    ///
    /// It costs far less than a request for each. It fails if any range does, and
    /// [`Transfer::count_of`] gives each range's count. Where parts of the buffer overlap, the
    /// bytes are those of either range.
    ///
    /// # Safety
    ///
    /// Each range's part of the buffer must be as [`new`](Self::new) demands.
    pub unsafe fn gather(file: &File, base: u64, ranges: &[Placement]) -> Result<Request> {
        let segments = join_placements(ranges)?.map(|one| Segment {
            file_offset: one.file_offset,
            // SAFETY: the caller vouches for the ranges that this one was joined from.
            memory: unsafe { CallerMemory::new(base, one.buffer.start, one.len()) },
        });
        let segments = Segments::list(segments, ranges.len())?;
        Ok(Request::of_segments(file, base, segments))
    }

    /// A [gather](Self::gather) of equal ranges, which fill the buffer from `base + buffer_offset`.
    ///
    /// # Safety
    ///
    /// The [`Strided::len`] bytes there must be as [`new`](Self::new) demands.
    pub unsafe fn strided(
        file: &File,
        base: u64,
        buffer_offset: u64,
        ranges: &Strided,
    ) -> Result<Request> {
        let len = ranges.len().ok_or(Error::InvalidSize)?;
        let first = Segment {
            file_offset: ranges.file_offset,
            // SAFETY: the caller vouches for the range.
            memory: unsafe { CallerMemory::new(base, buffer_offset, len) },
        };
        first.memory.range().ok_or(Error::OutOfRange)?;
        let segments = (len > 0).then(|| ranges.segments(first));
        Ok(Request::of_segments(file, base, segments))
    }

    fn of_segments(file: &File, base: u64, segments: Option<Segments>) -> Request {
        // SAFETY: the range is empty.
        let mut request = unsafe { Request::new(file, Direction::Read, 0, base, 0, 0) };
        request.0.segments = segments.map(Arc::new);
        request
    }
}

/// # Safety
///
/// The range's part of the buffer at `base` must be as [`Request::new`] demands.
unsafe fn read_of(file: &File, base: u64, range: &Placement) -> Request {
    let (offset, start) = (range.file_offset, range.buffer.start);
    // SAFETY: the caller vouches for the range.
    unsafe { Request::new(file, Direction::Read, offset, base, start, range.len()) }
}

impl Engine {
    /// Uses a descriptor that the caller keeps. Its offset, flags and locks stay as they are.
    ///
    /// # Safety
    ///
    /// `fd` must stay open, with the same flags, while the file is used.
    pub unsafe fn borrow_fd(&self, fd: RawFd) -> Result<File> {
        if fd < 0 {
            return Err(Error::errno(libc::EBADF));
        }
        // SAFETY: the caller keeps the descriptor open.
        self.file_for(unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Uses a file of a user-space file system, for libcufile. The file has no descriptor or size.
    ///
    /// # Safety
    ///
    /// While the file is used, any threads may call the functions with `handle`, host memory and no
    /// RDMA description. They touch only the bytes that they are given, and do not unwind.
    #[doc(hidden)]
    pub unsafe fn borrow_callbacks(
        &self,
        handle: usize,
        read: Option<CallbackFn>,
        write: Option<CallbackFn>,
    ) -> File {
        // SAFETY: the caller vouches for the functions.
        let lend = |function| unsafe { Callback::new(function, handle) };
        let (read, write) = (read.map(lend), write.map(lend));
        self.file_for_callbacks(Callbacks { read, write })
    }

    /// Reads whole files into one buffer, in order, each at the next multiple of `align` bytes.
    /// Returns each file's place in the buffer, or its own error.
    ///
    /// It fails before any read if the files do not fit. [`file_sizes`](Self::file_sizes) tells
    /// what they need.
    pub fn read_files(
        &self,
        buffer: &mut (impl Buffer + ?Sized),
        paths: &[impl AsRef<Path>],
        align: NonZeroU64,
    ) -> Result<Vec<Result<Range<u64>>>> {
        let (base, len) = buffer.range_mut();
        // SAFETY: the reads lie in the buffer, which stays borrowed until all have ended.
        let request = move |file: &File, range: &Placement| unsafe { read_of(file, base, range) };
        self.read_whole_files(paths, (len, align), request)
    }

    /// Starts reads of files that are not open yet, and returns. `done` is as for
    /// [`submit`](Self::submit). A read that would be short is an error.
    ///
    /// # Safety
    ///
    /// Each read's part of the buffer at `base` must be as [`Request::new`] demands.
    pub unsafe fn submit_files(
        &self,
        base: u64,
        reads: Vec<FileRead>,
        done: impl Fn(usize, Result<Transfer>) + Send + Sync + 'static,
    ) {
        // SAFETY: the caller vouches for the ranges.
        let request = move |file: &File, range: &Placement| unsafe { read_of(file, base, range) };
        self.start_files(reads, request, done);
    }

    /// Loads the kernel that stream requests need into the stream's context.
    ///
    /// Like any kernel's first launch, this waits for the context's running work. Without this
    /// call, the context's first [`enqueue`](Self::enqueue) does so.
    ///
    /// # Safety
    ///
    /// `stream` must be live, or a default stream.
    pub unsafe fn prepare_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        stream::load_kernel(unsafe { BorrowedStream::new(stream) })
    }

    /// Queues a request on a CUDA stream, and returns. It starts once the stream's earlier work has
    /// finished, and later work waits for it. On an error, neither closure is called.
    ///
    /// Where the kernel cannot be used, as without pinned memory, the call waits for the stream and
    /// for the request.
    ///
    /// # Safety
    ///
    /// `stream` must be live, or a default stream. The buffer must be allocated by now, and from the
    /// call of `resolve` until that of `done` its range must be as [`Request::new`] demands.
    pub unsafe fn enqueue<Resolve, Done>(
        &self,
        stream: RawStream,
        op: StreamOp<Resolve, Done>,
    ) -> Result<()>
    where
        Resolve: FnOnce() -> Result<Extent> + Send + 'static,
        Done: FnOnce(Result<Transfer>) + Send + 'static,
    {
        let (file, direction, base) = (op.file.clone(), op.direction, op.base);
        let resolve = move || {
            let extent = (op.resolve)()?;
            let (at, from, len) = (extent.file_offset, extent.buffer_offset, extent.len);
            // SAFETY: the caller vouches for the range from now until `done` is called.
            Ok(unsafe { Request::new(&file, direction, at, base, from, len) }.0)
        };
        let request = StreamRequest {
            file: op.file.0,
            direction,
            base,
            expected_len: op.expected_len,
            expected_offset: op.expected_offset,
            resolve: Box::new(resolve),
            done: Box::new(op.done),
        };
        // SAFETY: the caller vouches for the stream, which is not used after this call.
        stream::enqueue(unsafe { BorrowedStream::new(stream) }, request)
    }
}

/// Memory on the host or on a GPU that a request can use.
///
/// # Safety
///
/// The range must be valid, for any bytes, while the buffer is borrowed, and an exclusive borrow
/// must give exclusive access to it.
pub unsafe trait Buffer {
    /// The buffer's address and length, for a request that only reads the memory.
    fn range(&self) -> (u64, u64);

    /// The buffer's address and length, for a request that fills it.
    fn range_mut(&mut self) -> (u64, u64) {
        self.range()
    }
}

macro_rules! host_buffers {
    ($($type:ty),*) => {$(
        // SAFETY: the type is a slice of bytes.
        unsafe impl Buffer for $type {
            fn range(&self) -> (u64, u64) {
                (self.as_ptr() as u64, self.len() as u64)
            }

            fn range_mut(&mut self) -> (u64, u64) {
                (self.as_mut_ptr() as u64, self.len() as u64)
            }
        }
    )*};
}

host_buffers!([u8], Vec<u8>, PinnedBuffer);

// SAFETY: a device buffer owns its memory.
unsafe impl Buffer for DeviceBuffer {
    fn range(&self) -> (u64, u64) {
        (self.address(), self.len() as u64)
    }
}

// SAFETY: it owns a buffer, and passes both calls on to that.
unsafe impl<B: Buffer> Buffer for Registered<B> {
    fn range(&self) -> (u64, u64) {
        self.buffer.range()
    }

    fn range_mut(&mut self) -> (u64, u64) {
        self.buffer.range_mut()
    }
}

/// The address and length of a [`Buffer`] that stays borrowed until the call returns.
type Borrowed = (u64, u64);

impl File {
    /// Fills a buffer from `offset`. The read is short only at the end of the file.
    pub fn read_at(&self, buffer: &mut (impl Buffer + ?Sized), offset: u64) -> Result<Transfer> {
        self.run_whole(Direction::Read, buffer.range_mut(), offset)
    }

    /// Writes all of a buffer at `offset`.
    pub fn write_at(&self, buffer: &(impl Buffer + ?Sized), offset: u64) -> Result<Transfer> {
        self.run_whole(Direction::Write, buffer.range(), offset)
    }

    /// Fills ranges of a buffer side by side. Each has its own result. Where ranges overlap, the
    /// bytes are those of either.
    pub fn read_ranges(
        &self,
        buffer: &mut (impl Buffer + ?Sized),
        ranges: &[Placement],
    ) -> Result<Vec<Result<Transfer>>> {
        self.run_ranges(Direction::Read, buffer.range_mut(), ranges)
    }

    /// Fills ranges of a buffer by one request, as [`Request::gather`] describes.
    pub fn gather(
        &self,
        buffer: &mut (impl Buffer + ?Sized),
        ranges: &[Placement],
    ) -> Result<Transfer> {
        let (address, len) = buffer.range_mut();
        check_fit(ranges, len)?;
        // SAFETY: the ranges lie in the buffer, which stays borrowed until we return.
        submit::run(unsafe { Request::gather(self, address, ranges) }?.0)
    }

    /// Fills the start of a buffer with equal ranges, such as some columns of a matrix.
    pub fn read_strided(
        &self,
        buffer: &mut (impl Buffer + ?Sized),
        ranges: &Strided,
    ) -> Result<Transfer> {
        let (address, len) = buffer.range_mut();
        if ranges.len().is_some_and(|needed| needed > len) {
            return Err(Error::OutOfRange);
        }
        // SAFETY: the ranges fit in the buffer, which stays borrowed until we return.
        submit::run(unsafe { Request::strided(self, address, 0, ranges) }?.0)
    }

    /// Writes ranges of a buffer side by side. Each has its own result.
    pub fn write_ranges(
        &self,
        buffer: &(impl Buffer + ?Sized),
        ranges: &[Placement],
    ) -> Result<Vec<Result<Transfer>>> {
        self.run_ranges(Direction::Write, buffer.range(), ranges)
    }

    fn run_whole(&self, direction: Direction, buffer: Borrowed, offset: u64) -> Result<Transfer> {
        // SAFETY: the borrow covers the range until the request has its result.
        submit::run(unsafe { Request::new(self, direction, offset, buffer.0, 0, buffer.1) }.0)
    }

    fn run_ranges(
        &self,
        direction: Direction,
        (address, len): Borrowed,
        ranges: &[Placement],
    ) -> Result<Vec<Result<Transfer>>> {
        check_fit(ranges, len)?;
        let ops = ranges.iter().map(|one| {
            let (start, len) = (one.buffer.start, one.len());
            // SAFETY: the range lies in the buffer, which stays borrowed until we return.
            unsafe { Request::new(self, direction, one.file_offset, address, start, len) }.0
        });
        let mut results = Vec::new();
        batch::run_all(ops, &mut results);
        Ok(results)
    }
}
