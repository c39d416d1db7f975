//! The mount table.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use gpudio::kernel::DeviceNumber;

use super::block::{Block, device_number};
use super::sysroot::Node;
use crate::output::printable;

/// File systems whose direct path calls into NVIDIA's module, with the names that people use.
const PARALLEL: &[(&str, &str)] = &[
    ("lustre", "Lustre"),
    ("beegfs", "BeeGFS"),
    ("gpfs", "GPFS"),
    ("wekafs", "Weka"),
    ("nfs", "NFS"),
    ("nfs4", "NFS"),
];

#[derive(Clone, Debug)]
pub struct Mount {
    pub id: u64,
    pub device: DeviceNumber,
    pub point: PathBuf,
    pub kind: String,
    pub source: PathBuf,
    pub options: Vec<String>,
}

impl Mount {
    pub fn all(root: &Node) -> Vec<Mount> {
        let table = root.bytes("proc/self/mountinfo").unwrap_or_default();
        let lines = table.split(|&byte| byte == b'\n');
        lines.filter_map(Mount::parse).collect()
    }

    fn parse(line: &[u8]) -> Option<Mount> {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let dash = 6 + fields.iter().skip(6).position(|field| field == b"-")?;
        let text = |at: usize| Some(printable(&String::from_utf8_lossy(fields.get(at)?)));
        let options = format!("{},{}", text(5)?, text(dash + 3)?);
        Some(Mount {
            id: text(0)?.parse().ok()?,
            device: device_number(&text(2)?)?,
            point: unescape(fields[4]),
            kind: text(dash + 1)?,
            source: unescape(fields[dash + 2]),
            options: options.split(',').map(str::to_owned).collect(),
        })
    }

    /// The mount that holds an existing path.
    pub fn holding(path: &Path) -> Option<Mount> {
        use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
        let mounts = Mount::all(&Node::live());
        let id = statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)
            .ok()
            .filter(|found| found.stx_mask & StatxFlags::MNT_ID.bits() != 0)
            .map(|found| found.stx_mnt_id);
        if let Some(mount) = mounts.iter().find(|mount| Some(mount.id) == id) {
            return Some(mount.clone());
        }
        // Kernels before 5.8 give no mount ID, nor does a file system that has shut down, which may
        // fail every look-up too.
        let path = match path.canonicalize() {
            Err(error) if error.raw_os_error() == Some(libc::EIO) => std::path::absolute(path),
            resolved => resolved,
        };
        Mount::above(&mounts, &path.ok()?).cloned()
    }

    /// The mount that holds a path without links. Of equal mount points the last covers the others.
    pub fn above<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
        (mounts.iter())
            .filter(|mount| path.starts_with(&mount.point))
            .max_by_key(|mount| mount.point.as_os_str().len())
    }

    /// The block device under the file system.
    pub fn volume(&self, root: &Node) -> Option<Block> {
        if self.device.major != 0 {
            // Never by name: another drive may have taken that of one which has left.
            return Block::numbered(root, self.device);
        }
        // btrfs reports a number of its own, and names the device only as the source.
        let source = || root.join(&self.source).resolved();
        let name = self.source.starts_with("/dev").then(source)??.name();
        Block::named(root, &name)
    }

    /// Whether the block device under the file system has left the bus.
    pub fn has_lost_its_device(&self, root: &Node) -> bool {
        // A container may show no block devices at all.
        self.device.major != 0
            && !root.has(&format!("sys/dev/block/{}", self.device))
            && !root.list("sys/dev/block").is_empty()
    }

    pub fn has_option(&self, option: &str) -> bool {
        self.options.iter().any(|own| own == option)
    }

    /// The product's name, for a file system that goes direct only with NVIDIA's module.
    pub fn parallel_name(&self) -> Option<&'static str> {
        let found = PARALLEL.iter().find(|(kind, _)| *kind == self.kind);
        found.map(|(_, name)| *name)
    }

    /// Whether people keep data here, as opposed to the kernel's and the system's own mounts.
    pub fn holds_data(&self) -> bool {
        let system = ["/proc", "/sys", "/dev", "/boot", "/snap", "/var/lib/docker"];
        let data = [
            "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "ceph", "cifs",
            "smb3", "9p", "virtiofs", "fuseblk", "fuse", "ntfs3", "exfat",
        ];
        if self.point == Path::new("/") {
            return true;
        }
        !system.iter().any(|folder| self.point.starts_with(folder))
            && (data.contains(&self.kind.as_str())
                || self.parallel_name().is_some()
                || self.kind.starts_with("fuse.") && !self.point.starts_with("/run"))
    }
}

/// Undoes the `\040` escapes of the mount table.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let octal = || u8::from_str_radix(std::str::from_utf8(rest.get(..3)?).ok()?, 8).ok();
        let escaped = (*first == b'\\').then(octal).flatten();
        bytes.push(escaped.unwrap_or(*first));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_with_optional_fields_and_escapes() {
        let line =
            br"36 35 259:1 / /mnt/my\040data rw shared:1 - ext4 /dev/nvme0n1p1 rw,data=journal";
        let mount = Mount::parse(line).unwrap();
        assert_eq!(mount.point, Path::new("/mnt/my data"));
        assert_eq!(mount.device.to_string(), "259:1");
        assert!(mount.has_option("data=journal") && mount.holds_data());
        assert!(Mount::parse(b"36 35 259:1 / /mnt rw - ext4").is_none());
    }
}
