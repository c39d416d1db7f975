// SPDX-License-Identifier: GPL-2.0

//! The paths of an NVMe multipath head, on kernels before 6.15, whose heads do not list them.
//!
//! The paths of the head `nvme0n2` are the hidden disks `nvme0c0n2`, `nvme0c1n2` and so on. The
//! volume notices the removal of a path as it does that of any leg. But a new path shows in no
//! sysfs directory of the head's, so the paths are counted again whenever any disk has come or
//! gone.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

use crate::sys::block::Disk;
use crate::sys::kernfs::Entry;
use crate::sys::text::Name;

/// Watches the number of paths of one multipath head.
///
/// # Races
///
/// - Several tasks may count at once, and store their revisions in any order. An old revision in
///   `counted_at` only causes another count.
/// - The revision is read before the count, so a path that comes during a count causes another.
pub(super) struct UnlistedPaths {
    head: Name,
    count: usize,
    /// The directory `/sys/block`. A disk gets its link there only after `Disk::for_all` can find
    /// it.
    all_disks: Entry,
    /// The revision of `all_disks` at which the count was last found to be unchanged.
    counted_at: Atomic<u64>,
}

impl UnlistedPaths {
    /// Starts to watch a head. The caller then finds the paths, and gives their number to
    /// [`Self::expect`].
    pub(super) fn watch(head: &Disk) -> Result<Self> {
        let all_disks = Entry::at(&["block"]).ok_or(ENODEV)?;
        Ok(Self {
            head: Name::new(head.name())?,
            count: 0,
            counted_at: Atomic::new(all_disks.revision()),
            all_disks,
        })
    }

    /// Sets the number of paths. It must come from the walk that found the paths which the volume
    /// checks, since a second walk could find an unchecked one.
    pub(super) fn expect(&mut self, count: usize) {
        self.count = count;
    }

    /// Returns whether `disk` is a path of this head, judging by its name.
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

    /// Returns whether the head still has the expected number of paths. `any` may be any disk: it
    /// only gives access to the block class.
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
