// SPDX-License-Identifier: GPL-2.0

//! The kernel's mutex, around the value that it guards.

use core::cell::UnsafeCell;
use core::ffi::CStr;
use core::ops::{Deref, DerefMut};

use crate::alloc::PinInit;
use crate::bindings;
use crate::types::{NotThreadSafe, Opaque};

/// Makes the initialiser of a [`Mutex`]. Each use of the macro is a lock class of its own to
/// lockdep.
#[macro_export]
macro_rules! new_mutex {
    ($value:expr) => {{
        static CLASS: $crate::sync::LockClass =
            $crate::sync::LockClass::new(concat!(file!(), ":", line!(), "\0"));
        $crate::sync::Mutex::new($value, &CLASS)
    }};
}

/// A `lock_class_key` with its name, by which lockdep tells classes of locks apart.
pub struct LockClass {
    key: Opaque<bindings::gpudio_lock_class>,
    name: &'static CStr,
}

// SAFETY: only lockdep uses the key, under its own lock.
unsafe impl Sync for LockClass {}

impl LockClass {
    /// Makes a lock class. `name` must end with a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a lock class's name must end with a NUL");
        };
        Self {
            key: Opaque::zeroed(),
            name,
        }
    }
}

/// A `struct mutex`, with the value that it guards.
///
/// # Invariants
///
/// `raw` is initialised, and `value` is accessed only while `raw` is locked.
pub struct Mutex<T> {
    raw: Opaque<bindings::gpudio_mutex>,
    value: UnsafeCell<T>,
}

// SAFETY: an unlocked mutex belongs to no task, and a guard borrows it.
unsafe impl<T: Send> Send for Mutex<T> {}
// SAFETY: one task at a time gets the value.
unsafe impl<T: Send> Sync for Mutex<T> {}

struct NewMutex<T>(T, &'static LockClass);

// SAFETY: `init` fills both fields, and initialises the C mutex in its place.
unsafe impl<T> PinInit<Mutex<T>> for NewMutex<T> {
    unsafe fn init(self, slot: *mut Mutex<T>) {
        let Self(value, class) = self;
        // SAFETY: the slot is valid for writes and pinned, and the class is static.
        unsafe {
            slot.write(Mutex {
                raw: Opaque::zeroed(),
                value: UnsafeCell::new(value),
            });
            let name = class.name.as_ptr().cast();
            bindings::gpudio_mutex_init((*slot).raw.get(), name, class.key.get());
        }
    }
}

impl<T> Mutex<T> {
    /// Makes the initialiser of a mutex. Call it through [`new_mutex`], which supplies the class.
    #[allow(clippy::new_ret_no_self)]
    pub fn new(value: T, class: &'static LockClass) -> impl PinInit<Self> {
        NewMutex(value, class)
    }

    /// Waits for the lock, and cannot be interrupted.
    pub fn lock(&self) -> Guard<'_, T> {
        // SAFETY: the mutex is initialised.
        unsafe { bindings::gpudio_mutex_lock(self.raw.get()) };
        Guard(self, NotThreadSafe)
    }
}

/// A held lock. It stays with its task, since only that task may unlock.
#[must_use]
pub struct Guard<'a, T>(&'a Mutex<T>, NotThreadSafe);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: we hold the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: we hold the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        // SAFETY: this task took the lock.
        unsafe { bindings::gpudio_mutex_unlock(self.0.raw.get()) }
    }
}
