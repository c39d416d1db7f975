// SPDX-License-Identifier: GPL-2.0

//! The paths of an NVMe multipath head, on kernels before 6.15, whose heads do not list them.
//!
//! The paths of the head `nvme0n2` are the hidden disks `nvme0c0n2`, `nvme0c1n2` and so on. One that
//! goes is missed by the volume that holds it. One that comes shows in no folder of the head's, so
//! the paths are counted again whenever any disk of the system has come or gone.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

use crate::sys::block::Disk;
use crate::sys::kernfs::Entry;
use crate::sys::text::Name;

pub(super) struct UnlistedPaths {
    head: Name,
    count: usize,
    /// `/sys/block`. A disk gets its link there only after `Disk::for_all` can find it.
    all_disks: Entry,
    /// The revision of that folder at which the count was last found right.
    counted_at: Atomic<u64>,
}

impl UnlistedPaths {
    /// The caller then looks for the paths, and gives their number to [`Self::expect`].
    pub(super) fn watch(head: &Disk) -> Result<Self> {
        let all_disks = Entry::at(&["block"]).ok_or(ENODEV)?;
        Ok(Self {
            head: Name::new(head.name())?,
            count: 0,
            counted_at: Atomic::new(all_disks.revision()),
            all_disks,
        })
    }

    /// The count must be that of the paths which are judged: a second walk could find another.
    pub(super) fn expect(&mut self, count: usize) {
        self.count = count;
    }

    pub(super) fn includes(&self, disk: &Disk) -> bool {
        let controller = || {
            let (subsystem, namespace) = self.head.as_str().rsplit_once('n')?;
            let middle = disk
                .name()
                .strip_prefix(subsystem)?
                .strip_suffix(namespace)?;
            middle
                .strip_prefix('c')?
                .strip_suffix('n')?
                .parse::<u32>()
                .ok()
        };
        controller().is_some()
    }

    /// Whether there are as many as there were. `any` is any disk.
    pub(super) fn is_unchanged(&self, any: &Disk) -> bool {
        let revision = self.all_disks.revision();
        if revision == self.counted_at.load(Relaxed) {
            return true;
        }
        let unchanged = self.count_now(any) == self.count;
        if unchanged {
            self.counted_at.store(revision, Relaxed);
        }
        unchanged
    }

    fn count_now(&self, any: &Disk) -> usize {
        let mut count = 0;
        let Ok(()) = any.for_all::<core::convert::Infallible>(|disk| {
            count += usize::from(self.includes(&disk));
            Ok(())
        });
        count
    }
}
