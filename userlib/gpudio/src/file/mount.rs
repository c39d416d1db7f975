//! Where a file lies, for the deny list and for a mount's own tuning.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::settings::DenyList;

const DEEPEST_STACK: usize = 8;

/// Whether the list names the file's mount, its file system, or a device or driver below it.
pub(super) fn is_denied(deny: &DenyList, path: &Path, device: u64) -> bool {
    let mountinfo = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let (point, kind) = mount_of(&mountinfo, path).unwrap_or_default();
    let named = |names: &[String], name: &str| names.iter().any(|listed| listed == name);
    if deny.mounts.iter().any(|mount| Path::new(mount) == point)
        || named(&deny.filesystems, &kind)
        || named(&deny.drivers, &kind)
    {
        return true;
    }
    let mut below = Vec::new();
    collect_devices(&sysfs_path(device), DEEPEST_STACK, &mut below);
    let denied_devices = deny.devices.iter().filter_map(|node| {
        let node = fs::metadata(node).ok()?;
        let number = node.file_type().is_block_device().then(|| node.rdev())?;
        sysfs_path(number).canonicalize().ok()
    });
    let denied_devices: Vec<_> = denied_devices.collect();
    // A partition's ancestors are its disk, the controller, and the buses above.
    below
        .iter()
        .flat_map(|device| device.ancestors())
        .any(|device| {
            let driver = fs::read_link(device.join("driver")).unwrap_or_default();
            denied_devices.iter().any(|denied| denied == device)
                || (driver.file_name())
                    .is_some_and(|name| named(&deny.drivers, &name.to_string_lossy()))
        })
}

fn sysfs_path(device: u64) -> PathBuf {
    format!(
        "/sys/dev/block/{}:{}",
        libc::major(device),
        libc::minor(device)
    )
    .into()
}

fn collect_devices(device: &Path, depth: usize, into: &mut Vec<PathBuf>) {
    let (Ok(device), Some(depth)) = (device.canonicalize(), depth.checked_sub(1)) else {
        return;
    };
    let is_partition = device.join("partition").exists();
    let disk = device.parent().filter(|_| is_partition).unwrap_or(&device);
    for folder in ["slaves", "multipath"] {
        for leg in fs::read_dir(disk.join(folder))
            .into_iter()
            .flatten()
            .flatten()
        {
            collect_devices(&leg.path(), depth, into);
        }
    }
    into.push(device);
}

/// The point and type of the innermost mount that holds `path`.
fn mount_of(mountinfo: &[u8], path: &Path) -> Option<(PathBuf, String)> {
    let mounts = mountinfo.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ');
        let point = unescape(fields.nth(4)?);
        let kind = fields.skip_while(|field| field != b"-").nth(1)?;
        Some((point, String::from_utf8_lossy(kind).into_owned()))
    });
    (mounts.filter(|(point, _)| path.starts_with(point)))
        .max_by_key(|(point, _)| point.as_os_str().len())
}

/// The kernel writes spaces and the like as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_mount_wins_and_names_are_unescaped() {
        let table = b"1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
                      2 1 0:9 / /my\\040data rw - xfs /dev/sdb rw\nnonsense\n";
        let find = |path: &str| mount_of(table, Path::new(path)).unwrap();
        assert_eq!(find("/my data/a"), ("/my data".into(), "xfs".into()));
        assert_eq!(find("/my database"), ("/".into(), "ext4".into()));
    }
}
