//! What a pointer points to.

use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;

use super::{Out, items, put_optional};
use crate::context;
use crate::gate::call;
use crate::memory::{Allocation, Kind, Store, space};
use crate::status::*;

const CONTEXT: i32 = 1;
const MEMORY_TYPE: i32 = 2;
const DEVICE_POINTER: i32 = 3;
const HOST_POINTER: i32 = 4;
const SYNC_MEMOPS: i32 = 6;
const BUFFER_ID: i32 = 7;
const IS_MANAGED: i32 = 8;
const DEVICE_ORDINAL: i32 = 9;
const RANGE_START_ADDR: i32 = 11;
const RANGE_SIZE: i32 = 12;
const MAPPED: i32 = 13;
const IS_GPU_DIRECT_RDMA_CAPABLE: i32 = 15;
const ACCESS_FLAGS: i32 = 16;
const MEMPOOL_HANDLE: i32 = 17;
const MAPPING_SIZE: i32 = 18;
const MAPPING_BASE_ADDR: i32 = 19;

const NO_ORDINAL: i32 = -2;

/// The attribute's value, if this memory has one.
fn value(attribute: i32, address: u64, allocation: &Allocation) -> Option<u64> {
    let Allocation {
        kind, gpu, base, ..
    } = *allocation;
    let range = || {
        space()
            .reservation(address)
            .unwrap_or(base..allocation.end())
    };
    let (mapping_base, mapping_size) = match &allocation.store {
        Store::Gpu(physical, skew) => (base - skew, physical.len),
        Store::Host { .. } => (base, allocation.len),
    };
    Some(match attribute {
        CONTEXT => allocation.context,
        MEMORY_TYPE if allocation.is_host() => 1,
        MEMORY_TYPE => 2,
        DEVICE_POINTER => address,
        HOST_POINTER if matches!(allocation.store, Store::Host { .. }) => address,
        SYNC_MEMOPS => allocation.sync_memops.load(SeqCst).into(),
        BUFFER_ID => allocation.id,
        IS_MANAGED => (kind == Kind::Managed).into(),
        DEVICE_ORDINAL => gpu.ordinal as u64,
        RANGE_START_ADDR => range().start,
        RANGE_SIZE => range().end - range().start,
        MAPPED => 1,
        IS_GPU_DIRECT_RDMA_CAPABLE => {
            (gpu.can_export() && matches!(kind, Kind::Device | Kind::Virtual)).into()
        }
        ACCESS_FLAGS => allocation.access.load(SeqCst).into(),
        MEMPOOL_HANDLE if kind == Kind::Pool => 0x100 + gpu.ordinal as u64,
        MEMPOOL_HANDLE => 0,
        MAPPING_SIZE => mapping_size,
        MAPPING_BASE_ADDR => mapping_base,
        _ => return None,
    })
}

/// # Safety
/// `data` is null or has room for this attribute.
unsafe fn store(attribute: i32, data: *mut c_void, value: u64) -> Result {
    let width = match attribute {
        MEMORY_TYPE
        | SYNC_MEMOPS
        | IS_MANAGED
        | DEVICE_ORDINAL
        | MAPPED
        | IS_GPU_DIRECT_RDMA_CAPABLE
        | ACCESS_FLAGS => 4,
        CONTEXT | DEVICE_POINTER | HOST_POINTER | BUFFER_ID | RANGE_START_ADDR | RANGE_SIZE
        | MEMPOOL_HANDLE | MAPPING_SIZE | MAPPING_BASE_ADDR => 8,
        _ => return Err(INVALID_VALUE),
    };
    require(!data.is_null(), INVALID_VALUE)?;
    // SAFETY: the caller's promise.
    unsafe { data.copy_from(value.to_le_bytes().as_ptr().cast(), width) };
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(
    data: *mut c_void,
    attribute: i32,
    address: u64,
) -> Status {
    call("cuPointerGetAttribute", || {
        let allocation = space().find(address)?;
        let value = value(attribute, address, &allocation).ok_or(INVALID_VALUE)?;
        // SAFETY: the caller gives room for the attribute.
        unsafe { store(attribute, data, value) }
    })
}

/// Unlike the call for one attribute, this succeeds for memory that the driver does not know.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: u32,
    attributes: *const i32,
    data: *const *mut c_void,
    address: u64,
) -> Status {
    call("cuPointerGetAttributes", || {
        // SAFETY: the caller gives the arrays' length.
        let (attributes, data) = unsafe {
            (
                items(attributes, count as usize)?,
                items(data, count as usize)?,
            )
        };
        let allocation = space().find(address).ok();
        for (&attribute, &data) in attributes.iter().zip(data) {
            let absent = if attribute == DEVICE_ORDINAL {
                NO_ORDINAL as u64
            } else {
                0
            };
            let value = allocation
                .as_ref()
                .and_then(|allocation| value(attribute, address, allocation));
            // SAFETY: the caller gives room for each attribute.
            unsafe { store(attribute, data, value.unwrap_or(absent)) }?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerSetAttribute(value: Option<&u32>, attribute: i32, address: u64) -> Status {
    call("cuPointerSetAttribute", || {
        let value = value
            .filter(|_| attribute == SYNC_MEMOPS)
            .ok_or(INVALID_VALUE)?;
        let allocation = space().find(address)?;
        require(allocation.context != 0, NOT_SUPPORTED)?;
        allocation.sync_memops.store(*value != 0, SeqCst);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(base: Out<u64>, len: Out<u64>, address: u64) -> Status {
    call("cuMemGetAddressRange", || {
        context::current()?;
        let allocation = space().find(address).or(Err(NOT_FOUND))?;
        put_optional(base, allocation.base);
        put_optional(len, allocation.len);
        Ok(())
    })
}
