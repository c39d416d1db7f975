//! Registering buffers.

use std::ffi::{c_int, c_void};

use crate::counters::STATS;
use crate::session::LIBRARY;
use crate::status::{Code, Status, status};

/// The flags only concern user-space file systems over RDMA.
#[unsafe(no_mangle)]
extern "C" fn cuFileBufRegister(base: *const c_void, len: usize, _flags: c_int) -> Status {
    status("cuFileBufRegister", || {
        let (library, address, len) = (LIBRARY.get(), base as u64, len as u64);
        let result = Code::InvalidValue.unless(address != 0).and_then(|()| {
            library.session()?.engine.register(address, len)?;
            Ok(())
        });
        STATS.get().on_gpu(address, |gpu| {
            gpu.registrations += 1;
            gpu.registered.count(result.is_ok());
            gpu.registered_bytes += result.map_or(0, |()| len);
        });
        STATS.get().call(result, |all| &mut all.buf_register_ops)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileBufDeregister(base: *const c_void) -> Status {
    status("cuFileBufDeregister", || {
        let (library, address) = (LIBRARY.get(), base as u64);
        let result = Code::InvalidValue.unless(address != 0).and_then(|()| {
            let session = library.current().ok_or(Code::MemoryNotRegistered)?;
            Ok(session.engine.deregister(address)?)
        });
        if result.is_ok() {
            STATS.get().on_gpu(address, |gpu| gpu.deregistrations += 1);
        }
        STATS.get().call(result, |all| &mut all.buf_deregister_ops)
    })
}
