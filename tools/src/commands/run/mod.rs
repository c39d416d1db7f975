//! `gpudio run`: runs any program on gpudio's libcufile.

mod accelerate;
pub mod library;
mod supervise;

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpudio::internal::{self, ProcessStats, REPORT_DIR_VARIABLE};
use gpudio::stats::Snapshot;
use serde::Serialize;
use tempfile::TempDir;

use crate::exit::Status;
use crate::output::table::Table;
use crate::output::{self, Format, Page, Report, printable, routes, shown, units, warn};

/// These three exit statuses mean what they do for `env` and `timeout`.
const OWN_FAILURE: Status = Status(125);
const CANNOT_RUN: Status = Status(126);
const NOT_FOUND: Status = Status(127);

/// Run a program on gpudio's libcufile, or speed up its PyTorch loads and saves
///
/// The exit status is the program's, or 128 plus the signal that ended it. It is 125 if gpudio
/// itself fails, 126 if the program cannot be run, and 127 if it is not found.
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  gpudio run -- python train.py
  gpudio run --accelerate --report -- torchrun --nproc-per-node 8 train.py")]
pub struct Args {
    /// Also send the loads and saves of PyTorch, safetensors, transformers, accelerate and diffusers
    /// through gpudio. The program's Python needs the gpudio package
    #[arg(long, value_name = "TENSORS", num_args = 0..=1, require_equals = true, default_missing_value = "gpu")]
    accelerate: Option<accelerate::Tensors>,
    /// At exit, print on standard error the bytes per route and each reason for a fallback, child
    /// processes included
    #[arg(long)]
    report: bool,
    /// At exit, write that report to a file, as JSON
    #[arg(long, value_name = "FILE")]
    report_json: Option<PathBuf>,
    /// Use this libcufile.so.0 of gpudio's, not the one installed with this command
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

#[derive(Serialize)]
struct Summary {
    total: Snapshot,
    processes: Vec<ProcessStats>,
    /// What the switch has served and passed by, if it was on.
    #[serde(skip_serializing_if = "Option::is_none")]
    calls: Option<Vec<accelerate::Calls>>,
}

pub fn run(args: &Args, format: Format) -> Result<Status> {
    let own_failure = |error: anyhow::Error| OWN_FAILURE.because(format!("{error:#}"));
    let mut command = prepare(args).map_err(own_failure)?;
    let not_started = |error: io::Error| {
        let status = if error.kind() == io::ErrorKind::NotFound {
            NOT_FOUND
        } else {
            CANNOT_RUN
        };
        let program = shown(&args.command[0]);
        if args.accelerate.is_some() && (args.command[0] == "all" || args.command[0] == "gpu") {
            return status.because(format!(
                "cannot run {program}: write --accelerate={program}"
            ));
        }
        status.because(format!("cannot run {program}: {error}"))
    };
    if !args.report && args.report_json.is_none() {
        return Err(not_started(command.exec()));
    }
    // A report that cannot be written should fail now, not after hours of training. An older one
    // stays until then, in case the program does not start.
    let create = |path| {
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(path);
        file.with_context(|| format!("cannot write {}", shown(path)))
    };
    let json_file = args
        .report_json
        .as_ref()
        .map(create)
        .transpose()
        .map_err(own_failure)?;
    let (folder, _parent) = report_folder()
        .context("cannot create a folder for the counters")
        .map_err(own_failure)?;
    command.env(REPORT_DIR_VARIABLE, folder.path());
    let ended = supervise::run(&mut command).map_err(not_started)?;
    let status = Status(
        ended
            .code()
            .or(ended.signal().map(|signal| 128 + signal))
            .unwrap_or(125) as u8,
    );

    let report = || -> Result<()> {
        let processes = internal::read_dir(folder.path())?;
        hand_to_outer_run(folder.path());
        let mut total = Snapshot::default();
        processes.iter().for_each(|process| total += &process.stats);
        let calls = accelerate::read_calls(folder.path())?;
        let calls = (args.accelerate.is_some() || !calls.is_empty()).then_some(calls);
        let summary = Summary {
            total,
            processes,
            calls,
        };
        if args.report {
            output::eprint(&format.render(&summary)?);
        }
        if let Some(mut file) = json_file {
            if file.metadata()?.is_file() {
                file.set_len(0)?;
            }
            file.write_all(Format::Json.render(&summary)?.as_bytes())?;
            gpudio_host::replace::flush(&file)?;
        }
        Ok(())
    };
    match report() {
        Ok(()) => Ok(status),
        Err(error) if status == Status::DONE => Err(own_failure(error.context("cannot report"))),
        Err(error) => Err(status.because(format!("cannot report: {error:#}"))),
    }
}

fn prepare(args: &Args) -> Result<Command> {
    let library = args.library.clone().map_or_else(library::find, Ok)?;
    ensure!(
        gpudio::internal::is_gpudio_library(&library),
        "{} is not gpudio's libcufile",
        shown(&library)
    );
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    library::inject(&mut command, &library)?;
    if let Some(tensors) = args.accelerate {
        accelerate::turn_on(&mut command, tensors)?;
    }
    // The library never prints, so this is the place to say why it will fail to open.
    if let Err(error) = gpudio::settings::Settings::load() {
        warn(format!("cuFile will fail to open: {error}"));
    }
    Ok(command)
}

/// If this command runs under another `gpudio run --report`, links the children's counters into
/// that one's folder, so that its report includes them.
fn hand_to_outer_run(folder: &Path) {
    let Some(outer) = internal::variable(REPORT_DIR_VARIABLE) else {
        return;
    };
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let _ = std::fs::hard_link(entry.path(), Path::new(&outer).join(entry.file_name()));
    }
}

/// Creates a folder that a child can write to even after changing user, and whose name nobody else
/// can list. Returns the folder and its parent.
fn report_folder() -> io::Result<(TempDir, TempDir)> {
    let parent = tempfile::Builder::new().prefix("gpudio-").tempdir()?;
    let folder = tempfile::Builder::new()
        .rand_bytes(20)
        .tempdir_in(&parent)?;
    std::fs::set_permissions(&parent, Permissions::from_mode(0o711))?;
    std::fs::set_permissions(&folder, Permissions::from_mode(0o1733))?;
    Ok((folder, parent))
}

impl Report for Summary {
    fn render(&self, page: &mut Page) {
        if let Some(calls) = &self.calls {
            accelerate::render(page, calls);
            if self.processes.is_empty() {
                return;
            }
            page.gap();
        }
        if self.processes.is_empty() {
            return page.hanging(
                "gpudio: ",
                "no I/O went through cuFile. For PyTorch's loads and saves, add --accelerate. \
                 `gpudio check` lists other clients that skip cuFile here.",
            );
        }
        page.heading(format_args!(
            "gpudio: {} of {}",
            if self.calls.is_some() {
                "I/O"
            } else {
                "cuFile I/O"
            },
            units::count(self.processes.len(), "process")
        ));
        routes::render(page, &self.total, None);
        if self.processes.len() > 1 {
            let mut table = Table::new([">pid", "command", ">bytes", "routes"]);
            for ProcessStats {
                pid,
                command,
                stats,
                ..
            } in &self.processes
            {
                let counts = routes::rows(stats).map(|(_, _, count)| count.bytes);
                let bytes = counts.fold(0, u64::saturating_add);
                table.row([
                    pid.to_string(),
                    printable(command),
                    units::size(bytes),
                    routes::names(stats),
                ]);
            }
            page.gap();
            page.table(2, &table);
        }
    }
}
