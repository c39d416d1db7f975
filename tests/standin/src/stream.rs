//! Streams and events, and the legacy default stream's implicit ordering.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::context::{self, Context};
use crate::knobs::{self, Gauge, Raised};
use crate::queue::{Fence, Queue};
use crate::status::*;
use crate::unique;

const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;

/// A stream's place on a queue. It outlives the stream's handle until its work is done.
#[derive(Default)]
pub struct Lane {
    queue: Arc<Queue>,
    last_job: AtomicU64,
    pub blocking: bool,
    pub priority: i32,
    pub id: u64,
    pub capturing: AtomicBool,
}

impl Lane {
    fn tail(&self) -> Fence {
        Fence {
            queue: self.queue.clone(),
            job: self.last_job.load(SeqCst),
        }
    }
}

/// All the streams of one context.
pub struct Lanes {
    legacy: Arc<Lane>,
    others: Mutex<Vec<Arc<Lane>>>,
    per_thread: Mutex<BTreeMap<libc::pthread_t, Arc<Lane>>>,
    /// Empty if each stream has a queue to itself.
    shared_queues: Vec<Arc<Queue>>,
    created: AtomicU64,
}

impl Lanes {
    pub fn new() -> Self {
        let shared_queues: Vec<_> = (0..knobs::QUEUES.get()).map(|_| Arc::default()).collect();
        let queue = shared_queues.first().cloned().unwrap_or_default();
        Self {
            legacy: Arc::new(Lane {
                queue,
                blocking: true,
                id: unique(),
                ..Lane::default()
            }),
            others: Mutex::default(),
            per_thread: Mutex::default(),
            shared_queues,
            created: AtomicU64::new(1),
        }
    }

    fn add(&self, blocking: bool, priority: i32) -> Arc<Lane> {
        let turn = self.created.fetch_add(1, SeqCst) as usize;
        let shared = turn.checked_rem(self.shared_queues.len());
        let queue = shared
            .map(|index| self.shared_queues[index].clone())
            .unwrap_or_default();
        let lane = Arc::new(Lane {
            queue,
            blocking,
            priority,
            id: unique(),
            ..Lane::default()
        });
        let mut others = self.others.lock().unwrap();
        others.retain(|lane| Arc::strong_count(lane) > 1 || !lane.tail().is_done());
        others.push(lane.clone());
        lane
    }

    fn of_this_thread(&self) -> Arc<Lane> {
        // SAFETY: it only names the calling thread.
        let thread = unsafe { libc::pthread_self() };
        self.per_thread
            .lock()
            .unwrap()
            .entry(thread)
            .or_insert_with(|| self.add(true, 0))
            .clone()
    }

    /// Whether there were any.
    pub fn cancel_captures(&self) -> bool {
        let others = self.others.lock().unwrap();
        let cancelled = others
            .iter()
            .filter(|lane| lane.capturing.swap(false, SeqCst));
        cancelled.count() > 0
    }

    pub fn tails(&self) -> Vec<Fence> {
        let mut tails: Vec<_> = self
            .others
            .lock()
            .unwrap()
            .iter()
            .map(|lane| lane.tail())
            .collect();
        tails.push(self.legacy.tail());
        tails
    }

    pub fn synchronize(&self) {
        self.tails().iter().for_each(Fence::wait);
    }
}

#[derive(Clone)]
pub struct Stream {
    pub context: Arc<Context>,
    pub lane: Arc<Lane>,
}

static STREAMS: Mutex<BTreeMap<u64, (Stream, Raised)>> = Mutex::new(BTreeMap::new());

impl Stream {
    pub fn create(blocking: bool, priority: i32) -> Result<u64> {
        let context = context::current()?;
        let lane = context.lanes.add(blocking, priority);
        let (handle, counted) = (lane.id, Gauge::Streams.raise(context.gpu.ordinal, 1));
        STREAMS
            .lock()
            .unwrap()
            .insert(handle, (Self { context, lane }, counted));
        Ok(handle)
    }

    pub fn destroy(handle: u64) -> Result {
        STREAMS
            .lock()
            .unwrap()
            .remove(&handle)
            .map(drop)
            .ok_or(INVALID_HANDLE)
    }

    pub fn get(handle: u64) -> Result<Self> {
        if handle > PER_THREAD {
            return Ok(STREAMS
                .lock()
                .unwrap()
                .get(&handle)
                .ok_or(INVALID_HANDLE)?
                .0
                .clone());
        }
        let context = context::current()?;
        let lane = match handle {
            0 | LEGACY => context.lanes.legacy.clone(),
            _ => context.lanes.of_this_thread(),
        };
        Ok(Self { context, lane })
    }

    /// The stream, for a call that gives it work: the thread must have a context.
    pub fn for_work(handle: u64) -> Result<Self> {
        context::current()?;
        Self::get(handle)
    }

    /// Unfinished work of other streams that this one must wait for.
    fn implicit_waits(&self) -> Vec<Fence> {
        let lanes = &self.context.lanes;
        let mut waits = Vec::new();
        if Arc::ptr_eq(&self.lane, &lanes.legacy) {
            let others = lanes.others.lock().unwrap();
            waits.extend(
                others
                    .iter()
                    .filter(|lane| lane.blocking)
                    .map(|lane| lane.tail()),
            );
        } else if self.lane.blocking {
            waits.push(lanes.legacy.tail());
        }
        waits.retain(|fence| !fence.is_done());
        waits
    }

    /// Work given to a capturing stream belongs to a graph, and graphs never run here.
    pub fn enqueue(&self, work: impl FnOnce() + Send + 'static) -> Fence {
        if !self.lane.capturing.load(SeqCst) {
            let waits = self.implicit_waits();
            let job = self.lane.queue.push(move || {
                waits.iter().for_each(Fence::wait);
                work();
            });
            self.lane.last_job.fetch_max(job, SeqCst);
        }
        self.lane.tail()
    }

    /// What must finish before the stream is idle.
    pub fn outstanding(&self) -> Result<Vec<Fence>> {
        require(
            !self.lane.capturing.load(SeqCst),
            STREAM_CAPTURE_UNSUPPORTED,
        )?;
        let is_legacy = Arc::ptr_eq(&self.lane, &self.context.lanes.legacy);
        let mut fences = if is_legacy {
            self.implicit_waits()
        } else {
            Vec::new()
        };
        fences.push(self.lane.tail());
        Ok(fences)
    }

    pub fn synchronize(&self) -> Result {
        self.outstanding()?.iter().for_each(Fence::wait);
        Ok(())
    }

    /// The point that the stream has been filled to.
    pub fn mark(&self) -> Fence {
        if self.implicit_waits().is_empty() {
            self.lane.tail()
        } else {
            self.enqueue(|| ())
        }
    }
}

pub struct Event {
    pub context_id: u64,
    pub recorded: Vec<Fence>,
    pub _counted: Raised,
}

pub static EVENTS: Mutex<BTreeMap<u64, Event>> = Mutex::new(BTreeMap::new());

pub fn forget_context(context: &Context) {
    STREAMS
        .lock()
        .unwrap()
        .retain(|_, (stream, _)| stream.context.id != context.id);
    EVENTS
        .lock()
        .unwrap()
        .retain(|_, event| event.context_id != context.id);
}
