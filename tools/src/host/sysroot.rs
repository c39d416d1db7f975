//! Reads `/sys`, `/proc` and their like, of this host or of a copy. Whatever is missing is `None`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use gpudio_host::sysfs;

use crate::output::printable;

/// A folder or a file in the tree that is being inspected.
#[derive(Clone, Debug)]
pub struct Node(PathBuf);

impl Node {
    /// The root of the running system.
    pub fn live() -> Node {
        Node::at("/")
    }

    pub fn at(path: impl Into<PathBuf>) -> Node {
        Node(path.into())
    }

    pub fn is_live_root(&self) -> bool {
        self.0 == Path::new("/")
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn join(&self, path: impl AsRef<Path>) -> Node {
        let path = path.as_ref();
        Node(self.0.join(path.strip_prefix("/").unwrap_or(path)))
    }

    /// The same node with every link followed.
    pub fn resolved(&self) -> Option<Node> {
        fs::canonicalize(&self.0).ok().map(Node)
    }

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

    /// A one-line attribute that is safe to print.
    pub fn label(&self, path: &str) -> Option<String> {
        let text = self.text(path)?;
        (!text.is_empty()).then(|| printable(&text))
    }

    pub fn number<T: FromStr>(&self, path: &str) -> Option<T> {
        sysfs::number(&self.join(path).0)
    }

    /// A folder's entries, with `nvme2` before `nvme10`.
    pub fn list(&self, path: &str) -> Vec<Node> {
        let entries = sysfs::entries(&self.join(path).0);
        entries.into_iter().map(Node).collect()
    }
}

/// The value of the first `key: value` line that has this key.
pub fn field(text: &str, key: &str) -> Option<String> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(name, _)| name.trim() == key)
        .map(|(_, value)| printable(value.trim()))
}
