//! `gpudio tune`: finds the best settings for a mount, shows the gain, and saves them on request.

mod search;
mod testbed;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpudio::internal::{file_path, save_tuning};
use gpudio::settings::{MountTuning, Settings};
use serde::Serialize;

use super::config::tuned_values;
use crate::exit::Status;
use crate::gpu;
use crate::host::mounts;
use crate::output::table::Table;
use crate::output::units::{self, GIB, MIB, parse_size, per};
use crate::output::{Format, Page, Report, Shown, good, listed, progress, shown};
use search::{MIN_GAIN, Search, mean, with_tuning};
use testbed::{ReadPattern, Testbed};

/// Find the best threads, chunk size, queue depth and smallest direct request for a mount
///
/// It reads two scratch files of its own, and changes nothing without --save. A setting is changed
/// only if it wins repeatedly by 5% or more.
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  gpudio tune /mnt/nvme
  sudo gpudio tune --save /mnt/nvme
  CUFILE_ENV_PATH_JSON=~/cufile.json gpudio tune --save /data    without root")]
pub struct Args {
    /// A folder on the mount that you may write to
    path: PathBuf,
    /// Save the result in cufile.json, where the library reads it
    #[arg(long)]
    save: bool,
    /// The GPU, by number or PCI address
    #[arg(long, default_value = "0")]
    gpu: String,
    /// About the most seconds to take
    #[arg(long, value_name = "SECONDS", default_value = "50", value_parser = clap::value_parser!(u64).range(1..=3600))]
    time: u64,
    /// The size of each scratch file [default: by the disk's speed, at most 1G]
    #[arg(long, value_parser = parse_file_size)]
    size: Option<u64>,
}

fn parse_file_size(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        size if (MIB..=64 * GIB).contains(&size) => Ok(size.next_multiple_of(MIB)),
        _ => Err("the size goes from 1M to 64G".into()),
    }
}

#[derive(Serialize)]
struct Tuned {
    mount: Shown,
    gpu: String,
    file_bytes: u64,
    seconds: f64,
    cut_short: bool,
    /// Whether `tuning` differs from what was in effect.
    improved: bool,
    tuning: MountTuning,
    comparisons: Vec<Comparison>,
    saved_to: Option<Shown>,
}

/// The speed of one read pattern before and after tuning, as medians of alternating runs.
#[derive(Serialize)]
struct Comparison {
    #[serde(flatten)]
    load: ReadPattern,
    before_bytes_per_second: f64,
    after_bytes_per_second: Option<f64>,
}

impl Comparison {
    fn gain(&self) -> Option<f64> {
        Some(per(
            self.after_bytes_per_second?,
            self.before_bytes_per_second,
        ))
    }
}

