// SPDX-License-Identifier: GPL-2.0

//! The portable run time: the part of Rust for Linux's `kernel` crate that gpudio uses, with the
//! same names and signatures, for kernels that lack that crate.
//!
//! This crate calls only `runtime.c`, and knows the layout of no kernel structure. Its tests run on
//! the host.

#![cfg_attr(not(test), no_std)]
#![feature(coerce_unsized, unsize)]

// The generated bindings name `kernel::ffi`.
extern crate self as kernel;

pub mod alloc;
mod arc;
mod atomic;
#[path = "../bindings.rs"]
mod bindings;
pub mod error;
pub mod module;
mod mutex;
pub mod print;
#[cfg(test)]
mod tests;
pub mod types;
mod vec;

pub use module::{Module, ThisModule};

/// C's types, as the kernel defines them.
pub mod ffi {
    pub use core::ffi::{c_int, c_longlong, c_short, c_uchar, c_uint, c_void};
    pub use core::ffi::{c_schar, c_ulonglong, c_ushort};

    /// The kernel's `char` is unsigned.
    #[allow(non_camel_case_types)]
    pub type c_char = u8;
}

/// x86-64's pages; `runtime.c` checks their size.
pub mod page {
    /// The size of a page, in bytes.
    pub const PAGE_SIZE: usize = 4096;
}

/// Sharing between tasks.
pub mod sync {
    pub use crate::arc::Arc;
    pub use crate::mutex::{Guard, LockClass, Mutex};

    /// Atomic integers.
    pub mod atomic {
        pub use crate::atomic::{Atomic, Full, Integer, Ordering, Relaxed};
    }
}

/// What every file of the module imports.
pub mod prelude {
    pub use core::{ffi::CStr, pin::Pin};

    pub use crate::alloc::{KBox, PinInit, GFP_KERNEL_ACCOUNT, __GFP_NOWARN};
    pub use crate::error::{code::*, Error, Result};
    pub use crate::ffi::*;
    // Every allocation may fall back to vmalloc here, so the two are one type.
    pub use crate::vec::{KVec, KVec as KVVec};
    pub use crate::{module, pr_info, pr_warn, ThisModule};
}
