//! The queue by which finished batches reach the Python thread that completes their futures.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

use crate::error::exception;

/// A queue of tickets. A ticket is the number that Python gave a batch, posted when the batch ends.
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

    /// Waits, without the GIL, until a batch has ended, and returns its ticket.
    fn take(&self, py: Python<'_>) -> PyResult<u64> {
        py.detach(|| {
            let receiver = self.receiver.lock();
            receiver.unwrap_or_else(PoisonError::into_inner).recv()
        })
        .map_err(exception)
    }
}
