//! The process's engine, its files and its registrations.

use std::os::fd::{FromRawFd, RawFd};
use std::path::PathBuf;
use std::sync::OnceLock;

use gpudio::cuda::Gpu;
use gpudio::{Direction, Engine};
use pyo3::prelude::*;

use crate::error::{exception, file_exception};

/// The engine, with the settings as they were at its first use.
pub fn engine() -> PyResult<&'static Engine> {
    static ENGINE: OnceLock<Engine> = OnceLock::new();
    if let Some(engine) = ENGINE.get() {
        return Ok(engine);
    }
    let engine = Engine::from_env().map_err(exception)?;
    Ok(ENGINE.get_or_init(|| engine))
}

/// The direction that a `write` flag stands for.
pub fn direction(write: bool) -> Direction {
    if write {
        Direction::Write
    } else {
        Direction::Read
    }
}

/// An open file. It closes once the last reference and the last request have gone.
#[pyclass(frozen, module = "gpudio._native")]
pub struct File {
    pub file: gpudio::File,
    /// For messages only.
    pub path: PathBuf,
    fd: RawFd,
}

#[pymethods]
impl File {
    #[new]
    fn new(py: Python<'_>, fd: RawFd, path: PathBuf) -> PyResult<Self> {
        // SAFETY: the Python half has just opened the descriptor, and gives it away.
        let owned = unsafe { std::fs::File::from_raw_fd(fd) };
        let engine = engine()?;
        let file = py.detach(|| engine.adopt(owned));
        let file = file.map_err(|error| file_exception(&error, &path))?;
        Ok(File { file, path, fd })
    }

    fn fileno(&self) -> RawFd {
        self.fd
    }

    fn stats(&self) -> PyResult<String> {
        serde_json::to_string(&self.file.stats()).map_err(exception)
    }

    fn explain(&self, py: Python<'_>, gpu: usize, write: bool, size: u64) -> PyResult<String> {
        let explanation = py.detach(|| self.file.explain(&Gpu::get(gpu)?, direction(write), size));
        let explanation = explanation.map_err(|error| file_exception(&error, &self.path))?;
        serde_json::to_string(&explanation).map_err(exception)
    }
}

/// The process's counters, as JSON.
#[pyfunction]
pub fn stats() -> PyResult<String> {
    serde_json::to_string(&engine()?.stats()).map_err(exception)
}

#[pyfunction]
pub fn register(py: Python<'_>, address: u64, size: u64) -> PyResult<()> {
    let engine = engine()?;
    let registered = py.detach(|| engine.register(address, size));
    registered.map(drop).map_err(exception)
}

#[pyfunction]
pub fn deregister(py: Python<'_>, address: u64) -> PyResult<()> {
    let engine = engine()?;
    py.detach(|| engine.deregister(address)).map_err(exception)
}
