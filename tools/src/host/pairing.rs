//! The PCIe path between a GPU and a drive or adapter, by the rules of the kernel's P2PDMA code.

use std::fmt;

use serde::Serialize;

use super::Host;
use super::pci::{Acs, Device, NVIDIA};

const INTEL: u16 = 0x8086;
const GOOGLE: u16 = 0x1ae0;
/// Intel host bridges that forward peer traffic only between their own ports.
const WITHIN_BRIDGE: &[u16] = &[0x3c00, 0x3c01, 0x2f00, 0x2f01];
/// Intel host bridges that also forward it to one another, as of Linux 7.3.
const BETWEEN_BRIDGES: &[u16] = &[
    0x2020, 0x2030, 0x2031, 0x2032, 0x2033, 0x09a2, 0x0b25, 0x0cfe, 0x11fb, 0x1212, 0x1216, 0x4940,
    0x4942, 0x4944, 0x4946, 0x4948,
];
const NVIDIA_BRIDGES: &[u16] = &[0x2f95, 0x2f96, 0x2f97, 0x2f98];

/// How two devices reach each other, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    SameSwitch,
    HostBridge,
    AcrossSockets,
    Unreachable,
}

impl Reach {
    /// One word, for a table.
    pub fn word(self) -> &'static str {
        match self {
            Reach::SameSwitch => "switch",
            Reach::HostBridge => "bridge",
            Reach::AcrossSockets => "socket",
            Reach::Unreachable => "none",
        }
    }
}

impl fmt::Display for Reach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Reach::SameSwitch => "same switch",
            Reach::HostBridge => "through the host bridge",
            Reach::AcrossSockets => "across sockets",
            Reach::Unreachable => "unreachable",
        })
    }
}

/// The path between two devices. Paths sort best first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Path {
    pub reach: Reach,
    /// The number of PCIe links between the two devices.
    pub hops: usize,
    /// Ports of a shared switch whose ACS sends the traffic through the host bridge.
    pub redirecting_ports: Vec<String>,
    /// The two devices share a switch, and its ACS settings could not be read.
    pub acs_unknown: bool,
    /// The two devices share a switch, but the kernel lacks P2PDMA and so sends their traffic to
    /// the IOMMU.
    #[serde(skip)]
    pub iommu_bypasses_switch: bool,
}

impl Host {
    /// The path between a GPU and a drive or adapter.
    pub fn path(&self, gpu: &Device, peer: &Device) -> Path {
        let shared = (gpu.upstream.iter().zip(&peer.upstream))
            .take_while(|(a, b)| a == b)
            .count();
        let ports: Vec<&Device> = match shared.checked_sub(1) {
            Some(fork) => (gpu.upstream[fork..].iter().chain(&peer.upstream[shared..]))
                .filter_map(|address| self.pci.get(address))
                .collect(),
            None => Vec::new(),
        };
        let redirecting_ports: Vec<String> = (ports.iter())
            .filter(|port| port.acs == Acs::Redirects)
            .map(|port| port.address.clone())
            .collect();
        let iommu_bypasses_switch =
            shared > 0 && peer.is_translated() && self.machine.option("PCI_P2PDMA") == Some(false);
        let reach = if shared > 0 && redirecting_ports.is_empty() && !iommu_bypasses_switch {
            Reach::SameSwitch
        } else if !self.bridges_forward(gpu, peer) {
            Reach::Unreachable
        } else if self.on_different_sockets(gpu, peer) {
            Reach::AcrossSockets
        } else {
            Reach::HostBridge
        };
        let own_links = gpu.upstream.len() + peer.upstream.len() + 2 - 2 * shared;
        Path {
            reach,
            hops: own_links + usize::from(gpu.root != peer.root),
            redirecting_ports,
            iommu_bypasses_switch,
            acs_unknown: ports.iter().any(|port| port.acs == Acs::Unknown),
        }
    }

    /// The GPUs that are nearest to a drive or adapter, with the path to them.
    pub fn nearest_gpus(&self, peer: &Device) -> Option<(Vec<&Device>, Path)> {
        let paths: Vec<_> = self.gpus().map(|gpu| (gpu, self.path(gpu, peer))).collect();
        let best = paths.iter().map(|(_, path)| path).min()?.clone();
        let ties = paths
            .into_iter()
            .filter(|(_, path)| (path.reach, path.hops) == (best.reach, best.hops));
        Some((ties.map(|(gpu, _)| gpu).collect(), best))
    }

    fn on_different_sockets(&self, a: &Device, b: &Device) -> bool {
        // One socket can hold several NUMA nodes.
        let socket = |device: &Device| {
            let node = device.numa_node?;
            Some(self.machine.sockets.get(&node).copied().unwrap_or(node))
        };
        matches!((socket(a), socket(b)), (Some(a), Some(b)) if a != b)
    }

    /// Whether the kernel trusts the host bridges between two devices to forward peer traffic.
    fn bridges_forward(&self, a: &Device, b: &Device) -> bool {
        let listed = |device: &Device| {
            let first = (self.pci.all()).find(|d| d.root == device.root && d.upstream.is_empty());
            first.is_some_and(|bridge| match bridge.vendor {
                INTEL if WITHIN_BRIDGE.contains(&bridge.device) => a.root == b.root,
                INTEL => BETWEEN_BRIDGES.contains(&bridge.device),
                NVIDIA => NVIDIA_BRIDGES.contains(&bridge.device),
                vendor => vendor == GOOGLE,
            })
        };
        self.machine.is_amd_zen || listed(a) && listed(b)
    }
}
