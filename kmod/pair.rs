// SPDX-License-Identifier: GPL-2.0

//! Root's verdict on one GPU and one volume.

use core::fmt;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;

use crate::refusal::Refusal;
use crate::sys::dio::Direction;
use crate::sys::fault::gfp;
use crate::sys::uapi::{GPUDIO_OPT_IN_LVM, GPUDIO_OPT_IN_MIRROR_WRITES, GPUDIO_OPT_IN_NVMEOF};
use crate::volume::Volume;

const PROVED: u32 = 1 << 16;
const FAILED: u32 = 1 << 17;
const READ_ONLY: u32 = 1 << 18;
/// Root has said nothing; the pair exists only to name the reason.
const UNKNOWN: u32 = 1 << 19;

const WORDS: [(&str, u32); 6] = [
    ("proved", PROVED),
    ("failed", FAILED),
    ("read-only", READ_ONLY),
    ("mirror-writes", GPUDIO_OPT_IN_MIRROR_WRITES),
    ("lvm", GPUDIO_OPT_IN_LVM),
    ("nvmeof", GPUDIO_OPT_IN_NVMEOF),
];

/// The words that a pair was enabled with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terms(u32);

impl Terms {
    pub(crate) const TRIAL: Self =
        Self(GPUDIO_OPT_IN_MIRROR_WRITES | GPUDIO_OPT_IN_LVM | GPUDIO_OPT_IN_NVMEOF);
    pub(crate) const UNKNOWN: Self = Self(UNKNOWN);

    pub(crate) fn add(&mut self, word: &str) -> Result {
        let (_, bit) = WORDS
            .iter()
            .find(|(known, _)| *known == word)
            .ok_or(EINVAL)?;
        self.0 |= bit;
        Ok(())
    }

    fn has(self, bit: u32) -> bool {
        self.0 & bit != 0
    }
}

pub(crate) struct Pair {
    volume: Volume,
    terms: Terms,
    /// What the volume and the terms allow, which never changes.
    read: Result<(), Refusal>,
    write: Result<(), Refusal>,
    lapsed: Atomic<u32>,
}

impl Pair {
    pub(crate) fn new(volume: Volume, terms: Terms) -> Result<Arc<Self>> {
        let lacks = |opt_in| volume.opt_ins() & opt_in != 0 && !terms.has(opt_in);
        let read = volume.check().and(Refusal::first([
            (terms.has(FAILED), Refusal::ProofFailed),
            (lacks(GPUDIO_OPT_IN_LVM), Refusal::LvmOff),
            (lacks(GPUDIO_OPT_IN_NVMEOF), Refusal::NvmeofOff),
            (terms.has(UNKNOWN), Refusal::NotEnabled),
        ]));
        let write = read.and(Refusal::first([
            (lacks(GPUDIO_OPT_IN_MIRROR_WRITES), Refusal::MirrorWritesOff),
            (terms.has(READ_ONLY), Refusal::EnabledReadOnly),
        ]));
        let pair = Self {
            volume,
            terms,
            read,
            write,
            lapsed: Atomic::new(0),
        };
        Ok(Arc::new(pair, gfp()?)?)
    }

    /// A pair that refuses all, because an earlier verdict on its volume has lapsed.
    pub(crate) fn after_lapse(volume: Volume) -> Result<Arc<Self>> {
        let refusal = volume.check().and(Err(Refusal::VerdictLapsed));
        let pair = Self {
            volume,
            terms: Terms::UNKNOWN,
            read: refusal,
            write: refusal,
            lapsed: Atomic::new(1),
        };
        Ok(Arc::new(pair, gfp()?)?)
    }

    pub(crate) fn volume(&self) -> &Volume {
        &self.volume
    }

    pub(crate) fn allows(&self, direction: Direction) -> Result<(), Refusal> {
        match direction {
            Direction::Read => self.read,
            Direction::Write => self.write,
        }
    }

    /// Root may record any failure, but enable only what can be read.
    pub(crate) fn can_be_recorded(&self) -> Result<(), Refusal> {
        if self.terms.has(FAILED) {
            return Ok(());
        }
        self.read
    }

    /// Whether the volume has changed since the verdict. Once true, always true.
    pub(crate) fn has_lapsed(&self) -> bool {
        if self.lapsed.load(Relaxed) == 0 && !self.volume.is_unchanged() {
            self.lapsed.store(1, Relaxed);
        }
        self.lapsed.load(Relaxed) != 0
    }
}

/// A pair as sysfs shows it.
pub(crate) struct Line(pub(crate) Arc<Pair>);

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pair = &self.0;
        let state = match pair.read {
            _ if pair.has_lapsed() => "lapsed",
            Ok(()) => "enabled",
            Err(_) => "refused",
        };
        write!(f, "{} {state}", pair.volume.number())?;
        let mut words = WORDS.iter().filter(|(_, bit)| pair.terms.has(*bit));
        words.try_for_each(|(word, _)| write!(f, " {word}"))
    }
}
