//! Requests that are submitted together and waited for together.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpudio::settings::Prefer;
use gpudio::{Engine, Placement, Transfer};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::engine::engine;
use crate::error::{exception, file_exception};
use crate::file::{File, Handle};
use crate::memory::Fence;
use crate::requests::{Entry, Io, RangeEntry, RequestList, Requests, back_to_back, range_request};
use crate::tickets::Tickets;

/// A batch of cached samples takes less than this, and waking two threads would add a tenth of it.
const MAX_WATCH: Duration = Duration::from_millis(1);

/// The queue on which a batch says that it has ended, and the number that it posts there.
pub type Ticket = Option<(Py<Tickets>, u64)>;

/// The outcomes of a batch's requests so far.
struct State {
    /// The number of requests that have not ended.
    left: usize,
    transfers: Vec<Transfer>,
    /// The index and the error of the failed request with the lowest index.
    failure: Option<(usize, gpudio::Error)>,
    /// Whether a thread is in `Batch::watch`, and so takes the ticket's place.
    is_watched: bool,
}

/// The part of a batch that the engine's threads share with the threads that wait for it.
struct Progress {
    state: Mutex<State>,
    finished: Condvar,
    /// A hint that `left` is 0, for a thread that spins.
    has_ended: AtomicBool,
    ticket: Option<(Sender<u64>, u64)>,
}

impl Progress {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records the outcome of request `index`, and counts `settled` requests as ended. That is more
    /// than one only when the fence has failed, so that no request was submitted.
    fn record(&self, index: usize, outcome: gpudio::Result<Transfer>, settled: usize) {
        let mut state = self.lock();
        match outcome {
            Ok(transfer) => state.transfers[index] = transfer,
            Err(_) if (state.failure.as_ref()).is_some_and(|(first, _)| *first < index) => {}
            Err(error) => state.failure = Some((index, error)),
        }
        state.left -= settled;
        if state.left == 0 {
            let is_watched = state.is_watched && state.failure.is_none();
            drop(state);
            self.has_ended.store(true, Relaxed);
            self.finished.notify_all();
            if !is_watched {
                self.post_ticket();
            }
        }
    }

    /// Spins until the batch has ended or `limit` has passed. Returns whether it has succeeded.
    fn watch(&self, limit: Duration) -> bool {
        if std::mem::replace(&mut self.lock().is_watched, true) {
            return false;
        }
        gpudio::internal::yield_until(limit, || self.has_ended.load(Relaxed));
        let mut state = self.lock();
        state.is_watched = false;
        state.left == 0 && state.failure.is_none()
    }

    fn post_ticket(&self) {
        if let Some((sender, number)) = &self.ticket {
            // The send fails only if the queue has been dropped, and then nobody waits for it.
            let _ = sender.send(*number);
        }
    }

    fn wait(&self) -> MutexGuard<'_, State> {
        let state = self
            .finished
            .wait_while(self.lock(), |state| state.left != 0);
        state.unwrap_or_else(PoisonError::into_inner)
    }

    /// Blocks until the fence `after` has passed, and then submits the requests.
    fn start(self: Arc<Self>, engine: &Engine, io: Io, count: usize, after: Option<&Fence>) {
        if let Some(Err(error)) = after.map(|fence| fence.0.synchronize()) {
            return self.record(0, Err(error.into()), count);
        }
        io.submit(engine, move |index, outcome| self.record(index, outcome, 1));
    }
}

/// The buffers and descriptors that must outlive a batch's requests.
struct Held {
    _memory: Py<PyAny>,
    _handles: Vec<Arc<Handle>>,
}

/// A set of requests in flight. Dropping it waits for them, so their memory always outlives them.
///
/// A batch passes through these states:
///
/// - Fenced: a thread of its own waits for the buffer's GPU work. Without a fence this is skipped.
/// - Submitted: the engine runs the requests, which end in any order.
/// - Ended: the waiters are woken, and the ticket is posted unless a thread has watched it succeed.
/// - Released: a `wait` has let go of the buffers and descriptors.
///
/// These races are allowed:
///
/// - The batch may end, and post its ticket, before its constructor has returned.
/// - Any number of threads may wait, and each gets the same outcome.
/// - A file may be closed meanwhile. Its descriptor stays open until the batch is released.
/// - In a forked child, `wait` raises and dropping does not wait.
#[pyclass(frozen, module = "gpudio._native")]
pub struct Batch {
    progress: Arc<Progress>,
    /// Each request's file, for messages.
    paths: Vec<Arc<Path>>,
    /// If the batch is one gather, its ranges, whose counts are then the result.
    ranges: Option<Vec<Placement>>,
    /// The ID of the process that started the batch. A forked child inherits the batch, but not the
    /// threads that would finish it.
    process: u32,
    /// The buffers and descriptors, until a `wait` has seen the batch end.
    held: Mutex<Option<Held>>,
}

#[pymethods]
impl Batch {
    /// Starts the requests once `after` has passed, and posts `ticket` when all have ended. `keep`
    /// must own the memory that the requests read or write.
    #[new]
    #[pyo3(signature = (write, entries, keep, after = None, ticket = None))]
    fn new(
        py: Python<'_>,
        write: bool,
        entries: Vec<Entry>,
        keep: Py<PyAny>,
        after: Option<Py<Fence>>,
        ticket: Ticket,
    ) -> PyResult<Self> {
        Batch::start(py, Requests::of(write, &entries)?, keep, after, ticket)
    }

