//! The constants and structures of CUDA's driver API that we use, under CUDA's own names. A test
//! compares them with `cuda.h`.

use std::ffi::{c_int, c_uint};

#[cfg(test)]
mod tests;

/// Values of `CUresult`, without their prefix `CUDA_ERROR_`.
pub(crate) mod status {
    pub const INVALID_VALUE: i32 = 1;
    pub const OUT_OF_MEMORY: i32 = 2;
    pub const NOT_INITIALIZED: i32 = 3;
    pub const DEINITIALIZED: i32 = 4;
    pub const STUB_LIBRARY: i32 = 34;
    pub const NO_DEVICE: i32 = 100;
    pub const OPERATING_SYSTEM: i32 = 304;
    pub const NOT_READY: i32 = 600;
    pub const LAUNCH_TIMEOUT: i32 = 702;
    pub const CONTEXT_IS_DESTROYED: i32 = 709;
    pub const NOT_SUPPORTED: i32 = 801;
    pub const STREAM_CAPTURE_UNSUPPORTED: i32 = 900;

    /// The statuses after which a context runs no more work: a driver that has shut down,
    /// uncorrectable memory and link errors, a kernel's faults, time-out or failed assertion, a
    /// client that MPS has ended, and the fault of an external device.
    pub const FATAL: [i32; 17] = [
        4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911,
    ];
}

/// Values of `CUpointer_attribute`, without their prefix `CU_POINTER_ATTRIBUTE_`.
pub(super) mod pointer_attribute {
    pub const CONTEXT: i32 = 1;
    pub const MEMORY_TYPE: i32 = 2;
    pub const SYNC_MEMOPS: i32 = 6;
    pub const BUFFER_ID: i32 = 7;
    pub const IS_MANAGED: i32 = 8;
    pub const DEVICE_ORDINAL: i32 = 9;
    pub const RANGE_START_ADDR: i32 = 11;
    pub const RANGE_SIZE: i32 = 12;
    pub const MEMPOOL_HANDLE: i32 = 17;
    pub const MAPPING_SIZE: i32 = 18;
    pub const MAPPING_BASE_ADDR: i32 = 19;
}

/// Values of `CUdevice_attribute`, without their prefix `CU_DEVICE_ATTRIBUTE_`.
pub(super) mod device_attribute {
    pub const GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: i32 = 110;
    pub const GPU_DIRECT_RDMA_WRITES_ORDERING: i32 = 118;
    pub const DMA_BUF_SUPPORTED: i32 = 124;
}

pub const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER: c_int = 100;
pub const CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER: c_int = 100;
pub const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_int = 3;
pub const CU_MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
pub const CU_MEM_LOCATION_TYPE_DEVICE: c_int = 1;
pub const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_int = 1;
pub const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: c_int = 1;
pub const CU_MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
pub const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const CU_MEMHOSTREGISTER_READ_ONLY: c_uint = 8;
pub const CU_MEMORYTYPE_DEVICE: u64 = 2;
pub const CU_MEMORYTYPE_HOST: u64 = 1;
pub const CU_STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
pub const CU_STREAM_NON_BLOCKING: c_uint = 1;

/// A context, stream, event or module. The driver validates these, and we never dereference one.
pub type Handle = usize;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CUmemLocation {
    pub kind: c_int,
    pub id: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct CUmemcpyAttributes {
    pub source_order: c_int,
    pub hints: [CUmemLocation; 2],
    pub flags: c_uint,
}

#[repr(C)]
#[derive(Default)]
pub struct CUmemAllocationProp {
    pub kind: c_int,
    pub handle_types: c_int,
    pub location: CUmemLocation,
    pub windows_metadata: usize,
    pub compression: u8,
    pub rdma_capable: u8,
    pub reserved: [u8; 6],
}

#[repr(C)]
pub struct CUmemAccessDesc {
    pub location: CUmemLocation,
    pub flags: c_int,
}
