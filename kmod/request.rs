// SPDX-License-Identifier: GPL-2.0

//! One read or write: checks it, issues it as direct I/O, and counts its result.

use core::num::NonZeroU64;

use kernel::prelude::*;
use kernel::sync::Arc;

use crate::completions::Slot;
use crate::flags::is_trial;
use crate::gpu::Gpu;
use crate::outcome::{Outcome, Stop};
use crate::pair::Pair;
use crate::plan;
use crate::refusal::{Failure, Refusal};
use crate::region::{Memory, Region};
use crate::state::Driver;
use crate::sys::block::Priority;
use crate::sys::dio::{Dio, Direction, End, EndIo, Prepared, Report};
use crate::sys::file::{File, Scratch};
use crate::sys::{task, trace, uapi};
use crate::target::{self, Target};
use crate::usage::Usage;

/// A request as user space gave it. Nothing in it has been checked yet.
pub(crate) struct Request<'a> {
    pub(crate) driver: &'a Arc<Driver>,
    pub(crate) usage: &'a Arc<Usage>,
    pub(crate) raw: &'a uapi::gpudio_request,
    /// The region that the request names, or `None` if the client has none of that number.
    pub(crate) region: Option<Arc<Region>>,
    pub(crate) scratch: Scratch,
}

/// A request after its checks. `E` is the handler that will be called when its I/O ends.
enum Checked<E> {
    /// The request has ended without I/O: it failed a check, or has no bytes that DMA can move.
    Finished(Outcome),
    /// The request has passed, and its I/O can start.
    Ready(Prepared<Memory, E>, Issued),
}

impl Request<'_> {
    /// Runs the request, and waits for its outcome.
    pub(crate) fn run(self) -> Outcome {
        match self.prepare::<()>() {
            Checked::Finished(outcome) => outcome,
            Checked::Ready(transfer, issued) => issued.complete(transfer.run()),
        }
    }

    /// Starts the request. Its outcome goes into `slot`, which may happen before this returns.
    pub(crate) fn start(self, slot: Slot) {
        match self.prepare() {
            Checked::Finished(outcome) => slot.fill(outcome),
            Checked::Ready(transfer, issued) => transfer.start(AsyncRequest { issued, slot }),
        }
    }

    fn prepare<E: EndIo>(&self) -> Checked<E> {
        let direction = match u32::from(self.raw.direction) {
            uapi::GPUDIO_READ => Direction::Read,
            uapi::GPUDIO_WRITE => Direction::Write,
            _ => return Checked::Finished(Outcome::failed(EINVAL)),
        };
        self.try_prepare(direction).unwrap_or_else(|failure| {
            let gpu = self.region.as_ref().map(|region| &*region.gpu);
            count_failure(self.driver, gpu, direction, failure);
            Checked::Finished(Outcome::failed(failure))
        })
    }

    /// Checks the region, the file, the verdict and the alignment, and then plans and prepares the
    /// I/O.
    fn try_prepare<E: EndIo>(&self, direction: Direction) -> Result<Checked<E>, Failure> {
        let raw = self.raw;
        let trial = is_trial(raw.flags.into())?;
        if raw.length == 0 {
            return Ok(Checked::Finished(Outcome::nothing(Stop::Done)));
        }
        let wanted = raw.file_offset..raw.file_offset.saturating_add(raw.length);
        if raw.length > uapi::GPUDIO_MAX_LENGTH.into() || wanted.end > i64::MAX as u64 {
            return Err(EINVAL.into());
        }
        let region = self.region.as_ref().ok_or(ENOENT)?;
        region.check(raw.region_offset, raw.length, direction)?;
        let file = File::get(raw.fd)?;
        if !target::is_open_for(&file, direction) {
            return Err(EBADF.into());
        }

        let gpu = &region.gpu;
        let target = Target::inspect(&file)?;
        let pair = Gpu::verdict(Some(gpu), Some(&gpu.device), &target.disk, trial)?;
        target.allows(&file, direction, pair.allows(direction))?;
        let alignment = target.alignment(direction);
        if raw.file_offset % alignment != 0
            || raw.length % alignment != 0
            || raw
                .region_offset
                .checked_rem(target.memory_alignment.into())
                != Some(0)
        {
            return Err(Refusal::Misaligned.into());
        }

        let planned = match direction {
            Direction::Read => plan::read(&file, wanted, alignment, self.scratch)?,
            Direction::Write => plan::write(&file, wanted, alignment)?,
        };
        if planned.bytes == 0 {
            return Ok(Checked::Finished(planned));
        }
        // Bios of different priorities never merge. md clears `REQ_NOMERGE`, so on md only the
        // GPU's priority hint keeps its bios apart from others. There the hint must go on a
        // priority that the caller's cgroup will not replace.
        let priority = if pair.volume().allows_merging() {
            file.effective_priority()
        } else {
            Priority::of_task()
        };
        let dio = Dio {
            file,
            file_offset: raw.file_offset,
            memory: region.memory()?,
            part: raw.region_offset..raw.region_offset + planned.bytes,
            direction,
            priority: priority.with_hint(gpu.priority_hint),
        };
        let transfer = dio.prepare().map_err(|error| match error {
            _ if error == ENODEV => Refusal::ForeignPages.into(),
            _ => Failure::from(error),
        })?;
        trace::submit(raw, gpu.address, target.disk.number(), planned.bytes);
        self.usage.started();
        self.driver.stats.traffic.started();
        gpu.traffic.started();
        let issued = Issued {
            driver: self.driver.clone(),
            usage: self.usage.clone(),
            cookie: raw.cookie,
            gpu: gpu.clone(),
            pair,
            direction,
            alignment,
            planned,
            started: task::now(),
        };
        Ok(Checked::Ready(transfer, issued))
    }
}

