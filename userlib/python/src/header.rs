//! The JSON header of a safetensors file, read and written by the `safetensors` crate.

use std::cmp::Reverse;
use std::collections::HashMap;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

/// A tensor's name, dtype and shape.
type Described = (String, String, Vec<usize>);
/// A tensor's name, dtype and shape, and the start and end of its bytes, counted from the end of
/// the header. The shape is a tuple, since many thousands of lists would set off a full collection
/// of Python's garbage.
type Placed<'py> = (String, String, Bound<'py, PyTuple>, usize, usize);

fn invalid(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// Parses a header, and returns its tensors in the order of their data. Raises `ValueError` if the
/// data would have a gap or an overlap, or would not fit the shapes.
#[pyfunction]
pub fn parse_header<'py>(py: Python<'py>, text: &[u8]) -> PyResult<Vec<Placed<'py>>> {
    let header: Metadata = py
        .detach(|| serde_json::from_slice(text))
        .map_err(invalid)?;
    let mut tensors: Vec<_> = header.tensors().into_iter().collect();
    tensors.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    let placed = tensors.into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let shape = PyTuple::new(py, &info.shape)?;
        Ok((name, info.dtype.to_string(), shape, start, end))
    });
    placed.collect()
}

/// Returns the JSON of a header, and the tensors' names in the order that their data must have.
#[pyfunction]
pub fn build_header(
    tensors: Vec<Described>,
    metadata: Option<HashMap<String, String>>,
) -> PyResult<(Vec<u8>, Vec<String>)> {
    let mut typed = Vec::with_capacity(tensors.len());
    for (name, dtype, shape) in tensors {
        let dtype: Dtype = serde_json::from_value(dtype.into()).map_err(invalid)?;
        typed.push((Reverse(dtype), name, shape));
    }
    // The widest dtypes come first, as in safetensors, so that each tensor is aligned to its width.
    typed.sort();
    let mut end = 0;
    let mut placed = Vec::with_capacity(typed.len());
    for (Reverse(dtype), name, shape) in typed {
        let bits = (shape.iter()).try_fold(dtype.bitsize(), |bits, &n| bits.checked_mul(n));
        let start = end;
        end += bits.ok_or_else(|| invalid(format!("the shape of {name:?} is too large")))? / 8;
        let data_offsets = (start, end);
        let info = TensorInfo {
            dtype,
            shape,
            data_offsets,
        };
        placed.push((name, info));
    }
    let header = Metadata::new(metadata, placed).map_err(invalid)?;
    let text = serde_json::to_vec(&header).map_err(invalid)?;
    Ok((text, header.offset_keys()))
}
