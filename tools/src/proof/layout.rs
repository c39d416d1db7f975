//! Where a byte of a volume lies on its drives.
//!
//! The proof looks for its random data at these places, so a mistake here can fail a sound volume
//! but cannot pass a broken one.

use anyhow::Context;
use gpudio::kernel::DeviceNumber;

use super::ProofError;
use super::dm::{self, OtherTarget, Segment};
use crate::host::block::{Block, Kind, Member, SECTOR};

/// An offset on a drive.
pub type Place = (DeviceNumber, u64);

/// A tree that maps offsets of a volume to offsets on its drives.
#[derive(Debug)]
pub enum Layout {
    Drive(DeviceNumber),
    /// A partition, or the data area of an array's member.
    Shifted(u64, Box<Layout>),
    /// An md array, with its members by slot. Each level that the module serves is a special case
    /// of raid10's geometry.
    Array(Geometry, Vec<Option<Layout>>),
    /// A device-mapper table, and the devices that it names.
    Table(Vec<Segment>, Vec<(DeviceNumber, Layout)>),
}

/// The geometry of an md raid10 array, in the terms of md(4).
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    chunk: u64,
    /// The number of near copies, which lie side by side on neighbouring members.
    near: u64,
    /// The number of far copies, which lie further along the members.
    far: u64,
    /// Far copies follow in the next stripe, not in the next part of the drive.
    far_is_offset: bool,
    /// How much of each member the array uses, which matters for far copies only.
    member_bytes: u64,
}

impl Layout {
    /// Reads the layout of a volume, and refuses one whose layers may touch the data.
    pub fn of(block: &Block) -> Result<Layout, ProofError> {
        let unreadable = || format!("cannot read the layout of {}", block.name);
        Ok(match &block.kind {
            Kind::Nvme { .. } | Kind::Other { .. } => Layout::Drive(block.number),
            Kind::Partition => {
                let start: u64 = block.node.number("start").with_context(unreadable)?;
                let disk = block.lower.first().with_context(unreadable)?;
                Layout::Shifted(start * SECTOR, Box::new(Layout::of(disk)?))
            }
            Kind::Md { level } => {
                let members = members(block)?;
                let geometry = Geometry::read(block, level, members.len() as u64);
                Layout::Array(geometry.with_context(unreadable)?, members)
            }
            Kind::Dm { dm_name, .. } => {
                let segments = dm::table(block.number)?.map_err(|OtherTarget(target)| {
                    ProofError::Unprovable(format!(
                        "the table of {dm_name} has a {target:?} target; only linear and striped \
                         volumes leave the data to DMA"
                    ))
                })?;
                let lower = block.lower.iter();
                let lower = lower.map(|block| Ok((block.number, Layout::of(block)?)));
                Layout::Table(segments, lower.collect::<Result<_, ProofError>>()?)
            }
        })
    }

    /// Every copy of the byte at `offset`.
    pub fn places(&self, offset: u64) -> Vec<Place> {
        match self {
            Layout::Drive(drive) => vec![(*drive, offset)],
            Layout::Shifted(start, lower) => lower.places(start + offset),
            Layout::Array(geometry, members) => geometry
                .copies(offset, members.len() as u64)
                .filter_map(|(slot, at)| Some(members[slot as usize].as_ref()?.places(at)))
                .flatten()
                .collect(),
            Layout::Table(segments, lower) => {
                let holds = |s: &&Segment| (s.start..s.start + s.len).contains(&offset);
                let Some(segment) = segments.iter().find(holds) else {
                    return Vec::new();
                };
                let (inside, width) = (offset - segment.start, segment.stripes.len() as u64);
                let chunk = inside / segment.chunk;
                let (device, start) = segment.stripes[(chunk % width) as usize];
                let at = start + chunk / width * segment.chunk + inside % segment.chunk;
                let lower = lower.iter().filter(|(number, _)| *number == device);
                lower.flat_map(|(_, layout)| layout.places(at)).collect()
            }
        }
    }

    /// The drives that hold data, which leaves out spares and failed members.
    pub fn drives(&self) -> Vec<DeviceNumber> {
        let mut drives: Vec<DeviceNumber> = match self {
            Layout::Drive(drive) => vec![*drive],
            Layout::Shifted(_, lower) => lower.drives(),
            Layout::Array(_, members) => members.iter().flatten().flat_map(Self::drives).collect(),
            Layout::Table(_, lower) => lower.iter().flat_map(|(_, l)| l.drives()).collect(),
        };
        drives.sort();
        drives.dedup();
        drives
    }

    /// The length of a full stripe: so many consecutive bytes touch every striped member.
    pub fn stripe_bytes(&self) -> u64 {
        let widest = |layouts: &mut dyn Iterator<Item = &Layout>| {
            layouts.map(Layout::stripe_bytes).max().unwrap_or(0)
        };
        match self {
            Layout::Drive(_) => 0,
            Layout::Shifted(_, lower) => lower.stripe_bytes(),
            Layout::Array(geometry, members) => {
                geometry.chunk.max(widest(&mut members.iter().flatten())) * members.len() as u64
            }
            Layout::Table(segments, lower) => {
                let below = widest(&mut lower.iter().map(|(_, layout)| layout));
                let own = |segment: &Segment| match segment.stripes.len() as u64 {
                    1 => below,
                    width => segment.chunk.max(below) * width,
                };
                segments.iter().map(own).max().unwrap_or(0)
            }
        }
    }
}

