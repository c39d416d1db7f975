//! Applies the deny list to the mount and the devices that hold a file.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use gpudio_host::{DeviceNumber, Mount, block, sysfs};

use crate::settings::DenyList;

/// Whether the list names the file's mount, its file system, or a device or driver below it.
///
/// `device` is the file's `st_dev`, or a block device's `st_rdev`. `root` holds `sys` and `dev`.
pub fn is_denied(
    deny: &DenyList,
    root: &Path,
    mount: Option<&Mount>,
    device: DeviceNumber,
) -> bool {
    let is_denied_mount = |mount: &Mount| {
        deny.mounts
            .iter()
            .any(|point| mount.point == Path::new(point))
            || deny.filesystems.contains(&mount.kind)
            || deny.drivers.contains(&mount.kind)
    };
    if mount.is_some_and(is_denied_mount) {
        return true;
    }
    let denied_devices = deny.devices.iter().filter_map(|node| {
        let node = fs::metadata(root.join(node.trim_start_matches('/'))).ok()?;
        let number = node.file_type().is_block_device().then(|| node.rdev())?;
        DeviceNumber::from_raw(number).folder(root)
    });
    let denied_devices: Vec<_> = denied_devices.collect();
    let stack = device.folder(root).map(block::stack).unwrap_or_default();
    // A drive's driver is bound to its controller, which is an ancestor of its folder in sysfs.
    let mut folders = stack.iter().flat_map(|device| device.ancestors());
    folders.any(|folder| {
        denied_devices.iter().any(|denied| denied == folder)
            || sysfs::driver(folder).is_some_and(|driver| deny.drivers.contains(&driver))
    })
}
