//! Requests in the order of a CUDA stream.
//!
//! Two things are queued on the caller's stream: a host function, which tells a worker that the
//! stream has arrived, and the courier kernel, which holds the stream and does the copies. From
//! then on no CUDA call is safe (see `cuda::courier`), so all that needs one is done beforehand.

use std::ffi::c_void;

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::cuda::{Allocation, Context, Courier, Entered, Event, RawStream, Stream};
use crate::exec::{Demand, STREAM_SLOT};
use crate::peer::Window;
use crate::process::Process;
use crate::stats::Transfer;
use crate::sync::{Mailbox, lock, shielded};
use crate::{Direction, Engine, Error, File, Reason, Request, Result};

/// The part of a stream request that may be decided as late as its turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// Where in the file.
    pub file_offset: u64,
    /// Where in the buffer.
    pub buffer_offset: u64,
    /// How many bytes.
    pub len: u64,
}

/// A request for [`Engine::enqueue`]. Neither closure may call CUDA.
pub struct StreamOp<Resolve, Done> {
    /// The file.
    pub file: File,
    /// Whether the file is read or written.
    pub direction: Direction,
    /// The buffer's address.
    pub base: u64,
    /// The likely length, by which resources are set aside. Another works too, perhaps slower.
    pub expected_len: u64,
    /// Called when the stream gets to the request.
    pub resolve: Resolve,
    /// Called with the result, before the stream goes on.
    pub done: Done,
}

/// What a stream request learnt from CUDA when it was queued.
pub(crate) struct Booking {
    pub allocation: Option<Allocation>,
    /// Where the buffer or its registration ends.
    pub limit: u64,
    pub window: Result<Weak<Window>, Reason>,
    pub courier: Courier,
    pub pinned: Option<Demand>,
}

impl std::fmt::Debug for Booking {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Booking")
    }
}

/// A queued request. The first to take it out runs it, or is the one to know that it never will.
type Turn = Mutex<Option<Box<dyn FnOnce(Result<()>) + Send>>>;

fn take_turn(turn: &Turn, may_run: Result<()>) {
    let request = lock(turn).take();
    if let Some(request) = request {
        request(may_run);
    }
}

extern "C" fn stream_arrived(turn: *mut c_void) {
    shielded(|| {
        // SAFETY: `queue` leaked this reference for one call of this function.
        let turn = unsafe { Arc::from_raw(turn.cast::<Turn>()) };
        // The driver runs host functions one at a time, so this one must not wait for storage.
        let for_worker = Arc::clone(&turn);
        let work = Box::new(move || take_turn(&for_worker, Ok(())));
        if Process::get()
            .stream_turns
            .run(work, Duration::ZERO)
            .is_err()
        {
            take_turn(&turn, Err(Error::errno(libc::EAGAIN)));
        }
    });
}

impl<Resolve, Done> StreamOp<Resolve, Done>
where
    Resolve: FnOnce() -> Result<Extent>,
    Done: FnOnce(Result<Transfer>),
{
    /// # Safety
    ///
    /// As for [`Engine::enqueue`], whose stream has arrived.
    unsafe fn run(self, may_run: Result<()>, booking: Option<&Arc<Booking>>) {
        let (file, resolve) = (&self.file, self.resolve);
        let run = || {
            let Extent {
                file_offset,
                buffer_offset,
                len,
            } = may_run.and_then(|()| resolve())?;
            // SAFETY: the caller vouches for the range.
            let mut request = unsafe {
                Request::new(
                    file,
                    self.direction,
                    file_offset,
                    self.base,
                    buffer_offset,
                    len,
                )
            };
            request.booking = booking.cloned();
            file.0.engine.run(request)
        };
        let result = shielded(run).unwrap_or(Err(Error::Internal));
        shielded(|| (self.done)(result));
        // Before the file goes: if it holds the engine's last reference, that frees GPU memory.
        booking.iter().for_each(|booking| booking.courier.dismiss());
    }
}

