//! CPU affinity and NUMA nodes.

use std::cell::Cell;

use gpudio_host::{PciAddress, PciDevice, numa};

/// A NUMA node, with those of its CPUs that the process may use.
#[derive(Clone, Copy)]
pub(crate) struct Node {
    pub id: u32,
    cpus: libc::cpu_set_t,
    allowed: libc::cpu_set_t,
}

/// The CPU that this thread ran on a moment ago.
pub(crate) fn current() -> usize {
    // SAFETY: no pointers.
    usize::try_from(unsafe { libc::sched_getcpu() }).unwrap_or(0)
}

thread_local! {
    static PLACED_ON: Cell<Option<Node>> = const { Cell::new(None) };
}

impl Node {
    /// `None` on a machine with one node, or if the process may use none of the node's CPUs.
    pub(crate) fn of_device(device: PciAddress) -> Option<Node> {
        if !numa::has_several_nodes() {
            return None;
        }
        let device = PciDevice::at(device);
        let (id, mut local) = (device.numa_node()?, device.local_cpus()?);
        local.retain(|&cpu| cpu < libc::CPU_SETSIZE as usize);
        // SAFETY: an all-zero set is valid, the pointer is to a local, and each CPU is in range.
        unsafe {
            let (mut allowed, mut cpus) = (std::mem::zeroed(), std::mem::zeroed());
            libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut allowed);
            for cpu in local
                .into_iter()
                .filter(|&cpu| libc::CPU_ISSET(cpu, &allowed))
            {
                libc::CPU_SET(cpu, &mut cpus);
            }
            (libc::CPU_COUNT(&cpus) > 0).then_some(Node { id, cpus, allowed })
        }
    }

    /// Moves the calling worker to `node`, or frees it from the last one. Never for callers' threads.
    pub(crate) fn place_worker(node: Option<&Node>) {
        let cpus = match (node, PLACED_ON.get()) {
            (Some(node), Some(before)) if node.id == before.id => return,
            (Some(node), _) => node.cpus,
            (None, Some(before)) => before.allowed,
            (None, None) => return,
        };
        PLACED_ON.set(node.copied());
        // SAFETY: the pointer is to a local. A failure only costs speed.
        unsafe { libc::sched_setaffinity(0, size_of::<libc::cpu_set_t>(), &cpus) };
    }
}
