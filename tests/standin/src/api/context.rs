//! Contexts.

use super::{Out, put, put_optional};
use crate::gate::call;
use crate::status::*;
use crate::{context, gpu, unique};

pub const GREATEST_PRIORITY: i32 = -5;

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(handle: Out<u64>, device: i32) -> Status {
    call("cuDevicePrimaryCtxRetain", || {
        put(handle, || Ok(context::retain_primary(gpu::get(device)?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    call("cuDevicePrimaryCtxRelease", || {
        context::release_primary(gpu::get(device)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxReset_v2(device: i32) -> Status {
    call("cuDevicePrimaryCtxReset", || {
        context::primary(gpu::get(device)?).map_or(Ok(()), context::destroy)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) -> Status {
    call("cuDevicePrimaryCtxGetState", || {
        let primary = context::primary(gpu::get(device)?);
        put(flags, || Ok(0))?;
        put(active, || Ok(primary.is_some().into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(handle: Out<u64>, _flags: u32, device: i32) -> Status {
    call("cuCtxCreate", || {
        put(handle, || {
            let handle = unique();
            context::create(gpu::get(device)?, handle);
            context::push(handle).and(Ok(handle))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v4(
    handle: Out<u64>,
    _parameters: u64,
    flags: u32,
    device: i32,
) -> Status {
    cuCtxCreate_v2(handle, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(handle: u64) -> Status {
    call("cuCtxDestroy", || {
        require(
            context::primary(context::get(handle)?.gpu) != Some(handle),
            INVALID_CONTEXT,
        )?;
        if context::current_handle() == handle {
            context::pop()?;
        }
        context::destroy(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(handle: Out<u64>) -> Status {
    call("cuCtxGetCurrent", || {
        put(handle, || Ok(context::current_handle()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(handle: u64) -> Status {
    call("cuCtxSetCurrent", || context::set_current(handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(handle: u64) -> Status {
    call("cuCtxPushCurrent", || context::push(handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(handle: Out<u64>) -> Status {
    call("cuCtxPopCurrent", || {
        context::pop().map(|popped| put_optional(handle, popped))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<i32>) -> Status {
    cuCtxGetDevice_v2(device, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice_v2(device: Out<i32>, handle: u64) -> Status {
    call("cuCtxGetDevice", || {
        put(device, || {
            Ok(context::get_or_current(handle)?.gpu.ordinal as i32)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetId(handle: u64, id: Out<u64>) -> Status {
    call("cuCtxGetId", || {
        put(id, || Ok(context::get_or_current(handle)?.id))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Status {
    call("cuCtxGetStreamPriorityRange", || {
        context::current()?;
        put_optional(least, 0);
        put_optional(greatest, GREATEST_PRIORITY);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    cuCtxSynchronize_v2(0)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize_v2(handle: u64) -> Status {
    call("cuCtxSynchronize", || {
        context::get_or_current(handle).map(|context| context.lanes.synchronize())
    })
}
