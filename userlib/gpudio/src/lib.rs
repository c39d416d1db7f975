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
//! [`File::read_at`], [`File::write_at`] and their `_ranges` forms are safe. So are the calls for
//! many small things: [`File::gather`], [`File::read_strided`] and [`Engine::read_files`]. For
//! memory that other code owns, build a [`Request`], and [run](Engine::run) it,
//! [submit](Engine::submit) it, or [queue it on a CUDA stream](Engine::enqueue).
//!
//! `docs/architecture.md` follows a request through the crate.

#![deny(unsafe_code)]
#![warn(missing_docs)]

// The layers, from the top down. Each uses only those below it, which `tests/layers` checks.

mod api;

mod submit;

mod routes;

mod sched;

mod copy;
mod file;

mod peer;

mod nvidia;

mod error;
mod logging;
mod plan;
pub mod stats;

#[allow(unsafe_code, reason = "it wraps the CUDA driver")]
pub mod cuda;
pub mod kernel;
pub mod settings;

#[allow(unsafe_code, reason = "it wraps system calls")]
mod sys;

mod types;

pub use gpudio_host::Filesystem;

pub use api::{
    Buffer, Engine, Explanation, Extent, File, FileRead, Placement, Registered, Request, StreamOp,
    Strided,
};
pub use error::{Error, Result};
pub use file::FileFacts;
pub use plan::Piece;
pub use settings::Settings;
pub use stats::Transfer;
pub use types::{Dimension, Direction, Reason, Route, UnknownRoute};

/// What gpudio's own library, command and tests share with the engine. None of it is API.
#[doc(hidden)]
pub mod internal {
    pub use crate::file::{filesystem_obstacle, is_denied};
    pub use crate::logging::{configure_log, may_log, write_log};
    pub use crate::nvidia::{is_gpudio_library, nvidia_fs_may_serve};
    pub use crate::settings::keys::{IGNORED_KEYS, KEYS, Key, NEWEST_CUFILE};
    pub use crate::settings::load::{Entry, file_path, variable};
    pub use crate::settings::save::save_tuning;
    pub use crate::settings::value::{Kind, Value};
    pub use crate::stats::published::{REPORT_DIR_VARIABLE, process_snapshot};
    pub use crate::stats::reader::{ProcessStats, processes, read_dir};
    pub use crate::sys::callback::CallbackFn;
    pub use crate::sys::cpu::current_cpu;
    pub use crate::sys::per_process::PerProcess;
    pub use crate::sys::sync::{lock, yield_until};
    pub use crate::types::abi;
}
