// SPDX-License-Identifier: GPL-2.0

//! The limits that root can change. They are the module's parameters.

use super::bindings;

#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Limit {
    Regions = bindings::GPUDIO_LIMIT_REGIONS,
    RegisteredBytes = bindings::GPUDIO_LIMIT_REGISTERED_BYTES,
    Requests = bindings::GPUDIO_LIMIT_REQUESTS,
    /// This limit is for each GPU, and the others for each user. 0 means the GPU's largest BAR.
    PagesBytes = bindings::GPUDIO_LIMIT_PAGES_BYTES,
}

impl Limit {
    pub(crate) const NAMED: [(&str, Self); 4] = [
        ("max_regions", Self::Regions),
        ("max_registered_bytes", Self::RegisteredBytes),
        ("max_requests", Self::Requests),
        ("max_pages_bytes", Self::PagesBytes),
    ];

    pub(crate) fn get(self) -> u64 {
        // SAFETY: every variant is a valid index.
        unsafe { bindings::gpudio_limit_get(self as u32) }
    }

    pub(crate) fn set(self, value: u64) {
        // SAFETY: every variant is a valid index.
        unsafe { bindings::gpudio_limit_set(self as u32, value) }
    }
}
