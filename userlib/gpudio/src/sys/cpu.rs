//! Which CPUs our threads run on, and at what priority.

use std::cell::Cell;

use gpudio_host::{PciAddress, PciDevice, numa};
use rustix::process::{getpid, getpriority_process, setpriority_process};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// A worker then gets a quarter of a CPU that a thread of the program wants too. With much less, it
/// would hold the CUDA driver's locks for long.
const NICE_STEPS: i32 = 5;

/// A NUMA node, with those of its CPUs that the process may use.
#[derive(Clone, Copy)]
pub(crate) struct Node {
    pub id: u32,
    cpus: CpuSet,
    /// All the CPUs that the process may use, on any node.
    allowed: CpuSet,
}

/// The CPU that this thread ran on a moment ago.
pub fn current_cpu() -> usize {
    // The C library reads this from memory that it shares with the kernel, with no call at all.
    // SAFETY: the call takes no pointer.
    usize::try_from(unsafe { libc::sched_getcpu() }).unwrap_or(0)
}

thread_local! {
    static PLACED_ON: Cell<Option<Node>> = const { Cell::new(None) };
    static BOUND_TO: Cell<Option<usize>> = const { Cell::new(None) };
    static IS_LOWERED: Cell<bool> = const { Cell::new(false) };
}

/// Keeps the calling thread, which is one of ours, on one CPU. A failure only costs speed.
pub(super) fn move_to(cpu: usize) {
    if cpu < CpuSet::MAX_CPU && BOUND_TO.replace(Some(cpu)) != Some(cpu) {
        let mut only = CpuSet::new();
        only.set(cpu);
        let _ = sched_setaffinity(None, &only);
    }
}

/// Lowers the calling worker's priority below that of the program's main thread.
pub(crate) fn yield_to_program() {
    if !IS_LOWERED.replace(true) {
        // Linux gives each thread a priority of its own, and the process's id names the main one.
        let program = getpriority_process(Some(getpid()));
        let _ = program.and_then(|nice| setpriority_process(None, nice + NICE_STEPS));
    }
}

impl Node {
    /// Returns `None` on a machine with one node, or if the process may use none of its CPUs.
    pub(crate) fn of_device(address: PciAddress) -> Option<Node> {
        let device = numa::has_several_nodes().then(|| PciDevice::at(address))?;
        let (id, allowed) = (device.numa_node()?, sched_getaffinity(None).ok()?);
        let mut cpus = CpuSet::new();
        for cpu in device.local_cpus()? {
            if cpu < CpuSet::MAX_CPU && allowed.is_set(cpu) {
                cpus.set(cpu);
            }
        }
        (cpus.count() > 0).then_some(Node { id, cpus, allowed })
    }

    /// Moves the calling worker to `node`, or frees it from its last one. The program's own threads
    /// are never moved.
    pub(crate) fn place_worker(node: Option<&Node>) {
        let cpus = match (node, PLACED_ON.get()) {
            (Some(node), Some(before)) if node.id == before.id => return,
            (Some(node), _) => node.cpus,
            (None, Some(before)) => before.allowed,
            (None, None) => return,
        };
        PLACED_ON.set(node.copied());
        // A failure only costs speed.
        let _ = sched_setaffinity(None, &cpus);
    }
}
