//! NUMA nodes and their CPUs.

use std::path::Path;

use crate::sysfs;

/// Whether this machine has more than one NUMA node.
pub fn has_several_nodes() -> bool {
    Path::new("/sys/devices/system/node/node1").exists()
}

/// The CPUs in an attribute that holds a list such as `0-3,8`.
pub fn cpu_list(file: &Path) -> Option<Vec<usize>> {
    // Parsing as `u16` keeps a malformed range from filling the memory.
    let number = |digits: &str| digits.parse::<u16>().ok().map(usize::from);
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(number(first)?..=number(last)?)
    };
    let list = sysfs::text(file)?;
    Some(list.split(',').filter_map(range).flatten().collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn cpu_lists_expand_and_odd_ones_are_empty() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cpus = |list| {
            std::fs::write(&file, list).unwrap();
            super::cpu_list(file.path()).unwrap()
        };
        assert_eq!(cpus("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        for odd in ["", "\n", "x-y", "-1", "0-99999999999"] {
            assert_eq!(cpus(odd), [0usize; 0], "{odd:?}");
        }
    }
}
