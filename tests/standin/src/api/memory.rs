//! Device, pool and managed memory, and its export to peers.

use std::os::fd::IntoRawFd;

use super::{Out, put};
use crate::context;
use crate::gate::{self, call};
use crate::knobs::Gauge;
use crate::mapping::{Mapping, page_size};
use crate::memory::{self, Allocation, Kind, Store, space};
use crate::status::*;
use crate::stream::Stream;

const DMA_BUF_FD: i32 = 1;
const MAPPING_TYPE_PCIE: u64 = 1;

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, len: u64) -> Status {
    call("cuMemAlloc", || {
        let context = context::current()?;
        put(address, || {
            memory::allocate(Kind::Device, context.gpu, context.handle, len)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, len: u64, stream: u64) -> Status {
    call("cuMemAllocAsync", || {
        let gpu = Stream::for_work(stream)?.context.gpu;
        put(address, || {
            if len == 0 {
                Ok(0)
            } else {
                memory::allocate(Kind::Pool, gpu, 0, len)
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(address: Out<u64>, len: u64, flags: u32) -> Status {
    call("cuMemAllocManaged", || {
        let context = context::current()?;
        require(len > 0 && matches!(flags, 1 | 2), INVALID_VALUE)?;
        put(address, || {
            let mapping = Mapping::memory(len)?;
            let base = mapping.address;
            let _counted = Gauge::DeviceBytes.raise(context.gpu.ordinal, len);
            let store = Store::Host {
                _owned: Some(mapping),
                _counted,
            };
            space().insert(Allocation::new(
                Kind::Managed,
                base..base + len,
                context.gpu,
                context.handle,
                store,
            ));
            Ok(base)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    call("cuMemFree", || {
        context::current()?;
        if address == 0 {
            return Ok(());
        }
        let allocation = space().find_base(address, &[Kind::Device, Kind::Pool, Kind::Managed])?;
        gate::blocking_others(|| context::synchronize_all(Some(allocation.gpu.ordinal)));
        space().remove(&allocation)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: u64) -> Status {
    call("cuMemFreeAsync", || {
        let stream = Stream::for_work(stream)?;
        if address != 0 {
            let allocation = space().find_base(address, &[Kind::Device, Kind::Pool])?;
            stream.enqueue(move || _ = space().remove(&allocation));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetHandleForAddressRange(
    fd: Out<i32>,
    address: u64,
    len: u64,
    kind: i32,
    flags: u64,
) -> Status {
    call("cuMemGetHandleForAddressRange", || {
        context::current()?;
        require(
            kind == DMA_BUF_FD && flags <= MAPPING_TYPE_PCIE,
            INVALID_VALUE,
        )?;
        let page = page_size();
        require(
            len > 0 && address % page == 0 && len % page == 0,
            INVALID_VALUE,
        )?;
        // An allocation need not fill its last page.
        let allocations = space().cover(address, len - page + 1)?;
        let gpu = allocations[0].gpu;
        let mut parts = Vec::new();
        for allocation in &allocations {
            let (Kind::Device | Kind::Virtual, Store::Gpu(physical, skew)) =
                (allocation.kind, &allocation.store)
            else {
                return Err(INVALID_VALUE);
            };
            require(allocation.gpu.ordinal == gpu.ordinal, INVALID_VALUE)?;
            let start = address.max(allocation.base);
            let end = (address + len).min(allocation.end().next_multiple_of(page));
            parts.push((
                physical.clone(),
                start - allocation.base + skew,
                end - start,
            ));
        }
        put(fd, || Ok(gpu.export(&parts)?.into_raw_fd()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFlushGPUDirectRDMAWrites(target: i32, scope: i32) -> Status {
    call("cuFlushGPUDirectRDMAWrites", || {
        require(target == 0 && matches!(scope, 100 | 200), INVALID_VALUE)?;
        context::current().map(|context| context.gpu.flush())
    })
}
