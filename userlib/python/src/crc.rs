//! The CRC-32 of zip archives. The Python half calls it for pieces of tensors, on several threads.

use crc32fast::Hasher;
use pyo3::prelude::*;

/// Returns the CRC of each range of host memory, which is an address and a size.
#[pyfunction]
pub fn crc32_of_each(py: Python<'_>, ranges: Vec<(usize, usize)>) -> Vec<u32> {
    let crc = |(address, size): (usize, usize)| {
        if size == 0 {
            return 0;
        }
        // SAFETY: the Python half takes each range from a tensor in host memory, which it holds
        // until this call returns. As with any save, the program must not change it meanwhile.
        crc32fast::hash(unsafe { std::slice::from_raw_parts(address as *const u8, size) })
    };
    py.detach(|| ranges.into_iter().map(crc).collect())
}

/// Returns the CRC of consecutive pieces, given the CRC and the size of each.
#[pyfunction]
pub fn crc32_joined(pieces: Vec<(u32, u64)>) -> u32 {
    let mut whole = Hasher::new();
    for (crc, size) in pieces {
        whole.combine(&Hasher::new_with_initial_len(crc, size));
    }
    whole.finalize()
}
