//! The PCI devices of a host, as sysfs shows them.

use std::collections::BTreeMap;
use std::fmt;

use gpudio_host::{PciAddress, PciDevice, pci_ancestors, sysfs};
use serde::Serialize;

use super::sysroot::{SysPath, field};
use crate::output::printable;

pub const NVIDIA: u16 = 0x10de;
const AMD: u16 = 0x1002;

/// The part that a device plays in peer-to-peer I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Gpu,
    Nvme,
    Rdma,
    Bridge,
    Other,
}

/// Whether a port's Access Control Services send peer traffic up to the host bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Acs {
    Off,
    Redirects,
    /// The setting could not be read, because only root sees the extended configuration space.
    Unknown,
}

/// The speed and width of a link.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Link {
    pub gigatransfers: f32,
    pub lanes: u32,
}

impl Link {
    fn read(node: &SysPath, prefix: &str) -> Option<Link> {
        let speed = node.text(&format!("{prefix}_link_speed"))?;
        Some(Link {
            gigatransfers: speed.split_whitespace().next()?.parse().ok()?,
            lanes: node
                .number(&format!("{prefix}_link_width"))
                .filter(|lanes| (1..=32).contains(lanes))?,
        })
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GT/s x{}", self.gigatransfers, self.lanes)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Device {
    pub address: String,
    pub role: Role,
    pub vendor: u16,
    pub device: u16,
    pub model: Option<String>,
    /// The kernel's name for an NVMe controller or an RDMA adapter.
    pub name: Option<String>,
    pub driver: Option<String>,
    pub numa_node: Option<u32>,
    /// The root bus, such as `pci0000:00`.
    pub root: String,
    /// The bridges above the device, from the root port down.
    pub upstream: Vec<String>,
    pub link: Option<Link>,
    pub max_link: Option<Link>,
    pub largest_bar: u64,
    /// The kernel's name for the kind of IOMMU domain: `identity`, `DMA`, `DMA-FQ`.
    pub iommu: Option<String>,
    pub acs: Acs,
}

impl Device {
    fn read(root: &SysPath, pci: &PciDevice) -> Option<Device> {
        let node = SysPath::at(pci.path()).resolved()?;
        let address = node.name();
        let (bus, upstream) = ancestry(&node)?;
        let (vendor, device) = pci.ids()?;
        let controller = node.list("nvme").into_iter().next();
        let adapter = node.list("infiniband").into_iter().next();
        let role = match pci.class()? {
            0x0300 | 0x0302 | 0x0380 | 0x1200 if matches!(vendor, NVIDIA | AMD) => Role::Gpu,
            0x0108 => Role::Nvme,
            0x0604 => Role::Bridge,
            _ if adapter.is_some() => Role::Rdma,
            _ => Role::Other,
        };
        let model = match role {
            Role::Gpu => root
                .text(&format!("proc/driver/nvidia/gpus/{address}/information"))
                .and_then(|text| field(&text, "Model")),
            Role::Nvme => controller.as_ref().and_then(|node| node.label("model")),
            Role::Rdma => adapter.as_ref().and_then(|node| node.label("hca_type")),
            _ => None,
        };
        Some(Device {
            address,
            role,
            vendor,
            device,
            model,
            name: controller.or(adapter).map(|node| node.name()),
            driver: sysfs::driver(pci.path()).map(|name| printable(&name)),
            numa_node: pci.numa_node(),
            root: bus,
            upstream,
            link: Link::read(&node, "current"),
            max_link: Link::read(&node, "max"),
            largest_bar: pci.largest_bar().unwrap_or(0),
            iommu: node.label("iommu_group/type"),
            // Reading the configuration space wakes a sleeping device, so only bridges are read.
            acs: match role {
                Role::Bridge => node.bytes("config").map_or(Acs::Unknown, |c| acs(&c)),
                _ => Acs::Off,
            },
        })
    }

    /// Whether the IOMMU translates this device's DMA addresses.
    pub fn is_translated(&self) -> bool {
        self.iommu.as_ref().is_some_and(|t| t.starts_with("DMA"))
    }

    /// The model, or failing that the vendor and device numbers.
    pub fn model_or_id(&self) -> String {
        let id = || format!("[{:04x}:{:04x}]", self.vendor, self.device);
        self.model.clone().unwrap_or_else(id)
    }

