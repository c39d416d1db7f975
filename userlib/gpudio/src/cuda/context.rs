//! One of the program's CUDA contexts, and what we keep in it.

use std::marker::PhantomData;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::abi::{self, Handle, pointer_attribute::SYNC_MEMOPS};
use super::copy_combiner::CopyCombiner;
use super::copy_kernel::KernelCache;
use super::copy_queue::CopyQueue;
use super::driver::{Driver, Error};
use super::health::Health;
use super::memcpy::KINDS;
use super::{BorrowedStream, Gpu, Memcpy, Stream};
use crate::sys::cpu::Node;
use crate::sys::sync::{self, lock};

pub(crate) struct Context {
    pub(super) driver: &'static Driver,
    pub(super) handle: Handle,
    /// The driver's number for the context, which it never uses again.
    pub id: u64,
    pub gpu: Gpu,
    /// The GPU's NUMA node, on a machine with several.
    pub node: Option<Node>,
    /// Whether kernels see a disk's writes only after a flush.
    pub needs_flush: bool,
    /// These two are cleared once the driver has refused, so that it is not asked for each request.
    pub(super) copies_in_batches: AtomicBool,
    pub pins_page_cache: AtomicBool,
    idle_streams: Mutex<Vec<Stream>>,
    /// One queue for each kind of copy, so that uploads and downloads use the link at once.
    pub(super) queues: [CopyQueue; KINDS],
    pub combiner: CopyCombiner,
    pub(super) kernel_cache: KernelCache,
    pub(super) health: Health,
}

impl Context {
    pub(super) fn new(driver: &'static Driver, handle: Handle, id: u64) -> Result<Context, Error> {
        let mut device = 0;
        // SAFETY: the driver validates the handle, and the pointers are to a local and a temporary.
        unsafe {
            driver.cuCtxPushCurrent_v2(handle)?;
            let found = driver.cuCtxGetDevice(&mut device);
            found.and(driver.cuCtxPopCurrent_v2(&mut 0))?;
        }
        let gpu = Gpu::get(device as usize)?;
        Ok(Context {
            driver,
            handle,
            id,
            node: gpu.pci_address().and_then(Node::of_device),
            needs_flush: gpu.needs_flush(),
            gpu,
            copies_in_batches: AtomicBool::new(true),
            pins_page_cache: AtomicBool::new(true),
            idle_streams: Mutex::default(),
            queues: Default::default(),
            combiner: CopyCombiner::default(),
            kernel_cache: KernelCache::default(),
            health: Health::default(),
        })
    }

    /// Makes the context current on this thread until the guard is dropped.
    pub(crate) fn enter(&'static self) -> Result<ContextGuard, Error> {
        let (driver, mut capture_mode) = (Driver::get()?, abi::CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the driver validates the handle, and the pointer is to a local.
        unsafe {
            driver.cuCtxPushCurrent_v2(self.handle)?;
            // In any other mode, our waits would break a graph capture on another stream.
            let _ = driver.cuThreadExchangeStreamCaptureMode(&mut capture_mode);
        }
        Ok(ContextGuard {
            context: self,
            capture_mode,
            _thread_bound: PhantomData,
        })
    }
}

/// Proof that a context is current on this thread.
pub(crate) struct ContextGuard {
    pub context: &'static Context,
    /// The thread's own capture mode, which is put back with its context.
    capture_mode: i32,
    _thread_bound: PhantomData<*const ()>,
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        let driver = self.driver();
        // SAFETY: the pointers are to a field and a temporary. Both calls fail only if CUDA is gone.
        unsafe {
            let _ = driver.cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
            let _ = driver.cuCtxPopCurrent_v2(&mut 0);
        }
    }
}

impl ContextGuard {
    pub(super) fn driver(&self) -> &'static Driver {
        self.context.driver
    }

    /// Lends one of our idle streams to `work`, which must leave it idle.
    pub(super) fn with_stream(
        &self,
        work: impl FnOnce(&Stream) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let idle = lock(&self.context.idle_streams).pop();
        let stream = idle.map_or_else(|| Stream::urgent(self), Ok)?;
        let result = work(&stream);
        lock(&self.context.idle_streams).push(stream);
        result
    }

    /// Runs copies on a stream of their own, and waits: it spins for `spin`, and then naps.
    pub(crate) fn copy_and_wait(&self, copies: &[Memcpy<'_>], spin: Duration) -> Result<(), Error> {
        self.with_stream(|stream| {
            // SAFETY: whether or not this fails, the stream is idle again before we return.
            unsafe { stream.enqueue(self, copies) }
                .and_then(|()| stream.wait(self, spin))
                .inspect_err(|_| drop(stream.borrow().synchronize(self)))
        })
    }

    /// Makes CUDA's synchronous calls on an allocation finish before they return.
    pub(crate) fn set_sync_memops(&self, address: u64) -> Result<(), Error> {
        let (driver, on) = (self.driver(), std::ptr::from_ref(&1u32).cast());
        // SAFETY: the attribute's value is a `u32`, and the driver validates the address.
        unsafe { driver.cuPointerSetAttribute(on, SYNC_MEMOPS, address) }
    }

    /// Whether the default stream, where those synchronous calls run, drains within `limit`.
    pub(crate) fn default_stream_drains(&self, limit: Duration) -> bool {
        let stream = BorrowedStream::DEFAULT;
        // The first call fails while a blocking stream is captured, which the second would cancel.
        let is_idle = || stream.is_capturing(self) == Ok(false) && stream.is_idle(self) == Ok(true);
        sync::poll(Duration::ZERO, limit, || is_idle().then_some(())).is_some()
    }

    /// Exports whole host pages of device memory as a dma-buf.
    pub(crate) fn export(&self, address: u64, len: u64) -> Result<OwnedFd, Error> {
        let (driver, kind, mut fd) = (self.driver(), abi::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, -1);
        // SAFETY: a handle of this kind is a new descriptor, and the driver validates the range.
        unsafe {
            driver.cuMemGetHandleForAddressRange(&mut fd, address, len as usize, kind, 0)?;
            Ok(OwnedFd::from_raw_fd(fd))
        }
    }

    /// Makes what a disk has written visible to kernels and copies, on a GPU that needs that.
    pub(crate) fn flush_peer_writes(&self) -> Result<(), Error> {
        if !self.context.needs_flush {
            return Ok(());
        }
        let scope = abi::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
        // SAFETY: the call takes no pointer.
        unsafe { self.driver().cuFlushGPUDirectRDMAWrites(0, scope) }
    }
}
