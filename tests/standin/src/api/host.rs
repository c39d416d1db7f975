//! Pinned and registered host memory.

use std::sync::atomic::Ordering::SeqCst;

use super::{Out, put};
use crate::context;
use crate::gate::{self, call};
use crate::knobs::{self, Gauge};
use crate::mapping::{self, Mapping};
use crate::memory::{Allocation, Kind, READ, Store, space};
use crate::status::*;

const READ_ONLY: u32 = 8;

fn check_limit(len: u64) -> Result {
    let room =
        knobs::PINNED_LIMIT.get() - Gauge::PinnedBytes.total() - Gauge::RegisteredBytes.total();
    require(len <= room.max(0) as u64, OUT_OF_MEMORY)
}

fn allocate(len: u64) -> Result<u64> {
    let context = context::current()?;
    if len == 0 {
        return Ok(0);
    }
    let mut space = space();
    check_limit(len)?;
    let mapping = Mapping::memory(len)?;
    let base = mapping.address;
    let _counted = Gauge::PinnedBytes.raise(context.gpu.ordinal, len);
    let store = Store::Host {
        _owned: Some(mapping),
        _counted,
    };
    space.insert(Allocation::new(
        Kind::Pinned,
        base..base + len,
        context.gpu,
        context.handle,
        store,
    ));
    Ok(base)
}

/// Every GPU maps pinned memory, so this waits for them all.
fn release(allocation: &Allocation) -> Result {
    gate::blocking_others(|| context::synchronize_all(None));
    space().remove(allocation)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<u64>, len: u64, flags: u32) -> Status {
    call("cuMemHostAlloc", || {
        require(flags < 8, INVALID_VALUE)?;
        put(address, || allocate(len))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: Out<u64>, len: u64) -> Status {
    call("cuMemAllocHost", || put(address, || allocate(len)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> Status {
    call("cuMemFreeHost", || {
        context::current()?;
        if address == 0 {
            return Ok(());
        }
        let allocation = space().find_base(address, &[Kind::Pinned])?;
        release(&allocation)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(address: u64, len: u64, flags: u32) -> Status {
    call("cuMemHostRegister", || {
        let context = context::current()?;
        let range = address..address.checked_add(len).ok_or(INVALID_VALUE)?;
        require(address != 0 && len > 0 && flags < 16, INVALID_VALUE)?;
        let read_only = flags & READ_ONLY != 0;
        require(
            !read_only || knobs::READ_ONLY_REGISTER.is_on(),
            NOT_SUPPORTED,
        )?;
        require(mapping::populate(address, len, !read_only), INVALID_VALUE)?;
        let mut space = space();
        require(!space.overlaps(&range), HOST_MEMORY_ALREADY_REGISTERED)?;
        check_limit(len)?;
        let _counted = Gauge::RegisteredBytes.raise(context.gpu.ordinal, len);
        let store = Store::Host {
            _owned: None,
            _counted,
        };
        let allocation =
            Allocation::new(Kind::Registered, range, context.gpu, context.handle, store);
        if read_only {
            allocation.access.store(READ, SeqCst);
        }
        space.insert(allocation);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(address: u64) -> Status {
    call("cuMemHostUnregister", || {
        context::current()?;
        let allocation = space().find_base(address, &[Kind::Registered]);
        release(&*allocation.or(Err(HOST_MEMORY_NOT_REGISTERED))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(
    on_device: Out<u64>,
    address: u64,
    flags: u32,
) -> Status {
    call("cuMemHostGetDevicePointer", || {
        context::current()?;
        require(
            flags == 0 && space().find(address)?.is_host(),
            INVALID_VALUE,
        )?;
        put(on_device, || Ok(address))
    })
}
