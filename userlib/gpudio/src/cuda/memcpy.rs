//! One copy that a GPU makes, whichever way it is carried out.

use std::marker::PhantomData;

use crate::types::{DeviceSpan, Direction, HostSpan};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    ToDevice,
    ToHost,
    OnDevice,
    Zero,
}

pub(super) const KINDS: usize = Kind::Zero as usize + 1;

/// A copy between two spans of one length, which it borrows for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct Memcpy<'a> {
    pub(super) kind: Kind,
    pub(super) to: u64,
    /// The source, or 0 for [`Kind::Zero`].
    pub(super) from: u64,
    pub(super) len: u64,
    /// What a kernel must add to the host side's address to reach that memory.
    pub(super) host_shift: u64,
    pub(super) spans: PhantomData<&'a ()>,
}

impl<'a> Memcpy<'a> {
    pub(super) fn new(kind: Kind, to: u64, from: u64, len: u64) -> Self {
        Memcpy {
            kind,
            to,
            from,
            len,
            host_shift: 0,
            spans: PhantomData,
        }
    }

    /// The copy that goes with a file's read (to the device) or its write (to the host).
    pub(super) fn between(direction: Direction, host: HostSpan<'a>, gpu: DeviceSpan<'a>) -> Self {
        let len = host.len().min(gpu.len());
        match direction {
            Direction::Read => Memcpy::new(Kind::ToDevice, gpu.address(), host.address(), len),
            Direction::Write => Memcpy::new(Kind::ToHost, host.address(), gpu.address(), len),
        }
    }

    pub(crate) fn on_device(to: DeviceSpan<'a>, from: DeviceSpan<'a>) -> Self {
        let len = to.len().min(from.len());
        Memcpy::new(Kind::OnDevice, to.address(), from.address(), len)
    }

    pub(crate) fn zero(span: DeviceSpan<'a>) -> Self {
        Memcpy::new(Kind::Zero, span.address(), 0, span.len())
    }

    /// Takes in `next` if that goes on where this copy ends, on both sides. Returns whether it did.
    pub(crate) fn join(&mut self, next: &Memcpy<'a>) -> bool {
        let end = (self.kind, self.to + self.len, self.from + self.len);
        let is_adjacent = end == (next.kind, next.to, next.from);
        if is_adjacent {
            self.len += next.len;
        }
        is_adjacent
    }

    /// The same copy, for a queue that other threads work on.
    ///
    /// # Safety
    ///
    /// The copy must have ended, or have been dropped, before `'a` ends.
    pub(super) unsafe fn detached(self) -> Memcpy<'static> {
        Memcpy {
            host_shift: self.host_shift,
            ..Memcpy::new(self.kind, self.to, self.from, self.len)
        }
    }
}
