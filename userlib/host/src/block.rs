//! Block devices: their numbers, and how sysfs stacks them.
//!
//! The functions here name a device by its sysfs folder, with every link resolved.

use std::path::{Path, PathBuf};

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::sysfs;

/// A block device's number, written `259:0`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, Display,
)]
#[display("{major}:{minor}")]
pub struct DeviceNumber {
    /// The driver's number.
    pub major: u32,
    /// The device's number within the driver.
    pub minor: u32,
}

impl DeviceNumber {
    /// Splits an `st_dev` or `st_rdev`.
    pub fn from_raw(dev: u64) -> Self {
        Self {
            major: rustix::fs::major(dev),
            minor: rustix::fs::minor(dev),
        }
    }

    /// Parses the form `259:0`.
    pub fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.split_once(':')?;
        Some(Self {
            major: major.parse().ok()?,
            minor: minor.parse().ok()?,
        })
    }

    /// The device's sysfs folder, if the device is present.
    pub fn folder(self, root: &Path) -> Option<PathBuf> {
        let link = root.join(format!("sys/dev/block/{self}"));
        link.canonicalize().ok()
    }
}

/// Links to the devices directly below `device`: a partition's disk, or the members of an md or
/// device-mapper device. The link to a member that has left the bus leads nowhere.
pub fn lower(device: &Path) -> Vec<PathBuf> {
    if device.join("partition").exists() {
        return vec![device.join("..")];
    }
    sysfs::entries(&device.join("slaves"))
}

/// Links to the paths of an NVMe namespace, which are block devices, one for each controller.
/// A namespace without multipath is its own only path. Any other device has none.
pub fn nvme_paths(namespace: &Path) -> Vec<PathBuf> {
    if namespace.join("device/transport").exists() {
        return vec![namespace.to_owned()];
    }
    // The `device` of the multipath head nvme0n1 is its subsystem. That lists the controllers,
    // which hold the paths nvme0c0n1, nvme0c1n1 and so on.
    let Some((subsystem, number)) = sysfs::name(namespace).rsplit_once('n') else {
        return Vec::new();
    };
    let (prefix, suffix) = (format!("{subsystem}c"), format!("n{number}"));
    let is_path = |name: &str| name.starts_with(&prefix) && name.ends_with(&suffix);
    let controllers = sysfs::entries(&namespace.join("device")).into_iter();
    controllers
        .filter(|controller| controller.join("transport").exists())
        .flat_map(|controller| sysfs::entries(&controller))
        .filter(|path| is_path(sysfs::name(path)))
        .collect()
}

/// The folders of `device` and of every block device below it, NVMe paths included. The ancestors
/// of these folders are the drives' controllers and buses.
pub fn stack(device: PathBuf) -> Vec<PathBuf> {
    let mut stack = vec![device];
    let mut next = 0;
    while let Some(device) = stack.get(next) {
        for link in [lower(device), nvme_paths(device)].concat() {
            let below = link.canonicalize().ok();
            stack.extend(below.filter(|below| !stack.contains(below)));
        }
        next += 1;
    }
    stack
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_stack_leads_from_an_array_to_each_path_of_a_multipath_drive() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path().canonicalize().unwrap();
        let place = |path: &str| {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            root.join(path)
        };
        for file in [
            "subsys0/nvme0n1/nvme0n1p1/partition",
            "pci/nvme0/transport",
            "pci/nvme0/nvme0c0n1/size",
            "pci/nvme0/nvme0c0n11/size",
            "pci/nvme1/transport",
            "pci/nvme1/nvme0c1n1/size",
        ] {
            fs::write(place(file), "").unwrap();
        }
        for (link, target) in [
            ("sys/dev/block/9:0", "md0"),
            ("md0/slaves/gone", "nowhere"),
            ("md0/slaves/loop", "md0"),
            ("md0/slaves/nvme0n1p1", "subsys0/nvme0n1/nvme0n1p1"),
            ("subsys0/nvme0n1/device", "subsys0"),
            ("subsys0/nvme0", "pci/nvme0"),
            ("subsys0/nvme1", "pci/nvme1"),
        ] {
            std::os::unix::fs::symlink(root.join(target), place(link)).unwrap();
        }
        let array = DeviceNumber::parse("9:0").unwrap().folder(&root).unwrap();
        let stack = stack(array);
        assert_eq!(
            Vec::from_iter(stack.iter().map(|device| sysfs::name(device))),
            ["md0", "nvme0n1p1", "nvme0n1", "nvme0c0n1", "nvme0c1n1"]
        );
        assert_eq!(DeviceNumber::from_raw(0x901).folder(&root), None);
    }
}
