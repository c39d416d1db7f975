//! Converts a PCI address to and from the form that the ioctls use.

use super::{PciAddress, abi};

impl From<PciAddress> for abi::gpudio_pci_address {
    fn from(address: PciAddress) -> Self {
        Self {
            domain: address.domain,
            bus: address.bus,
            device: address.device,
            function: address.function,
            reserved: 0,
        }
    }
}

impl From<abi::gpudio_pci_address> for PciAddress {
    fn from(raw: abi::gpudio_pci_address) -> Self {
        Self {
            domain: raw.domain,
            bus: raw.bus,
            device: raw.device,
            function: raw.function,
        }
    }
}
