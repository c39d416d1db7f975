//! The peer-to-peer flags that a program can set for each kind of storage.

use std::ffi::c_uint;

use crate::status::{Code, Result};

// Bit numbers of `CUfileDriverStatusFlags_t`.
pub const NVME: usize = 4;
const NVME_OVER_FABRICS: usize = 5;
pub const NVME_P2P: usize = 11;
const STORAGE_KINDS: usize = 15;

pub const FLAG_PCI_P2PDMA: c_uint = 1;

pub struct PeerFlags([c_uint; STORAGE_KINDS]);

impl Default for PeerFlags {
    fn default() -> Self {
        let mut flags = [0; STORAGE_KINDS];
        flags[NVME] = FLAG_PCI_P2PDMA;
        flags[NVME_OVER_FABRICS] = FLAG_PCI_P2PDMA;
        PeerFlags(flags)
    }
}

impl PeerFlags {
    pub fn allow_nvme(&self) -> bool {
        self.0[NVME] != 0
    }

    /// The flags of the storage with this bit number.
    pub fn of(&mut self, storage: c_uint) -> Result<&mut c_uint> {
        let index = match storage as usize {
            NVME_P2P => NVME,
            other => other,
        };
        Ok(self.0.get_mut(index).ok_or(Code::InvalidValue)?)
    }
}
