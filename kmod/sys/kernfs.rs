// SPDX-License-Identifier: GPL-2.0

//! Looks at other drivers' folders in sysfs.
//!
//! md, device-mapper and NVMe keep their structures private, but all publish their legs there. A
//! held node also stays safe to walk after its device is gone, which `device::parent` does not.

use core::ptr::{null, NonNull};

use kernel::sync::rcu;

use super::bindings;
use super::text::{self, Name};

/// A folder, file or link.
///
/// # Invariants
///
/// It owns a reference to the node.
pub(crate) struct Entry(NonNull<bindings::kernfs_node>);

// SAFETY: nodes are reference-counted, and kernfs does its own locking.
unsafe impl Send for Entry {}
// SAFETY: as for `Send`.
unsafe impl Sync for Entry {}

impl Entry {
    /// The folder of a kobject, unless it has been removed.
    ///
    /// # Safety
    ///
    /// The caller must hold a reference to `object`.
    pub(super) unsafe fn of(object: *mut bindings::kobject) -> Option<Self> {
        let _rcu = rcu::read_lock();
        // SAFETY: the kobject is live. Removal clears the pointer before it drops the node, and
        // nodes are freed only after an RCU grace period.
        unsafe {
            let node = (&raw const (*object).sd).read_volatile();
            bindings::gpudio_kernfs_tryget(node).then(|| Self(NonNull::new_unchecked(node)))
        }
    }

    pub(crate) fn child(&self, name: &str) -> Option<Self> {
        let name: Name = Name::new(name).ok()?;
        if !self.is_folder() {
            return None;
        }
        // SAFETY: we hold the node, and it is a folder.
        let raw =
            unsafe { bindings::kernfs_find_and_get_ns(self.0.as_ptr(), name.as_ptr(), null()) };
        NonNull::new(raw).map(Self)
    }

    /// A number that grows whenever an entry of this folder comes or goes.
    pub(crate) fn revision(&self) -> u64 {
        if !self.is_folder() {
            return 0;
        }
        // SAFETY: we hold the node, and it is a folder.
        unsafe { bindings::gpudio_kernfs_revision(self.0.as_ptr()) as u64 }
    }

    /// What `parse`, which must not sleep, makes of the nearest ancestor's name that it accepts.
    pub(crate) fn find_ancestor<T>(&self, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let _rcu = rcu::read_lock();
        let mut node = self.0;
        loop {
            // SAFETY: a node holds its parent, and RCU covers a move or a change of name.
            let name = unsafe {
                node = NonNull::new(bindings::gpudio_kernfs_parent(node.as_ptr()))?;
                text::borrow(bindings::gpudio_kernfs_name(node.as_ptr()))
            };
            if let Some(found) = parse(name) {
                return Some(found);
            }
        }
    }

    /// Whether it is still in sysfs.
    pub(super) fn is_linked(&self) -> bool {
        // SAFETY: we hold the node.
        unsafe { bindings::gpudio_kernfs_is_linked(self.0.as_ptr()) }
    }

    fn is_folder(&self) -> bool {
        // SAFETY: we hold the node, and its type never changes.
        let flags = unsafe { (&raw const (*self.0.as_ptr()).flags).read_volatile() };
        u32::from(flags) & bindings::kernfs_node_type_KERNFS_DIR != 0
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // SAFETY: we own a reference.
        unsafe { bindings::kernfs_put(self.0.as_ptr()) }
    }
}
