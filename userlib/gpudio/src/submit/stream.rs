//! Requests in the order of a CUDA stream.
//!
//! Two things are queued on the program's stream. A host function tells a worker that the stream
//! has arrived, and the [copy kernel](CopyKernel) then holds the stream and does the copies. From
//! that moment no CUDA call is safe, so all that needs one is done when the request is queued, and
//! is kept in its [`StreamResources`].
//!
//! The program's thread runs [`enqueue`] and [`launch`]. When the stream has arrived, a worker from
//! [`queued`](super::queued) runs [`StreamResources::take_turn`].

use std::sync::Arc;

use once_cell::race::OnceBool;

use super::locate::{Location, LookupCache};
use super::prepare::{Operation, prepare};
use super::probe::dma_alignment;
use super::queued::{QUEUED, QueuedOp, release_ended_contexts, stream_arrived};
use crate::copy::{CopyResources, PINNED, ReservedForStream, STREAM_SLOT};
use crate::cuda::{Allocation, BorrowedStream, ContextGuard, CopyKernel, Event, RawStream, Stream};
use crate::error::{Error, Result};
use crate::file::OpenFile;
use crate::logging::log;
use crate::stats::Transfer;
use crate::sys::sync::catch_panic;
use crate::types::{Direction, Reason};

/// A large request gets at least this many pairs of slots, however few CPUs there are.
const MIN_SLOT_PAIRS: usize = 4;

/// A request whose offsets and length are not known until its stream gets to it.
pub(crate) struct StreamRequest {
    pub file: Arc<OpenFile>,
    pub direction: Direction,
    /// The buffer's address.
    pub base: u64,
    pub expected_len: u64,
    /// Gives the whole request, when the stream has arrived. It wraps the caller's
    /// `StreamOp::resolve`; libcufile's reads the size and offsets from the program's pointers.
    pub resolve: Box<dyn FnOnce() -> Result<Operation> + Send>,
    /// Gets the result, before the stream goes on.
    pub done: Box<dyn FnOnce(Result<Transfer>) + Send>,
}

/// All that a stream request needs from CUDA, gathered when it is queued.
struct StreamResources {
    /// The copy kernel and the pinned slots.
    reserved: Arc<ReservedForStream>,
    /// Where the buffer lies, with its mapping for DMA.
    location: Location,
    /// The address at which the buffer or its registration ends.
    limit: u64,
}

/// Loads the copy kernel into a stream's context.
pub(crate) fn load_kernel(stream: BorrowedStream<'_>) -> Result<()> {
    CopyKernel::load(&stream.context()?.enter()?)?;
    Ok(())
}

/// Queues a request on a stream. On an error, neither of its closures is called.
pub(crate) fn enqueue(stream: BorrowedStream<'_>, request: StreamRequest) -> Result<()> {
    let context = stream.context().or_else(|error| {
        // A default stream on a thread with no context means that of the buffer's context.
        let of_buffer = Allocation::at(request.base)?.and_then(|one| one.context);
        of_buffer.filter(|_| stream.raw().is_default()).ok_or(error)
    })?;
    let guard = context.enter()?;
    if stream.is_capturing(&guard)? {
        return Err(Error::StreamCapturing);
    }
    // This comes after entering, so that memory which belongs to no context gets the stream's.
    let allocation = Allocation::at(request.base)?.filter(|one| one.context.is_some());
    let owner = allocation.and_then(|allocation| allocation.context);
    release_ended_contexts(&request.file.peer);
    let Some(owner) = owner.filter(|owner| owner.id != context.id) else {
        return launch(&guard, stream, stream.raw(), allocation, request);
    };

    // The copy kernel must run in the buffer's context. So it goes on a stream there, which waits
    // for the program's stream, and is waited for in turn.
    let before = Event::new(&guard)?;
    before.mark(&guard, stream)?;
    let in_owner = owner.enter()?;
    let (side_stream, after) = (Stream::new(&in_owner, 0)?, Event::new(&in_owner)?);
    let side = side_stream.borrow();
    side.wait_for(&in_owner, &before)?;
    launch(&in_owner, side, stream.raw(), allocation, request)?;
    let marked = after.mark(&in_owner, side);
    drop(in_owner);
    // The request is queued, so it is too late to fail. Waiting for it here keeps the order.
    if marked
        .and_then(|()| stream.wait_for(&guard, &after))
        .is_err()
    {
        let _ = side_stream.synchronize();
    }
    Ok(())
}

