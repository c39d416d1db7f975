//! Test data in which every byte depends on its place in the file, so that misplaced data shows.

/// A pattern, given by its seed. Patterns with different seeds have no block in common.
#[derive(Clone, Copy, Debug)]
pub struct Pattern(pub u64);

impl Pattern {
    /// A pattern that no earlier run can have left behind.
    pub fn fresh() -> Pattern {
        Pattern(fastrand::u64(..))
    }

    fn word(self, index: u64) -> [u8; 8] {
        let mixed = (index ^ self.0.rotate_left(40) ^ 1 << 63).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 29).to_le_bytes()
    }

    /// Fills `bytes` with what belongs at `offset`.
    pub fn fill(self, offset: u64, bytes: &mut [u8]) {
        let skip = (offset % 8) as usize;
        let (head, rest) = bytes.split_at_mut(((8 - skip) % 8).min(bytes.len()));
        head.copy_from_slice(&self.word(offset / 8)[skip..][..head.len()]);
        let mut index = offset.div_ceil(8);
        let mut words = rest.chunks_exact_mut(8);
        for word in &mut words {
            word.copy_from_slice(&self.word(index));
            index += 1;
        }
        let tail = words.into_remainder();
        tail.copy_from_slice(&self.word(index)[..tail.len()]);
    }

    pub fn bytes(self, offset: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.fill(offset, &mut bytes);
        bytes
    }
}

/// The index of the first byte that differs between two slices of one length.
pub fn first_difference(a: &[u8], b: &[u8]) -> Option<usize> {
    // Comparing whole slices is much faster, so search only once they are known to differ.
    (a != b).then(|| a.iter().zip(b).take_while(|(a, b)| a == b).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_window_agrees_with_the_whole() {
        let whole = Pattern(7).bytes(0, 64);
        for start in 0..20 {
            for len in 0..20 {
                assert_eq!(Pattern(7).bytes(start as u64, len), whole[start..][..len]);
            }
        }
        assert_eq!(first_difference(&whole, &whole), None);
        assert_eq!(first_difference(b"abcd", b"abxd"), Some(2));
        assert_ne!(whole, Pattern(8).bytes(0, 64));
    }
}
