//! Registering buffers.

use std::ffi::{c_int, c_void};

use crate::process::Process;
use crate::status::{Code, Status, status};

/// The flags only concern user-space file systems over RDMA.
#[unsafe(no_mangle)]
extern "C" fn cuFileBufRegister(base: *const c_void, len: usize, _flags: c_int) -> Status {
    status("cuFileBufRegister", || {
        let (process, address, len) = (Process::get(), base as u64, len as u64);
        let result = Code::InvalidValue.unless(address != 0).and_then(|()| {
            process.session()?.engine.register(address, len)?;
            Ok(())
        });
        process.stats.on_gpu(address, |gpu| {
            gpu.registrations += 1;
            gpu.registered.count(result.is_ok());
            gpu.registered_bytes += result.map_or(0, |()| len);
        });
        process.stats.call(result, |all| &mut all.buf_register_ops)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileBufDeregister(base: *const c_void) -> Status {
    status("cuFileBufDeregister", || {
        let (process, address) = (Process::get(), base as u64);
        let result = Code::InvalidValue.unless(address != 0).and_then(|()| {
            let session = process.current().ok_or(Code::MemoryNotRegistered)?;
            Ok(session.engine.deregister(address)?)
        });
        if result.is_ok() {
            process
                .stats
                .on_gpu(address, |gpu| gpu.deregistrations += 1);
        }
        process
            .stats
            .call(result, |all| &mut all.buf_deregister_ops)
    })
}
