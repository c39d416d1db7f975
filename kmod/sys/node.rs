// SPDX-License-Identifier: GPL-2.0

//! A misc device that anyone may open and poll; the kernel crate's can set no mode and has no poll.

use kernel::error::{from_result, to_result};
use kernel::prelude::*;
use kernel::types::Opaque;

use super::fault::gfp;
use super::wait::WaitQueue;
use super::{bindings, work};

/// The state of one open file, dropped at its last close.
pub(crate) trait OpenFile: Send + Sync + Sized {
    /// What all open files share.
    type Shared: Send + Sync;

    fn open(shared: &Self::Shared) -> Result<Pin<KBox<Self>>>;
    fn ioctl(&self, command: u32, argument: u64) -> Result;
    /// The queue that is woken when the file becomes readable; always the same one.
    fn waiters(&self) -> &WaitQueue;
    fn is_readable(&self) -> bool;
}

#[repr(C)]
struct Inner<T: OpenFile> {
    /// First, so that a pointer to it is a pointer to all.
    device: Opaque<bindings::miscdevice>,
    operations: bindings::file_operations,
    _work: work::Owner,
    shared: T::Shared,
}

/// The registered device. It must live until the module is unloaded, which open files prevent.
pub(crate) struct Node<T: OpenFile>(Pin<KBox<Inner<T>>>);

// SAFETY: a misc device may be deregistered from any task, and the shared state is `Send`.
unsafe impl<T: OpenFile> Send for Node<T> {}
// SAFETY: it has no methods that take `&self`.
unsafe impl<T: OpenFile> Sync for Node<T> {}

impl<T: OpenFile> Node<T> {
    pub(crate) fn register(
        module: &'static ThisModule,
        name: &'static CStr,
        shared: T::Shared,
    ) -> Result<Self> {
        let inner = Inner::<T> {
            device: Opaque::zeroed(),
            operations: bindings::file_operations {
                owner: module.as_ptr(),
                open: Some(Self::open),
                release: Some(Self::release),
                poll: Some(Self::poll),
                unlocked_ioctl: Some(Self::ioctl),
                // The ABI has one layout for every word size.
                compat_ioctl: Some(Self::ioctl),
                ..Default::default()
            },
            _work: work::Owner::new()?,
            shared,
        };
        let inner = KBox::into_pin(KBox::new(inner, gfp()?)?);
        let device = inner.device.get();
        // SAFETY: nothing else sees the device yet. It and its operations are pinned, and `drop`
        // deregisters it before they are freed.
        to_result(unsafe {
            (*device).minor = bindings::MISC_DYNAMIC_MINOR as c_int;
            (*device).name = name.as_char_ptr();
            (*device).fops = &raw const inner.operations;
            (*device).mode = 0o666;
            bindings::misc_register(device)
        })?;
        Ok(Self(inner))
    }

    /// # Safety
    ///
    /// Only the misc core may call it, for this device.
    unsafe extern "C" fn open(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        from_result(|| {
            // SAFETY: the misc core has put our device there, and holds off its deregistration.
            let inner = unsafe { &*(*file).private_data.cast::<Inner<T>>() };
            let state = T::open(&inner.shared)?;
            // SAFETY: the file is not shared yet, and `release` drops the state where it is.
            unsafe {
                (*file).private_data = KBox::into_raw(Pin::into_inner_unchecked(state)).cast()
            };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only the VFS may call it, for a file that `open` accepted.
    unsafe extern "C" fn release(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `open` put the box there, and this is the file's last use.
        drop(unsafe { KBox::from_raw((*file).private_data.cast::<T>()) });
        0
    }

    /// # Safety
    ///
    /// As for `release`.
    unsafe extern "C" fn ioctl(file: *mut bindings::file, command: c_uint, arg: c_ulong) -> c_long {
        // SAFETY: the state lives until `release`.
        let state = unsafe { &*(*file).private_data.cast::<T>() };
        from_result(|| state.ioctl(command, arg as u64).map(|()| 0))
    }

    /// # Safety
    ///
    /// As for `release`.
    unsafe extern "C" fn poll(
        file: *mut bindings::file,
        table: *mut bindings::poll_table_struct,
    ) -> c_uint {
        // SAFETY: the state lives until `release`.
        let state = unsafe { &*(*file).private_data.cast::<T>() };
        // SAFETY: the queue lives as long as the state, and pollers leave it before `release`.
        unsafe { bindings::gpudio_poll_wait(file, state.waiters().as_raw(), table) };
        if state.is_readable() {
            bindings::GPUDIO_POLL_READABLE
        } else {
            0
        }
    }
}

impl<T: OpenFile> Drop for Node<T> {
    fn drop(&mut self) {
        // SAFETY: `register` registered it.
        unsafe { bindings::misc_deregister(self.0.device.get()) }
    }
}
