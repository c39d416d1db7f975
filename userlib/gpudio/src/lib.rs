//! The fastest route between a file and GPU memory, and the reason for it.
//!
//! An [`Engine`] opens files and runs requests. Any file that `pread` can read works, at any
//! alignment, with memory of any kind. Each request is planned into pieces that take the best
//! [`Route`] open to them, and its [`Transfer`] says which they took, with a [`Reason`] wherever
//! that was not `direct`.
//!
//! ```no_run
//! use gpudio::{Engine, cuda::Gpu};
//!
//! let engine = Engine::from_env()?;
//! let file = engine.open("model.safetensors")?;
//! let mut weights = engine.register_buffer(Gpu::get(0)?.alloc(file.size()? as usize)?)?;
//! let transfer = file.read_at(&mut weights, 0)?;
//! for share in transfer.shares() {
//!     println!("{} bytes by {} ({:?})", share.bytes, share.route, share.reason);
//! }
//! # Ok::<(), gpudio::Error>(())
//! ```
//!
//! [`File::read_at`], [`File::write_at`] and their `_ranges` forms are safe. For memory that other
//! code owns, build a [`Request`], and [run](Engine::run) it, [submit](Engine::submit) it, or
//! [queue it on a CUDA stream](Engine::enqueue).

#![warn(missing_docs)]

pub mod cuda;
pub mod kernel;
pub mod logging;
pub mod settings;
pub mod stats;

mod batch;
mod buffer;
mod engine;
mod error;
mod exec;
mod file;
mod peer;
mod plan;
mod process;
mod reason;
mod registry;
mod request;
mod route;
mod routes;
mod stream;
mod sync;
mod sys;

pub use buffer::{Buffer, Placement, Registered};
pub use engine::Engine;
pub use error::{Error, Result};
#[doc(hidden)]
pub use file::filesystem_obstacle;
pub use file::{File, FileFacts, Filesystem};
pub use plan::Piece;
pub use reason::Reason;
pub use request::{Explanation, Request};
pub use route::{Direction, Route, UnknownRoute};
pub use settings::Settings;
pub use stats::Transfer;
pub use stream::{Extent, StreamOp};
