//! The module's answer about one file and one GPU.

use serde::{Deserialize, Serialize};

use super::{DeviceNumber, PciAddress, Refusal, abi};
use crate::Direction;

/// Whether a file can go peer to peer with a GPU, and on what terms.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// Whether it can be read so. A cause that enabling would not cure comes first.
    pub read: Result<(), Refusal>,
    /// Whether it can be written so.
    pub write: Result<(), Refusal>,
    /// What a read's file offset and length must be multiples of; 0 if unknown.
    pub read_alignment: u32,
    /// The same for a write: on a file system, its block size.
    pub write_alignment: u32,
    /// What the offset into a region must be a multiple of.
    pub memory_alignment: u32,
    /// The opt-ins that this volume calls for.
    pub opt_ins: PairFlags,
    /// A fingerprint that changes when the disk or its legs do.
    pub layout: u64,
    /// The volume, then all under it, depth first. Empty if the file has no block device.
    pub devices: Vec<Device>,
}

impl Verdict {
    pub(super) fn decode(raw: &abi::gpudio_query, devices: &[abi::gpudio_device]) -> Self {
        let listed = devices.iter().take(raw.device_count as usize);
        Self {
            read: Refusal::check(raw.read_refusal),
            write: Refusal::check(raw.write_refusal),
            read_alignment: raw.read_alignment,
            write_alignment: raw.write_alignment,
            memory_alignment: raw.memory_alignment,
            opt_ins: PairFlags {
                mirror_writes: raw.opt_ins & abi::GPUDIO_OPT_IN_MIRROR_WRITES != 0,
                lvm: raw.opt_ins & abi::GPUDIO_OPT_IN_LVM != 0,
                nvmeof: raw.opt_ins & abi::GPUDIO_OPT_IN_NVMEOF != 0,
                ..PairFlags::default()
            },
            layout: raw.layout,
            devices: listed.map(Device::decode).collect(),
        }
    }

    /// The alignment of file offset and length in one direction, or the refusal.
    pub fn allows(&self, direction: Direction) -> Result<u32, Refusal> {
        match direction {
            Direction::Read => self.read.map(|()| self.read_alignment),
            Direction::Write => self.write.map(|()| self.write_alignment),
        }
    }

    /// The block device that holds the file, which is what gets enabled.
    pub fn volume(&self) -> Option<&Device> {
        self.devices.first()
    }

    /// The devices at the bottom, which do the DMA. A plain disk is its own leg.
    pub fn legs(&self) -> impl Iterator<Item = &Device> {
        let devices = self.devices.iter().enumerate();
        devices.filter_map(|(index, device)| {
            let next = self.devices.get(index + 1);
            next.is_none_or(|next| next.depth <= device.depth)
                .then_some(device)
        })
    }
}

/// How a pair is enabled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PairFlags {
    /// Data was moved and compared; otherwise root only vouched for the pair.
    pub proved: bool,
    /// The proof failed: all is refused with [`Refusal::ProofFailed`].
    pub failed: bool,
    /// Writes are refused.
    pub read_only: bool,
    /// Opt-in: writes to md raid1 and raid10.
    pub mirror_writes: bool,
    /// Opt-in: linear and striped device-mapper volumes.
    pub lvm: bool,
    /// Opt-in: NVMe over Fabrics.
    pub nvmeof: bool,
}

/// One block device of a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Device {
    /// Its name in `/sys/class/block`.
    pub name: String,
    /// `None` for an NVMe path, which is reached only through its multipath head.
    pub number: Option<DeviceNumber>,
    /// What it does with a request.
    pub kind: DeviceKind,
    /// How many devices lie above it.
    pub depth: u32,
    /// What is wrong with this device itself.
    pub refusal: Option<Refusal>,
    /// The PCI function that does its DMA.
    pub controller: Option<PciAddress>,
}

/// What a block device does with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DeviceKind {
    /// An NVMe namespace, or one path to it, over PCIe.
    Nvme,
    /// The same over a network.
    NvmeFabric,
    /// The head above NVMe paths.
    Multipath,
    /// md without redundancy.
    Stripe,
    /// md raid1 or raid10.
    Mirror,
    /// md raid4, raid5 or raid6.
    Parity,
    /// Device-mapper.
    Mapper,
    /// Anything else.
    Other,
}

impl Device {
    fn decode(raw: &abi::gpudio_device) -> Self {
        let name = raw.name.split(|&byte| byte == 0).next().unwrap_or(&[]);
        Self {
            name: String::from_utf8_lossy(name).into_owned(),
            number: (raw.major != 0).then_some(DeviceNumber {
                major: raw.major,
                minor: raw.minor,
            }),
            kind: match raw.kind {
                abi::GPUDIO_DEVICE_NVME => DeviceKind::Nvme,
                abi::GPUDIO_DEVICE_NVME_FABRIC => DeviceKind::NvmeFabric,
                abi::GPUDIO_DEVICE_MULTIPATH => DeviceKind::Multipath,
                abi::GPUDIO_DEVICE_STRIPE => DeviceKind::Stripe,
                abi::GPUDIO_DEVICE_MIRROR => DeviceKind::Mirror,
                abi::GPUDIO_DEVICE_PARITY => DeviceKind::Parity,
                abi::GPUDIO_DEVICE_MAPPER => DeviceKind::Mapper,
                _ => DeviceKind::Other,
            },
            depth: raw.depth,
            refusal: Refusal::check(raw.refusal).err(),
            controller: (raw.has_controller != 0).then(|| raw.controller.into()),
        }
    }
}
