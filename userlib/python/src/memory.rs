//! The addresses behind Python's buffers, and the GPU work that I/O on them must follow.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use gpudio::cuda::{self, Event, Gpu, RawStream, Stream};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::exception;

const DLPACK_MAJOR: u32 = 1;
const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;
/// The flag that says that each element of under 8 bits takes a whole byte.
const IS_PADDED: u64 = 4;

/// DLPack's `DLTensor`, with which an unversioned capsule begins.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// DLPack's `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// A buffer's address, its size in bytes, its shape, its strides in elements, and whether it is
/// read-only.
type Layout = (u64, u64, Vec<i64>, Option<Vec<i64>>, bool);

/// Returns the layout in a DLPack capsule. The capsule is not consumed, so it still owns the
/// memory.
#[pyfunction]
pub fn dlpack_layout(capsule: &Bound<'_, PyCapsule>) -> PyResult<Layout> {
    let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor")) {
        let pointer = capsule.pointer_checked(Some(c"dltensor"))?;
        // SAFETY: a capsule of this name holds a `DLManagedTensor` for as long as it lives.
        (unsafe { pointer.cast::<Tensor>().as_ref() }, 0)
    } else {
        let pointer = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
        // SAFETY: every version of this capsule begins with its major number.
        let major = unsafe { pointer.cast::<u32>().read() };
        if major != DLPACK_MAJOR {
            let message = format!("DLPack {major} is not supported, only {DLPACK_MAJOR}");
            return Err(PyValueError::new_err(message));
        }
        // SAFETY: this is the layout of that major version.
        let versioned = unsafe { pointer.cast::<Versioned>().as_ref() };
        (&versioned.tensor, versioned.flags)
    };
    let per_dimension = |first: *const i64| {
        let count = usize::try_from(tensor.dimensions).unwrap_or(0);
        // SAFETY: a shape or strides that is not null has an entry for each dimension.
        (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count) }.to_vec())
    };
    let shape = per_dimension(tensor.shape).unwrap_or_default();
    let mut bits = u64::from(tensor.bits) * u64::from(tensor.lanes);
    if flags & IS_PADDED != 0 {
        bits = bits.next_multiple_of(8);
    }
    let bits = (shape.iter())
        .try_fold(bits, |bits, &length| {
            bits.checked_mul(length.try_into().ok()?)
        })
        .ok_or_else(|| PyValueError::new_err(format!("impossible DLPack shape {shape:?}")))?;
    let address = (tensor.data as u64).wrapping_add(tensor.byte_offset);
    // If the producer exported a copy, data read into it would never reach the caller's buffer.
    let read_only = flags & (READ_ONLY | IS_COPY) != 0;
    let strides = per_dimension(tensor.strides);
    Ok((address, bits.div_ceil(8), shape, strides, read_only))
}

/// The address of a `memoryview`'s first byte.
#[pyfunction]
pub fn host_address(view: &Bound<'_, PyAny>) -> PyResult<u64> {
    let bytes = view.call_method1("cast", ("B",))?;
    Ok(PyUntypedBuffer::get(&bytes)?.buf_ptr() as u64)
}

/// Returns gpudio's own stream on `gpu`, for `__dlpack__(stream=...)`. The buffer's producer makes
/// that stream wait for its work on the buffer.
#[pyfunction]
pub fn consumer_stream(gpu: usize) -> PyResult<usize> {
    static STREAMS: Mutex<BTreeMap<usize, Stream>> = Mutex::new(BTreeMap::new());
    // The GPU is looked up even if its stream exists, because that fails in a forked child, which
    // must not use its parent's stream.
    let device = Gpu::get(gpu).map_err(exception)?;
    let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    let stream = match streams.entry(gpu) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(device.stream().map_err(exception)?),
    };
    Ok(stream.raw().0)
}

/// A CUDA event that marks GPU work which I/O must wait for.
#[pyclass(frozen, module = "gpudio._native")]
#[derive(Clone)]
pub struct Fence(pub Arc<Event>);

/// Returns a fence for the work now queued on `stream`, on the GPU that holds `address`. Returns
/// `None` if that work has finished, or if the address belongs to no GPU.
#[pyfunction]
pub fn fence(stream: usize, address: u64) -> PyResult<Option<Fence>> {
    let mark = || -> Result<_, cuda::Error> {
        let Some(gpu) = Gpu::of_address(address)? else {
            return Ok(None);
        };
        let event = gpu.event()?;
        // SAFETY: the stream is ours, or a live buffer has just named it as its own.
        unsafe { event.record(RawStream(stream)) }?;
        Ok((!event.query()?).then(|| Fence(Arc::new(event))))
    };
    mark().map_err(exception)
}
