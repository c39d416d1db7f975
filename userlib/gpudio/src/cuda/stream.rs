//! Streams, events, and the copies that run on them.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::driver::{CopyAttributes, Error, Handle, NOT_READY, NOT_SUPPORTED};
use super::{Context, Entered};
use crate::Direction;

const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;
const IN_STREAM_ORDER: i32 = 1;

/// A `CUstream` or `cudaStream_t` that someone else owns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RawStream(pub usize);

impl RawStream {
    /// The legacy default stream.
    pub const NULL: RawStream = RawStream(0);

    /// Whether it is the legacy or the per-thread default stream.
    pub(crate) fn is_default(self) -> bool {
        self.0 <= 2
    }

    pub(super) fn handle(self) -> Handle {
        self.0
    }

    /// # Safety
    ///
    /// The stream must be live.
    pub(crate) unsafe fn is_capturing(self, entered: &Entered) -> Result<bool, Error> {
        let mut status = 0;
        // SAFETY: the caller vouches for the stream; the pointer is to a local.
        unsafe { (entered.context.driver).cuStreamIsCapturing(self.0, &mut status) }?;
        Ok(status != 0)
    }

    /// Runs `function` on a thread of the driver's once the stream gets there.
    ///
    /// # Safety
    ///
    /// The stream must be live, and `argument` fit for `function`, which must not call CUDA.
    pub(crate) unsafe fn call(
        self,
        entered: &Entered,
        function: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    ) -> Result<(), Error> {
        // SAFETY: the caller vouches for all three.
        unsafe { (entered.context.driver).cuLaunchHostFunc(self.0, function, argument) }
    }

    /// Makes later work wait for an event of any context.
    ///
    /// # Safety
    ///
    /// The stream must be live.
    pub(crate) unsafe fn wait_for(self, entered: &Entered, event: &Event) -> Result<(), Error> {
        // SAFETY: the caller vouches for the stream, and the event is live.
        unsafe { (entered.context.driver).cuStreamWaitEvent(self.0, event.handle, 0) }
    }

    /// # Safety
    ///
    /// The stream must be live.
    pub(crate) unsafe fn drain(self, entered: &Entered) -> Result<(), Error> {
        // SAFETY: the caller vouches for the stream.
        unsafe { entered.context.driver.cuStreamSynchronize(self.0) }
    }
}

impl From<*mut c_void> for RawStream {
    fn from(stream: *mut c_void) -> Self {
        RawStream(stream as usize)
    }
}

/// One copy between host and device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Copy {
    pub host: u64,
    pub device: u64,
    pub len: usize,
}

/// A CUDA stream that does not wait for the default stream.
pub struct Stream {
    context: &'static Context,
    handle: Handle,
}

impl Stream {
    pub(crate) fn new(entered: &Entered, priority: i32) -> Result<Stream, Error> {
        let (context, mut handle) = (entered.context, 0);
        // SAFETY: the pointer is to a local.
        unsafe {
            (context.driver).cuStreamCreateWithPriority(&mut handle, NON_BLOCKING, priority)
        }?;
        Ok(Stream { context, handle })
    }

    /// The handle, for [`Engine::enqueue`](crate::Engine::enqueue) and other CUDA code.
    pub fn raw(&self) -> RawStream {
        RawStream(self.handle)
    }

