//! The engine's errors as Python exceptions.

use std::path::Path;

use pyo3::exceptions::{PyOSError, PyRuntimeError};
use pyo3::prelude::*;

pyo3::create_exception!(
    gpudio,
    Error,
    PyRuntimeError,
    "A failure of CUDA, of a setting or of a registration. Files raise OSError instead."
);

/// The exception for an error that concerns no file.
pub fn exception(error: impl ToString) -> PyErr {
    Error::new_err(error.to_string())
}

/// Returns the exception for an error of the file at `path`: `OSError` for an I/O error, with its
/// `errno` if it has one, and `gpudio.Error` for any other.
pub fn file_exception(error: &gpudio::Error, path: &Path) -> PyErr {
    let text = error.to_string();
    match error {
        gpudio::Error::Io(cause) => match cause.raw_os_error() {
            Some(code) => {
                let message = text.split(" (os error").next().unwrap_or(&text).to_owned();
                PyOSError::new_err((code, message, path.as_os_str().to_owned()))
            }
            None => PyOSError::new_err(format!("{}: {text}", path.display())),
        },
        _ => exception(format!("{}: {text}", path.display())),
    }
}
