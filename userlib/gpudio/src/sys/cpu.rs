//! CPU affinity and NUMA nodes.

use std::cell::Cell;
use std::fs::read_to_string;
use std::path::Path;

use crate::kernel::PciAddress;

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

/// Expands a list such as `0-3,8`.
fn listed(list: &str) -> impl Iterator<Item = usize> {
    let ranges = list.trim().split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(
            first.parse().ok()?
                ..=last
                    .parse::<usize>()
                    .ok()?
                    .min(libc::CPU_SETSIZE as usize - 1),
        )
    });
    ranges.flatten()
}

thread_local! {
    static PLACED_ON: Cell<Option<Node>> = const { Cell::new(None) };
}

impl Node {
    /// `None` on a machine with one node, or if the process may use none of the node's CPUs.
    pub(crate) fn of_device(device: PciAddress) -> Option<Node> {
        if !Path::new("/sys/devices/system/node/node1").exists() {
            return None;
        }
        let read = |name| read_to_string(format!("/sys/bus/pci/devices/{device}/{name}")).ok();
        let id = read("numa_node")?.trim().parse().ok()?;
        let local = read("local_cpulist")?;
        // SAFETY: an all-zero set is valid, the pointer is to a local, and each CPU is in range.
        unsafe {
            let (mut allowed, mut cpus) = (std::mem::zeroed(), std::mem::zeroed());
            libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut allowed);
            for cpu in listed(&local).filter(|&cpu| libc::CPU_ISSET(cpu, &allowed)) {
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

#[cfg(test)]
mod tests {
    #[test]
    fn cpu_lists_expand_and_odd_ones_are_empty() {
        let cpus = |list| super::listed(list).collect::<Vec<_>>();
        assert_eq!(cpus("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        for odd in ["", "\n", "x-y", "-1", "99999"] {
            assert_eq!(cpus(odd), [0usize; 0], "{odd:?}");
        }
    }
}