    /// Waits for all its work.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.drain(&self.context.enter()?)
    }

    /// Queues a copy from host to device memory.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid, and left alone until the stream has run the copy.
    pub unsafe fn copy_to_device(&self, to: u64, from: *const u8, len: usize) -> Result<(), Error> {
        let copy = Copy {
            host: from as u64,
            device: to,
            len,
        };
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.copy(&self.context.enter()?, Direction::Read, &[copy]) }
    }

    /// Queues a copy from device to host memory.
    ///
    /// # Safety
    ///
    /// As for [`copy_to_device`](Self::copy_to_device).
    pub unsafe fn copy_from_device(&self, to: *mut u8, from: u64, len: usize) -> Result<(), Error> {
        let copy = Copy {
            host: to as u64,
            device: from,
            len,
        };
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.copy(&self.context.enter()?, Direction::Write, &[copy]) }
    }

    pub(crate) fn drain(&self, entered: &Entered) -> Result<(), Error> {
        // SAFETY: the stream is live.
        unsafe { self.raw().drain(entered) }
    }

    /// Spins for `spin`, then naps.
    pub(super) fn wait(&self, entered: &Entered, spin: Duration) -> Result<(), Error> {
        // SAFETY: the stream is live.
        let query = || unsafe { entered.context.driver.cuStreamQuery(self.handle) };
        poll(spin, || is_ready(query()))
    }

    /// Queues copies, to the device for a read and from it for a write, in as few calls as it can.
    ///
    /// # Safety
    ///
    /// As for [`copy_to_device`](Self::copy_to_device). Even after an error, some may be queued.
    pub(crate) unsafe fn copy(
        &self,
        entered: &Entered,
        direction: Direction,
        copies: &[Copy],
    ) -> Result<(), Error> {
        let driver = entered.context.driver;
        let (mut to, mut from) = (SmallVec::<[u64; 16]>::new(), SmallVec::<[u64; 16]>::new());
        let mut lens = SmallVec::<[usize; 16]>::new();
        for copy in copies.iter().filter(|copy| copy.len != 0) {
            let (destination, source) = match direction {
                Direction::Read => (copy.device, copy.host),
                Direction::Write => (copy.host, copy.device),
            };
            to.push(destination);
            from.push(source);
            lens.push(copy.len);
        }
        if lens.len() > 1 && entered.context.copies_in_batches.load(Relaxed) {
            let attributes = CopyAttributes {
                source_order: IN_STREAM_ORDER,
                ..Default::default()
            };
            // SAFETY: the arrays have the stated length; the caller vouches for the ranges.
            let batched = unsafe {
                let (to, from, count) = (to.as_ptr(), from.as_ptr(), lens.len());
                driver.cuMemcpyBatchAsync(
                    to,
                    from,
                    lens.as_ptr(),
                    count,
                    &attributes,
                    &0,
                    1,
                    &mut 0,
                    self.handle,
                )
            };
            match batched {
                Ok(()) => return Ok(()),
                Err(error) if error.code() == NOT_SUPPORTED => {
                    entered.context.copies_in_batches.store(false, Relaxed)
                }
                Err(_) => {}
            }
        }
        for ((to, from), len) in to.into_iter().zip(from).zip(lens) {
            // SAFETY: the caller vouches for the ranges.
            unsafe {
                match direction {
                    Direction::Read => driver.cuMemcpyHtoDAsync_v2(to, from, len, self.handle),
                    Direction::Write => driver.cuMemcpyDtoHAsync_v2(to, from, len, self.handle),
                }
            }?;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`copy_to_device`](Self::copy_to_device).
    pub(crate) unsafe fn copy_on_device(
        &self,
        entered: &Entered,
        to: u64,
        from: u64,
        len: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            (entered.context.driver).cuMemcpyDtoDAsync_v2(to, from, len as usize, self.handle)
        }
    }

    /// # Safety
    ///
    /// As for [`copy_to_device`](Self::copy_to_device).
    pub(crate) unsafe fn fill(
        &self,
        entered: &Entered,
        address: u64,
        value: u8,
        len: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller vouches for the range.
        unsafe {
            (entered.context.driver).cuMemsetD8Async(address, value, len as usize, self.handle)
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(entered) = self.context.enter() {
            // SAFETY: the stream is ours, and the driver lets its work finish.
            let _ = unsafe { entered.context.driver.cuStreamDestroy_v2(self.handle) };
        }
    }
}

/// Marks a point in a stream.
pub struct Event {
    context: &'static Context,
    handle: Handle,
}

impl Event {
    pub(crate) fn new(entered: &Entered) -> Result<Event, Error> {
        let (context, mut handle) = (entered.context, 0);
        // SAFETY: the pointer is to a local.
        unsafe { context.driver.cuEventCreate(&mut handle, DISABLE_TIMING) }?;
        Ok(Event { context, handle })
    }

    pub(crate) fn mark(&self, entered: &Entered, stream: &Stream) -> Result<(), Error> {
        // SAFETY: both are live.
        unsafe { (entered.context.driver).cuEventRecord(self.handle, stream.handle) }
    }

    /// Marks the work queued so far on a stream of the GPU's primary context.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream or a default one.
    pub unsafe fn record(&self, stream: RawStream) -> Result<(), Error> {
        let entered = self.context.enter()?;
        // SAFETY: the event is live, and the caller vouches for the stream.
        unsafe { entered.context.driver.cuEventRecord(self.handle, stream.0) }
    }

    /// Marks all the work that the context has been given so far. Needs CUDA 12.5.
    pub(crate) fn mark_context(&self, entered: &Entered) -> Result<(), Error> {
        // SAFETY: both are live.
        unsafe { (entered.context.driver).cuCtxRecordEvent(entered.context.handle, self.handle) }
    }

    /// Whether the marked work has finished.
    pub fn query(&self) -> Result<bool, Error> {
        self.is_reached(&self.context.enter()?)
    }

    /// Waits for the marked work.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.wait(&self.context.enter()?, crate::sync::SPIN)
    }

    pub(super) fn is_reached(&self, entered: &Entered) -> Result<bool, Error> {
        // SAFETY: the event is live.
        is_ready(unsafe { entered.context.driver.cuEventQuery(self.handle) })
    }

    /// Spins for `spin`, then naps.
    pub(crate) fn wait(&self, entered: &Entered, spin: Duration) -> Result<(), Error> {
        poll(spin, || self.is_reached(entered))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(entered) = self.context.enter() {
            // SAFETY: the event is ours.
            let _ = unsafe { entered.context.driver.cuEventDestroy_v2(self.handle) };
        }
    }
}

fn is_ready(answer: Result<(), Error>) -> Result<bool, Error> {
    match answer {
        Err(error) if error.code() == NOT_READY => Ok(false),
        other => other.map(|()| true),
    }
}

/// The driver's own waits would spin throughout.
fn poll(spin: Duration, is_done: impl Fn() -> Result<bool, Error>) -> Result<(), Error> {
    let start = Instant::now();
    while !is_done()? {
        crate::sync::back_off(start, spin);
    }
    Ok(())
}
