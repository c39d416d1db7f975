//! `gpudio stats`: the module's counters and each process's, by route and reason.

mod prometheus;
mod verdicts;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpudio::internal::{self, ProcessStats};
use gpudio::kernel::sysfs::{self, Counters, Traffic, VerdictCounts};
use gpudio::stats::Snapshot;
use gpudio::{Direction, Reason};
use serde::Serialize;

use super::config::describe_pair;
use crate::exit::Status;
use crate::output::table::Table;
use crate::output::{self, Format, Page, Report, printable, routes, units};
use verdicts::{PairState, SavedState};

/// Show the counters of the module and of each process, by route and reason
///
/// You see your own processes, and root sees all. A process appears with its first request.
#[derive(clap::Args, Debug, Default)]
#[command(after_help = "\
Examples:
  gpudio stats
  gpudio stats --watch
  gpudio stats --prometheus > /var/lib/node_exporter/gpudio.prom")]
pub struct Args {
    /// Only this process
    #[arg(short, long)]
    pub pid: Option<u32>,
    /// Keep showing them, with speeds, this many seconds apart
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "1", value_parser = parse_interval)]
    pub watch: Option<Duration>,
    /// Stop watching after this many views
    #[arg(long, requires = "watch", value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// Print Prometheus's text format
    #[arg(long, conflicts_with = "watch")]
    pub prometheus: bool,
}

pub fn parse_interval(text: &str) -> Result<Duration, String> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (0.01..=86_400.0).contains(seconds));
    let wrong = || format!("{text:?} is not a time from 0.01 to 86400 seconds");
    seconds.map(Duration::from_secs_f64).ok_or_else(wrong)
}

#[derive(Serialize)]
struct ModuleStats {
    version: Option<String>,
    total: Counters,
    verdicts: Option<VerdictCounts>,
    pairs: Vec<PairState>,
    gpus: Vec<sysfs::Gpu>,
    refusals: BTreeMap<String, u64>,
}

#[derive(Serialize)]
struct Sample {
    module: Option<ModuleStats>,
    saved_volumes: Vec<SavedState>,
    processes: Vec<ProcessStats>,
    #[serde(skip)]
    taken: Instant,
}

impl Sample {
    fn take(pid: Option<u32>) -> Result<Sample> {
        let module = || {
            anyhow::Ok(ModuleStats {
                version: sysfs::version(),
                total: sysfs::counters()?,
                verdicts: sysfs::verdict_counts()?,
                pairs: sysfs::pairs()?.into_iter().map(PairState::of).collect(),
                gpus: sysfs::gpus()?,
                refusals: sysfs::refusals()?,
            })
        };
        let module = sysfs::is_loaded().then(module).transpose();
        let module = module.context("cannot read the module's counters")?;
        let pairs = module.iter().flat_map(|module| &module.pairs);
        let pairs = Vec::from_iter(pairs.map(|state| state.pair.clone()));
        // A broken volumes.json must not cost a Prometheus scrape its other metrics.
        let saved_volumes = verdicts::saved_volumes(&pairs).unwrap_or_else(|error| {
            output::warn(format!("{error:#}"));
            Vec::new()
        });
        let mut processes = internal::processes();
        processes.retain(|process| pid.is_none_or(|pid| pid == process.pid));
        Ok(Sample {
            module,
            saved_volumes,
            processes,
            taken: Instant::now(),
        })
    }
}

/// A sample, and the one before it if speeds are wanted.
#[derive(Serialize)]
struct View<'a> {
    #[serde(flatten)]
    now: &'a Sample,
    #[serde(skip)]
    before: Option<&'a Sample>,
}

pub fn run(args: &Args, format: Format) -> Result<Status> {
    if args.prometheus && format == Format::Json {
        return Err(Status::USAGE.because("choose either --prometheus or --json"));
    }
    let mut now = Sample::take(args.pid)?;
    if let Some(pid) = args.pid {
        ensure!(
            !now.processes.is_empty(),
            "process {pid} shows no counters: it has made no request through gpudio, is another user's, or is gone"
        );
    }
    if args.prometheus {
        output::print(&prometheus::text(&now))?;
        return Ok(Status::DONE);
    }
    let redraws = args.watch.is_some() && format == Format::Text && std::io::stdout().is_terminal();
    let mut before = None;
    for shown in 1.. {
        let view = View {
            now: &now,
            before: before.as_ref(),
        };
        let text = format.render(&view)?;
        if redraws {
            // Clear the screen. This bypasses `output::print`, which would strip the codes under
            // NO_COLOR.
            print!("\x1b[H\x1b[2J");
        } else if shown > 1 && format == Format::Text {
            output::print("\n")?;
        }
        output::print(&text)?;
        let has_ended = args.pid.is_some() && now.processes.is_empty();
        match args.watch {
            Some(interval) if args.count != Some(shown) && !has_ended => {
                std::thread::sleep(interval)
            }
            _ => break,
        }
        before = Some(std::mem::replace(&mut now, Sample::take(args.pid)?));
    }
    Ok(Status::DONE)
}

