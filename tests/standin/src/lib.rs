//! A strict stand-in for `libcuda.so.1`. It is for tests only; see the README beside this crate.
//!
//! `api` holds the exported functions. Each passes through `gate`, then works on the model:
//! `context` and `stream` order work on `queue`s, `memory` is the address space, and `gpu` backs
//! it with plain memory or, in the lab, with a PCI BAR that the server shares out.
//!
//! No table's lock is held while a call waits for a stream.

mod api;
mod context;
mod copy;
mod copy_kernel;
mod gate;
mod gpu;
mod knobs;
mod mapping;
mod memory;
mod queue;
mod ranges;
mod status;
mod stream;
mod wire;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A value for a new handle or id. Handles are never pointers, so a stale one is an error.
fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0x1000);
    NEXT.fetch_add(16, Relaxed)
}