/// The members of an md array by slot, with `None` where one is missing or out of sync.
fn members(array: &Block) -> Result<Vec<Option<Layout>>, ProofError> {
    let slots = (array
        .node
        .number("md/raid_disks")
        .filter(|&n: &usize| n > 0))
    .with_context(|| format!("{} is being reshaped: wait for that to end", array.name))?;
    let mut members: Vec<Option<Layout>> = (0..slots).map(|_| None).collect();
    for block in &array.lower {
        // A spare is checked too, since it may join at any time.
        let layout = Layout::of(block)?;
        let Some(Member::InSync(slot)) = array.role_of(block) else {
            continue;
        };
        if let Some(member) = members.get_mut(slot) {
            let offset = format!("md/dev-{}/offset", block.name);
            let start = array.node.number::<u64>(&offset).unwrap_or(0) * SECTOR;
            *member = Some(Layout::Shifted(start, Box::new(layout)));
        }
    }
    Ok(members)
}

/// Whether these slots of an md array hold a copy of all its data; `None` if sysfs does not tell.
pub fn slots_suffice(array: &Block, level: &str, slots: &[usize]) -> Option<bool> {
    let members = array.node.number("md/raid_disks").filter(|&n| n > 0)?;
    Some(Geometry::read(array, level, members)?.is_covered_by(slots, members))
}

impl Geometry {
    fn is_covered_by(self, slots: &[usize], members: u64) -> bool {
        // The pattern repeats after as many chunks as there are members.
        (0..members).all(|chunk| {
            let mut copies = self.copies(chunk * self.chunk, members);
            copies.any(|(slot, _)| slots.contains(&(slot as usize)))
        })
    }

    fn read(array: &Block, level: &str, members: u64) -> Option<Geometry> {
        let stripes = Geometry {
            chunk: array.node.number::<u64>("md/chunk_size")?.max(4096),
            near: 1,
            far: 1,
            far_is_offset: false,
            member_bytes: array.node.number::<u64>("md/component_size")? * 1024,
        };
        match level {
            "raid0" => Some(stripes),
            "raid1" => Some(Geometry {
                near: members,
                ..stripes
            }),
            "raid10" => {
                let layout: u64 = array.node.number("md/layout")?;
                Some(Geometry {
                    near: (layout & 0xff).max(1),
                    far: ((layout >> 8) & 0xff).max(1),
                    far_is_offset: layout & (1 << 16) != 0,
                    ..stripes
                })
            }
            _ => None,
        }
    }

    /// The member and the offset in its data area of each copy of a byte.
    fn copies(self, offset: u64, members: u64) -> impl Iterator<Item = (u64, u64)> {
        let (rows_per_stripe, far_stride) = if self.far_is_offset {
            (self.far, 1)
        } else {
            (1, self.member_bytes / self.chunk / self.far)
        };
        let first = offset / self.chunk * self.near;
        (first..first + self.near).flat_map(move |cell| {
            (0..self.far).map(move |far| {
                let row = cell / members * rows_per_stripe + far * far_stride;
                let member = (cell + far * self.near) % members;
                (member, row * self.chunk + offset % self.chunk)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The (member, row) of each copy of a chunk, as md(4) draws them.
    fn copies(near: u64, far: u64, offset: bool, members: u64, chunk: u64) -> Vec<(u64, u64)> {
        let geometry = Geometry {
            chunk: 1,
            near,
            far,
            far_is_offset: offset,
            member_bytes: 100,
        };
        geometry.copies(chunk, members).collect()
    }

    #[test]
    fn md_geometries() {
        assert_eq!(copies(1, 1, false, 3, 7), [(1, 2)], "raid0");
        assert_eq!(copies(2, 1, false, 2, 7), [(0, 7), (1, 7)], "raid1");
        assert_eq!(copies(2, 1, false, 3, 1), [(2, 0), (0, 1)], "near");
        assert_eq!(copies(1, 2, false, 4, 7), [(3, 1), (0, 51)], "far");
        assert_eq!(copies(1, 2, true, 4, 7), [(3, 2), (0, 3)], "offset");
    }

    #[test]
    fn a_raid10_survives_the_loss_of_one_member_of_each_mirror() {
        let near = Geometry {
            chunk: 4096,
            near: 2,
            far: 1,
            far_is_offset: false,
            member_bytes: 1 << 20,
        };
        assert!(near.is_covered_by(&[0, 3], 4) && near.is_covered_by(&[1, 2], 3));
        assert!(!near.is_covered_by(&[0, 1], 4) && !near.is_covered_by(&[1], 3));
    }

    #[test]
    fn a_striped_table_over_a_partition() {
        let [a, b] = [0, 1].map(|minor| DeviceNumber { major: 259, minor });
        let segment = Segment {
            start: 100,
            len: 400,
            chunk: 10,
            stripes: vec![(a, 0), (b, 5)],
        };
        let partition = Layout::Shifted(1000, Box::new(Layout::Drive(b)));
        let layout = Layout::Table(vec![segment], vec![(a, Layout::Drive(a)), (b, partition)]);
        assert_eq!(layout.places(133), [(b, 1018)]);
        assert_eq!(layout.places(99), []);
        assert_eq!(layout.stripe_bytes(), 20);
    }
}
