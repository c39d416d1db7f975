//! A PCI device, as sysfs shows it.

use std::path::{Path, PathBuf};

use crate::{PciAddress, numa, sysfs};

const DEVICES: &str = "sys/bus/pci/devices";
/// The `resource` attribute lists the BARs first, then the expansion ROM and other windows.
const BAR_COUNT: usize = 6;

/// The sysfs folder of a PCI function. Each method reads sysfs anew.
#[derive(Clone, Debug)]
pub struct PciDevice(PathBuf);

impl PciDevice {
    /// The device at this address on this machine. If there is none, its methods return `None`.
    pub fn at(address: PciAddress) -> PciDevice {
        PciDevice(format!("/{DEVICES}/{address}").into())
    }

    /// Every device, in the order of their addresses. Containers and some guests show none.
    pub fn all(root: &Path) -> impl Iterator<Item = PciDevice> + use<> {
        let folders = sysfs::entries(&root.join(DEVICES));
        folders.into_iter().map(PciDevice)
    }

    /// The device's folder, whose name is its address.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The device's base class and subclass, such as `0x0108` for NVMe.
    pub fn class(&self) -> Option<u64> {
        Some(self.hex("class")? >> 8)
    }

    /// The device's vendor ID and device ID.
    pub fn ids(&self) -> Option<(u16, u16)> {
        Some((self.hex("vendor")? as u16, self.hex("device")? as u16))
    }

    /// The device's NUMA node. It is `None` also where the firmware names no node.
    pub fn numa_node(&self) -> Option<u32> {
        sysfs::number(&self.0.join("numa_node"))
    }

    /// The CPUs of the device's NUMA node.
    pub fn local_cpus(&self) -> Option<Vec<usize>> {
        numa::cpu_list(&self.0.join("local_cpulist"))
    }

    /// The size in bytes of the device's largest BAR. Peers reach a GPU's memory through that one.
    pub fn largest_bar(&self) -> Option<u64> {
        let size = |line: &str| {
            let mut numbers = line.split_whitespace().map(parse_hex);
            let (start, end) = (numbers.next()??, numbers.next()??);
            (end > start).then(|| (end - start).saturating_add(1))
        };
        let resources = sysfs::text(&self.0.join("resource"))?;
        resources.lines().take(BAR_COUNT).filter_map(size).max()
    }

    fn hex(&self, attribute: &str) -> Option<u64> {
        parse_hex(&sysfs::text(&self.0.join(attribute))?)
    }
}

/// The addresses of the PCI devices above a folder of sysfs, from the top down. Above a PCI device
/// these are its bridges, and above a drive the last one is its controller.
pub fn pci_ancestors(folder: &Path) -> Vec<PciAddress> {
    let folder = folder.canonicalize().unwrap_or_default();
    let above = folder.parent().into_iter().flatten();
    let addresses = above.filter_map(|name| name.to_str()?.parse().ok());
    addresses.collect()
}

fn parse_hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_gpu_behind_a_switch() {
        let root = tempfile::tempdir().unwrap();
        let folder = "sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0/0000:3b:00.0";
        let (folder, links) = (root.path().join(folder), root.path().join(DEVICES));
        fs::create_dir_all(&folder).unwrap();
        fs::create_dir_all(&links).unwrap();
        std::os::unix::fs::symlink(&folder, links.join("0000:3b:00.0")).unwrap();
        let [gpu] = &Vec::from_iter(PciDevice::all(root.path()))[..] else {
            panic!("there is one device");
        };
        assert_eq!((gpu.class(), gpu.largest_bar()), (None, None));

        let unused = "0x0 0x0 0x0\n".repeat(4);
        let bars = format!("0x1000 0x1fff 0x0\n0x20000 0x2ffff 0x0\n{unused}0x0 0xffffff 0x0\n");
        for (name, text) in [
            ("class", "0x030200\n"),
            ("vendor", "0x10de\n"),
            ("device", "0x2330\n"),
            ("numa_node", "-1\n"),
            ("resource", &bars),
        ] {
            fs::write(folder.join(name), text).unwrap();
        }
        assert_eq!(gpu.class(), Some(0x0302));
        assert_eq!(gpu.ids(), Some((0x10de, 0x2330)));
        assert_eq!((gpu.numa_node(), gpu.largest_bar()), (None, Some(0x10000)));
        let bridges = Vec::from_iter(pci_ancestors(gpu.path()).iter().map(PciAddress::to_string));
        assert_eq!(bridges, ["0000:00:01.0", "0000:01:00.0"]);
    }
}
