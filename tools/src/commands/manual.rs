//! `gpudio manual` and `gpudio completions`: man pages and shell completions, made from the flags.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;
use crate::exit::Status;
use crate::output::{self, shown};

/// Write the man pages into a folder
#[derive(clap::Args, Debug)]
#[command(after_help = "Example:\n  gpudio manual ~/.local/share/man/man1")]
pub struct ManualArgs {
    /// The folder, which is created if it is missing
    folder: PathBuf,
}

/// Print completions for a shell
#[derive(clap::Args, Debug)]
#[command(after_help = "Example:\n  source <(gpudio completions bash)")]
pub struct CompletionsArgs {
    /// The shell
    shell: Shell,
}

pub fn manual(args: &ManualArgs) -> Result<Status> {
    std::fs::create_dir_all(&args.folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), &args.folder))
        .with_context(|| format!("cannot write to {}", shown(&args.folder)))?;
    Ok(Status::DONE)
}

pub fn completions(args: &CompletionsArgs) -> Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "gpudio", &mut script);
    output::print(&String::from_utf8(script)?)?;
    Ok(Status::DONE)
}
