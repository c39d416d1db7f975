//! Keeps workers on the CPUs next to their GPU.

use std::cell::Cell;

use gpudio_host::{PciAddress, PciDevice, numa};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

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
