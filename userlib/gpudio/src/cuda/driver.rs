//! The entry points of `libcuda.so.1`, and its errors.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use once_cell::race::OnceBox;

use super::abi::{CUmemAccessDesc, CUmemAllocationProp, CUmemcpyAttributes, Handle, status};
use crate::sys::per_process::generation;
use crate::sys::sync::Cooldown;

/// `CUresult`.
type Status = c_int;

/// A failure of the CUDA driver.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no usable driver.
    #[error("cannot load the CUDA driver ({0}); install NVIDIA's driver")]
    NoDriver(String),
    /// The driver lacks an entry point.
    #[error("the CUDA driver has no {0}; update NVIDIA's driver")]
    Missing(&'static str),
    /// CUDA does not survive `fork`.
    #[error("CUDA was in use before this process forked; start the child with exec or spawn")]
    Forked,
    /// A call failed.
    #[error("{call} failed with {}", describe(*code))]
    Call {
        /// The driver's function.
        call: &'static str,
        /// Its `CUresult`.
        code: i32,
    },
}

impl Error {
    pub(super) fn call(call: &'static str, code: i32) -> Error {
        Error::Call { call, code }
    }

    /// The nearest `CUresult`.
    pub fn code(&self) -> i32 {
        match self {
            Error::NoDriver(_) | Error::Forked => status::NOT_INITIALIZED,
            Error::Missing(_) => status::NOT_SUPPORTED,
            Error::Call { code, .. } => *code,
        }
    }
}

fn describe(code: Status) -> String {
    let mut name = std::ptr::null();
    // SAFETY: the driver stores a pointer to a static string, or fails.
    let named = Driver::get().and_then(|driver| unsafe { driver.cuGetErrorName(code, &mut name) });
    if named.is_err() || name.is_null() {
        return format!("CUDA error {code}");
    }
    // SAFETY: the pointer is not null, so it is that static string.
    let name = unsafe { CStr::from_ptr(name) };
    format!("{} ({code})", name.to_string_lossy())
}

macro_rules! entry_points {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[cfg(test)]
        pub(super) const ARGUMENT_SIZES: &[(&str, &[usize])] =
            &[$((stringify!($name), &[$(size_of::<$type>()),*])),*];

        /// The driver's functions. Each is optional, so that an old driver fails only the calls
        /// that it lacks.
        #[allow(non_snake_case)]
        pub(super) struct Driver {
            $($name: Option<unsafe extern "C" fn($($type),*) -> Status>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            fn bind(library: &'static libloading::Library) -> Self {
                Driver {
                    // SAFETY: the signature is the one that CUDA documents for this name.
                    $($name: unsafe { library.get(stringify!($name).as_bytes()) }
                        .ok()
                        .map(|symbol| *symbol),)*
                }
            }

            $(
                /// # Safety
                ///
                /// The arguments must be valid as CUDA documents.
                pub(super) unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Error> {
                    let call = stringify!($name);
                    let Some(function) = self.$name else {
                        return Err(Error::Missing(call));
                    };
                    // SAFETY: the caller vouches for the arguments.
                    match unsafe { function($($argument),*) } {
                        0 => Ok(()),
                        code => Err(Error::Call { call, code }),
                    }
                }
            )*
        }
    };
}

