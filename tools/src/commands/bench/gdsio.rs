//! What the program does when it is called as `gdsio`. The flags mean what they do to NVIDIA's
//! tool, and standard output has only that tool's lines.

use std::path::PathBuf;

use anyhow::Result;
use gpudio::Direction;

use super::flags::Flags;
use super::workload::{Job, Target, Workload};
use super::{VERIFYING, job_file, measure, validate};
use crate::exit::Status;
use crate::output::{self, Page, listed, shown, warn};

/// The version of NVIDIA's gdsio whose flags and output these are.
const INTERFACE_VERSION: &str = "1.12";

/// gdsio's flags, served by `gpudio bench`
///
/// Unlike in `gpudio bench`, -s is the offset at which the I/O ends, and a write without it makes
/// one request for each thread.
#[derive(clap::Parser)]
#[command(
    name = "gdsio",
    arg_required_else_help = true,
    args_override_self = true
)]
pub struct Args {
    /// A job file, instead of the flags
    #[arg(value_name = "JOB_FILE")]
    words: Vec<PathBuf>,
    #[command(flatten)]
    flags: Option<Flags>,
    /// Also print each job's figures
    #[arg(short = 'J')]
    per_job: bool,
    /// Print the version
    #[arg(short = 'v')]
    version: bool,
}

pub fn run(args: Args) -> Result<Status> {
    if args.version {
        let own = env!("CARGO_PKG_VERSION");
        output::print(&format!(
            "gdsio version :{INTERFACE_VERSION}\ngpudio {own}\n"
        ))?;
        return Ok(Status::DONE);
    }
    let mut load = match (args.flags, &args.words[..]) {
        (None, [path]) => job_file::load(path)?,
        (Some(mut flags), words) if flags.jobs() > 0 => {
            // Scripts write `-V 1`, and gdsio passes over such words and over surplus values.
            if !words.is_empty() {
                warn(format!("ignoring {}", listed(words.iter().map(shown))));
            }
            flags.gpus.truncate(flags.jobs());
            flags.nodes.truncate(flags.jobs());
            flags.workload()?
        }
        _ => return Err(Status::USAGE.because("give either one job file alone, or -f or -D")),
    };
    follow_gdsio(&mut load)?;
    validate(&load)?;
    let (mut lines, mut details) = (Page::default(), Page::default());
    for (index, pass) in measure(&load, false)?.iter().enumerate() {
        if index > 0 {
            lines.line(VERIFYING);
        }
        lines.line(pass.result_line());
        if args.per_job {
            pass.render_jobs_as_gdsio(&mut lines);
        }
        pass.render_details(&mut details);
    }
    output::print(&lines.into_text())?;
    output::note(&details.into_text());
    Ok(Status::DONE)
}

/// Changes a workload to mean what the same flags mean to gdsio. Above all, a write must cover the
/// same range of the file.
fn follow_gdsio(load: &mut Workload) -> Result<()> {
    let writes = load.access.direction == Direction::Write;
    load.stops_at_end_of_file = true;
    if !(writes && load.transfer_type.is_batch()) {
        load.read_percent = 0;
    }
    for job in load.jobs.iter_mut().filter(|job| !job.has_own_size) {
        job.size = match job.size {
            Some(end) if end > job.offset => Some(end - job.offset),
            Some(_) => {
                return Err(Status::USAGE.because(
                    "the I/O goes from the offset (-o) up to the size (-s): make the size larger",
                ));
            }
            None => writes.then(|| load.io_sizes.max * threads_per_file(job)),
        };
    }
    Ok(())
}

fn threads_per_file(job: &Job) -> u64 {
    match job.target {
        Target::File(_) => job.threads as u64,
        Target::Folder(_) => 1,
    }
}
