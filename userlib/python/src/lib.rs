//! `gpudio._native` binds the engine for the Python half of the package.
//!
//! The Python half checks the user's arguments and hands over raw addresses, with an object that
//! keeps their memory allocated. The engine's threads never take the GIL.
//!
//! - `memory` finds a buffer's address, and makes a `Fence` for the GPU work queued on it.
//! - `file` holds an open file, and `engine` holds the process's one engine.
//! - `requests` joins files and addresses into requests, and `batch` runs those after a fence.
//! - `many_files` reads files that the engine opens itself.
//! - `tickets` tells a Python thread which batches have ended.
//! - `error` turns the engine's errors into exceptions.
//! - `header` reads and writes safetensors headers, and does no I/O.
//! - `crc` computes the checksums of `torch.save` archives.
//! - `shuffle` and `tar` give the loader the order of its samples, and their places in archives.

mod batch;
mod crc;
mod engine;
mod error;
mod file;
mod header;
mod many_files;
mod memory;
mod requests;
mod shuffle;
mod tar;
mod tickets;

use pyo3::prelude::*;

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        batch::{Batch, run},
        crc::{crc32_joined, crc32_of_each},
        engine::{deregister, reads_ranges_apart, register, stats},
        error::Error,
        file::File,
        header::{build_header, parse_header},
        many_files::{FileTable, file_sizes, read_files},
        memory::{Fence, consumer_stream, dlpack_layout, fence, host_address},
        shuffle::shuffled,
        tar::tar_members,
        tickets::Tickets,
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
