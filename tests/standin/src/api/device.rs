//! The driver and its devices.

use std::ffi::{CStr, c_char};

use super::{Out, put};
use crate::gate::{self, call, early_call};
use crate::gpu::{self, Gpu};
use crate::status::{self, *};
use crate::{context, knobs};

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    early_call("cuInit", || {
        require(flags == 0, INVALID_VALUE)?;
        gate::initialise()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Status {
    early_call("cuDriverGetVersion", || {
        put(version, || Ok(knobs::DRIVER_VERSION.get() as i32))
    })
}

fn put_text(out: Out<*const c_char>, text: Option<&'static CStr>) -> Status {
    let stored = put(out, || Ok(text.map_or(std::ptr::null(), CStr::as_ptr)));
    stored.and(text.ok_or(INVALID_VALUE)).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: Status, name: Out<*const c_char>) -> Status {
    put_text(name, status::describe(code).map(|(name, _)| name))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: Status, text: Out<*const c_char>) -> Status {
    put_text(text, status::describe(code).map(|(_, text)| text))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    call("cuDeviceGetCount", || {
        put(count, || Ok(gpu::all().len() as i32))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    call("cuDeviceGet", || {
        put(device, || gpu::get(ordinal).and(Ok(ordinal)))
    })
}

/// # Safety
/// `buffer` is null or has room for `size` bytes.
unsafe fn write_string(buffer: *mut c_char, size: i32, text: &str) -> Result {
    require(!buffer.is_null() && size > 0, INVALID_VALUE)?;
    let len = text.len().min(size as usize - 1);
    // SAFETY: `len` is below `size`.
    unsafe {
        buffer.copy_from(text.as_ptr().cast(), len);
        buffer.add(len).write(0);
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, size: i32, device: i32) -> Status {
    call("cuDeviceGetName", || {
        let memory = if gpu::get(device)?.has_bar() {
            "emulated PCI BAR"
        } else {
            "host memory"
        };
        // SAFETY: the caller gives the buffer's size.
        unsafe { write_string(name, size, &format!("Stand-in GPU ({memory})")) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(id: *mut c_char, size: i32, device: i32) -> Status {
    call("cuDeviceGetPCIBusId", || {
        // NVIDIA's driver writes capitals, which sysfs does not.
        let address = gpu::get(device)?.pci_address.to_uppercase();
        // SAFETY: the caller gives the buffer's size.
        unsafe { write_string(id, size, &address) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) -> Status {
    call("cuDeviceGetUuid", || {
        let mut bytes = *b"gpudio stand-in?";
        bytes[15] = gpu::get(device)?.index as u8;
        put(uuid, || Ok(bytes))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) -> Status {
    cuDeviceGetUuid_v2(uuid, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) -> Status {
    call("cuDeviceTotalMem", || {
        put(bytes, || Ok(gpu::get(device)?.size))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Status {
    call("cuMemGetInfo", || {
        let gpu = context::current()?.gpu;
        super::put_optional(free, gpu.available()?);
        super::put_optional(total, gpu.size);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<i32>, which: i32, device: i32) -> Status {
    call("cuDeviceGetAttribute", || {
        put(value, || attribute(gpu::get(device)?, which))
    })
}

fn attribute(gpu: &Gpu, which: i32) -> Result<i32> {
    let pci = |field| {
        let digits = gpu
            .pci_address
            .split([':', '.'])
            .nth(field)
            .ok_or(UNKNOWN)?;
        i32::from_str_radix(digits, 16).or(Err(UNKNOWN))
    };
    Ok(match which {
        16 => 1,       // MULTIPROCESSOR_COUNT
        19 => 1,       // CAN_MAP_HOST_MEMORY
        33 => pci(1)?, // PCI_BUS_ID
        34 => pci(2)?, // PCI_DEVICE_ID
        40 => 2,       // ASYNC_ENGINE_COUNT
        41 => 1,       // UNIFIED_ADDRESSING
        50 => pci(0)?, // PCI_DOMAIN_ID
        75 => 9,       // COMPUTE_CAPABILITY_MAJOR
        78 => 1,       // STREAM_PRIORITIES_SUPPORTED
        83 | 89 => 1,  // MANAGED_MEMORY, CONCURRENT_MANAGED_ACCESS
        91 => 1,       // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        99 => 1,       // HOST_REGISTER_SUPPORTED
        102 => 1,      // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        113 => knobs::READ_ONLY_REGISTER.is_on().into(),
        115 => 1,                                   // MEMORY_POOLS_SUPPORTED
        110 | 116 | 124 => gpu.can_export().into(), // GPU_DIRECT_RDMA (with VMM, and plain), DMA_BUF
        117 => 1, // GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS: from the host
        118 if knobs::WEAK_ORDERING.is_on() => 0, // GPU_DIRECT_RDMA_WRITES_ORDERING: none
        118 => 100, // the same: owner
        131 | 134 => -1, // NUMA_ID, HOST_NUMA_ID
        1..=147 => 0,
        _ => return Err(INVALID_VALUE),
    })
}
