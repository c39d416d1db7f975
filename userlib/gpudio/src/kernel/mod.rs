//! The client of `gpudio.ko`: its ioctls and its sysfs files, thin and without policy.
//!
//! [`Module`] registers GPU memory, asks about files and moves data. [`sysfs`] enables GPU-volume
//! pairs and reads limits and counters.
//!
//! # Proving a pair
//!
//! Root works through [`Module::trial`], which acts as if every pair were enabled. A
//! [`Verdict`] lists the volume's devices and the opt-ins that it calls for. A leg with a device
//! node can be opened and read on its own, which is how to reach each half of a mirror. Once data
//! has moved both ways, [`sysfs::enable`] records the result; given [`Verdict::layout`], it fails
//! if the legs have changed since the query.

#[doc(hidden)]
#[allow(missing_docs, non_camel_case_types, unreachable_pub, clippy::all)]
#[rustfmt::skip]
pub mod abi;
mod module;
mod pci_address;
mod refusal;
mod request;
pub mod sysfs;
mod verdict;

pub use gpudio_host::{DeviceNumber, PciAddress};
pub use module::{Error, Info, Module, NODE, OpenError, Region};
pub use refusal::Refusal;
pub use request::{Completion, Io, MAX_BATCH, MAX_LENGTH, Outcome, Stop};
pub use verdict::{Device, DeviceKind, PairFlags, Verdict};
