//! The command line.

use anyhow::Result;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Parser, Subcommand};

use crate::commands::{
    bench, check, config, cp, disable, enable, explain, load, manual, run, stats, topology, tune,
    watch,
};
use crate::exit::{self, Status};
use crate::output::{self, Format, printable, shown};

const EXAMPLES: &str = "\
Examples:
  gpudio check                              what works on this host, and how to fix the rest
  gpudio run --accelerate -- python run.py  faster loads and saves in an unchanged PyTorch program
  gpudio run --report -- python run.py      any cuFile program, and the routes that it took
  gpudio explain /data/model.bin            the route of one file, and why";

/// The fastest route between a file and GPU memory, and the reason for it
#[derive(Parser, Debug)]
#[command(name = "gpudio", version, max_term_width = 100)]
#[command(after_help = format!("{EXAMPLES}\n\n{}", exit::HELP))]
pub struct Cli {
    /// Print JSON instead of text
    #[arg(long, global = true, display_order = 900)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand, Debug)]
enum Command {
    Check(check::Args),
    Explain(explain::Args),
    Topology(topology::Args),
    Run(run::Args),
    Cp(cp::Args),
    Stats(stats::Args),
    Bench(Box<bench::Args>),
    Tune(tune::Args),
    Config(config::Args),
    Load(load::Args),
    /// Unload the kernel module, which forgets every verdict
    #[command(after_help = "Example:\n  sudo gpudio unload")]
    Unload,
    Enable(enable::Args),
    Disable(disable::Args),
    Watch(watch::Args),
    Manual(manual::ManualArgs),
    Completions(manual::CompletionsArgs),
}

/// Parses the command line, or exits with clap's message.
pub fn parse<P: Parser>() -> P {
    P::try_parse().unwrap_or_else(|error| {
        // clap prints a wrong argument unescaped, and a glob can put anyone's file name there. So
        // parse the escaped arguments, to get the same error in a form that is safe to print.
        let escaped = std::env::args_os().map(|word| shown(word).to_string());
        if let Err(mut error) = P::try_parse_from(escaped) {
            suggest_command(&P::command(), &mut error);
            error.exit();
        }
        // The escaped arguments happen to be valid, so escape the first error's text instead.
        for line in error.to_string().lines() {
            output::eprint(&(printable(line) + "\n"));
        }
        std::process::exit(error.exit_code())
    })
}

/// If the first argument is an option of some commands, adds a tip that names each.
fn suggest_command(root: &clap::Command, error: &mut clap::Error) {
    let first = std::env::args_os().nth(1).unwrap_or_default();
    let first = first.to_string_lossy();
    let option = first
        .split('=')
        .next()
        .and_then(|name| name.strip_prefix("--"));
    let (Some(option), ErrorKind::UnknownArgument) = (option, error.kind()) else {
        return;
    };
    let has_option = |command: &&clap::Command| {
        (command.get_arguments()).any(|argument| argument.get_long() == Some(option))
    };
    let tip = |command: &clap::Command| {
        let (program, command) = (root.get_name(), command.get_name());
        format!("name its command first: '{program} {command} --{option}'").into()
    };
    let tips = Vec::from_iter(root.get_subcommands().filter(has_option).map(tip));
    if !tips.is_empty() {
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips));
    }
}

impl Cli {
    pub fn run(self) -> Result<Status> {
        let format = if self.json {
            Format::Json
        } else {
            Format::Text
        };
        match &self.command {
            Command::Check(args) => check::run(args, format),
            Command::Explain(args) => explain::run(args, format),
            Command::Topology(args) => topology::run(args, format),
            Command::Run(args) => run::run(args, format),
            Command::Cp(args) => cp::run(args, format),
            Command::Stats(args) => stats::run(args, format),
            Command::Bench(args) => bench::run(args, format),
            Command::Tune(args) => tune::run(args, format),
            Command::Config(args) => config::run(args, format),
            Command::Load(args) => load::load(args, format),
            Command::Unload => load::unload(format),
            Command::Enable(args) => enable::run(args, format),
            Command::Disable(args) => disable::run(args, format),
            Command::Watch(args) => watch::run(args, format),
            Command::Manual(args) => manual::manual(args),
            Command::Completions(args) => manual::completions(args),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_is_consistent_and_has_an_example() {
        Cli::command().debug_assert();
        for command in Cli::command().get_subcommands() {
            let examples = command.get_after_help().unwrap().to_string();
            assert!(examples.contains(&format!("gpudio {}", command.get_name())));
        }
    }
}
