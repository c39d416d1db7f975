// SPDX-License-Identifier: GPL-2.0

//! The declarations that `shim/bindgen` generates from `shim/shim.h` and `uapi/gpudio.h`.

#![allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    improper_ctypes,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

include!(env!("GPUDIO_BINDINGS"));
