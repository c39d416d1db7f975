//! Many files in one call, and the files of a data set.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpudio::{Buffer, FileRead};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use crate::batch::Batch;
use crate::engine::engine;
use crate::error::{exception, file_exception};
use crate::file::File;
use crate::memory::Fence;
use crate::requests::{RequestList, Requests, back_to_back, numbers};

/// A buffer's address and size.
struct Lent(u64, u64);

// SAFETY: the Python half holds the buffer during the call that makes this.
unsafe impl Buffer for Lent {
    fn range(&self) -> (u64, u64) {
        (self.0, self.1)
    }
}

/// Each file's value, or the exception for its error.
fn values_or_exceptions<'py, T: IntoPyObject<'py>>(
    py: Python<'py>,
    paths: &[PathBuf],
    results: impl IntoIterator<Item = gpudio::Result<T>>,
) -> PyResult<Vec<Py<PyAny>>> {
    let convert = |(path, result): (&PathBuf, gpudio::Result<T>)| match result {
        Ok(value) => value.into_py_any(py),
        Err(error) => file_exception(&error, path).into_py_any(py),
    };
    paths.iter().zip(results).map(convert).collect()
}

/// Returns each file's size, or its exception.
#[pyfunction]
pub fn file_sizes(py: Python<'_>, paths: Vec<PathBuf>) -> PyResult<Vec<Py<PyAny>>> {
    let engine = engine()?;
    values_or_exceptions(py, &paths, py.detach(|| engine.file_sizes(&paths)))
}

/// Reads whole files once `after` has passed. Returns each one's offset and size, or its exception.
#[pyfunction]
pub fn read_files(
    py: Python<'_>,
    paths: Vec<PathBuf>,
    buffer: (u64, u64),
    align: NonZeroU64,
    after: Option<Py<Fence>>,
) -> PyResult<Vec<Py<PyAny>>> {
    let (engine, (address, room)) = (engine()?, buffer);
    let read = py.detach(|| {
        (after.as_ref()).map_or(Ok(()), |fence| fence.get().0.synchronize())?;
        engine.read_files(&mut Lent(address, room), &paths, align)
    });
    let places = read.map_err(|error| match error {
        gpudio::Error::OutOfRange => PyValueError::new_err(format!(
            "the files do not fit in the buffer, which has {room} bytes: gpudio.file_sizes tells \
             what they need"
        )),
        other => exception(other),
    })?;
    let places = (places.into_iter()).map(|place| place.map(|at| (at.start, at.end - at.start)));
    values_or_exceptions(py, &paths, places)
}

/// The files of a data set, each with its size. Either all are open, or each read opens its own.
#[pyclass(frozen, module = "gpudio._native")]
pub struct FileTable {
    files: Vec<(Arc<Path>, u64)>,
    open: Vec<Py<File>>,
}

#[pymethods]
impl FileTable {
    #[new]
    fn new(paths: Vec<PathBuf>, sizes: Vec<u64>, open: Vec<Py<File>>) -> PyResult<FileTable> {
        if sizes.len() != paths.len() || ![0, paths.len()].contains(&open.len()) {
            return Err(PyValueError::new_err("the lists differ in length"));
        }
        let files = paths.into_iter().map(Arc::from).zip(sizes).collect();
        Ok(FileTable { files, open })
    }

    /// Starts reading ranges as `Batch.gather` does, each from the file with its number in `files`.
    /// The batch has a request for each open file that is named, in the table's order, or else
    /// one for each range.
    fn read(
        &self,
        py: Python<'_>,
        files: &[u8],
        ranges: (&[u8], &[u8]),
        buffer: (u64, u64),
        keep: Py<PyAny>,
    ) -> PyResult<Batch> {
        let (base, room) = buffer;
        if numbers(files).any(|number| number as usize >= self.files.len()) {
            return Err(PyIndexError::new_err("the table has no such file"));
        }
        let ranges =
            (numbers(files).map(|number| number as usize)).zip(back_to_back(ranges, room)?);
        if self.open.is_empty() {
            let reads = ranges.map(|(number, placement)| {
                let (path, file_size) = self.files[number].clone();
                FileRead {
                    path,
                    file_size,
                    placement,
                }
            });
            return Batch::start(
                py,
                Requests::of_files(base, reads.collect()),
                keep,
                None,
                None,
            );
        }
        let (mut by_file, mut requests) = (BTreeMap::<_, Vec<_>>::new(), RequestList::default());
        ranges.for_each(|(number, range)| by_file.entry(number).or_default().push(range));
        for (number, ranges) in by_file {
            requests.add_gather(self.open[number].get(), base, &ranges)?;
        }
        Batch::start(py, requests.finish(), keep, None, None)
    }
}
