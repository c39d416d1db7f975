//! The settings as they apply to one file.

use std::time::Duration;

use crate::settings::{MountTuning, Prefer, Settings};
use crate::sys::{arch, ring::Ring, sync::SPIN};
use crate::types::Route;

/// This many threads already fill a PCIe 5 link.
const MAX_AUTOMATIC_THREADS: usize = 16;
/// With fewer threads, demoting data takes longer than the copies gain by it.
pub(crate) const MIN_THREADS_TO_DEMOTE: usize = 8;
const CHUNK_STEP: u64 = 64 << 10;
const MAX_CHUNK: u64 = 16 << 20;

/// The general settings, with those of the file's mount over them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    pub forced: Option<Route>,
    pub allow_compat: bool,
    pub has_relay: bool,
    pub direct_min: u64,
    pub mapped_min: u64,
    /// Whether the user has asked to save CPU time. The planner picks `mapped` for no other
    /// reason, because that route can cancel a graph capture.
    pub saves_cpu: bool,
    pub threads: usize,
    /// Whether no setting gives that number, so that fewer may serve a program that pauses.
    pub spares_threads: bool,
    pub chunk_size: u64,
    pub queue_depth: usize,
    allows_io_uring: bool,
    pub max_pinned: u64,
    /// How long threads spin for work or for each other.
    pub spin: Duration,
    /// Whether there is CPU time for [`arch::demote`].
    pub demotes: bool,
}

impl Tuning {
    /// `cpus` is the number of CPUs that the process may use.
    pub(crate) fn new(settings: &Settings, cpus: usize, mount: Option<&MountTuning>) -> Tuning {
        let mount = mount.cloned().unwrap_or_default();
        let given_threads = mount.threads.unwrap_or(settings.threads);
        let threads = match given_threads {
            0 => cpus.min(MAX_AUTOMATIC_THREADS),
            threads => threads,
        };
        let chunk_size = mount.chunk_size.unwrap_or(settings.chunk_size);
        let saves_cpu = settings.prefer == Prefer::LowCpu;
        let spins = !saves_cpu && cpus > 1;
        Tuning {
            threads,
            spares_threads: given_threads == 0,
            chunk_size: chunk_size.clamp(1, MAX_CHUNK).next_multiple_of(CHUNK_STEP),
            queue_depth: mount.queue_depth.unwrap_or(settings.queue_depth).max(1),
            allows_io_uring: settings.io_uring,
            max_pinned: settings.max_pinned,
            spin: if spins { SPIN } else { Duration::ZERO },
            demotes: !saves_cpu && threads.min(cpus) >= MIN_THREADS_TO_DEMOTE && arch::can_demote(),
            forced: settings.route,
            allow_compat: settings.allow_compat_mode || settings.force_compat_mode,
            has_relay: settings.max_relay > 0,
            direct_min: mount.direct_min.unwrap_or(settings.direct_min),
            mapped_min: mount.mapped_min.unwrap_or(settings.mapped_min),
            saves_cpu,
        }
    }

    /// How many calls a job keeps in flight at a server, if each takes `len` bytes of pinned memory.
    /// They get half of `max_pinned`, so that other files' requests still find room.
    pub(crate) fn remote_calls(&self, len: u64) -> usize {
        ((self.max_pinned / 2 / len) as usize).clamp(1, self.queue_depth)
    }

    /// Whether both the settings and the kernel allow io_uring.
    pub(crate) fn uses_io_uring(&self) -> bool {
        self.allows_io_uring && Ring::is_allowed()
    }
}
