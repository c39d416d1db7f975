//! The GPU buffers of the `relay` route: a few for each context, made on demand.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::{Link, Refused, Window};
use crate::Reason;
use crate::cuda::{Context, DeviceBuffer, Entered};
use crate::process::Process;
use crate::sync::{lock, wait};

/// The size of a relay buffer, unless the cap is smaller.
pub(crate) const RELAY_LEN: u64 = 4 << 20;
const SMALLEST: u64 = 64 << 10;
/// A buffer's holder that makes no progress for this long may be stuck behind the waiter's stream.
const STREAM_PATIENCE: Duration = Duration::from_secs(5);

type Shelves<'a> = MutexGuard<'a, HashMap<u64, Shelf>>;

#[derive(Default)]
pub(crate) struct RelayPool {
    shelves: Mutex<HashMap<u64, Shelf>>,
    returned: Condvar,
}

#[derive(Default)]
struct Shelf {
    idle: Vec<Relay>,
    made: u64,
    /// Grows while the holders are getting on.
    progress: u64,
    /// One is made at a time, so that a GPU which refuses is asked once.
    making: bool,
    /// Why the last attempt to make one failed.
    refused: Option<Refused>,
}

/// The fields drop in order: DMA ends before the memory is freed.
struct Relay {
    window: Arc<Window>,
    _memory: DeviceBuffer,
}

pub(crate) struct Lent<'a> {
    pool: &'a RelayPool,
    context: u64,
    window: Arc<Window>,
    relay: Option<Relay>,
}

impl Shelf {
    fn may_grow(&self, cap: u64) -> bool {
        let len = relay_len(cap);
        let refused = self.refused.is_some_and(|refused| refused.still_stands());
        !self.making && !refused && len > 0 && (self.made + 1) * len <= cap
    }

    fn shortage(&self) -> Reason {
        self.refused
            .map_or(Reason::NoRelayMemory, |refused| refused.reason)
    }
}

fn relay_len(cap: u64) -> u64 {
    RELAY_LEN.min(cap - cap % SMALLEST)
}

impl RelayPool {
    /// Lends a buffer, waiting for one if no more can be made.
    pub(crate) fn take(
        &self,
        link: &Link,
        entered: &Entered,
        cap: u64,
    ) -> Result<Lent<'_>, Reason> {
        let mut shelves = lock(&self.shelves);
        loop {
            let shelf = shelves.entry(entered.context.id).or_default();
            if let Some(relay) = shelf.idle.pop() {
                return Ok(self.lend(entered.context, relay));
            } else if shelf.may_grow(cap) {
                shelves = self.grow(shelves, link, entered, cap);
            } else if shelf.made == 0 && !shelf.making {
                return Err(shelf.shortage());
            } else {
                shelves = wait(&self.returned, shelves);
            }
        }
    }

    /// Makes sure that a stream request will find a buffer, if there can be one.
    pub(crate) fn provide(&self, link: &Link, entered: &Entered, cap: u64) {
        let mut shelves = lock(&self.shelves);
        let shelf = shelves.entry(entered.context.id).or_default();
        if shelf.idle.is_empty() && shelf.may_grow(cap) {
            drop(self.grow(shelves, link, entered, cap));
        }
    }

    /// Lends a buffer without a CUDA call.
    pub(crate) fn take_existing(&self, context: &Context) -> Result<Lent<'_>, Reason> {
        let all_lent = |shelves: &mut HashMap<u64, Shelf>| {
            let shelf = shelves.entry(context.id).or_default();
            shelf.idle.is_empty() && (shelf.made > 0 || shelf.making)
        };
        let mut shelves = lock(&self.shelves);
        loop {
            let progress = shelves.entry(context.id).or_default().progress;
            let waited = (self.returned).wait_timeout_while(shelves, STREAM_PATIENCE, all_lent);
            shelves = waited.unwrap_or_else(PoisonError::into_inner).0;
            let shelf = shelves.entry(context.id).or_default();
            match shelf.idle.pop() {
                Some(relay) => return Ok(self.lend(context, relay)),
                None if shelf.progress == progress => return Err(shelf.shortage()),
                None => {}
            }
        }
    }

    fn grow<'a>(
        &'a self,
        mut shelves: Shelves<'a>,
        link: &Link,
        entered: &Entered,
        cap: u64,
    ) -> Shelves<'a> {
        shelves.entry(entered.context.id).or_default().making = true;
        drop(shelves);
        let made = make(link, entered, relay_len(cap));
        let mut shelves = lock(&self.shelves);
        let shelf = shelves.entry(entered.context.id).or_default();
        (shelf.making, shelf.refused) = (false, made.as_ref().err().copied().map(Refused::now));
        shelf.made += u64::from(made.is_ok());
        shelf.idle.extend(made);
        self.returned.notify_all();
        shelves
    }

    fn lend(&self, context: &Context, relay: Relay) -> Lent<'_> {
        Lent {
            pool: self,
            context: context.id,
            window: Arc::clone(&relay.window),
            relay: Some(relay),
        }
    }
}

fn make(link: &Link, entered: &Entered, len: u64) -> Result<Relay, Reason> {
    let memory =
        DeviceBuffer::plain(entered.context, len as usize).map_err(|_| Reason::NoRelayMemory)?;
    match link.open_window(entered, memory.address(), memory.address() + len) {
        Ok(window) => Ok(Relay {
            window: Arc::new(window),
            _memory: memory,
        }),
        Err(reason) => {
            // Freeing waits for the caller's streams, and one of them may be waiting for us.
            let free = Box::new(move || drop(memory));
            let _ = Process::get().workers.run(free, Duration::ZERO);
            // This is the plainest memory there is, so the fault is the GPU's.
            Err(if reason == Reason::NotExportable {
                Reason::GpuNoExport
            } else {
                reason
            })
        }
    }
}

impl Lent<'_> {
    pub(crate) fn window(&self) -> &Arc<Window> {
        &self.window
    }

    pub(crate) fn note_progress(&self) {
        let mut shelves = lock(&self.pool.shelves);
        shelves.entry(self.context).or_default().progress += 1;
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        let mut shelves = lock(&self.pool.shelves);
        (shelves.entry(self.context).or_default().idle).extend(self.relay.take());
        self.pool.returned.notify_all();
    }
}
