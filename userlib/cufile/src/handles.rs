//! Registering and deregistering files.

use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;

use gpudio::log;

use crate::counters::STATS;
use crate::pointer::Out;
use crate::session::LIBRARY;
use crate::status::{Code, Result, Status, status};
use crate::tokens::Token;

const TYPE_FD: c_int = 1;
const TYPE_WIN32: c_int = 2;
const TYPE_USERSPACE_FS: c_int = 3;

/// `CUfileDescr_t`. Callers leave the fields that their type does not use uninitialised.
#[repr(C)]
pub struct Descriptor {
    kind: c_int,
    handle: FdOrHandle,
    fs_ops: *const c_void,
}

#[repr(C)]
union FdOrHandle {
    fd: RawFd,
    handle: *mut c_void,
}

/// # Safety
/// `descriptor` is null or points to a `CUfileDescr_t`.
unsafe fn descriptor_fd(descriptor: *const Descriptor) -> Result<RawFd> {
    Code::InvalidValue.unless(!descriptor.is_null())?;
    // SAFETY: it is not null, and every type of descriptor sets this field.
    match unsafe { (&raw const (*descriptor).kind).read_unaligned() } {
        // SAFETY: as above, and this type sets the number.
        TYPE_FD => Ok(unsafe { (&raw const (*descriptor).handle.fd).read_unaligned() }),
        TYPE_WIN32 | TYPE_USERSPACE_FS => Err(Code::IoNotSupported.into()),
        _ => Err(Code::InvalidValue.into()),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileHandleRegister(
    out: Out<Token>,
    descriptor: *const Descriptor,
) -> Status {
    status("cuFileHandleRegister", || {
        let library = LIBRARY.get();
        let register = || {
            out.check()?;
            // SAFETY: the caller passes null or a descriptor.
            let fd = unsafe { descriptor_fd(descriptor) }?;
            Code::InvalidValue.unless(fd >= 0)?;
            let session = library.session()?;
            // SAFETY: the caller keeps the descriptor open until it has deregistered the handle.
            let file = unsafe { session.engine.borrow_fd(fd) }?;
            out.set(session.files.insert(file, fd)?)?;
            log!(Debug, "registered a file fd={fd}");
            Ok(())
        };
        STATS
            .get()
            .call(register(), |all| &mut all.hdl_register_ops)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileHandleDeregister(token: Token) {
    status("cuFileHandleDeregister", || {
        let library = LIBRARY.get();
        let session = library.current().ok_or(Code::HandleNotRegistered)?;
        let result = session.files.remove(token);
        STATS.get().call(result, |all| &mut all.hdl_deregister_ops)
    });
}
