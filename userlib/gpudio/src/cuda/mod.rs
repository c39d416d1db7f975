//! The CUDA driver, loaded at run time: GPUs, their memory and their streams.
//!
//! The engine works on any CUDA allocation. These types are for programs that have no other way
//! to make one. Every call leaves the thread's current context as it found it.

mod abi;
mod buffer;
mod context;
mod contexts;
mod copy_combiner;
mod copy_kernel;
mod copy_queue;
mod driver;
mod gpu;
mod health;
mod memcpy;
mod pinned_map;
mod pointer;
mod stream;

pub use buffer::{DeviceBuffer, PinnedBuffer};
pub use driver::{Error, driver_version, initialise};
pub use gpu::Gpu;
pub use stream::{Event, RawStream, Stream};

pub(crate) use abi::status;
pub(crate) use context::{Context, ContextGuard};
pub(crate) use contexts::ContextSweep;
pub(crate) use copy_kernel::{CopyKernel, PostedCopy};
pub(crate) use copy_queue::QueuedCopies;
pub(crate) use memcpy::Memcpy;
pub(crate) use pinned_map::PinnedMap;
pub(crate) use pointer::{Allocation, MemoryIdentity, identities};
pub(crate) use stream::BorrowedStream;
