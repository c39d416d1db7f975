//! Virtual memory: reserve addresses, create blocks, map one into the other.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::{Out, items, put};
use crate::gate::call;
use crate::gpu::{self, Gpu};
use crate::memory::{Allocation, GRANULARITY, Kind, READ, READ_WRITE, Store, space};
use crate::status::*;
use crate::unique;

#[repr(C)]
struct Location {
    kind: i32,
    id: i32,
}

impl Location {
    fn gpu(&self) -> Result<&'static Gpu> {
        require(self.kind == 1, INVALID_VALUE)?;
        gpu::get(self.id)
    }
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: i32,
    handle_types: i32,
    location: Location,
}

#[repr(C)]
struct Access {
    location: Location,
    flags: u32,
}

fn check_size(len: u64) -> Result {
    require(len > 0 && len % GRANULARITY == 0, INVALID_VALUE)
}

/// The mappings that make up exactly this range.
fn whole_mappings(address: u64, len: u64) -> Result<Vec<Arc<Allocation>>> {
    let space = space();
    space.find_base(address, &[Kind::Virtual])?;
    let mappings = space.cover(address, len)?;
    require(
        mappings
            .last()
            .is_some_and(|last| last.end() == address + len),
        INVALID_VALUE,
    )?;
    Ok(mappings)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    granularity: Out<u64>,
    properties: Option<&Properties>,
    _option: i32,
) -> Status {
    call("cuMemGetAllocationGranularity", || {
        properties.ok_or(INVALID_VALUE)?.location.gpu()?;
        put(granularity, || Ok(GRANULARITY))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    handle: Out<u64>,
    len: u64,
    properties: Option<&Properties>,
    flags: u64,
) -> Status {
    call("cuMemCreate", || {
        check_size(len)?;
        let properties = properties
            .filter(|given| given.kind == 1 && flags == 0)
            .ok_or(INVALID_VALUE)?;
        put(handle, || {
            let (handle, block) = (unique(), properties.location.gpu()?.allocate(len)?);
            space().blocks.insert(handle, block);
            Ok(handle)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: u64) -> Status {
    call("cuMemRelease", || {
        space()
            .blocks
            .remove(&handle)
            .map(drop)
            .ok_or(INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    address: Out<u64>,
    len: u64,
    alignment: u64,
    _hint: u64,
    flags: u64,
) -> Status {
    call("cuMemAddressReserve", || {
        check_size(len)?;
        require(flags == 0 && alignment.count_ones() <= 1, INVALID_VALUE)?;
        put(address, || space().reserve(len, alignment.max(GRANULARITY)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: u64, len: u64) -> Status {
    call("cuMemAddressFree", || space().unreserve(address, len))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: u64, len: u64, offset: u64, handle: u64, flags: u64) -> Status {
    call("cuMemMap", || {
        check_size(len)?;
        require(
            address % GRANULARITY == 0 && offset == 0 && flags == 0,
            INVALID_VALUE,
        )?;
        let mut space = space();
        let block = space.blocks.get(&handle).ok_or(INVALID_VALUE)?.clone();
        require(len == block.len, NOT_SUPPORTED)?;
        let range = address..address.saturating_add(len);
        let reserved = space
            .reservation(address)
            .is_some_and(|reserved| range.end <= reserved.end);
        require(reserved && !space.overlaps(&range), INVALID_VALUE)?;
        space.insert(Allocation::new(
            Kind::Virtual,
            range,
            block.gpu,
            0,
            Store::Gpu(block, 0),
        ));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, len: u64) -> Status {
    call("cuMemUnmap", || {
        whole_mappings(address, len)?
            .iter()
            .try_for_each(|mapping| space().remove(mapping))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemSetAccess(
    address: u64,
    len: u64,
    rights: *const Access,
    count: usize,
) -> Status {
    call("cuMemSetAccess", || {
        let mappings = whole_mappings(address, len)?;
        // SAFETY: the caller gives the array's length.
        for right in unsafe { items(rights, count) }? {
            require(matches!(right.flags, 0 | READ | READ_WRITE), INVALID_VALUE)?;
            let gpu = right.location.gpu()?.ordinal;
            for mapping in mappings.iter().filter(|mapping| mapping.gpu.ordinal == gpu) {
                mapping.access.store(right.flags, SeqCst);
            }
        }
        Ok(())
    })
}
