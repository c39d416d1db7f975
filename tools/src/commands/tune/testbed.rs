//! The scratch files and the workloads that tuning measures on.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpudio::settings::Settings;
use gpudio::{Direction, Engine, Route};
use serde::Serialize;

use crate::commands::bench::workload::{
    Access, IoSizes, Job, RunLength, Target, TransferType, Workload,
};
use crate::commands::bench::{Outcome, runner};
use crate::datafile::{self, DataFile};
use crate::output::units::{self, GIB, MIB};
use crate::pattern::Pattern;

const PROBE_SIZE: u64 = 8 * MIB;
const BATCH: usize = 128;

/// A pattern of reads to measure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ReadPattern {
    pub cached: bool,
    pub io_size: u64,
    /// Whether the requests are random and batched. Otherwise they are sequential and blocking.
    pub batched: bool,
}

impl ReadPattern {
    pub fn sequential(cached: bool, io_size: u64) -> ReadPattern {
        ReadPattern {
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
        if self.batched {
            format!("{cache} batches of {BATCH} x {size}")
        } else {
            format!("{cache} reads of {size}")
        }
    }
}

/// Measures read patterns on two scratch files, under any settings.
pub struct Testbed {
    /// The first file is evicted before each run, and the second stays in the page cache.
    files: [DataFile; 2],
    pub file_size: u64,
    gpu: usize,
    /// The length of one measurement.
    run_time: Duration,
}

impl Testbed {
    /// Makes files that take about a tenth of `budget` to write, unless `size` is given.
    pub fn new(folder: &Path, size: Option<u64>, gpu: usize, budget: Duration) -> Result<Testbed> {
        let fitting = || {
            let start = Instant::now();
            DataFile::filled_scratch(folder, PROBE_SIZE, Pattern::fresh())?;
            let writable =
                PROBE_SIZE as f64 * budget.as_secs_f64() / 20.0 / start.elapsed().as_secs_f64();
            let max = (writable as u64).min(datafile::free_space(folder) / 8);
            anyhow::Ok(1 << max.clamp(PROBE_SIZE, GIB).ilog2())
        };
        let file_size = size.map_or_else(fitting, Ok)?;
        let file = || DataFile::filled_scratch(folder, file_size, Pattern::fresh());
        let files = [file()?, file()?];
        files[1].warm(0..file_size)?;
        Ok(Testbed {
            files,
            file_size,
            gpu,
            run_time: budget / 250,
        })
    }

    /// The size of a request that is large enough to keep every worker busy.
    pub fn large(&self) -> u64 {
        self.file_size / 4
    }

    /// The speed of each read pattern under these settings.
    pub fn speeds(&self, settings: &Settings, loads: &[ReadPattern]) -> Result<Vec<f64>> {
        let engine = Engine::new(settings.clone());
        let speed = |load: &ReadPattern| Ok(self.measure(&engine, *load)?.total.bytes_per_second);
        loads.iter().map(speed).collect()
    }

    /// The speed of a read pattern by one route, or `None` if that route does not serve it here.
    pub fn speed_by(
        &self,
        settings: &Settings,
        route: Route,
        load: ReadPattern,
    ) -> Result<Option<f64>> {
        let mut settings = settings.clone();
        settings.route = Some(route);
        settings.allow_compat_mode = true;
        let engine = Engine::new(settings);
        let outcome = self.measure(&engine, load)?;
        let was_taken = outcome.stats.bytes_by(route) == outcome.total.bytes;
        Ok(was_taken.then_some(outcome.total.bytes_per_second))
    }

    fn measure(&self, engine: &Engine, load: ReadPattern) -> Result<Outcome> {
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
                transfer_type: if load.batched {
                    TransferType::Batch
                } else {
                    TransferType::CuFile
                },
                access: Access {
                    direction: Direction::Read,
                    random: load.batched,
                },
                batch: Some(BATCH),
                io_sizes: IoSizes::fixed(load.io_size),
                length: if load.cached {
                    RunLength::For(time)
                } else {
                    RunLength::OnePassWithin(time)
                },
                ..Workload::default()
            };
            anyhow::Ok(
                runner::run(engine, &workload, &[vec![(file, 0..self.file_size)]], false)?
                    .remove(0),
            )
        };
        // Warm up first: a new engine starts its threads and grows its pools on the first requests.
        run(self.run_time / 4)?;
        run(self.run_time)
    }
}
