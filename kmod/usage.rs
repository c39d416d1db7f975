// SPDX-License-Identifier: GPL-2.0

//! The traffic of one open file of `/dev/gpudio`, for `/proc/PID/fdinfo`.

use core::fmt;

use kernel::sync::atomic::{Atomic, Relaxed};

use crate::sys::dio::Direction;

/// The counters of one client. They take no lock, so a reader may see a request's bytes while the
/// request still counts as in flight.
pub(crate) struct Usage {
    in_flight: Atomic<u64>,
    bytes: [Atomic<u64>; 2],
}

impl Usage {
    pub(crate) fn new() -> Self {
        Self {
            in_flight: Atomic::new(0),
            bytes: [0; 2].map(Atomic::new),
        }
    }

    pub(crate) fn started(&self) {
        self.in_flight.add(1, Relaxed);
    }

    pub(crate) fn finished(&self, direction: Direction, bytes: u64) {
        self.bytes[direction as usize].add(bytes, Relaxed);
        self.in_flight.fetch_sub(1, Relaxed);
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [read, written] = self.bytes.each_ref().map(|bytes| bytes.load(Relaxed));
        writeln!(f, "gpudio-in-flight:\t{}", self.in_flight.load(Relaxed))?;
        writeln!(f, "gpudio-read-bytes:\t{read}")?;
        writeln!(f, "gpudio-write-bytes:\t{written}")
    }
}
