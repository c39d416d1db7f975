//! The queue by which finished batches reach the Python thread that completes their futures.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

use crate::error::exception;

/// The numbers of batches that have finished.
#[pyclass(frozen, module = "gpudio._native")]
pub struct Tickets {
    pub sender: Sender<u64>,
    receiver: Mutex<Receiver<u64>>,
}

#[pymethods]
impl Tickets {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = channel();
        let receiver = Mutex::new(receiver);
        Tickets { sender, receiver }
    }

    /// Sleeps until a batch finishes.
    fn take(&self, py: Python<'_>) -> PyResult<u64> {
        py.detach(|| {
            let receiver = self.receiver.lock();
            receiver.unwrap_or_else(PoisonError::into_inner).recv()
        })
        .map_err(exception)
    }
}
