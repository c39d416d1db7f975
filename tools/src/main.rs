//! The `gpudio` command: which route data takes between a file and a GPU, and how to speed it up.
//!
//! [`cli`] parses the command line and calls one module of [`commands`]. If the program was called
//! as `gdscheck`, `gdsio` or `gds_stats`, then [`aliases`] parses that tool's flags instead.
//!
//! Each command has the same shape. Its `Args` are its flags, and their doc comments are its
//! `--help`. Its `run` does the work and fills a struct that implements [`output::Report`], which
//! is printed as text or as JSON. `run` returns an [`exit::Status`], or an error that `main` prints.
//!
//! The commands share these parts:
//!
//! - [`host::Host`] is a model of the machine: its kernel, PCIe tree, mounts and block devices. It
//!   is built on the `gpudio-host` crate, from this machine or from a copy of another one's `/sys`.
//! - [`proof`] moves real data between a GPU and a volume, and compares it. The kernel module
//!   serves such a *pair* only after root has recorded the result: the pair's *verdict*.
//! - [`advice`] and [`repair`] turn a [`gpudio::Reason`] into commands that fit this machine.
//! - [`buffer`], [`datafile`] and [`pattern`] are the memory, the files and the data for measuring.
//!
//! `unsafe` is allowed in three places. [`sys`] wraps system calls. [`buffer`] and the benchmark's
//! `backend` wrap the calls of the library that take raw addresses.

#![deny(unsafe_code)]

mod advice;
mod aliases;
mod buffer;
mod cli;
mod commands;
mod datafile;
mod exit;
mod gpu;
mod host;
mod lock;
mod output;
mod pattern;
mod proof;
mod repair;
mod sys;

use std::process::ExitCode;

use rustix::process::Signal;

use exit::Status;

fn main() -> ExitCode {
    // Rust ignores SIGPIPE. Like any Unix tool, this one should end quietly when its reader leaves.
    sys::signals::reset(Signal::PIPE);
    let result = aliases::run().unwrap_or_else(|| cli::parse::<cli::Cli>().run());
    let status = result.unwrap_or_else(|error| {
        let message = output::printable(&format!("{error:#}"));
        output::eprint(&format!("gpudio: {} {message}\n", output::bad("error:")));
        Status::of(&error)
    });
    status.into()
}
