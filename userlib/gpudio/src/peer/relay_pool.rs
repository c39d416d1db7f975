//! The GPU buffers of the `relay` route: a few for each context, made on demand.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex};

use super::{Link, Refused, Window};
use crate::Reason;
use crate::cuda::{DeviceBuffer, Entered};
use crate::sync::{lock, wait};

/// The size of a relay buffer, unless the cap is smaller.
pub(crate) const RELAY_LEN: u64 = 4 << 20;
const SMALLEST: u64 = 64 << 10;

#[derive(Default)]
pub(crate) struct RelayPool {
    shelves: Mutex<HashMap<u64, Shelf>>,
    returned: Condvar,
}

#[derive(Default)]
struct Shelf {
    idle: Vec<Relay>,
    made: u64,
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

impl RelayPool {
    /// Lends a buffer, waiting for one if no more can be made.
    pub(crate) fn take(
        &self,
        link: &Link,
        entered: &Entered,
        cap: u64,
    ) -> Result<Lent<'_>, Reason> {
        let (context, len) = (entered.context.id, RELAY_LEN.min(cap - cap % SMALLEST));
        let mut shelves = lock(&self.shelves);
        let relay = loop {
            let shelf = shelves.entry(context).or_default();
            if let Some(relay) = shelf.idle.pop() {
                break relay;
            }
            let refused = shelf.refused.filter(Refused::still_stands);
            if refused.is_none() && len > 0 && (shelf.made + 1) * len <= cap {
                // Made under the lock, so that a GPU which refuses is asked once, not by each thread.
                match make(link, entered, len) {
                    Ok(relay) => {
                        shelf.made += 1;
                        break relay;
                    }
                    Err(reason) => shelf.refused = Some(Refused::now(reason)),
                }
            } else if shelf.made == 0 {
                return Err(refused.map_or(Reason::NoRelayMemory, |refused| refused.reason));
            } else {
                shelves = wait(&self.returned, shelves);
            }
        };
        Ok(Lent {
            pool: self,
            context,
            window: Arc::clone(&relay.window),
            relay: Some(relay),
        })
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
            let _ = crate::process::Process::get()
                .workers
                .run(free, std::time::Duration::ZERO);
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
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        let mut shelves = lock(&self.pool.shelves);
        (shelves.entry(self.context).or_default().idle).extend(self.relay.take());
        self.pool.returned.notify_all();
    }
}
