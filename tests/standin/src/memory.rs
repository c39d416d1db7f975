//! The unified address space: what lies at each address that the driver knows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use crate::gpu::{Gpu, Physical};
use crate::knobs::{self, Raised};
use crate::mapping::Mapping;
use crate::ranges::Ranges;
use crate::status::*;
use crate::unique;

pub const GPU_PAGE: u64 = 64 << 10;
pub const GRANULARITY: u64 = 2 << 20;
const DEVICE_ADDRESSES: u64 = 256 << 30;
/// Where the `skew` knob puts a small allocation in its page: the least alignment a GPU gives.
const SKEW: u64 = 512;

pub const READ: u32 = 1;
pub const READ_WRITE: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    Pool,
    Virtual,
    Managed,
    Pinned,
    Registered,
}

pub enum Store {
    /// With the offset of the allocation's first byte.
    Gpu(Arc<Physical>, u64),
    /// At the allocation's own address.
    Host {
        _owned: Option<Mapping>,
        _counted: Raised,
    },
}

pub struct Allocation {
    pub base: u64,
    pub len: u64,
    pub kind: Kind,
    pub gpu: &'static Gpu,
    /// Null for pool and virtual memory.
    pub context: u64,
    pub id: u64,
    pub store: Store,
    pub access: AtomicU32,
    pub sync_memops: AtomicBool,
}

impl Allocation {
    pub fn new(
        kind: Kind,
        range: Range<u64>,
        gpu: &'static Gpu,
        context: u64,
        store: Store,
    ) -> Self {
        let access = AtomicU32::new(if kind == Kind::Virtual { 0 } else { READ_WRITE });
        let (base, len) = (range.start, range.end - range.start);
        Self {
            base,
            len,
            kind,
            gpu,
            context,
            id: unique(),
            store,
            access,
            sync_memops: false.into(),
        }
    }

    pub fn end(&self) -> u64 {
        self.base + self.len
    }

    pub fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned | Kind::Registered)
    }

    pub fn allows(&self, access: u32) -> bool {
        self.access.load(SeqCst) & access == access
    }
}

pub struct Space {
    forbidden: Range<u64>,
    unused: Ranges,
    allocations: BTreeMap<u64, Arc<Allocation>>,
    /// Start to end.
    pub reservations: BTreeMap<u64, u64>,
    /// What `cuMemCreate` made, by handle.
    pub blocks: BTreeMap<u64, Arc<Physical>>,
}

pub fn space() -> MutexGuard<'static, Space> {
    static SPACE: LazyLock<Mutex<Space>> = LazyLock::new(|| {
        let Ok(mapping) = Mapping::forbidden(DEVICE_ADDRESSES) else {
            knobs::die("no address space for device pointers; raise `ulimit -v`")
        };
        let forbidden = mapping.address..mapping.address + DEVICE_ADDRESSES;
        std::mem::forget(mapping);
        Mutex::new(Space {
            unused: Ranges::new(forbidden.clone()),
            forbidden,
            allocations: BTreeMap::new(),
            reservations: BTreeMap::new(),
            blocks: BTreeMap::new(),
        })
    });
    SPACE.lock().unwrap()
}

/// Makes device or pool memory.
pub fn allocate(kind: Kind, gpu: &'static Gpu, context: u64, len: u64) -> Result<u64> {
    require(len > 0, INVALID_VALUE)?;
    require(len <= gpu.size, OUT_OF_MEMORY)?;
    let skew = if knobs::SKEW.is_on() && len < GRANULARITY / 2 {
        SKEW
    } else {
        0
    };
    let physical = gpu.allocate((len + skew).next_multiple_of(GPU_PAGE))?;
    let alignment = if len < GRANULARITY {
        GPU_PAGE
    } else {
        GRANULARITY
    };
    let mut space = space();
    let base = space
        .unused
        .take(physical.len, alignment)
        .ok_or(OUT_OF_MEMORY)?
        + skew;
    space.insert(Allocation::new(
        kind,
        base..base + len,
        gpu,
        context,
        Store::Gpu(physical, skew),
    ));
    Ok(base)
}

impl Space {
    pub fn insert(&mut self, allocation: Allocation) {
        self.allocations
            .insert(allocation.base, Arc::new(allocation));
    }

    /// Removes the allocation, unless that has happened already.
    pub fn remove(&mut self, allocation: &Allocation) -> Result {
        require(
            self.find(allocation.base)
                .is_ok_and(|found| found.id == allocation.id),
            INVALID_VALUE,
        )?;
        self.allocations.remove(&allocation.base);
        if let (Kind::Device | Kind::Pool, Store::Gpu(physical, skew)) =
            (allocation.kind, &allocation.store)
        {
            self.unused.give_back(allocation.base - skew, physical.len);
        }
        Ok(())
    }

    pub fn forget_context(&mut self, context: u64) {
        let owned = self
            .allocations
            .values()
            .filter(|allocation| allocation.context == context);
        for allocation in owned.cloned().collect::<Vec<_>>() {
            let _ = self.remove(&allocation);
        }
    }

    pub fn find(&self, address: u64) -> Result<Arc<Allocation>> {
        let (_, allocation) = self
            .allocations
            .range(..=address)
            .next_back()
            .ok_or(INVALID_VALUE)?;
        require(address < allocation.end(), INVALID_VALUE)?;
        Ok(allocation.clone())
    }

    /// The allocation that starts at `base`, which must be of one of these kinds.
    pub fn find_base(&self, base: u64, kinds: &[Kind]) -> Result<Arc<Allocation>> {
        let found = self
            .allocations
            .get(&base)
            .filter(|found| kinds.contains(&found.kind));
        found.cloned().ok_or(INVALID_VALUE)
    }

    /// The allocations that hold a range without a gap. Only virtual memory may need several.
    pub fn cover(&self, address: u64, len: u64) -> Result<Vec<Arc<Allocation>>> {
        let end = address.checked_add(len).ok_or(INVALID_VALUE)?;
        let mut all = vec![self.find(address)?];
        while let Some(last) = all.last().filter(|last| last.end() < end) {
            require(last.kind == Kind::Virtual, INVALID_VALUE)?;
            all.push(self.find_base(last.end(), &[Kind::Virtual])?);
        }
        Ok(all)
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.allocations
            .range(..range.end)
            .next_back()
            .is_some_and(|(_, last)| last.end() > range.start)
    }

    pub fn is_device_address(&self, address: u64) -> bool {
        self.forbidden.contains(&address)
    }

    pub fn reserve(&mut self, len: u64, alignment: u64) -> Result<u64> {
        let base = self.unused.take(len, alignment).ok_or(OUT_OF_MEMORY)?;
        self.reservations.insert(base, base + len);
        Ok(base)
    }

    pub fn unreserve(&mut self, base: u64, len: u64) -> Result {
        let range = base..base.saturating_add(len);
        require(
            self.reservation(base) == Some(range.clone()) && !self.overlaps(&range),
            INVALID_VALUE,
        )?;
        self.reservations.remove(&base);
        self.unused.give_back(base, len);
        Ok(())
    }

    pub fn reservation(&self, address: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.reservations.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }
}