/// Puts the host function and the copy kernel on `stream`, for a request that the program has made
/// on the stream `named`. The stream and any GPU `allocation` belong to the entered context.
///
/// Without resources, or under Nsight Compute, it waits for the stream and runs a blocking request.
fn launch(
    guard: &ContextGuard,
    stream: BorrowedStream<'_>,
    named: RawStream,
    allocation: Option<Allocation>,
    request: StreamRequest,
) -> Result<()> {
    let reserve = || {
        let resources = StreamResources::reserve(guard, named, allocation, &request);
        resources.inspect_err(|error| log!(Warn, "a stream request has to block: {error}"))
    };
    let Some(Ok(resources)) = (!kernels_are_replayed()).then(reserve) else {
        stream.synchronize(guard)?;
        request.carry_out(super::run);
        return Ok(());
    };
    let reserved = Arc::clone(&resources.reserved);
    let serial = QUEUED.get().add(QueuedOp {
        stream: named,
        file: request.file.descriptor.id,
        writes_to: (request.direction == Direction::Write).then(|| Arc::downgrade(&request.file)),
        reserved: Arc::clone(&reserved),
        on_turn: Some(Box::new(move |got_worker| {
            resources.take_turn(request, got_worker)
        })),
    });
    let launched = stream
        .launch_host_function(guard, stream_arrived, serial)
        .and_then(|()| reserved.kernel.launch(guard, stream));
    match launched {
        Err(error) if QUEUED.get().take(serial, drop) => {
            reserved.kernel.cancel();
            Err(error.into())
        }
        // Whoever has taken the request reports its result.
        _ => Ok(()),
    }
}

/// Whether Nsight Compute is attached. It runs each kernel several times, with memory put back in
/// between, which would repeat the copy kernel without its worker.
fn kernels_are_replayed() -> bool {
    static KNOWN: OnceBool = OnceBool::new();
    KNOWN.get_or_init(|| std::env::var_os("NV_COMPUTE_PROFILER_PERFWORKS_DIR").is_some())
}

impl StreamRequest {
    /// Resolves the request, has `run` carry it out, and reports the result.
    fn carry_out(self, run: impl FnOnce(Operation) -> Result<Transfer>) {
        let result = catch_panic(|| run((self.resolve)()?));
        catch_panic(|| (self.done)(result.unwrap_or(Err(Error::Internal))));
    }
}

impl StreamResources {
    fn reserve(
        guard: &ContextGuard,
        stream: RawStream,
        allocation: Option<Allocation>,
        request: &StreamRequest,
    ) -> Result<StreamResources> {
        let (file, base) = (&request.file, request.base);
        // The request can keep one thread block and one pair of slots busy for each slot's worth.
        let width = allocation.map_or(1, |_| request.expected_len.div_ceil(STREAM_SLOT).max(1));
        let kernel = CopyKernel::reserve(guard, width as usize)?;
        let pairs = file.tuning.threads.max(MIN_SLOT_PAIRS).min(width as usize);
        let reserve_slots =
            |_| (PINNED.get()).reserve_for_stream(guard, stream, pairs, file.tuning.max_pinned);
        let slots = allocation.map(reserve_slots).transpose();
        let slots = slots.inspect_err(|_| kernel.cancel())?;
        let allocation_end = allocation.map(|allocation| allocation.end_after(base));
        let ends = allocation_end
            .into_iter()
            .chain(file.peer.registry.end_at(base));
        let locate = |allocation| locate_for_stream(guard, &allocation, request);
        Ok(StreamResources {
            reserved: Arc::new(ReservedForStream { kernel, slots }),
            location: allocation.map(locate).unwrap_or_default(),
            limit: ends.fold(u64::MAX, u64::min),
        })
    }

    /// Runs a request whose stream has arrived, or fails it, and lets the stream go on.
    fn take_turn(self, request: StreamRequest, got_worker: Result<()>) {
        // The file must outlast the kernel: dropping an engine's last file frees GPU memory.
        let _file = Arc::clone(&request.file);
        let locate = |_: &Operation, range: std::ops::Range<u64>, _: &mut LookupCache| {
            let is_within = range.end <= self.limit;
            is_within.then_some(self.location).ok_or(Error::OutOfRange)
        };
        request.carry_out(|op| {
            got_worker?;
            let task = prepare(op, 0, &mut LookupCache::default(), locate)?;
            super::run_task(task, CopyResources::Reserved(Arc::clone(&self.reserved)))
        });
        self.reserved.kernel.stop();
    }
}

/// The location of a stream request's GPU buffer. If the request may go peer to peer, this also
/// makes sure that the context has a relay buffer.
fn locate_for_stream(
    guard: &ContextGuard,
    allocation: &Allocation,
    request: &StreamRequest,
) -> Location {
    let (file, direction, context) = (&request.file, request.direction, guard.context);
    let (peer, forced) = (&file.peer, file.tuning.forced);
    let alignment = dma_alignment(file, &context.gpu, direction, forced);
    let mapping = alignment
        .and_then(|_| peer.module.get())
        .and_then(|module| {
            peer.relays.provide(module, guard);
            peer.registry.mapping_for_stream(request.base)
        });
    let needs_flush = direction == Direction::Read && context.needs_flush;
    Location {
        context: Some(context),
        allocation_start: allocation.start,
        // The buffer cannot be freed under the request, because freeing waits for the stream.
        identity: None,
        mapping: Some(mapping),
        obstacle: needs_flush.then_some(Reason::WeakOrdering),
        may_pin: false,
    }
}
