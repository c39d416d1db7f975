// SPDX-License-Identifier: GPL-2.0

//! Counters, kept for each CPU so that counting takes no lock, and their files in sysfs.

use kernel::prelude::*;
use kernel::sync::Arc;

use crate::refusal::Refusal;
use crate::sys::dio::Direction;
use crate::sys::fault::gfp;
use crate::sys::percpu::Counters;
use crate::sys::sysfs::{Dir, Files};
use crate::sys::trace;

const FIELDS: [&str; 4] = ["ops", "bytes", "errors", "time_ns"];
const OPS: usize = 0;
const BYTES: usize = 1;
const ERRORS: usize = 2;
const TIME_NS: usize = 3;
const IN_FLIGHT: usize = 2 * FIELDS.len();

fn index(direction: Direction, field: usize) -> usize {
    direction as usize * FIELDS.len() + field
}

/// The counters of the requests of one GPU, or of all GPUs.
///
/// Readers take no lock, so they may see a request in one counter and not yet in another.
pub(crate) struct Traffic(Arc<Counters<{ IN_FLIGHT + 1 }>>);

impl Traffic {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(Arc::new(Counters::new()?, gfp()?)?))
    }

    pub(crate) fn started(&self) {
        self.0.add(IN_FLIGHT, 1);
    }

    pub(crate) fn finished(&self, direction: Direction, bytes: u64, time_ns: u64) {
        self.0.add(index(direction, OPS), 1);
        self.0.add(index(direction, BYTES), bytes);
        self.0.add(index(direction, TIME_NS), time_ns);
        self.0.add(IN_FLIGHT, 1u64.wrapping_neg());
    }

    pub(crate) fn failed(&self, direction: Direction) {
        self.0.add(index(direction, ERRORS), 1);
    }

    pub(crate) fn publish(&self, dir: &Dir, files: &mut Files) -> Result {
        for (direction, prefix) in [(Direction::Read, "read"), (Direction::Write, "write")] {
            for (field, name) in FIELDS.into_iter().enumerate() {
                let counters = self.0.clone();
                let sum = move || counters.sum(index(direction, field));
                files.keep(dir.read_only(format_args!("{prefix}_{name}"), sum))?;
            }
        }
        // The sum may see a request's end on one CPU and miss its start on another, and be
        // negative.
        let counters = self.0.clone();
        let in_flight = move || (counters.sum(IN_FLIGHT) as i64).max(0);
        files.keep(dir.read_only("in_flight", in_flight))
    }
}

/// How many verdicts were granted and have lapsed, for one GPU or for all.
#[derive(Clone)]
pub(crate) struct Verdicts(Arc<Counters<2>>);

impl Verdicts {
    const GRANTED: usize = 0;
    const LAPSED: usize = 1;

    pub(crate) fn new() -> Result<Self> {
        Ok(Self(Arc::new(Counters::new()?, gfp()?)?))
    }

    pub(crate) fn granted(&self) {
        self.0.add(Self::GRANTED, 1);
    }

    pub(crate) fn lapsed(&self) {
        self.0.add(Self::LAPSED, 1);
    }

    pub(crate) fn publish(&self, dir: &Dir, files: &mut Files) -> Result {
        let names = [
            (Self::GRANTED, "verdicts_granted"),
            (Self::LAPSED, "verdicts_lapsed"),
        ];
        publish_each(&self.0, names, dir, files)
    }
}

/// Makes a sysfs file for each counter in `names`, which gives its index and its name.
fn publish_each<'a, const N: usize>(
    counters: &Arc<Counters<N>>,
    names: impl IntoIterator<Item = (usize, &'a str)>,
    dir: &Dir,
    files: &mut Files,
) -> Result {
    names.into_iter().try_for_each(|(index, name)| {
        let counters = counters.clone();
        files.keep(dir.read_only(name, move || counters.sum(index)))
    })
}

/// The ioctls that start I/O.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    Transfer,
    Submit,
}

/// The counters of the whole module.
pub(crate) struct Stats {
    pub(crate) traffic: Traffic,
    pub(crate) verdicts: Verdicts,
    calls: Arc<Counters<2>>,
    refusals: Arc<Counters<{ Refusal::ALL.len() + 1 }>>,
}

impl Stats {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            traffic: Traffic::new()?,
            verdicts: Verdicts::new()?,
            calls: Arc::new(Counters::new()?, gfp()?)?,
            refusals: Arc::new(Counters::new()?, gfp()?)?,
        })
    }

    pub(crate) fn called(&self, call: Call) {
        self.calls.add(call as usize, 1);
    }

    /// Counts and traces a refusal. `call` is `register`, `query` or `request`.
    pub(crate) fn refused(&self, call: &str, refusal: Refusal) {
        trace::refuse(call, refusal.name());
        self.refusals.add(refusal as usize, 1);
    }

    pub(crate) fn publish(&self, top: &Dir, files: &mut Files) -> Result {
        let dir = top.dir("stats")?;
        self.traffic.publish(&dir, files)?;
        self.verdicts.publish(&dir, files)?;
        let calls = [
            (Call::Transfer as usize, "transfer_calls"),
            (Call::Submit as usize, "submit_calls"),
        ];
        publish_each(&self.calls, calls, &dir, files)?;
        let refusals = Refusal::ALL.iter().map(|&it| (it as usize, it.name()));
        publish_each(&self.refusals, refusals, &top.dir("refusals")?, files)
    }
}