    /// As the constructor, for one gather whose ranges lie back to back in a `buffer`, which is an
    /// address and a size. `ranges` are their offsets and their sizes, as 64-bit numbers.
    #[staticmethod]
    fn gather(
        file: &Bound<'_, File>,
        ranges: (&[u8], &[u8]),
        buffer: (u64, u64),
        keep: Py<PyAny>,
        after: Option<Py<Fence>>,
        ticket: Ticket,
    ) -> PyResult<Self> {
        let (mut requests, ranges) = (RequestList::default(), back_to_back(ranges, buffer.1)?);
        requests.add_gather(file.get(), buffer.0, &ranges)?;
        let mut batch = Batch::start(file.py(), requests.finish(), keep, after, ticket)?;
        batch.ranges = Some(ranges);
        Ok(batch)
    }

    /// Spins briefly, and returns whether the batch has succeeded. Its ticket may then never be
    /// posted, so the caller must complete the future, or else call `repost`.
    fn watch(&self, py: Python<'_>) -> PyResult<bool> {
        let spins = engine()?.settings().prefer != Prefer::LowCpu;
        Ok(spins && py.detach(|| self.progress.watch(MAX_WATCH)))
    }

    /// Posts the ticket if the batch has ended, perhaps for a second time.
    fn repost(&self) {
        if self.progress.lock().left == 0 {
            self.progress.post_ticket();
        }
    }

    /// Waits for all requests. Returns their byte counts, or raises the error of the failed request
    /// with the lowest index.
    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if self.process != std::process::id() {
            return Err(exception("this I/O was started by the parent process"));
        }
        let outcome = py.detach(|| {
            let state = self.progress.wait();
            match &state.failure {
                None => Ok(self.counts(&state.transfers)),
                Some((index, error)) => Err(file_exception(error, &self.paths[*index])),
            }
        });
        // The caller may resize or close its buffer as soon as it has the result.
        let held = self.held.lock().map(|mut held| held.take());
        drop(held);
        match outcome?.as_slice() {
            // Most batches have samples of one size, and one Python number then serves for all.
            counts @ [first, ..] if counts.iter().all(|count| count == first) => {
                PyList::new(py, [first])?.mul(counts.len())
            }
            counts => Ok(PyList::new(py, counts)?.into_any()),
        }
    }
}

impl Batch {
    pub fn start(
        py: Python<'_>,
        Requests { io, paths, handles }: Requests,
        keep: Py<PyAny>,
        after: Option<Py<Fence>>,
        ticket: Ticket,
    ) -> PyResult<Self> {
        let (engine, count) = (engine()?, paths.len());
        let progress = Arc::new(Progress {
            state: Mutex::new(State {
                left: count,
                transfers: vec![Transfer::default(); count],
                failure: None,
                is_watched: false,
            }),
            has_ended: AtomicBool::new(count == 0),
            finished: Condvar::new(),
            ticket: ticket.map(|(tickets, number)| (tickets.get().sender.clone(), number)),
        });
        let shared = Arc::clone(&progress);
        match after {
            _ if count == 0 => shared.post_ticket(),
            None => py.detach(|| shared.start(engine, io, count, None)),
            Some(fence) => {
                let fence = fence.get().clone();
                let gate = std::thread::Builder::new().name("gpudio-fence".into());
                gate.spawn(move || shared.start(engine, io, count, Some(&fence)))?;
            }
        }
        Ok(Batch {
            progress,
            paths,
            ranges: None,
            process: std::process::id(),
            held: Mutex::new(Some(Held {
                _memory: keep,
                _handles: handles,
            })),
        })
    }

    fn counts(&self, transfers: &[Transfer]) -> Vec<u64> {
        let count = |range: &Placement| {
            transfers[0].count_of(range.file_offset, range.buffer.end - range.buffer.start)
        };
        match &self.ranges {
            Some(ranges) => ranges.iter().map(count).collect(),
            None => transfers.iter().map(|transfer| transfer.bytes).collect(),
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if self.process == std::process::id() && self.progress.lock().left != 0 {
            let wait = || drop(self.progress.wait());
            if Python::try_attach(|py| py.detach(wait)).is_none() {
                wait();
            }
        }
    }
}

/// Runs one request from the calling thread, and returns its byte count. For a small request this
/// saves the two thread wake-ups of a batch.
#[pyfunction]
pub fn run(
    py: Python<'_>,
    write: bool,
    entry: RangeEntry,
    after: Option<Py<Fence>>,
) -> PyResult<u64> {
    let engine = engine()?;
    let (request, handle) = range_request(write, &entry)?;
    let outcome = py.detach(|| {
        after
            .as_ref()
            .map_or(Ok(()), |fence| fence.get().0.synchronize())?;
        let transfer = engine.run(request)?;
        // If another thread has closed the file meanwhile, the error at close belongs to this call.
        handle.release()?;
        Ok(transfer.bytes)
    });
    outcome.map_err(|error| file_exception(&error, &entry.0.get().path))
}