fn directions(counters: &Counters) -> [(Direction, Traffic); 2] {
    [
        (Direction::Read, counters.read),
        (Direction::Write, counters.write),
    ]
}

impl View<'_> {
    fn seconds(&self) -> Option<f64> {
        Some((self.now.taken - self.before?.taken).as_secs_f64())
    }

    fn render_module(&self, page: &mut Page, module: &ModuleStats) {
        let headings = ["GPU", "", ">bytes", ">requests", ">errors", ">mean latency"].into_iter();
        let mut table = Table::new(headings.chain(self.before.map(|_| ">now")));
        for gpu in &module.gpus {
            let earlier = (self.before.and_then(|before| before.module.as_ref()))
                .and_then(|module| module.gpus.iter().find(|own| own.address == gpu.address))
                .map_or(Counters::default(), |gpu| gpu.counters);
            for ((direction, now), (_, earlier)) in directions(&gpu.counters)
                .into_iter()
                .zip(directions(&earlier))
            {
                let moved = now.bytes.saturating_sub(earlier.bytes) as f64;
                let cells = [
                    gpu.address.to_string(),
                    direction.to_string(),
                    units::size(now.bytes),
                    now.ops.to_string(),
                    now.errors.to_string(),
                    units::time(units::per(now.time_ns as f64 / 1e9, now.ops as f64)),
                ];
                let speed = self
                    .seconds()
                    .map(|seconds| units::speed(units::per(moved, seconds)));
                table.row(cells.into_iter().chain(speed));
            }
        }
        if module.gpus.is_empty() {
            page.line("  loaded; no GPU has been enabled");
        } else {
            page.table(2, &table);
        }
        for gpu in &module.gpus {
            page.line(format_args!(
                "  {}: BAR {}, {} with pages, {} registered, {} in flight",
                gpu.address,
                units::size(gpu.bar_bytes),
                units::size(gpu.pages_bytes),
                units::size(gpu.registered_bytes),
                gpu.counters.in_flight
            ));
        }
        for PairState { pair, .. } in &module.pairs {
            let lead = format!("  {} with {}: ", printable(&pair.name), pair.gpu);
            page.hanging(&lead, &describe_pair(pair));
        }
        if let Some(VerdictCounts {
            granted, lapsed, ..
        }) = module.verdicts
        {
            page.line(format_args!(
                "  verdicts: {granted} granted, {lapsed} lapsed"
            ));
        }
        for (name, count) in module.refusals.iter().filter(|(_, count)| **count > 0) {
            let cause =
                Reason::from_name(name).map_or(String::new(), |reason| format!("{reason} "));
            page.hanging(
                "  refused: ",
                &format!("{cause}({name}, {})", units::count(*count as usize, "time")),
            );
        }
    }
}

impl Report for View<'_> {
    fn render(&self, page: &mut Page) {
        match self.now.module.as_ref().and_then(|m| m.version.as_ref()) {
            Some(version) => page.heading(format_args!("Module {}", printable(version))),
            None => page.heading("Module"),
        }
        match &self.now.module {
            Some(module) => self.render_module(page, module),
            None => page.line("  not loaded"),
        }
        for volume in self.now.saved_volumes.iter().filter(|v| !v.enabled) {
            page.line(format_args!("  saved, but not enabled: {}", volume.path));
        }
        if self.now.processes.is_empty() {
            let whose = if rustix::process::geteuid().is_root() {
                ""
            } else {
                " of yours"
            };
            page.heading("Processes");
            page.line(format_args!(
                "  none{whose} has made a request; start one with `gpudio run -- COMMAND`"
            ));
        }
        for process in &self.now.processes {
            page.heading(format_args!(
                "Process {} ({})",
                process.pid,
                printable(&process.command)
            ));
            let recent = self.before.map(|before| {
                let earlier = before.processes.iter().find(|own| own.pid == process.pid);
                process
                    .stats
                    .since(earlier.map_or(&Snapshot::default(), |own| &own.stats))
            });
            routes::render(page, &process.stats, recent.as_ref().zip(self.seconds()));
        }
    }
}
