//! Requests in the order of a CUDA stream.
//!
//! Two things are queued on the caller's stream: a host function, which tells a worker that the
//! stream has arrived, and a wait on a word of pinned memory, which the worker advances when the
//! request is done. The host function itself must not block: the driver runs them one at a time,
//! and they may not call CUDA.

use std::collections::HashMap;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::cuda::{Allocation, Context, Entered, RawStream};
use crate::process::Process;
use crate::stats::Transfer;
use crate::sync::{Mailbox, lock};
use crate::sys::{map::Map, page_size};
use crate::{Direction, Engine, Error, File, Request, Result};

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

/// A request for [`Engine::enqueue`].
pub struct StreamOp<Resolve, Done> {
    /// The file.
    pub file: File,
    /// Whether the file is read or written.
    pub direction: Direction,
    /// The buffer's address.
    pub base: u64,
    /// Called when the stream gets to the request.
    pub resolve: Resolve,
    /// Called with the result, before the stream goes on.
    pub done: Done,
}

/// The words that streams wait on, for each context.
#[derive(Default)]
pub(crate) struct Semaphores(Mutex<HashMap<u64, Vec<Semaphore>>>);

#[derive(Clone, Copy)]
struct Semaphore {
    word: &'static AtomicU32,
    device_address: u64,
}

impl Semaphores {
    fn take(&self, entered: &Entered) -> Result<Semaphore> {
        if let Some(idle) = lock(&self.0)
            .get_mut(&entered.context.id)
            .and_then(Vec::pop)
        {
            return Ok(idle);
        }
        let page = Map::anonymous(4 * page_size() as usize, None)?;
        // SAFETY: on success the page is leaked below.
        let seen_at = unsafe { entered.pin(page.address(), page.len()) }?;
        // SAFETY: the page is zeroed and aligned, and is never unmapped.
        let words: &[AtomicU32] =
            unsafe { std::slice::from_raw_parts(page.address() as *const _, page.len() / 4) };
        std::mem::forget(page);
        let mut fresh =
            (words.iter().zip((seen_at..).step_by(4))).map(|(word, device_address)| Semaphore {
                word,
                device_address,
            });
        let first = fresh.next().ok_or(Error::Internal)?;
        lock(&self.0)
            .entry(entered.context.id)
            .or_default()
            .extend(fresh);
        Ok(first)
    }

    fn put_back(&self, context: &Context, semaphore: Semaphore) {
        lock(&self.0).entry(context.id).or_default().push(semaphore);
    }
}

/// Lets the stream go on when it is dropped, however the request ended.
struct Hold {
    context: &'static Context,
    semaphore: Semaphore,
    released: Arc<Mailbox<()>>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        // A word only grows, so its next user cannot hide this value from a stream that looks late.
        self.semaphore.word.fetch_add(1, Ordering::SeqCst);
        Process::get()
            .semaphores
            .put_back(self.context, self.semaphore);
        self.released.put(());
    }
}

/// Called with whether it may use CUDA.
type Turn = Box<dyn FnOnce(bool) + Send>;

extern "C" fn stream_arrived(turn: *mut c_void) {
    let _ = catch_unwind(AssertUnwindSafe(|| {
        // SAFETY: `enqueue` leaked this box for one call of this function.
        let turn = Arc::new(Mutex::new(Some(*unsafe {
            Box::from_raw(turn.cast::<Turn>())
        })));
        let take = |turn: &Mutex<Option<Turn>>, on_worker| {
            let turn = lock(turn).take();
            turn.into_iter().for_each(|turn| turn(on_worker));
        };
        let for_worker = Arc::clone(&turn);
        let work = Box::new(move || take(&for_worker, true));
        if Process::get().workers.run(work, Duration::ZERO).is_err() {
            take(&turn, false);
        }
    }));
}

impl Engine {
    /// Queues a request on a CUDA stream, and returns. It starts once the stream's earlier work has
    /// finished, and later work waits for it. On an error, neither closure is called.
    ///
    /// # Safety
    ///
    /// `stream` must be live, or a default stream. From the call of `resolve` until that of `done`,
    /// the range must be as [`Request::new`] demands.
    pub unsafe fn enqueue<Resolve, Done>(
        &self,
        stream: RawStream,
        op: StreamOp<Resolve, Done>,
    ) -> Result<()>
    where
        Resolve: FnOnce() -> Result<Extent> + Send + 'static,
        Done: FnOnce(Result<Transfer>) + Send + 'static,
    {
        let process = Process::get();
        // SAFETY: the caller vouches for the stream.
        let context = unsafe { process.contexts.of_stream(stream) }.or_else(|error| {
            // A default stream on a thread with no context means the buffer's.
            let buffer = Allocation::at(op.base)?.and_then(|allocation| allocation.context);
            buffer.filter(|_| stream.is_default()).ok_or(error)
        })?;
        let entered = context.enter()?;
        // SAFETY: as above.
        if unsafe { stream.is_capturing(&entered) }? {
            return Err(Error::StreamCapturing);
        }
        let semaphore = process.semaphores.take(&entered)?;
        let target = semaphore.word.load(Ordering::SeqCst).wrapping_add(1);
        let released = Arc::<Mailbox<()>>::default();
        let hold = Hold {
            context,
            semaphore,
            released: Arc::clone(&released),
        };
        let engine = self.clone();
        let turn: Turn = Box::new(move |on_worker| {
            let _hold = hold;
            let StreamOp {
                file,
                direction,
                base,
                resolve,
                done,
            } = op;
            let run = || {
                // Memory with no context of its own is copied in the stream's.
                let _entered = context.enter()?;
                let Extent {
                    file_offset,
                    buffer_offset,
                    len,
                } = resolve()?;
                // SAFETY: `enqueue`'s caller vouches for the range.
                let mut request = unsafe {
                    Request::new(&file, direction, file_offset, base, buffer_offset, len)
                };
                request.in_stream_order = true;
                engine.run(request)
            };
            done(match on_worker {
                true => catch_unwind(AssertUnwindSafe(run)).unwrap_or(Err(Error::Internal)),
                false => Err(Error::errno(libc::EAGAIN)),
            });
        });
        let turn = Box::into_raw(Box::new(turn));
        // SAFETY: the caller vouches for the stream. The box goes to the host function, or back to
        // us if there will be none. The semaphore's page stays pinned.
        unsafe {
            if let Err(error) = stream.call(&entered, stream_arrived, turn.cast()) {
                drop(Box::from_raw(turn));
                return Err(error.into());
            }
            if let Err(error) = stream.wait_for(&entered, semaphore.device_address, target) {
                tracing::warn!("a stream cannot wait for file I/O, so the host does: {error}");
                released.take(Duration::ZERO);
            }
        }
        Ok(())
    }
}
