//! `gpudio._native` binds the engine for the Python half of the package.
//!
//! The Python half checks the user's arguments and hands over raw addresses, with an object that
//! keeps their memory allocated. The engine's threads never take the GIL.
//!
//! - `memory` finds a buffer's address, and makes a `Fence` for the GPU work queued on it.
//! - `file` holds an open file, and `engine` holds the process's one engine.
//! - `batch` joins files, addresses and a fence into requests, and runs them.
//! - `tickets` tells a Python thread which batches have ended.
//! - `error` turns the engine's errors into exceptions.
//! - `header` reads and writes safetensors headers, and does no I/O.

mod batch;
mod engine;
mod error;
mod file;
mod header;
mod memory;
mod tickets;

use pyo3::prelude::*;

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        batch::{Batch, run},
        engine::{deregister, register, stats},
        error::Error,
        file::File,
        header::{build_header, parse_header},
        memory::{Fence, consumer_stream, dlpack_layout, fence, host_address},
        tickets::Tickets,
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
