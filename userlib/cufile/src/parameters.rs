//! `cuFileGetParameter*` and `cuFileSetParameter*`: settings by number.

use std::ffi::{c_char, c_int, c_uint};

use gpudio::internal::{Key, Kind, Value};

use crate::pointer::{self, Out};
use crate::session::{LIBRARY, value};
use crate::status::{Code, Result, Status, status};

/// The keys in the order of `CUFileSizeTConfigParameter_t`.
const NUMBERS: &[&str] = &[
    "profile.cufile_stats",
    "execution.max_io_queue_depth",
    "execution.max_io_threads",
    "execution.min_io_threshold_size_kb",
    "execution.max_request_parallelism",
    "properties.max_direct_io_size_kb",
    "properties.max_device_cache_size_kb",
    "properties.per_buffer_cache_size_kb",
    "properties.max_device_pinned_mem_size_kb",
    "properties.io_batchsize",
    "properties.poll_mode_max_size_kb",
    "properties.batch_io_timeout_ms",
];

/// The keys in the order of `CUFileBoolConfigParameter_t`.
const FLAGS: &[&str] = &[
    "properties.use_poll_mode",
    "properties.allow_compat_mode",
    "properties.force_compat_mode",
    "miscellaneous.api_check_aggressive",
    "execution.parallel_io",
    "profile.nvtx",
    "properties.allow_system_memory",
    "properties.use_pci_p2pdma",
    "properties.prefer_iouring",
    "properties.force_odirect_mode",
    "miscellaneous.skip_topology_detection",
    "miscellaneous.stream_memops_bypass",
    "properties.vanilla_posix_io_mode",
    "properties.gds_fallback_io",
];

/// The keys in the order of `CUFileStringConfigParameter_t`.
const TEXTS: &[&str] = &[
    "logging.level",
    "logging.file",
    "logging.dir",
    "properties.rdma_transport_type",
];

