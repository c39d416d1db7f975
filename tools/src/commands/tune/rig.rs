//! The scratch files and the workloads that tuning measures on.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpudio::settings::Settings;
use gpudio::{Direction, Engine, Route};
use serde::Serialize;

use crate::commands::bench::workload::{Access, IoSizes, Job, Length, Target, Way, Workload};
use crate::commands::bench::{Outcome, runner};
use crate::datafile::{self, DataFile};
use crate::output::units::{self, GIB, MIB};
use crate::pattern::Pattern;

const PROBE: u64 = 8 * MIB;
const BATCH: usize = 128;

/// A kind of read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Load {
    pub cached: bool,
    pub io_size: u64,
    /// Random requests in batches, not sequential ones in turn.
    pub batched: bool,
}

impl Load {
    pub fn sequential(cached: bool, io_size: u64) -> Load {
        Load {
            cached,
            io_size,
            batched: false,
        }
    }

    pub fn describe(&self) -> String {
        let (cache, size) = (
            if self.cached { "cached" } else { "uncached" },
            units::size(self.io_size),
        );
        match self.batched {
            true => format!("{cache} batches of {BATCH} x {size}"),
            false => format!("{cache} reads of {size}"),
        }
    }
}

pub struct Rig {
    /// One that is evicted before each run, and one that stays in the page cache.
    files: [DataFile; 2],
    pub file_size: u64,
    gpu: usize,
    slice: Duration,
}

impl Rig {
    /// Makes files that take about a tenth of `budget` to write, unless `size` is given.
    pub fn new(folder: &Path, size: Option<u64>, gpu: usize, budget: Duration) -> Result<Rig> {
        let fitting = || {
            let start = Instant::now();
            DataFile::filled_scratch(folder, PROBE, Pattern::fresh())?;
            let writable =
                PROBE as f64 * budget.as_secs_f64() / 20.0 / start.elapsed().as_secs_f64();
            let most = (writable as u64).min(datafile::free_space(folder) / 8);
            anyhow::Ok(1 << most.clamp(PROBE, GIB).ilog2())
        };
        let file_size = size.map_or_else(fitting, Ok)?;
        let file = || DataFile::filled_scratch(folder, file_size, Pattern::fresh());
        let files = [file()?, file()?];
        files[1].warm(0..file_size)?;
        Ok(Rig {
            files,
            file_size,
            gpu,
            slice: budget / 250,
        })
    }

    /// The size of a request that is large enough to keep every worker busy.
    pub fn large(&self) -> u64 {
        self.file_size / 4
    }

    /// The speed of each load under these settings.
    pub fn speeds(&self, settings: &Settings, loads: &[Load]) -> Result<Vec<f64>> {
        let engine = Engine::new(settings.clone());
        let speed = |load: &Load| Ok(self.measure(&engine, *load)?.total.bytes_per_second);
        loads.iter().map(speed).collect()
    }

    /// The speed of a load by one route, or `None` if that route does not serve it here.
    pub fn speed_by(&self, settings: &Settings, route: Route, load: Load) -> Result<Option<f64>> {
        let mut settings = settings.clone();
        settings.route = Some(route);
        settings.allow_compat_mode = true;
        let engine = Engine::new(settings);
        let outcome = self.measure(&engine, load)?;
        let was_taken = outcome.stats.bytes_by(route) == outcome.total.bytes;
        Ok(was_taken.then_some(outcome.total.bytes_per_second))
    }

    fn measure(&self, engine: &Engine, load: Load) -> Result<Outcome> {
        let file = &self.files[usize::from(load.cached)];
        let run = |time| {
            if !load.cached {
                datafile::evict(&file.plain)?;
            }
            let workload = Workload {
                jobs: vec![Job {
                    gpu: self.gpu,
                    ..Job::new("tune", Target::File("".into()))
                }],
                way: if load.batched {
                    Way::Batch
                } else {
                    Way::CuFile
                },
                access: Access {
                    direction: Direction::Read,
                    random: load.batched,
                },
                batch: Some(BATCH),
                io_sizes: IoSizes::fixed(load.io_size),
                length: if load.cached {
                    Length::For(time)
                } else {
                    Length::OnePassWithin(time)
                },
                ..Workload::default()
            };
            anyhow::Ok(
                runner::run(engine, &workload, &[vec![(file, 0..self.file_size)]], false)?
                    .remove(0),
            )
        };
        // A new engine starts its threads and grows its pools on the first requests.
        run(self.slice / 4)?;
        run(self.slice)
    }
}
