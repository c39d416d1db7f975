// SPDX-License-Identifier: GPL-2.0

//! A delayed work item that queues itself again after each run.

use kernel::prelude::*;
use kernel::types::Opaque;

use super::bindings;
use super::fault::gfp;

#[repr(C)]
struct Inner {
    /// This field comes first, so that a callback can cast its address to that of the whole.
    raw: Opaque<bindings::gpudio_ticker>,
    tick: KBox<dyn Fn() + Send + Sync>,
}

/// Calls a closure about once a second, in process context. Two calls never overlap. Dropping the
/// ticker cancels the next call, and waits for one that has begun.
pub(crate) struct Ticker(Pin<KBox<Inner>>);

// SAFETY: any task may stop the ticker, and the closure is `Send`.
unsafe impl Send for Ticker {}
// SAFETY: the type has no methods that take `&self`.
unsafe impl Sync for Ticker {}

impl Ticker {
    pub(crate) fn start(tick: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        let inner = Inner {
            raw: Opaque::zeroed(),
            tick: KBox::new(tick, gfp()?)?,
        };
        let inner = KBox::pin(inner, gfp()?)?;
        // SAFETY: the ticker is pinned, and `drop` stops it before it is freed.
        unsafe { bindings::gpudio_ticker_start(inner.raw.get(), Some(Self::tick)) };
        Ok(Self(inner))
    }

    /// # Safety
    ///
    /// Only the shim may call this, for the ticker of an `Inner`.
    unsafe extern "C" fn tick(raw: *mut bindings::gpudio_ticker) {
        // SAFETY: `drop` waits for this call before it frees the `Inner`.
        (unsafe { &*raw.cast::<Inner>() }.tick)();
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        // SAFETY: `start` started the ticker.
        unsafe { bindings::gpudio_ticker_stop(self.0.raw.get()) }
    }
}