/// The keys of a pool's slab sizes and of their counts.
type Pool = [&'static str; 2];

const HOST_POOL: Pool = [
    "properties.posix_pool_slab_size_kb",
    "properties.posix_pool_slab_count",
];
const GPU_POOL: Pool = [
    "properties.gpu_bounce_buffer_slab_config.slab_size_kb",
    "properties.gpu_bounce_buffer_slab_config.slab_count",
];
const MAX_SLABS: c_int = 1024;

fn name(table: &[&'static str], parameter: c_uint) -> Result<&'static str> {
    Ok(table.get(parameter as usize).ok_or(Code::InvalidValue)?)
}

fn get(table: &[&'static str], parameter: c_uint) -> Result<Value> {
    LIBRARY.get().driver().value(name(table, parameter)?)
}

/// Sets values for the next open. Fails while the driver is open.
fn stage(values: &[(&'static str, String)]) -> Result<()> {
    let library = LIBRARY.get();
    let mut driver = library.driver();
    Code::AlreadyOpen.unless(driver.opens == 0)?;
    library.set(&mut driver, values)
}

/// # Safety
/// Each array is null or holds `len` numbers.
unsafe fn set_slabs(pool: Pool, sizes: *const u64, counts: *const u64, len: c_int) -> Result<()> {
    Code::InvalidValue.unless((1..=MAX_SLABS).contains(&len))?;
    // SAFETY: the caller's promise.
    let [sizes, counts] = [sizes, counts].map(|at| unsafe { pointer::slice(at, len as usize) });
    let (sizes, counts) = (sizes?, counts?);
    let in_pages = sizes.iter().all(|&kib| kib > 0 && kib % 4 == 0);
    Code::InvalidValue.unless(in_pages && sizes.is_sorted_by(|a, b| a < b))?;
    let text = |numbers: &[u64]| Value::Counts(numbers.to_vec()).to_string();
    stage(&[(pool[0], text(sizes)), (pool[1], text(counts))])
}

/// # Safety
/// Each array is null or has room for `len` numbers.
unsafe fn get_slabs(pool: Pool, sizes: *mut u64, counts: *mut u64, len: c_int) -> Result<()> {
    let loaded = LIBRARY.get().driver().settings()?;
    let lists = pool.map(|name| value(&loaded, name).counts());
    let fits = lists.iter().all(|list| Ok(list.len()) == len.try_into());
    Code::InvalidValue.unless(fits && !sizes.is_null() && !counts.is_null())?;
    // SAFETY: each list has `len` numbers, for which the caller promised room.
    unsafe { pointer::fill(sizes, lists[0]).and(pointer::fill(counts, lists[1])) }
}

#[unsafe(no_mangle)]
extern "C" fn cuFileGetParameterSizeT(parameter: c_uint, out: Out<usize>) -> Status {
    status("cuFileGetParameterSizeT", || {
        out.set(get(NUMBERS, parameter)?.number() as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileGetParameterBool(parameter: c_uint, out: Out<bool>) -> Status {
    status("cuFileGetParameterBool", || {
        out.set(get(FLAGS, parameter)?.flag())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileGetParameterString(
    parameter: c_uint,
    out: *mut c_char,
    room: c_int,
) -> Status {
    status("cuFileGetParameterString", || {
        let text = format!("{}\0", get(TEXTS, parameter)?.text());
        Code::InvalidValue.unless(usize::try_from(room).is_ok_and(|room| text.len() <= room))?;
        // SAFETY: the text fits the room that the caller promised.
        unsafe { pointer::fill(out.cast(), text.as_bytes()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileGetParameterMinMaxValue(
    parameter: c_uint,
    min: Out<usize>,
    max: Out<usize>,
) -> Status {
    status("cuFileGetParameterMinMaxValue", || {
        let kind = Key::find(name(NUMBERS, parameter)?).map(|key| key.kind);
        let Some(Kind::Count(lowest, highest)) = kind else {
            return Err(Code::Internal.into());
        };
        max.check()?;
        min.set(lowest as usize)?;
        max.set(highest as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileSetParameterSizeT(parameter: c_uint, number: usize) -> Status {
    status("cuFileSetParameterSizeT", || {
        stage(&[(name(NUMBERS, parameter)?, number.to_string())])
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileSetParameterBool(parameter: c_uint, flag: u8) -> Status {
    status("cuFileSetParameterBool", || {
        stage(&[(name(FLAGS, parameter)?, (flag != 0).to_string())])
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileSetParameterString(parameter: c_uint, text: *const c_char) -> Status {
    status("cuFileSetParameterString", || {
        // SAFETY: the caller passes null or a C string.
        let text = unsafe { pointer::string(text) }?
            .to_str()
            .or(Err(Code::InvalidValue))?;
        stage(&[(name(TEXTS, parameter)?, text.to_owned())])
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileSetParameterPosixPoolSlabArray(
    sizes: *const u64,
    counts: *const u64,
    len: c_int,
) -> Status {
    // SAFETY: the caller passes arrays of `len` numbers.
    let set = || unsafe { set_slabs(HOST_POOL, sizes, counts, len) };
    status("cuFileSetParameterPosixPoolSlabArray", set)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileGetParameterPosixPoolSlabArray(
    sizes: *mut u64,
    counts: *mut u64,
    len: c_int,
) -> Status {
    // SAFETY: the caller passes room for `len` numbers in each array.
    let get = || unsafe { get_slabs(HOST_POOL, sizes, counts, len) };
    status("cuFileGetParameterPosixPoolSlabArray", get)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileSetParameterGpuBounceBufferSlabArray(
    sizes: *const u64,
    counts: *const u64,
    len: c_int,
) -> Status {
    // SAFETY: the caller passes arrays of `len` numbers.
    let set = || unsafe { set_slabs(GPU_POOL, sizes, counts, len) };
    status("cuFileSetParameterGpuBounceBufferSlabArray", set)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileGetParameterGpuBounceBufferSlabArray(
    sizes: *mut u64,
    counts: *mut u64,
    len: c_int,
) -> Status {
    // SAFETY: the caller passes room for `len` numbers in each array.
    let get = || unsafe { get_slabs(GPU_POOL, sizes, counts, len) };
    status("cuFileGetParameterGpuBounceBufferSlabArray", get)
}