entry_points! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuGetErrorName(code: Status, name: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int);
    cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: c_int);
    cuDeviceGetUuid(uuid: *mut [u8; 16], device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuCtxGetDevice(device: *mut c_int);
    cuCtxGetId(context: Handle, id: *mut u64);
    cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    cuPointerGetAttributes(count: c_uint, names: *const c_int, values: *const *mut c_void, address: u64);
    cuPointerSetAttribute(value: *const c_void, name: c_int, address: u64);
    cuMemAlloc_v2(address: *mut u64, len: usize);
    cuMemFree_v2(address: u64);
    cuMemGetAllocationGranularity(granularity: *mut usize, properties: *const CUmemAllocationProp, option: c_int);
    cuMemCreate(memory: *mut u64, len: usize, properties: *const CUmemAllocationProp, flags: u64);
    cuMemRelease(memory: u64);
    cuMemAddressReserve(address: *mut u64, len: usize, alignment: usize, wanted: u64, flags: u64);
    cuMemAddressFree(address: u64, len: usize);
    cuMemMap(address: u64, len: usize, offset: usize, memory: u64, flags: u64);
    cuMemUnmap(address: u64, len: usize);
    cuMemSetAccess(address: u64, len: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemHostRegister_v2(address: u64, len: usize, flags: c_uint);
    cuMemHostUnregister(address: u64);
    cuMemHostGetDevicePointer_v2(device_address: *mut u64, address: u64, flags: c_uint);
    cuMemGetHandleForAddressRange(fd: *mut c_int, address: u64, len: usize, kind: c_int, flags: u64);
    cuFlushGPUDirectRDMAWrites(target: c_int, scope: c_int);
    cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: usize, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle);
    cuMemcpyBatchAsync(to: *const u64, from: *const u64, lens: *const usize, count: usize, attributes: *const CUmemcpyAttributes, starts: *const usize, attribute_count: usize, failed: *mut usize, stream: Handle);
    cuMemsetD8Async(address: u64, value: u8, len: usize, stream: Handle);
    cuStreamCreateWithPriority(stream: *mut Handle, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamQuery(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamGetCtx(stream: Handle, context: *mut Handle);
    cuStreamIsCapturing(stream: Handle, status: *mut c_int);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuModuleLoadData(module: *mut Handle, image: *const c_void);
    cuModuleGetFunction(kernel: *mut Handle, module: Handle, name: *const c_char);
    cuLaunchKernel(kernel: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint, block_z: c_uint, shared: c_uint, stream: Handle, arguments: *const *const c_void, extra: *const c_void);
    cuCtxRecordEvent(context: Handle, event: Handle);
    cuLaunchHostFunc(stream: Handle, function: extern "C" fn(usize), argument: usize);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventDestroy_v2(event: Handle);
}

/// One more than the [`generation`] of the process that first used CUDA, or 0. Its forked children
/// must keep out of the driver, whose locks may belong to threads that they do not have.
static USED_BY: AtomicU32 = AtomicU32::new(0);

impl Driver {
    /// Loads the driver without initialising it, which would break CUDA in forked children.
    pub(super) fn get() -> Result<&'static Driver, Error> {
        // With `OnceLock`, a fork during the initialisation would leave the child waiting.
        static DRIVER: OnceBox<Driver> = OnceBox::new();
        static FIRST_FAILURE: OnceBox<String> = OnceBox::new();
        // The program may yet load the driver from a folder that we do not search.
        static FAILED: Cooldown = Cooldown::new();
        if ![0, generation() + 1].contains(&USED_BY.load(Relaxed)) {
            return Err(Error::Forked);
        }
        DRIVER.get_or_try_init(|| {
            if let Some(why) = FIRST_FAILURE.get().filter(|_| !FAILED.is_over()) {
                return Err(Error::NoDriver(why.clone()));
            }
            // SAFETY: the driver's constructors are fit to run in any process.
            let library = unsafe { libloading::Library::new("libcuda.so.1") }.map_err(|error| {
                FAILED.start();
                let _ = FIRST_FAILURE.set(Box::new(error.to_string()));
                Error::NoDriver(error.to_string())
            })?;
            Ok(Box::new(Driver::bind(Box::leak(Box::new(library)))))
        })
    }

    /// Loads and initialises the driver.
    pub(super) fn initialised() -> Result<&'static Driver, Error> {
        let driver = Driver::get()?;
        // SAFETY: the call takes no pointer.
        unsafe { driver.cuInit(0) }?;
        Driver::note_in_use();
        Ok(driver)
    }

    pub(super) fn note_in_use() {
        if USED_BY.load(Relaxed) == 0 {
            USED_BY.store(generation() + 1, Relaxed);
        }
    }
}

/// The CUDA version of the driver, as 1000 × major + 10 × minor.
pub fn driver_version() -> Result<i32, Error> {
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe { Driver::get()?.cuDriverGetVersion(&mut version) }?;
    Ok(version)
}

/// Initialises the driver, which creates no context.
pub fn initialise() -> Result<(), Error> {
    Driver::initialised().map(drop)
}
