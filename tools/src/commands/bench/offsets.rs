//! The requests that one thread makes in its part of a file.

use std::ops::Range;

use super::workload::{IoSizes, RunLength, Workload};

/// An endless or one-pass series of ranges. A clone repeats the same series.
#[derive(Clone, Debug)]
pub struct Offsets {
    span: Range<u64>,
    sizes: IoSizes,
    /// The generator and the alignment, when offsets are random.
    random: Option<(fastrand::Rng, u64)>,
    repeats: bool,
    /// Bytes asked for in the current pass.
    done: u64,
    count: u64,
    limit: u64,
}

impl Offsets {
    /// Creates the series for `span`. Each thread passes another `stream`, and so gets other random
    /// offsets.
    pub fn new(span: Range<u64>, load: &Workload, stream: u64) -> Offsets {
        let seed = load.seed ^ stream.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Offsets {
            span,
            sizes: load.io_sizes,
            random: (load.access.random).then(|| (fastrand::Rng::with_seed(seed), load.alignment)),
            repeats: matches!(load.length, RunLength::For(_)),
            done: 0,
            count: 0,
            limit: u64::MAX,
        }
    }

    /// Returns this unused series, cut off where its clone `used` stopped. Sequential passes after
    /// the first touch nothing new, so they are left out.
    pub fn up_to(&self, used: &Offsets) -> Offsets {
        Offsets {
            limit: used.count,
            repeats: self.repeats && self.random.is_some(),
            ..self.clone()
        }
    }
}

impl Iterator for Offsets {
    type Item = Range<u64>;

    fn next(&mut self) -> Option<Range<u64>> {
        let total = self.span.end - self.span.start;
        if self.done == total && self.repeats {
            self.done = 0;
        }
        if self.done == total || self.count == self.limit {
            return None;
        }
        let len = self.sizes.nth(self.count).min(total - self.done);
        let start = self.span.start
            + match &mut self.random {
                Some((rng, alignment)) => rng.u64(0..=(total - len) / *alignment) * *alignment,
                None => self.done,
            };
        self.done += len;
        self.count += 1;
        Some(start..start + len)
    }
}

/// Divides a range among threads in whole units; the last part takes the odd bytes.
pub fn divide(span: Range<u64>, parts: usize, unit: u64) -> Vec<Range<u64>> {
    let (total, parts) = (span.end - span.start, parts as u64);
    let units = u128::from(total.div_ceil(unit));
    let edge = |part: u64| {
        let whole = (units * u128::from(part)).div_ceil(u128::from(parts)) as u64;
        span.start + (whole * unit).min(total)
    };
    (0..parts).map(|part| edge(part)..edge(part + 1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_pass_covers_each_byte_once() {
        let load = Workload {
            io_sizes: "10:30:10".parse().unwrap(),
            ..Workload::default()
        };
        let parts = divide(5..1000, 7, 30).into_iter();
        let all: Vec<_> = parts
            .flat_map(|part| Offsets::new(part, &load, 0))
            .collect();
        assert_eq!(all[..4], [5..15, 15..35, 35..65, 65..75]);
        assert!(all.into_iter().flatten().eq(5..1000));
    }

    #[test]
    fn random_offsets_are_aligned_inside_and_repeatable() {
        let load = Workload {
            access: "randread".parse().unwrap(),
            io_sizes: IoSizes::fixed(8192),
            length: RunLength::For(std::time::Duration::MAX),
            ..Workload::default()
        };
        let fresh = Offsets::new(4096..65536, &load, 3);
        let mut used = fresh.clone();
        let first: Vec<_> = used.by_ref().take(100).collect();
        assert!(
            first
                .iter()
                .all(|r| r.start % 4096 == 0 && r.start > 0 && r.end <= 65536)
        );
        assert!(fresh.up_to(&used).eq(first));
    }
}
