// SPDX-License-Identifier: GPL-2.0

//! Work that recurs.

use kernel::prelude::*;
use kernel::types::Opaque;

use super::bindings;
use super::fault::gfp;

#[repr(C)]
struct Inner {
    /// First, so that a pointer to it is a pointer to all.
    raw: Opaque<bindings::gpudio_ticker>,
    tick: KBox<dyn Fn() + Send + Sync>,
}

/// Calls a closure about once a second, in a task. Dropping it waits for a call that has begun.
pub(crate) struct Ticker(Pin<KBox<Inner>>);

// SAFETY: any task may stop it, and the closure is `Send`.
unsafe impl Send for Ticker {}
// SAFETY: it has no methods that take `&self`.
unsafe impl Sync for Ticker {}

impl Ticker {
    pub(crate) fn start(tick: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        let inner = Inner {
            raw: Opaque::zeroed(),
            tick: KBox::new(tick, gfp()?)?,
        };
        let inner = KBox::pin(inner, gfp()?)?;
        // SAFETY: it is pinned, and `drop` stops it before it is freed.
        unsafe { bindings::gpudio_ticker_start(inner.raw.get(), Some(Self::tick)) };
        Ok(Self(inner))
    }

    /// # Safety
    ///
    /// Only the shim may call it, for the ticker of an `Inner`.
    unsafe extern "C" fn tick(raw: *mut bindings::gpudio_ticker) {
        // SAFETY: stopping waits for this call.
        (unsafe { &*raw.cast::<Inner>() }.tick)();
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        // SAFETY: `start` started it.
        unsafe { bindings::gpudio_ticker_stop(self.0.raw.get()) }
    }
}
