//! Reading and writing without `unsafe`: buffers whose borrows keep their memory valid.

use crate::cuda::{DeviceBuffer, PinnedBuffer};
use crate::stats::Transfer;
use crate::{Direction, Engine, Error, File, Request, Result};

/// Memory on the host or on a GPU that a request can use.
///
/// # Safety
///
/// The range must be valid, for any bytes, while the buffer is borrowed, and an exclusive borrow
/// must give exclusive access to it.
pub unsafe trait Buffer {
    /// Its address and length, for a request that only reads the memory.
    fn range(&self) -> (u64, u64);

    /// The same, for a request that fills it.
    fn range_mut(&mut self) -> (u64, u64) {
        self.range()
    }
}

macro_rules! host_buffers {
    ($($type:ty),*) => {$(
        // SAFETY: it is a slice of bytes.
        unsafe impl Buffer for $type {
            fn range(&self) -> (u64, u64) {
                (self.as_ptr() as u64, self.len() as u64)
            }

            fn range_mut(&mut self) -> (u64, u64) {
                (self.as_mut_ptr() as u64, self.len() as u64)
            }
        }
    )*};
}

host_buffers!([u8], Vec<u8>, PinnedBuffer);

// SAFETY: it owns its memory.
unsafe impl Buffer for DeviceBuffer {
    fn range(&self) -> (u64, u64) {
        (self.address(), self.len() as u64)
    }
}

/// A buffer that stays registered until it is dropped, so that its I/O can go `direct`.
pub struct Registered<B: Buffer> {
    buffer: B,
    engine: Engine,
    address: u64,
}

impl Engine {
    /// Registers all of a buffer. See [`register`](Self::register).
    pub fn register_buffer<B: Buffer>(&self, buffer: B) -> Result<Registered<B>> {
        let (address, len) = buffer.range();
        self.register(address, len)?;
        Ok(Registered {
            buffer,
            engine: self.clone(),
            address,
        })
    }
}

impl<B: Buffer> std::ops::Deref for Registered<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.buffer
    }
}

impl<B: Buffer> std::ops::DerefMut for Registered<B> {
    fn deref_mut(&mut self) -> &mut B {
        &mut self.buffer
    }
}

impl<B: Buffer> Drop for Registered<B> {
    fn drop(&mut self) {
        let _ = self.engine.deregister(self.address);
    }
}

// SAFETY: it owns a buffer.
unsafe impl<B: Buffer> Buffer for Registered<B> {
    fn range(&self) -> (u64, u64) {
        self.buffer.range()
    }

    fn range_mut(&mut self) -> (u64, u64) {
        self.buffer.range_mut()
    }
}

/// A range of a buffer, and where it lies in the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The bytes of the buffer.
    pub buffer: std::ops::Range<u64>,
    /// Where they start in the file.
    pub file_offset: u64,
}

impl File {
    /// Fills a buffer from `offset`. The read is short only at the end of the file.
    pub fn read_at(&self, buffer: &mut (impl Buffer + ?Sized), offset: u64) -> Result<Transfer> {
        self.run_whole(Direction::Read, buffer.range_mut(), offset)
    }

    /// Writes all of a buffer at `offset`.
    pub fn write_at(&self, buffer: &(impl Buffer + ?Sized), offset: u64) -> Result<Transfer> {
        self.run_whole(Direction::Write, buffer.range(), offset)
    }

    /// Fills ranges of a buffer side by side. Each has its own result. Where ranges overlap, the
    /// bytes are those of either.
    pub fn read_ranges(
        &self,
        buffer: &mut (impl Buffer + ?Sized),
        ranges: &[Placement],
    ) -> Result<Vec<Result<Transfer>>> {
        self.run_ranges(Direction::Read, buffer.range_mut(), ranges)
    }

    /// Writes ranges of a buffer side by side. Each has its own result.
    pub fn write_ranges(
        &self,
        buffer: &(impl Buffer + ?Sized),
        ranges: &[Placement],
    ) -> Result<Vec<Result<Transfer>>> {
        self.run_ranges(Direction::Write, buffer.range(), ranges)
    }

    fn run_whole(
        &self,
        direction: Direction,
        (address, len): (u64, u64),
        offset: u64,
    ) -> Result<Transfer> {
        // SAFETY: the caller's borrow covers the range until the request has its result.
        (self.0.engine).run(unsafe { Request::new(self, direction, offset, address, 0, len) })
    }

    fn run_ranges(
        &self,
        direction: Direction,
        (address, len): (u64, u64),
        ranges: &[Placement],
    ) -> Result<Vec<Result<Transfer>>> {
        let requests = ranges.iter().map(
            |Placement {
                 buffer,
                 file_offset,
             }| {
                let count = buffer
                    .end
                    .checked_sub(buffer.start)
                    .filter(|_| buffer.end <= len);
                let count = count.ok_or(Error::OutOfRange)?;
                // SAFETY: the range lies in the buffer, which the caller's borrow covers until we return.
                Ok(unsafe {
                    Request::new(self, direction, *file_offset, address, buffer.start, count)
                })
            },
        );
        Ok(self.0.engine.run_all(requests.collect::<Result<_>>()?))
    }
}
