//! The client of `gpudio.ko`: its ioctls and its sysfs files, thin and without policy.
//!
//! [`Module`] is the open device node. It registers GPU memory as a [`Region`], gives a [`Verdict`]
//! on whether a file can go peer to peer, and runs an [`Io`] between the two, which ends with an
//! [`Outcome`]. [`sysfs`] enables pairs, and reads limits and counters.
//!
//! A *volume* is the block device that holds a file, and its *legs* are the drives at the bottom. A
//! *pair* is one GPU with one volume. Peer-to-peer DMA can fail in silence, so the module serves
//! only the pairs that root has enabled, normally after *proving* them with real data.
//!
//! # Proving a pair
//!
//! Root works through [`Module::trial`], which acts as if every pair were enabled. A [`Verdict`]
//! lists the volume's devices and the opt-ins that the volume needs. A leg with a device node can
//! be opened and read on its own, which is how to reach each half of a mirror. Once data has moved
//! both ways, [`sysfs::enable`] records the result. If it is given [`Verdict::layout`], it fails
//! when the legs have changed since the query.

mod module;
mod pci_address;
mod request;
pub mod sysfs;
mod verdict;

pub use gpudio_host::{DeviceNumber, PciAddress};

pub use crate::types::Refusal;
use crate::types::abi;
pub use module::{Error, Module, NODE, OpenError, Region};
pub use request::{Completion, Io, MAX_BATCH, MAX_LENGTH, Outcome, Stop};
pub use verdict::{Device, DeviceKind, PairFlags, Verdict};
