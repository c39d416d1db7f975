//! libcufile.so.0: the cuFile C interface on the gpudio engine.
//!
//! This crate checks arguments, keeps handles and turns errors into codes; the engine does all
//! I/O. `include/cufile.h` says what each function does and what its pointers must point to.
//!
//! What cuFile calls the *driver* is a count of opens, with the settings. The first use after an
//! open starts a *session*, which holds the engine and the registered files and streams, and which
//! the last close ends. C callers know files and batches by *tokens*, which are never addresses.

#![allow(non_snake_case, reason = "the C interface fixes the names")]

// The exported functions, each group in one file.
mod batch;
mod buffers;
mod driver;
mod handles;
mod io;
mod parameters;
mod pci;
mod report;
mod stats;
mod stream;

// The state behind them.
mod counters;
#[deny(unsafe_code)]
mod events;
#[deny(unsafe_code)]
mod files;
#[deny(unsafe_code)]
mod peer_flags;
#[deny(unsafe_code)]
mod session;
#[deny(unsafe_code)]
mod tokens;

// The border with C.
mod caller;
mod pointer;
mod status;
