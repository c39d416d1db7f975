//! The GPU buffers of the `relay` route: a few for each context, made on demand.
//!
//! A buffer is *being made*, *idle* or *lent*. Stream requests take the pool's lock, so it is never
//! held during a CUDA call. A buffer that one thread has made may go to another, which is harmless.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::module::{DmaMapping, ModuleHandle, Refused};
use crate::cuda::{Context, ContextGuard, DeviceBuffer};
use crate::sys::pool::CPU_POOL;
use crate::sys::sync::{lock, wait_while};
use crate::types::Reason;

/// The size of a relay buffer, unless `max_relay` is smaller.
pub(crate) const RELAY_LEN: u64 = 4 << 20;
const MIN_RELAY_LEN: u64 = 64 << 10;
/// A wait for a buffer ends if no borrower makes progress for this long. They may be stuck on their
/// disk, or behind the waiter's own stream.
const MAX_STALL: Duration = Duration::from_secs(5);

pub(crate) struct RelayPool {
    buffer_len: u64,
    /// The most buffers in one context.
    max_buffers: u64,
    by_context: Mutex<HashMap<u64, Buffers>>,
    returned: Condvar,
}

/// The buffers of one context.
#[derive(Default)]
struct Buffers {
    idle: Vec<RelayBuffer>,
    count: u64,
    /// A number that grows while the borrowers make progress.
    progress: u64,
    /// Only one buffer is made at a time, so that a GPU which refuses is asked once.
    is_growing: bool,
    /// Why the last attempt to make a buffer failed.
    refused: Option<Refused>,
}

/// The fields drop in order, so DMA ends before the memory is freed.
pub(crate) struct RelayBuffer {
    pub mapping: Arc<DmaMapping>,
    pub memory: DeviceBuffer,
}

impl RelayPool {
    pub(super) fn new(max_relay: u64) -> RelayPool {
        let buffer_len = RELAY_LEN.min(max_relay - max_relay % MIN_RELAY_LEN);
        RelayPool {
            buffer_len,
            max_buffers: max_relay.checked_div(buffer_len).unwrap_or(0),
            by_context: Mutex::default(),
            returned: Condvar::new(),
        }
    }

    fn may_grow(&self, buffers: &Buffers) -> bool {
        let is_refused = buffers.refused.as_ref().is_some_and(Refused::still_stands);
        !buffers.is_growing && !is_refused && buffers.count < self.max_buffers
    }

    /// Lends a buffer until the result is dropped. It waits for one as long as their borrowers make
    /// progress. Without a `guard` it makes no new buffer, and no CUDA call.
    pub(crate) fn take(
        &self,
        module: &ModuleHandle,
        context: &'static Context,
        guard: Option<&ContextGuard>,
    ) -> Result<impl Deref<Target = RelayBuffer>, Reason> {
        let can_grow = |buffers: &Buffers| guard.is_some() && self.may_grow(buffers);
        let must_wait = |all: &mut HashMap<u64, Buffers>| {
            let buffers = all.entry(context.id).or_default();
            let exists = buffers.count > 0 || buffers.is_growing;
            exists && buffers.idle.is_empty() && !can_grow(buffers)
        };
        loop {
            guard.inspect(|guard| self.provide(module, guard));
            let mut all = lock(&self.by_context);
            let progress = all.entry(context.id).or_default().progress;
            all = wait_while(&self.returned, all, MAX_STALL, must_wait);
            let buffers = all.entry(context.id).or_default();
            if let Some(buffer) = buffers.idle.pop() {
                return Ok(scopeguard::guard(buffer, |buffer| {
                    let mut all = lock(&self.by_context);
                    all.entry(context.id).or_default().idle.push(buffer);
                    self.returned.notify_all();
                }));
            }
            if !can_grow(buffers) && buffers.progress == progress {
                let refusal = buffers.refused.map(|refused| refused.reason);
                return Err(refusal.unwrap_or(Reason::NoRelayMemory));
            }
        }
    }

    /// Tells those who wait for a buffer that a borrower is not stuck.
    pub(crate) fn note_progress(&self, context: &Context) {
        lock(&self.by_context)
            .entry(context.id)
            .or_default()
            .progress += 1;
    }

    /// Makes a buffer, if none is idle and `max_relay` allows one more.
    pub(crate) fn provide(&self, module: &ModuleHandle, guard: &ContextGuard) {
        let mut all = lock(&self.by_context);
        let buffers = all.entry(guard.context.id).or_default();
        if !buffers.idle.is_empty() || !self.may_grow(buffers) {
            return;
        }
        buffers.is_growing = true;
        drop(all);
        let made = RelayBuffer::new(module, guard, self.buffer_len);
        let mut all = lock(&self.by_context);
        let buffers = all.entry(guard.context.id).or_default();
        buffers.is_growing = false;
        buffers.refused = made.as_ref().err().copied().map(Refused::now);
        buffers.count += u64::from(made.is_ok());
        buffers.idle.extend(made);
        self.returned.notify_all();
    }

    /// Drops the buffers of contexts that have ended, whose memory the module would keep alive.
    pub(super) fn release_ended(&self) {
        let sample = |(context, buffers): (&u64, &Buffers)| {
            Some((*context, buffers.idle.first()?.memory.identity()?))
        };
        let samples: Vec<_> = lock(&self.by_context).iter().filter_map(sample).collect();
        for (context, _) in samples.iter().filter(|(_, memory)| memory.is_gone()) {
            // Dropping the buffers calls CUDA, so it must come after the lock has gone.
            let buffers = lock(&self.by_context).remove(context);
            drop(buffers);
        }
    }
}

impl RelayBuffer {
    fn new(module: &ModuleHandle, guard: &ContextGuard, len: u64) -> Result<RelayBuffer, Reason> {
        let memory = DeviceBuffer::plain(guard.context, len as usize);
        let memory = memory.map_err(|_| Reason::NoRelayMemory)?;
        let mapping = module.map(guard, memory.address()..memory.address() + len);
        let reason = match mapping.map(Arc::new) {
            Ok(mapping) => return Ok(RelayBuffer { mapping, memory }),
            // This is the plainest memory there is, so the fault is the GPU's.
            Err(Reason::NotExportable) => Reason::GpuNoExport,
            Err(reason) => reason,
        };
        // Freeing waits for the program's streams, and one of them may be waiting for us.
        let free = Box::new(move || drop(memory));
        let _ = CPU_POOL.get().run(None, free, Duration::ZERO);
        Err(reason)
    }
}
