//! Turns what Python asks for into the engine's requests.
//!
//! The Python half has checked each range against its buffer, and a `Batch` holds that buffer until
//! its requests have ended. Every `unsafe` block here rests on that.

use std::path::Path;
use std::sync::Arc;

use gpudio::{Dimension, Engine, FileRead, Placement, Request, Strided, Transfer};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::engine::direction;
use crate::error::file_exception;
use crate::file::{File, Handle};

/// The file, the offset in the file, the buffer's address, the offset in the buffer, and the size.
pub type RangeEntry = (Py<File>, u64, u64, u64, u64);

/// One request from Python.
#[derive(FromPyObject)]
pub enum Entry {
    Range(RangeEntry),
    /// A read of equal ranges: the file, the first range's offset, the buffer's address, the size
    /// of a range, and each dimension's count and stride.
    Strided((Py<File>, u64, u64, u64, Vec<(u64, u64)>)),
}

/// What a batch gives to the engine.
pub enum Io {
    Requests(Vec<Request>),
    /// Reads of files that the engine is to open, into the buffer at an address.
    Files(u64, Vec<FileRead>),
}

/// The requests of one batch, with the path of each, and the handles that must outlive them.
pub struct Requests {
    pub io: Io,
    pub paths: Vec<Arc<Path>>,
    pub handles: Vec<Arc<Handle>>,
}

/// Collects requests on open files.
#[derive(Default)]
pub struct RequestList {
    requests: Vec<Request>,
    paths: Vec<Arc<Path>>,
    handles: Vec<Arc<Handle>>,
}

impl Io {
    pub fn submit(
        self,
        engine: &Engine,
        done: impl Fn(usize, gpudio::Result<Transfer>) + Send + Sync + 'static,
    ) {
        match self {
            Io::Requests(requests) => engine.submit(requests, done),
            // SAFETY: see the top of this file.
            Io::Files(base, reads) => unsafe { engine.submit_files(base, reads, done) },
        }
    }
}

impl Requests {
    pub fn of(write: bool, entries: &[Entry]) -> PyResult<Requests> {
        let mut requests = RequestList::default();
        for entry in entries {
            match entry {
                Entry::Range(entry) => {
                    let (request, handle) = range_request(write, entry)?;
                    requests.add(entry.0.get(), handle, Ok(request))?;
                }
                Entry::Strided((file, file_offset, base, run, steps)) => {
                    let dimension = |&(count, stride): &(u64, u64)| Dimension { count, stride };
                    let ranges = Strided {
                        file_offset: *file_offset,
                        run: *run,
                        dimensions: steps.iter().map(dimension).collect(),
                    };
                    let handle = file.get().handle()?;
                    // SAFETY: see the top of this file.
                    let request = unsafe { Request::strided(&handle.file, *base, 0, &ranges) };
                    requests.add(file.get(), handle, request)?;
                }
            }
        }
        Ok(requests.finish())
    }

    pub fn of_files(base: u64, reads: Vec<FileRead>) -> Requests {
        Requests {
            paths: reads.iter().map(|read| Arc::clone(&read.path)).collect(),
            io: Io::Files(base, reads),
            handles: Vec::new(),
        }
    }
}

impl RequestList {
    pub fn add_gather(&mut self, file: &File, base: u64, ranges: &[Placement]) -> PyResult<()> {
        let handle = file.handle()?;
        // SAFETY: see the top of this file.
        let request = unsafe { Request::gather(&handle.file, base, ranges) };
        self.add(file, handle, request)
    }

    fn add(
        &mut self,
        file: &File,
        handle: Arc<Handle>,
        request: gpudio::Result<Request>,
    ) -> PyResult<()> {
        let request = request.map_err(|error| file_exception(&error, &file.path))?;
        self.requests.push(request);
        self.paths.push(Arc::clone(&file.path));
        self.handles.push(handle);
        Ok(())
    }

    pub fn finish(self) -> Requests {
        Requests {
            io: Io::Requests(self.requests),
            paths: self.paths,
            handles: self.handles,
        }
    }
}

/// Returns the engine's request for an entry, and the handle to hold until the request has ended.
pub fn range_request(write: bool, entry: &RangeEntry) -> PyResult<(Request, Arc<Handle>)> {
    let &(ref file, offset, base, start, len) = entry;
    let handle = file.get().handle()?;
    // SAFETY: see the top of this file.
    let request = unsafe { Request::new(&handle.file, direction(write), offset, base, start, len) };
    Ok((request, handle))
}

/// The 64-bit numbers in the bytes of an array.
pub fn numbers(bytes: &[u8]) -> impl ExactSizeIterator<Item = i64> {
    let number = |bytes: &[u8]| i64::from_ne_bytes(bytes.try_into().expect("it has 8 bytes"));
    bytes.chunks_exact(8).map(number)
}

/// Places ranges back to back in a buffer of `room` bytes. Raises `ValueError` if they do not fit.
pub fn back_to_back((offsets, sizes): (&[u8], &[u8]), room: u64) -> PyResult<Vec<Placement>> {
    let (offsets, sizes) = (numbers(offsets), numbers(sizes));
    if offsets.len() != sizes.len() {
        let message = format!(
            "there are {} offsets but {} sizes",
            offsets.len(),
            sizes.len()
        );
        return Err(PyValueError::new_err(message));
    }
    let (mut ranges, mut start) = (Vec::with_capacity(offsets.len()), 0);
    for (offset, size) in offsets.zip(sizes) {
        let (file_offset, size) = (not_negative("offset", offset)?, not_negative("size", size)?);
        if size > room - start {
            let message =
                format!("{size} bytes at {start} do not fit in the buffer, which has {room}");
            return Err(PyValueError::new_err(message));
        }
        let buffer = start..start + size;
        ranges.push(Placement {
            buffer,
            file_offset,
        });
        start += size;
    }
    Ok(ranges)
}

fn not_negative(name: &str, number: i64) -> PyResult<u64> {
    let refuse = |_| format!("{name} is {number}: it must be between 0 and 2**63 - 1");
    u64::try_from(number)
        .map_err(refuse)
        .map_err(PyValueError::new_err)
}
