//! What the command asks of the mount table: which mount holds a path, and what lies below it.

use std::path::Path;

use gpudio_host::{Filesystem, Mount};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::block::Block;
use super::sysroot::SysPath;
use crate::output::printable;

/// Every mount, with a type that is safe to print: any user can choose a FUSE mount's subtype.
pub fn all(root: &SysPath) -> Vec<Mount> {
    let mut mounts = Mount::all(root.path());
    for mount in &mut mounts {
        mount.kind = printable(&mount.kind);
    }
    mounts
}

/// The mount that holds an existing path.
pub fn holding(path: &Path) -> Option<Mount> {
    let mounts = all(&SysPath::live());
    let id = statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)
        .ok()
        .filter(|found| found.stx_mask & StatxFlags::MNT_ID.bits() != 0)
        .map(|found| found.stx_mnt_id);
    if let Some(mount) = mounts.iter().find(|mount| Some(mount.id) == id) {
        return Some(mount.clone());
    }
    // Kernels before 5.8 give no mount ID. Neither does a file system that has shut down, and that
    // one may also fail every look-up with EIO.
    let path = match path.canonicalize() {
        Err(error) if error.raw_os_error() == Some(libc::EIO) => std::path::absolute(path),
        resolved => resolved,
    };
    Mount::innermost(&mounts, &path.ok()?).cloned()
}

/// The block device under a mount's file system.
pub fn volume(root: &SysPath, mount: &Mount) -> Option<Block> {
    if mount.device.major != 0 {
        // The source's name is not to be trusted: a new drive may have taken a removed one's name.
        return Block::numbered(root, mount.device);
    }
    // btrfs reports a device number of its own, and names the real device only as the source.
    let source = || root.join(&mount.source).resolved();
    let name = mount.source.starts_with("/dev").then(source)??.name();
    Block::named(root, &name)
}

/// Whether the block device under a mount's file system has left the bus.
pub fn has_lost_its_device(root: &SysPath, mount: &Mount) -> bool {
    // A container may show no block devices at all.
    mount.device.major != 0
        && mount.device.folder(root.path()).is_none()
        && !root.list("sys/dev/block").is_empty()
}

/// Whether people keep data on a mount, as opposed to the kernel's and the system's own mounts.
pub fn holds_data(mount: &Mount) -> bool {
    let system = ["/proc", "/sys", "/dev", "/boot", "/snap", "/var/lib/docker"];
    let data = [
        "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "ceph", "cifs", "smb3",
        "9p", "virtiofs", "fuseblk", "fuse", "ntfs3", "exfat",
    ];
    let (point, kind) = (&mount.point, mount.kind.as_str());
    if point == Path::new("/") {
        return true;
    }
    !system.iter().any(|folder| point.starts_with(folder))
        && (data.contains(&kind)
            || Filesystem::from_name(kind).nvidia_fs_product().is_some()
            || kind.starts_with("fuse.") && !point.starts_with("/run"))
}
