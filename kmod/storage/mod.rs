// SPDX-License-Identifier: GPL-2.0

//! The storage under a file, and whether it can do DMA to and from a GPU's memory.
//!
//! [`block`] checks a stack of block devices. It needs [`multipath`] on kernels that do not list
//! the paths of an NVMe namespace in sysfs.

pub(crate) mod block;
mod multipath;
