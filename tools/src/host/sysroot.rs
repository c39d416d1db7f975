//! Reads `/sys`, `/proc` and their like, of this host or of a copy. Whatever is missing is `None`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use gpudio_host::sysfs;

use crate::output::printable;

/// A folder or a file in the tree that is being inspected.
#[derive(Clone, Debug)]
pub struct SysPath(PathBuf);

impl SysPath {
    /// The root of the running system.
    pub fn live() -> SysPath {
        SysPath::at("/")
    }

    pub fn at(path: impl Into<PathBuf>) -> SysPath {
        SysPath(path.into())
    }

    pub fn is_live_root(&self) -> bool {
        self.0 == Path::new("/")
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// A path below this one. Even an absolute `path` stays inside the inspected tree.
    pub fn join(&self, path: impl AsRef<Path>) -> SysPath {
        let path = path.as_ref();
        SysPath(self.0.join(path.strip_prefix("/").unwrap_or(path)))
    }

    /// The same path with every link followed.
    pub fn resolved(&self) -> Option<SysPath> {
        fs::canonicalize(&self.0).ok().map(SysPath)
    }

    /// The last component, escaped so that it is safe to print.
    pub fn name(&self) -> String {
        printable(&self.0.file_name().unwrap_or_default().to_string_lossy())
    }

    pub fn has(&self, path: &str) -> bool {
        self.join(path).0.exists()
    }

    /// The inode of a file, folder or link. sysfs gives a new one to whatever it creates again.
    pub fn inode(&self, path: &str) -> Option<u64> {
        Some(self.join(path).0.symlink_metadata().ok()?.ino())
    }

    pub fn bytes(&self, path: &str) -> Option<Vec<u8>> {
        fs::read(self.join(path).0).ok()
    }

    pub fn text(&self, path: &str) -> Option<String> {
        sysfs::text(&self.join(path).0)
    }

    /// The text of an attribute, escaped so that it is safe to print. An empty one gives `None`.
    pub fn label(&self, path: &str) -> Option<String> {
        let text = self.text(path)?;
        (!text.is_empty()).then(|| printable(&text))
    }

    pub fn number<T: FromStr>(&self, path: &str) -> Option<T> {
        sysfs::number(&self.join(path).0)
    }

    /// A folder's entries, with `nvme2` before `nvme10`.
    pub fn list(&self, path: &str) -> Vec<SysPath> {
        let entries = sysfs::entries(&self.join(path).0);
        entries.into_iter().map(SysPath).collect()
    }
}

/// The value of the first `key: value` line that has this key.
pub fn field(text: &str, key: &str) -> Option<String> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(name, _)| name.trim() == key)
        .map(|(_, value)| printable(value.trim()))
}
