//! Finding functions by name, as `cuGetProcAddress` does.

use std::ffi::{CStr, CString, c_char, c_void};

use super::{Out, put, put_optional};
use crate::status::*;

/// Newer forms that only callers of a recent CUDA version expect.
const SINCE: &[(&str, i32)] = &[
    ("cuCtxCreate_v4", 12050),
    ("cuCtxGetDevice_v2", 13000),
    ("cuCtxSynchronize_v2", 13000),
    ("cuGetProcAddress_v2", 12000),
    ("cuMemcpyBatchAsync_v2", 13000),
    ("cuStreamGetCtx_v2", 12050),
];

fn own_symbol(name: &str) -> Option<*mut c_void> {
    let name = CString::new(name).ok()?;
    let mut own = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` fills `own` for a function of this library, which is loaded and stays so.
    let symbol = unsafe {
        libc::dladdr(own_symbol as *const c_void, own.as_mut_ptr());
        let library = libc::dlopen(
            own.assume_init().dli_fname,
            libc::RTLD_LAZY | libc::RTLD_NOLOAD,
        );
        let symbol = libc::dlsym(library, name.as_ptr());
        libc::dlclose(library);
        symbol
    };
    (!symbol.is_null()).then_some(symbol)
}

fn newest(name: &str, version: i32) -> Option<*mut c_void> {
    ["_v4", "_v2", ""]
        .iter()
        .map(|suffix| format!("{name}{suffix}"))
        .filter(|symbol| {
            !SINCE
                .iter()
                .any(|(newer, since)| newer == symbol && version < *since)
        })
        .find_map(|symbol| own_symbol(&symbol))
}

pub fn exists(name: &str) -> bool {
    name.starts_with("cu") && newest(name, i32::MAX).is_some()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: Out<*mut c_void>,
    version: i32,
    _flags: u64,
    missing: Out<i32>,
) -> Status {
    if name.is_null() {
        return INVALID_VALUE;
    }
    // SAFETY: the caller gives a C string.
    let found = newest(&unsafe { CStr::from_ptr(name) }.to_string_lossy(), version);
    put_optional(missing, found.is_none().into());
    put(function, || Ok(found.unwrap_or(std::ptr::null_mut())))
        .err()
        .unwrap_or(0)
}
