//! The `gpudio` command: which route data takes between a file and a GPU, and how to make it faster.
//!
//! `commands` has one module for each subcommand. They share a model of the host (`host`), the
//! proof before trust (`proof`), and the forms of output (`output`).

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

use std::process::ExitCode;

use exit::Status;

fn main() -> ExitCode {
    // SAFETY: no other thread exists yet. Like any Unix tool, end quietly when the reader leaves.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let result = aliases::run().unwrap_or_else(|| cli::parse::<cli::Cli>().run());
    let status = result.unwrap_or_else(|error| {
        let message = output::printable(&format!("{error:#}"));
        output::eprint(&format!("gpudio: {} {message}\n", output::bad("error:")));
        Status::of(&error)
    });
    status.into()
}
