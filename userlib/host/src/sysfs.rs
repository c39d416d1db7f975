//! Reads the attribute files and the folders of sysfs and procfs.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// The text of an attribute, without the white space around it.
pub fn text(file: &Path) -> Option<String> {
    let bytes = fs::read(file).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().to_owned())
}

/// The value of an attribute that holds one decimal number.
pub fn number<T: FromStr>(file: &Path) -> Option<T> {
    text(file)?.parse().ok()
}

/// The entries of a folder, with `nvme2` before `nvme10`.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort_by_cached_key(|path| (path.as_os_str().len(), path.clone()));
    paths
}

/// The last component of a path, or nothing if that is not UTF-8.
pub(crate) fn name(path: &Path) -> &str {
    let name = path.file_name().unwrap_or_default();
    name.to_str().unwrap_or_default()
}

/// The name of the driver that is bound to the device with this sysfs folder.
pub fn driver(device: &Path) -> Option<String> {
    let driver = fs::read_link(device.join("driver")).ok()?;
    Some(name(&driver).to_owned())
}
