//! The steps of a proof: read every drive, read a scratch file, write it, and find it on every drive.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use gpudio::kernel::DeviceNumber;
use rustix::fs::{FallocateFlags, fallocate};

use super::dma_buffer::{DmaBuffer, FilePosition};
use super::layout::Layout;
use super::{ProofError, multipath};
use crate::datafile::{self, Aligned, BLOCK, DataFile};
use crate::host::block::{Block, Member};
use crate::output::listed;
use crate::output::units::MIB;
use crate::pattern::{Pattern, first_difference};
use crate::sys::fiemap;

/// The most blocks of the scratch file to look for on each drive.
const MAX_SAMPLES: usize = 64;
/// The free space is reserved in this many steps. The last 1/`LEFT_FREE` of it is never taken.
const RESERVATIONS: u64 = 64;
const LEFT_FREE: u64 = 16;
const UNPLACED: &str = "cannot tell where the scratch file lies";

/// A proof under way.
pub struct Trial<'a> {
    pub dma_buffer: DmaBuffer,
    pub volume: &'a Block,
    pub layout: Layout,
}

impl Trial<'_> {
    /// Reads each drive on its own, since a mirror would choose among them. If no scratch file will
    /// follow (`has_files` is false), it then reads the volume too.
    pub fn read_drives(&mut self, has_files: bool) -> Result<(), ProofError> {
        let mut devices = self.volume.legs();
        if has_files && devices.len() == 1 && self.volume.controllers().len() <= 1 {
            // The scratch file proves a single drive, even in a container that lacks its device
            // node.
            return Ok(());
        }
        // Skip failed members, which may be unreadable. md sends them nothing, and the verdict
        // lapses if one returns.
        for (_, member, role) in self.volume.idle_members() {
            if role == Member::Failed {
                let failed = member.legs();
                devices.retain(|leg| failed.iter().all(|own| own.number != leg.number));
            }
        }
        if !has_files && !self.volume.lower.is_empty() {
            devices.push(self.volume);
        }
        for device in devices {
            let len = (self.dma_buffer.len() as u64).min(device.bytes / BLOCK * BLOCK) as usize;
            if len == 0 {
                return Err(ProofError::Unprovable(format!("{} is empty", device.name)));
            }
            let mut idle = Vec::new();
            let position = FilePosition {
                file: &device.open()?,
                name: &device.name,
                offset: 0,
            };
            self.dma_buffer.compare_read(position, len, |transfer| {
                multipath::idle_during(device, transfer).map(|paths| idle = paths)
            })?;
            if device.lower.is_empty() && !idle.is_empty() {
                return Err(ProofError::Unprovable(format!(
                    "{} sends nothing through {}, so that path cannot be proved: bring it back \
                     up, or remove it",
                    device.name,
                    listed(idle)
                )));
            }
        }
        Ok(())
    }

    /// Has the CPU write a part of the scratch file, and reads it by DMA.
    pub fn read_file(&mut self, scratch: &DataFile, offset: u64) -> Result<(), ProofError> {
        let mut data = Aligned::new(self.dma_buffer.len()).context("out of memory")?;
        Pattern::fresh().fill(0, &mut data);
        let (file, name) = (scratch.uncached(), self.volume.name.as_str());
        (file
            .write_all_at(&data, offset)
            .and_then(|()| file.sync_all()))
        .with_context(|| format!("cannot write a scratch file in {}", scratch.name))?;
        self.dma_buffer.compare_read(
            FilePosition { file, name, offset },
            data.len(),
            |transfer| transfer(),
        )
    }

    /// Proves writes to every drive, or says why that cannot be done.
    ///
    /// Stripes and mirrors take one try. The drives of a concatenation are reached by reserving
    /// space for the scratch file, without writing it, until some of that space lies on them.
    pub fn write_everywhere(&mut self, folder: &Path) -> Result<Option<String>, ProofError> {
        let (scratch, mut unproved) = (DataFile::scratch(folder)?, self.layout.drives());
        // md may start writing to an idle member at any time, and no write to it can be proved now.
        let legs = self.volume.legs();
        if let Some(idle) = legs.iter().find(|leg| !unproved.contains(&leg.number)) {
            self.read_file(&scratch, 0)?;
            return Ok(Some(format!(
                "{} is a spare, has failed or is being rebuilt, so writes to it cannot be proved",
                idle.name
            )));
        }
        let (free, len) = (datafile::free_space(folder), self.dma_buffer.len() as u64);
        let step = (free / RESERVATIONS).next_multiple_of(MIB).max(len);
        let (mut offsets, mut reserved) = (vec![0], len);
        loop {
            for offset in offsets {
                self.read_file(&scratch, offset)?;
                let reached = self.write_file(&scratch, offset)?;
                unproved.retain(|drive| !reached.contains(drive));
            }
            if unproved.is_empty() {
                return Ok(None);
            }
            let has_room =
                datafile::free_space(folder).saturating_sub(step + len) >= free / LEFT_FREE;
            if !has_room
                || fallocate(&scratch.plain, FallocateFlags::empty(), reserved, step).is_err()
            {
                break;
            }
            offsets = self.offsets_on(&unproved, &scratch, reserved..reserved + step)?;
            reserved += step;
        }
        let drives = legs.into_iter();
        let names = drives
            .filter(|d| unproved.contains(&d.number))
            .map(|d| &d.name);
        Ok(Some(format!(
            "the scratch file could not be placed on {}",
            listed(names)
        )))
    }

    /// For each of `drives` that a range of the scratch file touches, an offset where it does.
    fn offsets_on(
        &self,
        drives: &[DeviceNumber],
        scratch: &DataFile,
        range: Range<u64>,
    ) -> Result<Vec<u64>> {
        let mut found = BTreeMap::new();
        for extent in fiemap::extents(&scratch.plain, range).context(UNPLACED)? {
            for inside in (0..extent.len).step_by((extent.len / 256).max(MIB) as usize) {
                let places = self
                    .layout
                    .places(extent.volume_offset + inside)
                    .into_iter();
                for (drive, _) in places.filter(|(drive, _)| drives.contains(drive)) {
                    found
                        .entry(drive)
                        .or_insert((extent.file_offset + inside) / MIB * MIB);
                }
            }
        }
        Ok(found.into_values().collect())
    }

    /// Overwrites a part of the scratch file by DMA. Returns the drives on which the CPU found it.
    fn write_file(
        &mut self,
        scratch: &DataFile,
        offset: u64,
    ) -> Result<Vec<DeviceNumber>, ProofError> {
        let (file, name) = (scratch.uncached(), self.volume.name.as_str());
        let data = Pattern::fresh().bytes(0, self.dma_buffer.len());
        self.dma_buffer
            .write(FilePosition { file, name, offset }, &data)?;
        let lost = |name: &str, at| {
            ProofError::DataLost(format!(
                "a write reported success, but byte {at} did not reach {name}"
            ))
        };
        let stored =
            Aligned::read(file, offset, data.len()).context("cannot read the scratch file")?;
        if let Some(at) = first_difference(&data, &stored) {
            return Err(lost(name, at));
        }
        let drives = self.volume.legs();
        if let [drive] = drives[..] {
            return Ok(vec![drive.number]);
        }

        let mut samples: BTreeMap<DeviceNumber, Vec<(usize, u64)>> = BTreeMap::new();
        for extent in fiemap::extents(file, offset..offset + data.len() as u64).context(UNPLACED)? {
            // Sample whole blocks of the volume, so that no sample straddles two chunks.
            let first = extent.volume_offset.next_multiple_of(BLOCK) - extent.volume_offset;
            for inside in (first..extent.len.saturating_sub(BLOCK - 1)).step_by(BLOCK as usize) {
                for (drive, place) in self.layout.places(extent.volume_offset + inside) {
                    let at = (extent.file_offset + inside - offset) as usize;
                    samples.entry(drive).or_default().push((at, place));
                }
            }
        }
        for drive in drives {
            let Some(blocks) = samples.get(&drive.number) else {
                continue;
            };
            let raw = drive.open()?;
            for &(at, place) in blocks.iter().step_by(blocks.len().div_ceil(MAX_SAMPLES)) {
                let found = Aligned::read(&raw, place, BLOCK as usize)
                    .with_context(|| format!("cannot read {}", drive.name))?;
                if let Some(wrong) = first_difference(&data[at..][..found.len()], &found) {
                    return Err(lost(&drive.name, at + wrong));
                }
            }
        }
        Ok(samples.into_keys().collect())
    }
}