impl Engine {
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
        let context = unsafe { Process::get().contexts.of_stream(stream) }?;
        context.enter()?.load_courier()?;
        Ok(())
    }

    /// Queues a request on a CUDA stream, and returns. It starts once the stream's earlier work has
    /// finished, and later work waits for it. On an error, neither closure is called.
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
        // SAFETY: the caller vouches for the stream.
        let context = unsafe { Process::get().contexts.of_stream(stream) }.or_else(|error| {
            // A default stream on a thread with no context means the buffer's.
            let buffer = Allocation::at(op.base)?.and_then(|allocation| allocation.context);
            buffer.filter(|_| stream.is_default()).ok_or(error)
        })?;
        let entered = context.enter()?;
        // SAFETY: as above.
        if unsafe { stream.is_capturing(&entered) }? {
            return Err(Error::StreamCapturing);
        }
        let allocation = Allocation::at(op.base)?;
        let owner = allocation.and_then(|one| one.context).unwrap_or(context);
        // SAFETY: the caller vouches for the stream and the buffer; the rest is ours.
        unsafe {
            if owner.id == context.id {
                return self.queue(&entered, stream, allocation, op);
            }
            // The courier must run where the buffer is, so the stream makes a detour there.
            let before = Event::new(&entered)?;
            before.record(stream)?;
            let inside = owner.enter()?;
            let (detour, after) = (Stream::new(&inside, 0)?, Event::new(&inside)?);
            detour.raw().wait_for(&inside, &before)?;
            self.queue(&inside, detour.raw(), allocation, op)?;
            let marked = after.mark(&inside, &detour);
            drop(inside);
            // The request is queued, so it is too late to fail. Waiting here keeps the order.
            if marked
                .and_then(|()| stream.wait_for(&entered, &after))
                .is_err()
            {
                let _ = detour.synchronize();
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`enqueue`](Self::enqueue). The stream and any GPU memory belong to `entered`.
    unsafe fn queue<Resolve, Done>(
        &self,
        entered: &Entered,
        stream: RawStream,
        allocation: Option<Allocation>,
        op: StreamOp<Resolve, Done>,
    ) -> Result<()>
    where
        Resolve: FnOnce() -> Result<Extent> + Send + 'static,
        Done: FnOnce(Result<Transfer>) + Send + 'static,
    {
        if let Err(error) = entered.load_courier() {
            tracing::warn!("cannot load the kernel for stream requests, so they block: {error}");
            // SAFETY: the caller vouches for the stream, and for the buffer once it has drained.
            unsafe {
                stream.drain(entered)?;
                op.run(Ok(()), None);
            }
            return Ok(());
        }
        let booking = Arc::new(op.file.0.engine.book(entered, allocation, &op)?);
        // The request must not start before it is known whether a courier is coming.
        let launched = Arc::<Mailbox<Result<()>>>::default();
        let (booked, launch) = (Arc::clone(&booking), Arc::clone(&launched));
        let request = move |may_run: Result<()>| match launch.take(Duration::ZERO) {
            // SAFETY: the stream has arrived, and `enqueue`'s caller vouches for the buffer.
            Ok(()) => unsafe {
                // A refusal comes from the host function itself, which the courier is queued behind.
                if may_run.is_ok() {
                    booked.courier.await_start();
                }
                op.run(may_run, Some(&booked));
            },
            Err(_) => booked.courier.dismiss(),
        };
        let turn: Arc<Turn> = Arc::new(Mutex::new(Some(Box::new(request))));
        let turn = Arc::into_raw(turn);
        // SAFETY: the caller vouches for the stream. The reference goes to the host function, or
        // back to us if there will be none.
        let queued = unsafe {
            (stream.call(entered, stream_arrived, turn.cast_mut().cast()))
                .inspect_err(|_| drop(Arc::from_raw(turn)))
                .and_then(|()| booking.courier.launch(entered, stream))
        };
        launched.put(queued.clone().map_err(Into::into));
        Ok(queued?)
    }

    /// `self` is the file's engine: a window means nothing to another.
    fn book<Resolve, Done>(
        &self,
        entered: &Entered,
        allocation: Option<Allocation>,
        op: &StreamOp<Resolve, Done>,
    ) -> Result<Booking> {
        let on_gpu = allocation.filter(|allocation| allocation.context.is_some());
        let end = on_gpu.map_or(u64::MAX, |allocation| allocation.end_after(op.base));
        let lanes = op.expected_len.div_ceil(STREAM_SLOT as u64).max(1) as usize;
        let lanes = if on_gpu.is_some() { lanes } else { 1 };
        let context: &'static Context = entered.context;
        let pinned = on_gpu.map(|_| {
            let tuning = &op.file.0.tuning;
            Process::get().pinned.demand(
                context,
                lanes.min(tuning.threads.max(4)),
                self.settings().max_pinned,
            )
        });
        let peer = on_gpu.and_then(|_| op.file.link_to(context, op.direction));
        let window = match peer {
            Some(link) => {
                link.relays
                    .provide(link, entered, self.settings().max_relay);
                self.window_for(op.base, op.base.saturating_add(1), true)
            }
            None => Err(Reason::NotRegistered),
        };
        Ok(Booking {
            allocation,
            limit: self
                .registration_end(op.base, u64::MAX)
                .unwrap_or(u64::MAX)
                .min(end),
            window: window.map(|window| Arc::downgrade(&window)),
            pinned: pinned.transpose()?,
            courier: entered.courier(lanes)?,
        })
    }
}
