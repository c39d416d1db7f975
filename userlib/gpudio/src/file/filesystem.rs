//! Kinds of file system, and what each means for the routes.

use serde::Serialize;

use crate::Reason;

/// What holds a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Filesystem {
    /// No file system: the file is a block device.
    Block,
    /// Also ext2 and ext3.
    Ext4,
    Xfs,
    Btrfs,
    F2fs,
    /// Also ramfs and hugetlbfs.
    Tmpfs,
    Overlayfs,
    Fuse,
    Nfs,
    Lustre,
    BeeGfs,
    Gpfs,
    Weka,
    Other,
}

impl Filesystem {
    /// From `statfs`'s `f_type`.
    pub fn from_magic(magic: u32) -> Filesystem {
        match magic {
            0xef53 => Filesystem::Ext4,
            0x5846_5342 => Filesystem::Xfs,
            0x9123_683e => Filesystem::Btrfs,
            0xf2f5_2010 => Filesystem::F2fs,
            0x0102_1994 | 0x8584_58f6 | 0x9584_58f6 => Filesystem::Tmpfs,
            0x794c_7630 => Filesystem::Overlayfs,
            0x6573_5546 => Filesystem::Fuse,
            0x6969 => Filesystem::Nfs,
            0x0bd0_0bd0 => Filesystem::Lustre,
            0x1983_0326 => Filesystem::BeeGfs,
            0x4750_4653 => Filesystem::Gpfs,
            0x1803_1977 => Filesystem::Weka,
            _ => Filesystem::Other,
        }
    }

    /// Whether only this kernel changes the data, so that its page cache and sizes can be trusted.
    /// A block device does not count: its cache is not that of a file system mounted on it.
    pub fn is_local(self) -> bool {
        use Filesystem::*;
        matches!(self, Ext4 | Xfs | Btrfs | F2fs | Tmpfs | Overlayfs)
    }

    /// Whether all writes to it pass through this kernel, so that sizes are current, and a page
    /// that is written back undoes nobody's write.
    pub(crate) fn is_coherent(self) -> bool {
        self.is_local() || self == Filesystem::Block
    }

    /// Whether the block that `statfs` reports is one that `O_DIRECT` can read alone.
    pub(super) fn has_disk_blocks(self) -> bool {
        use Filesystem::*;
        matches!(self, Ext4 | Xfs | Btrfs | F2fs)
    }

    /// Why its files never go peer to peer, where that needs no word from the module.
    pub fn obstacle(self) -> Option<Reason> {
        match self {
            Filesystem::Tmpfs => Some(Reason::InMemory),
            Filesystem::Lustre => Some(Reason::Lustre),
            Filesystem::BeeGfs => Some(Reason::BeeGfs),
            Filesystem::Gpfs => Some(Reason::Gpfs),
            Filesystem::Weka => Some(Reason::Weka),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parallel_file_systems_are_named_and_not_served_from_the_cache() {
        let magics = [0x0bd0_0bd0, 0x1983_0326, 0x4750_4653, 0x1803_1977];
        for (magic, name) in magics.into_iter().zip(["lustre", "beegfs", "gpfs", "weka"]) {
            let filesystem = Filesystem::from_magic(magic);
            assert_eq!(filesystem.obstacle().map(Reason::name), Some(name));
            assert!(!filesystem.is_local());
        }
    }
}
