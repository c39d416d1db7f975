//! A first-fit range allocator: what was freed is handed out again at once.

use std::collections::BTreeMap;
use std::ops::Range;

pub struct Ranges {
    /// Start to end; no two touch.
    free: BTreeMap<u64, u64>,
}

impl Ranges {
    pub fn new(all: Range<u64>) -> Self {
        Self {
            free: BTreeMap::from([(all.start, all.end)]),
        }
    }

    pub fn take(&mut self, len: u64, alignment: u64) -> Option<u64> {
        let (start, end, at) = self.free.iter().find_map(|(&start, &end)| {
            let at = start.checked_next_multiple_of(alignment)?;
            (at.checked_add(len)? <= end).then_some((start, end, at))
        })?;
        self.free.remove(&start);
        let rest = [(start, at), (at + len, end)];
        self.free
            .extend(rest.into_iter().filter(|(start, end)| start < end));
        Some(at)
    }

    pub fn give_back(&mut self, at: u64, len: u64) {
        let end = self.free.remove(&(at + len)).unwrap_or(at + len);
        match self.free.range_mut(..at).next_back() {
            Some((_, before)) if *before == at => *before = end,
            _ => drop(self.free.insert(at, end)),
        }
    }

    pub fn available(&self) -> u64 {
        self.free.iter().map(|(start, end)| end - start).sum()
    }
}
