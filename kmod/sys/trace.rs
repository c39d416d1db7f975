// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of `shim/trace.h`.

use super::block::DeviceNumber;
use super::text::Name;
use super::{bindings, pci};

/// Traces that the first `bytes` of a request are being issued to the file system.
pub(crate) fn submit(
    request: &bindings::gpudio_request,
    gpu: pci::Address,
    volume: DeviceNumber,
    bytes: u64,
) {
    // SAFETY: both structures are only read, during the call.
    unsafe { bindings::gpudio_trace_submit(request, &gpu.encode(), volume.0, bytes) }
}

/// Traces the end of a request that was issued.
pub(crate) fn complete(completion: &bindings::gpudio_completion, time_ns: u64) {
    // SAFETY: the structure is only read, during the call.
    unsafe { bindings::gpudio_trace_complete(completion, time_ns) }
}

/// Traces a refusal of a registration, query or request.
pub(crate) fn refuse(call: &str, reason: &str) {
    if let [Ok(call), Ok(reason)] = [call, reason].map(<Name>::new) {
        // SAFETY: both names end with a NUL.
        unsafe { bindings::gpudio_trace_refuse(call.as_ptr(), reason.as_ptr()) }
    }
}