/// The record of an issued request, with which the file system's report becomes an [`Outcome`].
struct Issued {
    driver: Arc<Driver>,
    usage: Arc<Usage>,
    cookie: u64,
    gpu: Arc<Gpu>,
    pair: Arc<Pair>,
    direction: Direction,
    alignment: NonZeroU64,
    planned: Outcome,
    started: u64,
}

impl Issued {
    /// Works out the request's outcome, and traces and counts it.
    fn complete(self, report: Report) -> Outcome {
        let outcome = self.outcome(report);
        let time = task::now().saturating_sub(self.started);
        trace::complete(&outcome.encode(self.cookie), time);
        self.usage.finished(self.direction, outcome.bytes);
        for traffic in [&self.driver.stats.traffic, &self.gpu.traffic] {
            traffic.finished(self.direction, outcome.bytes, time);
        }
        if let Stop::Failed(failure) = outcome.stop {
            count_failure(&self.driver, Some(&self.gpu), self.direction, failure);
        }
        outcome
    }

    fn outcome(&self, report: Report) -> Outcome {
        // A leg that joined the volume during the I/O has not been proved, and may have lost the
        // data without an error.
        if self.pair.has_lapsed() {
            return match report.end {
                End::Failed(error) => Outcome::failed(error),
                _ => Outcome::failed(Refusal::VerdictLapsed),
            };
        }
        let tail = report.bytes % self.alignment;
        let bytes = report.bytes - tail;
        let stop = match report.end {
            End::Complete => self.planned.stop,
            End::Failed(error) => Stop::Failed(error.into()),
            End::Copied => Stop::Failed(Refusal::PageCacheBusy.into()),
            End::Short if bytes != 0 => Stop::Short,
            // The file was truncated after the plan was made.
            End::Short if self.direction == Direction::Read => Stop::EndOfFile { tail },
            End::Short => Stop::Failed(EIO.into()),
        };
        Outcome { bytes, stop }
    }
}

/// A request of the submit ioctl whose I/O is in flight.
struct AsyncRequest {
    issued: Issued,
    slot: Slot,
}

impl EndIo for AsyncRequest {
    fn end_io(self, report: Report) {
        self.slot.fill(self.issued.complete(report));
    }
}

fn count_failure(driver: &Driver, gpu: Option<&Gpu>, direction: Direction, failure: Failure) {
    match failure {
        Failure::Refused(refusal) => driver.stats.refused("request", refusal),
        Failure::Error(_) => {
            driver.stats.traffic.failed(direction);
            if let Some(gpu) = gpu {
                gpu.traffic.failed(direction);
            }
        }
    }
}
