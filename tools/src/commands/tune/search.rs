//! The search for better settings: one setting at a time, each win confirmed before it is kept.

use std::time::Instant;

use anyhow::Result;
use gpudio::Route;
use gpudio::settings::{MountTuning, Prefer, Settings};

use super::testbed::{ReadPattern, Testbed};
use crate::output::units::{GIB, KIB, MIB, per};

/// Smaller gains are within the noise of such short runs.
pub const MIN_GAIN: f64 = 1.05;
/// A threshold that no request reaches.
const NEVER: u64 = 1024 * GIB;

pub struct Search<'a> {
    pub testbed: &'a Testbed,
    pub base: &'a Settings,
    pub best: MountTuning,
    pub deadline: Instant,
    /// The time ran out before every candidate had been tried.
    pub cut_short: bool,
    /// The read patterns that gain most from a changed `direct_min`. The report adds them to its
    /// table.
    pub threshold_loads: Vec<ReadPattern>,
}

/// Returns `base`, with this tuning in place of the mount's own.
pub fn with_tuning(base: &Settings, tuning: &MountTuning) -> Settings {
    let mut settings = base.clone();
    settings.mounts.retain(|mount| mount.path != tuning.path);
    settings.mounts.push(tuning.clone());
    settings
}

/// The geometric mean.
pub fn mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

impl Search<'_> {
    pub fn main_loads(testbed: &Testbed) -> [ReadPattern; 3] {
        let batches = ReadPattern {
            batched: true,
            ..ReadPattern::sequential(false, 64 * KIB)
        };
        [
            ReadPattern::sequential(true, testbed.large()),
            ReadPattern::sequential(false, testbed.large()),
            batches,
        ]
    }

    /// Tunes the four settings one after another, and calls `step` after each.
    pub fn run(&mut self, step: impl Fn()) -> Result<()> {
        let loads = Search::main_loads(self.testbed);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = [32, 16, 8, 4, 2, 1]
            .into_iter()
            .filter(|&threads| threads <= 2 * cores);
        self.choose(threads, |tuning| &mut tuning.threads, &loads[..2])?;
        step();
        let chunks = [512 * KIB, MIB, 2 * MIB, 256 * KIB, 4 * MIB];
        self.choose(chunks, |tuning| &mut tuning.chunk_size, &loads[..2])?;
        step();
        self.choose(
            [8, 32, 128, 512],
            |tuning| &mut tuning.queue_depth,
            &loads[1..],
        )?;
        step();
        // Someone who prefers a low CPU cost wants `direct` even where it is slower.
        if self.base.prefer == Prefer::Speed {
            self.best.direct_min = self.direct_min()?.or(self.best.direct_min);
        }
        step();
        Ok(())
    }

    fn has_time(&mut self) -> bool {
        self.cut_short |= Instant::now() >= self.deadline;
        !self.cut_short
    }

    /// Tries each candidate value for one setting, and keeps the best if it clearly wins.
    fn choose<T>(
        &mut self,
        candidates: impl IntoIterator<Item = T>,
        setting: fn(&mut MountTuning) -> &mut Option<T>,
        loads: &[ReadPattern],
    ) -> Result<()> {
        let (testbed, base) = (self.testbed, self.base);
        let score = |tuning: &MountTuning| {
            anyhow::Ok(mean(&testbed.speeds(&with_tuning(base, tuning), loads)?))
        };
        let mut scored = Vec::new();
        for value in candidates {
            let mut tuning = self.best.clone();
            *setting(&mut tuning) = Some(value);
            if self.has_time() {
                scored.push((score(&tuning)?, tuning));
            }
        }
        // The best of several noisy runs was probably lucky, so the winner must win two more.
        if let Some((_, winner)) = scored.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)) {
            for _ in 0..2 {
                if !self.has_time() || score(&self.best)? * MIN_GAIN > score(&winner)? {
                    return Ok(());
                }
            }
            self.best = winner;
        }
        Ok(())
    }

    /// The request size from which `direct` beats `staged`, if that clearly differs from the
    /// current `direct_min`.
    fn direct_min(&mut self) -> Result<Option<u64>> {
        let (testbed, settings) = (self.testbed, with_tuning(self.base, &self.best));
        let current = self.best.direct_min.unwrap_or(self.base.direct_min);
        let sizes = [16 * MIB, MIB, 128 * KIB, 16 * KIB, 4 * KIB];
        let load = |size| ReadPattern::sequential(false, size);
        let mut ratios = Vec::new();
        for &size in sizes.iter().filter(|&&size| size <= testbed.large()) {
            if !self.has_time() {
                return Ok(None);
            }
            let Some(own) = testbed.speed_by(&settings, Route::Direct, load(size))? else {
                return Ok(None);
            };
            let staged = testbed.speed_by(&settings, Route::Staged, load(size))?;
            ratios.push((size, per(own, staged.unwrap_or(own))));
        }
        let Some((threshold, best_size)) = better_threshold(&ratios, current) else {
            return Ok(None);
        };
        if !Search::main_loads(testbed).contains(&load(best_size)) {
            self.threshold_loads.push(load(best_size));
        }
        Ok(Some(threshold))
    }
}

/// Finds the threshold that gains the most over `current`, and the request size at which it gains
/// the most. `ratios` holds the speed of `direct` over that of `staged` by request size, largest
/// first.
fn better_threshold(ratios: &[(u64, f64)], current: u64) -> Option<(u64, u64)> {
    let gains = |threshold: u64| {
        ratios.iter().map(move |&(size, ratio)| {
            let speed = |threshold| if size >= threshold { ratio } else { 1.0 };
            (size, speed(threshold) / speed(current))
        })
    };
    // `direct` also costs less CPU time, so `staged` must win twice as clearly.
    let worth = |threshold: u64| -> f64 {
        let margin = if threshold > current {
            MIN_GAIN.powi(2)
        } else {
            MIN_GAIN
        };
        gains(threshold)
            .filter(|(_, gain)| *gain != 1.0)
            .map(|(_, gain)| gain / margin)
            .product()
    };
    let candidates = ratios.iter().map(|(size, _)| *size).chain([NEVER]);
    let best = candidates
        .filter(|&t| worth(t) > 1.0)
        .max_by(|a, b| worth(*a).total_cmp(&worth(*b)))?;
    Some((best, gains(best).max_by(|a, b| a.1.total_cmp(&b.1))?.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threshold_moves_only_for_a_clear_gain() {
        let ratios = [(64, 2.0), (16, 1.5), (4, 1.02), (1, 0.5)];
        assert_eq!(better_threshold(&ratios, 32), Some((16, 16)));
        assert_eq!(better_threshold(&ratios, 16), None);
        assert_eq!(better_threshold(&ratios, 0), Some((4, 1)));
        assert_eq!(
            better_threshold(&[(64, 0.5), (16, 0.4)], 32),
            Some((NEVER, 64))
        );
        assert_eq!(better_threshold(&[(64, 0.95), (16, 0.4)], 32), None);
    }
}