    /// The kernel's name for the device, such as `nvme0`, or else its address.
    pub fn short_name(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.address)
    }
}

/// Every PCI device, by address.
#[derive(Debug, Default)]
pub struct Bus(BTreeMap<String, Device>);

impl Bus {
    pub fn read(root: &SysPath) -> Bus {
        let devices = PciDevice::all(root.path()).filter_map(|pci| Device::read(root, &pci));
        Bus(devices.map(|d| (d.address.clone(), d)).collect())
    }

    pub fn get(&self, address: &str) -> Option<&Device> {
        self.0.get(address)
    }

    pub fn all(&self) -> impl Iterator<Item = &Device> {
        self.0.values()
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Device> {
        self.all().filter(move |device| device.role == role)
    }

    /// Marks a device as a GPU because CUDA offers it, whatever its PCI class says.
    pub fn mark_gpu(&mut self, address: &str, model: &str) {
        if let Some(device) = self.0.get_mut(address) {
            device.role = Role::Gpu;
            device.model = Some(model.to_owned());
        }
    }
}

/// The nearest root bus above the device in `folder`, and the bridges between the two.
fn ancestry(folder: &SysPath) -> Option<(String, Vec<String>)> {
    let address: PciAddress = folder.name().parse().ok()?;
    let mut bridges = pci_ancestors(folder.path());
    // Intel's VMD is a device with a root bus of its own below it, in another domain.
    bridges.retain(|bridge| bridge.domain == address.domain);
    let bus = SysPath::at(folder.path().ancestors().nth(bridges.len() + 1)?);
    let bridges = bridges.iter().map(PciAddress::to_string);
    Some((bus.name(), bridges.collect()))
}

/// Finds the ACS capability in a configuration space and reads its control register.
fn acs(config: &[u8]) -> Acs {
    const EXTENDED: usize = 0x100;
    const ACS_ID: u32 = 0x0d;
    /// Request redirect, completion redirect and egress control: the bits that the kernel tests.
    const REDIRECTS: u32 = 0x04 | 0x08 | 0x20;
    if config.len() < EXTENDED {
        return Acs::Unknown;
    }
    let word = |at: usize| Some(u32::from_le_bytes(config.get(at..at + 4)?.try_into().ok()?));
    let mut at = EXTENDED;
    // The bound on the iterations ends a capability list that loops.
    for _ in 0..config.len() / 4 {
        let Some(header) = word(at) else { break };
        if header & 0xffff == ACS_ID {
            let control = word(at + 4).unwrap_or(0) >> 16;
            if control & REDIRECTS != 0 {
                return Acs::Redirects;
            }
        }
        at = (header >> 20) as usize & !3;
        if at < EXTENDED {
            break;
        }
    }
    Acs::Off
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn acs_is_found_along_the_capability_list() {
        let mut config = vec![0; 4096];
        config[0x100..0x104].copy_from_slice(&0x1480_0001u32.to_le_bytes());
        config[0x148..0x14c].copy_from_slice(&0x1000_000du32.to_le_bytes());
        assert_eq!(acs(&config), Acs::Off, "and a list that loops ends");
        config[0x14e] = 0x1d;
        assert_eq!(acs(&config), Acs::Redirects);
        assert_eq!(acs(&config[..64]), Acs::Unknown);
        assert_eq!(acs(&config[..256]), Acs::Off);
    }

    #[test]
    fn a_drive_behind_vmd_hangs_from_that_root_bus() {
        let root = tempfile::tempdir().unwrap();
        let (root, drive) = (SysPath::at(root.path()), "10000:e1:00.0");
        let above = "sys/devices/pci0000:00/0000:00:0e.0/pci10000:e0/10000:e0:06.0";
        let (folder, links) = (
            root.join(above).join(drive),
            root.join("sys/bus/pci/devices"),
        );
        std::fs::create_dir_all(folder.path()).unwrap();
        std::fs::create_dir_all(links.path()).unwrap();
        std::os::unix::fs::symlink(folder.path(), links.join(drive).path()).unwrap();
        for name in ["class", "vendor", "device"] {
            std::fs::write(folder.join(name).path(), "0x010802").unwrap();
        }
        let bus = Bus::read(&root);
        assert_eq!(bus.get(drive).unwrap().root, "pci10000:e0");
        assert_eq!(bus.get(drive).unwrap().upstream, ["10000:e0:06.0"]);
    }
}
