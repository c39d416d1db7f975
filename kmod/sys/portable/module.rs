// SPDX-License-Identifier: GPL-2.0

//! Loading and unloading.

use core::cell::UnsafeCell;

use crate::error::{from_result, Result};
use crate::ffi::c_int;

/// Stands for the module. Only C needs `THIS_MODULE` itself.
pub struct ThisModule(());

/// A module's state, which is made at loading and dropped at unloading.
pub trait Module: Sized + Send + Sync {
    /// Makes the module's state. An error makes the loading fail.
    fn init(module: &'static ThisModule) -> Result<Self>;
}

/// Holds the module's state between its entry points.
pub struct Slot<M>(UnsafeCell<Option<M>>);

// SAFETY: only the two entry points touch the slot, and never at once.
unsafe impl<M: Module> Sync for Slot<M> {}

impl<M: Module> Slot<M> {
    /// Makes the slot of a module that has not been loaded yet.
    pub const fn empty() -> Self {
        Self(UnsafeCell::new(None))
    }

    /// # Safety
    ///
    /// Only the module's `init` function may call this.
    pub unsafe fn load(&self) -> c_int {
        from_result(|| {
            let state = M::init(&ThisModule(()))?;
            // SAFETY: the kernel runs `init` once, and `exit` only after it.
            unsafe { *self.0.get() = Some(state) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only the module's `exit` function may call this.
    pub unsafe fn unload(&self) {
        // SAFETY: the kernel runs `exit` once, and only after `init` has returned.
        unsafe { *self.0.get() = None };
    }
}

/// Defines the entry points that `runtime.c` calls. That file has the description and the licence.
#[macro_export]
macro_rules! module {
    (type: $module:ty, $($key:ident: $value:literal,)*) => {
        const _: () = {
            static SLOT: $crate::module::Slot<$module> = $crate::module::Slot::empty();

            #[no_mangle]
            unsafe extern "C" fn gpudio_rust_init() -> $crate::ffi::c_int {
                // SAFETY: only the module's `init` function calls this.
                unsafe { SLOT.load() }
            }

            #[no_mangle]
            unsafe extern "C" fn gpudio_rust_exit() {
                // SAFETY: only the module's `exit` function calls this.
                unsafe { SLOT.unload() }
            }
        };
    };
}
