// SPDX-License-Identifier: GPL-2.0

//! The checks on a request's file. In many cases a file system silently serves direct I/O with the
//! CPU, through the page cache or otherwise, and these checks refuse those cases.

use core::num::NonZeroU64;

use kernel::prelude::*;

use crate::refusal::{Failure, Refusal};
use crate::sys::block::Disk;
use crate::sys::dio::Direction;
use crate::sys::file::File;

/// The result of inspecting a file, which is a block device or a regular file of ext4 or XFS.
pub(crate) struct Target {
    pub(crate) disk: Disk,
    read: Result<(), Refusal>,
    write: Result<(), Refusal>,
    read_alignment: u32,
    write_alignment: u32,
    /// The alignment of the offset into the region. It is at least a logical block, so that every
    /// physically contiguous run of the buffer holds whole blocks.
    pub(crate) memory_alignment: u32,
}

impl Target {
    pub(crate) fn inspect(file: &File) -> Result<Self, Failure> {
        if !file.is_block_device() {
            check_filesystem(file)?;
        }
        let disk = file.disk().ok_or(Refusal::Filesystem)?;
        let sector = disk.block_size();
        let mut target = Self {
            read: Ok(()),
            write: Refusal::first([(file.appends(), Refusal::Append)]),
            read_alignment: sector,
            write_alignment: sector,
            memory_alignment: sector.max(disk.dma_alignment()),
            disk,
        };
        if file.is_regular() {
            target.inspect_inode(file)?;
        }
        Ok(target)
    }

    fn inspect_inode(&mut self, file: &File) -> Result {
        let inode = file.attributes()?;
        self.read = Refusal::first([
            (inode.dax, Refusal::Dax),
            (inode.verity, Refusal::Verity),
            (inode.encrypted, Refusal::Encrypted),
            (inode.inline_data, Refusal::InlineData),
            (inode.realtime, Refusal::Realtime),
            // After the cases above, data=journal is the only reason for ext4 to offer no direct
            // I/O.
            (inode.direct_alignment == 0, Refusal::DataJournal),
        ]);
        let indirect = file.filesystem() == "ext4" && !inode.extents;
        let mapping = Refusal::first([(indirect, Refusal::NoExtents)]);
        self.write = self.read.and(self.write).and(mapping);
        // Writes must be whole file system blocks. XFS buffers a partial write to a shared block.
        // XFS and ext4 both pad a partial write to a new block with a bio of zeros in host memory,
        // which has the request's priority and so could merge with its bios.
        let block = inode.block_size.max(inode.direct_alignment);
        self.write_alignment = self.write_alignment.max(block);
        Ok(())
    }

    /// Checks that the file can go peer to peer in this direction. `volume` is the answer of its
    /// volume, which counts after the file's own refusals.
    pub(crate) fn allows(
        &self,
        file: &File,
        direction: Direction,
        volume: Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let own = match direction {
            Direction::Read => self.read,
            Direction::Write => self.write,
        };
        // An inode goes on needing stable writes even after its disk has stopped asking for them.
        let stable = Refusal::first([(file.needs_stable_writes(), Refusal::StableWrites)]);
        own.and(volume).and(stable)
    }

    /// Returns the alignment that a request's file offset and length must have.
    pub(crate) fn alignment(&self, direction: Direction) -> NonZeroU64 {
        let bytes = match direction {
            Direction::Read => self.read_alignment,
            Direction::Write => self.write_alignment,
        };
        NonZeroU64::new(bytes.into()).unwrap_or(NonZeroU64::MIN)
    }
}

pub(crate) fn is_open_for(file: &File, direction: Direction) -> bool {
    match direction {
        Direction::Read => file.is_readable(),
        Direction::Write => file.is_writable(),
    }
}

fn check_filesystem(file: &File) -> Result<(), Refusal> {
    if !file.is_regular() {
        return Err(Refusal::FileType);
    }
    match file.filesystem() {
        "ext4" | "xfs" => Ok(()),
        "btrfs" => Err(Refusal::Btrfs),
        "nfs" | "nfs4" => Err(Refusal::Nfs),
        "overlay" => Err(Refusal::Overlayfs),
        "fuse" | "fuseblk" | "virtiofs" => Err(Refusal::Fuse),
        _ => Err(Refusal::Filesystem),
    }
}
