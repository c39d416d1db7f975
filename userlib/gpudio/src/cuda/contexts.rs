//! The table of every CUDA context that this process has used us with.
//!
//! A [`Context`] leaves the table once it is known to have ended, but it is never freed: after its
//! end, its streams must not be touched. A context that comes back has a new id, and a new entry.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, RwLock};

use super::Context;
use super::abi::Handle;
use super::driver::{Driver, Error};
use crate::sys::PerProcess;
use crate::sys::sync::{self, Cooldown, lock};

static CONTEXTS: PerProcess<Contexts> = PerProcess::new();

#[derive(Default)]
struct Contexts {
    known: RwLock<Vec<&'static Context>>,
    /// How many contexts there have ever been.
    count: AtomicUsize,
    /// The primary contexts that we have retained, by device.
    retained: Mutex<Vec<(i32, Handle)>>,
}

impl Context {
    /// The entry for a live context.
    pub(super) fn of(handle: Handle) -> Result<&'static Context, Error> {
        let (driver, contexts) = (Driver::get()?, CONTEXTS.get());
        let mut id = handle as u64;
        // SAFETY: the pointer is to a local.
        match unsafe { driver.cuCtxGetId(handle, &mut id) } {
            Ok(()) | Err(Error::Missing(_)) => {}
            Err(error) => return Err(error),
        }
        let find = |known: &[&'static Context]| known.iter().copied().rfind(|one| one.id == id);
        if let Some(context) = find(&sync::read(&contexts.known)) {
            return Ok(context);
        }
        let context = Context::new(driver, handle, id)?;
        let mut known = sync::write(&contexts.known);
        Ok(find(&known).unwrap_or_else(|| {
            let context = &*Box::leak(Box::new(context));
            known.push(context);
            contexts.count.fetch_add(1, Relaxed);
            context
        }))
    }

    /// The primary context of a device, which stays retained.
    pub(super) fn primary(device: i32) -> Result<&'static Context, Error> {
        let mut retained = lock(&CONTEXTS.get().retained);
        let earlier = retained.iter().rfind(|(owner, _)| *owner == device);
        // The earlier handle fails after a device reset, which calls for a new retain.
        if let Some(context) = earlier.and_then(|(_, handle)| Context::of(*handle).ok()) {
            return Ok(context);
        }
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        unsafe { Driver::get()?.cuDevicePrimaryCtxRetain(&mut handle, device) }?;
        retained.push((device, handle));
        Context::of(handle)
    }

    /// A context for memory that belongs to none: the thread's own, if that is on the device.
    pub(super) fn on_device(device: i32) -> Result<&'static Context, Error> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        let current = unsafe { Driver::get()?.cuCtxGetCurrent(&mut handle) };
        match current.and_then(|()| Context::of(handle)) {
            Ok(context) if context.gpu.ordinal() == device as usize => Ok(context),
            _ => Context::primary(device),
        }
    }
}

/// Looks for contexts that have ended, of which CUDA tells nobody: whenever a new context has
/// appeared, and otherwise once a second.
#[derive(Default)]
pub(crate) struct ContextSweep {
    count_at_last_sweep: AtomicUsize,
    pause: Cooldown,
}

impl ContextSweep {
    /// Forgets the contexts that have ended, and returns them. Returns `None` if no sweep is due.
    pub(crate) fn take_ended(&self) -> Option<Vec<&'static Context>> {
        let Contexts { known, count, .. } = CONTEXTS.get();
        let count = count.load(Relaxed);
        let is_same = self.count_at_last_sweep.load(Relaxed) == count;
        if count < 2 || (is_same && !self.pause.is_over()) {
            return None;
        }
        self.count_at_last_sweep.store(count, Relaxed);
        self.pause.start();
        let mut ended = sync::read(known).clone();
        ended.retain(|context| context.has_ended());
        for context in &ended {
            sync::write(known).retain(|other| other.id != context.id);
            context.kernel_cache.release();
        }
        Some(ended)
    }
}