pub fn run(args: &Args, format: Format) -> Result<Status> {
    let (start, budget) = (Instant::now(), Duration::from_secs(args.time));
    let unusable = || format!("cannot use {}", shown(&args.path));
    let path = args.path.canonicalize().with_context(unusable)?;
    let folder = path.ancestors().find(|path| path.is_dir()).unwrap_or(&path);
    let mount = mounts::holding(folder).with_context(unusable)?;
    let (base, gpu) = (Settings::load()?.settings, gpu::find(&args.gpu)?);
    let mut current = base.tuning_for(folder).cloned().unwrap_or_default();
    current.path = mount.point.clone();

    let testbed = Testbed::new(folder, args.size, gpu.ordinal(), budget)?;
    let bar = progress::steps(5, "tuning");
    let mut search = Search {
        testbed: &testbed,
        base: &base,
        best: current.clone(),
        deadline: start + budget.mul_f64(0.75),
        cut_short: false,
        threshold_loads: Vec::new(),
    };
    search.run(|| bar.inc(1))?;
    let loads: Vec<ReadPattern> = Search::main_loads(&testbed)
        .into_iter()
        .chain(search.threshold_loads)
        .collect();
    let candidate = (search.best != current).then(|| with_tuning(&base, &search.best));
    let mut comparisons = compare(&testbed, &loads, &base, candidate.as_ref(), start + budget)?;
    drop(bar);

    // Judge the gain by these new runs, because the search's own runs favour the winner that they
    // chose.
    let gains: Vec<f64> = comparisons.iter().filter_map(Comparison::gain).collect();
    let improved = gains.iter().any(|&gain| gain >= MIN_GAIN) && mean(&gains) >= MIN_GAIN.sqrt();
    if !improved {
        comparisons
            .iter_mut()
            .for_each(|comparison| comparison.after_bytes_per_second = None);
    }
    let (mut tuning, file) = (if improved { search.best } else { current }, file_path());
    let saved = (args.save && improved).then(|| save_tuning(&file, &tuning));
    // JSON holds only UTF-8, so the report gets a lossy copy of the mount's path.
    tuning.path = tuning.path.to_string_lossy().into_owned().into();
    format.print(&Tuned {
        mount: shown(&mount.point),
        gpu: gpu::title(&gpu),
        file_bytes: testbed.file_size,
        seconds: start.elapsed().as_secs_f64(),
        cut_short: search.cut_short,
        improved,
        tuning,
        comparisons,
        saved_to: matches!(saved, Some(Ok(()))).then(|| shown(&file)),
    })?;
    saved
        .transpose()
        .context("use sudo, or name a file of your own in CUFILE_ENV_PATH_JSON")?;
    Ok(Status::DONE)
}

fn compare(
    testbed: &Testbed,
    loads: &[ReadPattern],
    before: &Settings,
    after: Option<&Settings>,
    deadline: Instant,
) -> Result<Vec<Comparison>> {
    let (mut befores, mut afters, start) = (Vec::new(), Vec::new(), Instant::now());
    for round in 1..=3 {
        befores.push(testbed.speeds(before, loads)?);
        afters.extend(
            after
                .map(|after| testbed.speeds(after, loads))
                .transpose()?,
        );
        if Instant::now() + start.elapsed() / round > deadline {
            break;
        }
    }
    let median = |runs: &[Vec<f64>], index: usize| {
        let mut speeds: Vec<f64> = runs.iter().map(|run| run[index]).collect();
        speeds.sort_by(f64::total_cmp);
        speeds.get(speeds.len() / 2).copied()
    };
    let comparison = |(index, load): (usize, &ReadPattern)| Comparison {
        load: *load,
        before_bytes_per_second: median(&befores, index).unwrap_or_default(),
        after_bytes_per_second: median(&afters, index),
    };
    Ok(loads.iter().enumerate().map(comparison).collect())
}

impl Report for Tuned {
    fn render(&self, page: &mut Page) {
        page.heading(format_args!("{} with {}", self.mount, self.gpu));
        let headings: &[&str] = if self.improved {
            &["", ">now", ">tuned", ">gain"]
        } else {
            &["", ">now"]
        };
        let mut table = Table::new(headings);
        for comparison in &self.comparisons {
            let now = [
                comparison.load.describe(),
                units::speed(comparison.before_bytes_per_second),
            ];
            let tuned = comparison.after_bytes_per_second.map(units::speed);
            let gain = comparison
                .gain()
                .map(|gain| format!("{:+.0}%", (gain - 1.0) * 100.0));
            table.row(now.into_iter().chain(tuned).chain(gain));
        }
        page.table(2, &table);
        page.line(format_args!(
            "  Measured on files of {}, in {:.0} s.",
            units::size(self.file_bytes),
            self.seconds
        ));
        if self.cut_short {
            page.line("  The time ran out before every value was tried; --time gives more.");
        }
        page.gap();
        if !self.improved {
            return page.line(
                "Nothing that was tried beats the settings in effect, so there is nothing to save.",
            );
        }
        page.hanging(&good("Best: "), &listed(tuned_values(&self.tuning)));
        match &self.saved_to {
            Some(file) => page.line(format_args!("Saved in {file}.")),
            None => page.line(format_args!(
                "Not saved. With --save it goes in {}.",
                shown(file_path())
            )),
        }
    }
}
