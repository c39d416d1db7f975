//! Owned device memory and pinned host memory.

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;

use super::abi::device_attribute::GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
use super::abi::{self, CUmemAccessDesc, CUmemAllocationProp, CUmemLocation, status};
use super::gpu::attribute;
use super::memcpy::Kind;
use super::{Context, Error, Gpu, Memcpy, MemoryIdentity, PinnedMap, identities};
use crate::sys::page_size;
use crate::sys::sync::SPIN;
use crate::types::DeviceSpan;

/// Memory on a GPU. Its contents start out undefined.
pub struct DeviceBuffer {
    context: &'static Context,
    address: u64,
    len: usize,
    /// The length of the address range, if it was reserved and mapped by hand.
    reserved: Option<usize>,
    identity: Option<MemoryIdentity>,
}

/// Rounds a length up, because only whole pages can be exported, and CUDA refuses a length of 0.
fn padded(len: usize, unit: usize) -> usize {
    len.max(1).checked_next_multiple_of(unit).unwrap_or(len)
}

impl DeviceBuffer {
    fn at(context: &'static Context, address: u64, len: usize, reserved: Option<usize>) -> Self {
        DeviceBuffer {
            context,
            address,
            len,
            reserved,
            identity: identities(address, address + 1).and_then(|mut found| found.pop()),
        }
    }

    pub(crate) fn plain(context: &'static Context, len: usize) -> Result<Self, Error> {
        let (_guard, mut address) = (context.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { (context.driver).cuMemAlloc_v2(&mut address, padded(len, page_size() as usize)) }?;
        Ok(Self::at(context, address, len, None))
    }

    pub(super) fn virtual_range(context: &'static Context, len: usize) -> Result<Self, Error> {
        let (driver, _guard) = (context.driver, context.enter()?);
        let location = CUmemLocation {
            kind: abi::CU_MEM_LOCATION_TYPE_DEVICE,
            id: context.gpu.ordinal() as i32,
        };
        let rdma = attribute(location.id, GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        let properties = CUmemAllocationProp {
            kind: abi::CU_MEM_ALLOCATION_TYPE_PINNED,
            location,
            rdma_capable: (rdma == Ok(1)).into(),
            ..Default::default()
        };
        let access = CUmemAccessDesc {
            location,
            flags: abi::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let (mut granularity, mut memory, mut address) = (1, 0, 0);
        // SAFETY: every pointer is to a local, and each step uses what the one before it made.
        unsafe {
            driver.cuMemGetAllocationGranularity(&mut granularity, &properties, 0)?;
            let size = padded(len, granularity);
            driver.cuMemAddressReserve(&mut address, size, 0, 0, 0)?;
            let mapped = (driver.cuMemCreate(&mut memory, size, &properties, 0)).and_then(|()| {
                let mapped = driver.cuMemMap(address, size, 0, memory, 0);
                // From here on the mapping alone keeps the memory.
                mapped.and(driver.cuMemRelease(memory))
            });
            let buffer = Self::at(context, address, len, Some(size));
            mapped?;
            driver.cuMemSetAccess(address, size, &access, 1)?;
            Ok(buffer)
        }
    }

    pub(crate) fn identity(&self) -> Option<MemoryIdentity> {
        self.identity
    }

    pub(crate) fn span(&self) -> DeviceSpan<'_> {
        // SAFETY: the memory lives while it is borrowed, and Rust has no reference into it.
        unsafe { DeviceSpan::new(self.address, self.len as u64) }
    }

    /// The device pointer.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The buffer's length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the buffer's length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The GPU that holds the buffer.
    pub fn gpu(&self) -> &Gpu {
        &self.context.gpu
    }

    /// Copies `data` to `offset`, and waits.
    pub fn upload(&mut self, offset: usize, data: &[u8]) -> Result<(), Error> {
        let (to, len) = (self.address_of(offset, data.len())?, data.len() as u64);
        let copy = Memcpy::new(Kind::ToDevice, to, data.as_ptr() as u64, len);
        self.context.enter()?.copy_and_wait(&[copy], SPIN)
    }

    /// Fills `into` from `offset`, and waits.
    pub fn download(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        let (from, len) = (self.address_of(offset, into.len())?, into.len() as u64);
        let copy = Memcpy::new(Kind::ToHost, into.as_mut_ptr() as u64, from, len);
        self.context.enter()?.copy_and_wait(&[copy], SPIN)
    }

    /// A copy of the whole buffer in host memory.
    pub fn to_vec(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; self.len];
        self.download(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Sets every byte, and waits.
    pub fn fill(&mut self, value: u8) -> Result<(), Error> {
        let (guard, address, len) = (self.context.enter()?, self.address, self.len.max(1));
        guard.with_stream(|stream| {
            // SAFETY: the range is this buffer's, which stays borrowed until the stream is idle.
            unsafe { (self.context.driver).cuMemsetD8Async(address, value, len, stream.raw().0) }
                .and(stream.borrow().synchronize(&guard))
        })
    }

    /// Exports the buffer as a dma-buf, rounded up to whole pages.
    pub fn export(&self) -> Result<OwnedFd, Error> {
        let len = padded(self.len, page_size() as usize);
        self.context.enter()?.export(self.address, len as u64)
    }

    /// The address of the `len` bytes at `offset`, if the buffer holds them.
    fn address_of(&self, offset: usize, len: usize) -> Result<u64, Error> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            let call = "a copy past the end of a device buffer";
            return Err(Error::call(call, status::INVALID_VALUE));
        }
        Ok(self.address + offset as u64)
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // After a device reset the address may be someone else's.
        if self.identity.is_some_and(|identity| !identity.is_current()) {
            return;
        }
        let (driver, Ok(_guard)) = (self.context.driver, self.context.enter()) else {
            return;
        };
        // SAFETY: the memory is ours, and no borrow of it is left.
        let _ = unsafe {
            match self.reserved {
                Some(size) => (driver.cuMemUnmap(self.address, size))
                    .and(driver.cuMemAddressFree(self.address, size)),
                None => driver.cuMemFree_v2(self.address),
            }
        };
    }
}

/// Pinned host memory, which the GPU's copy engines reach at full speed.
pub struct PinnedBuffer {
    /// The memory is our own mapping, so it stays valid even if its context is destroyed.
    memory: PinnedMap,
    len: usize,
}

impl PinnedBuffer {
    pub(super) fn new(context: &'static Context, len: usize) -> Result<Self, Error> {
        let memory = PinnedMap::allocate(&context.enter()?, len.max(1) as u64)?;
        Ok(PinnedBuffer { memory, len })
    }
}

impl Deref for PinnedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is ours, initialised, and at least this long.
        unsafe { std::slice::from_raw_parts(self.memory.span().address() as *const u8, self.len) }
    }
}

impl DerefMut for PinnedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.memory.span().address() as *mut u8, self.len) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        self.memory.unpin();
    }
}
