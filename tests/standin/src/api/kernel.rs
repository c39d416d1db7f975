//! Modules and launches. The only kernel is gpudio's copy kernel.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;

use super::{Out, put};
use crate::gate::{self, call};
use crate::status::*;
use crate::stream::Stream;
use crate::{context, copy_kernel, knobs, unique};

/// The id of each module's context. A module's handle is its kernel's too.
static MODULES: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());

fn check_module(module: u64, context_id: u64) -> Result {
    require(
        MODULES.lock().unwrap().get(&module) == Some(&context_id),
        INVALID_HANDLE,
    )
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(module: Out<u64>, image: u64) -> Status {
    call("cuModuleLoadData", || {
        let (context, handle) = (context::current()?, unique());
        require(image != 0, INVALID_VALUE)?;
        gate::blocking_others(|| context.lanes.synchronize());
        MODULES.lock().unwrap().insert(handle, context.id);
        put(module, || Ok(handle))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    kernel: Out<u64>,
    module: u64,
    name: *const c_char,
) -> Status {
    call("cuModuleGetFunction", || {
        check_module(module, context::current()?.id)?;
        require(!name.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller gives a C string.
        let name = unsafe { CStr::from_ptr(name) };
        require(name == copy_kernel::NAME, NOT_FOUND)?;
        put(kernel, || Ok(module))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernel(
    kernel: u64,
    blocks: u32,
    grid_y: u32,
    grid_z: u32,
    threads: u32,
    block_y: u32,
    block_z: u32,
    _shared_bytes: u32,
    stream: u64,
    arguments: Option<&Option<&u64>>,
    _extra: u64,
) -> Status {
    call("cuLaunchKernel", || {
        let stream = Stream::for_work(stream)?;
        check_module(kernel, stream.context.id)?;
        require(blocks > 0 && (1..=1024).contains(&threads), INVALID_VALUE)?;
        require([grid_y, grid_z, block_y, block_z] == [1; 4], INVALID_VALUE)?;
        let slots = *arguments.copied().flatten().ok_or(INVALID_VALUE)?;
        let own = stream.clone();
        if knobs::LOSE_KERNELS.is_on() {
            return Ok(());
        }
        let launched = stream.enqueue(move || copy_kernel::run(slots, blocks, &own));
        if std::env::var_os("CUDA_LAUNCH_BLOCKING").is_some_and(|value| value == "1") {
            gate::blocking_others(|| launched.wait());
        }
        Ok(())
    })
}
