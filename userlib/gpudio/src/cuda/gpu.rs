//! One GPU and its properties. Asking about a GPU creates no context on it.

use std::ffi::{CStr, c_char, c_int};

use gpudio_host::{PciAddress, PciDevice};

use super::abi::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
use super::abi::device_attribute::{DMA_BUF_SUPPORTED, GPU_DIRECT_RDMA_WRITES_ORDERING};
use super::driver::{Driver, Error};
use super::{Allocation, Context, DeviceBuffer, Event, PinnedBuffer, Stream};

/// A CUDA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    ordinal: i32,
    pci_address: Option<PciAddress>,
    exports_memory: bool,
}

/// The string that a driver's call writes into a buffer.
fn text(fill: impl FnOnce(*mut c_char, c_int) -> Result<(), Error>) -> Result<String, Error> {
    let mut bytes = [0u8; 256];
    fill(bytes.as_mut_ptr().cast(), bytes.len() as c_int - 1)?;
    let text = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
    Ok(text.to_string_lossy().into_owned())
}

/// The value of a device's `CUdevice_attribute`.
pub(super) fn attribute(device: c_int, attribute: c_int) -> Result<c_int, Error> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { Driver::get()?.cuDeviceGetAttribute(&mut value, attribute, device) }?;
    Ok(value)
}

impl Gpu {
    /// Every GPU that this process can see. Initialises CUDA.
    pub fn all() -> Result<Vec<Gpu>, Error> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { Driver::initialised()?.cuDeviceGetCount(&mut count) }?;
        (0..count as usize).map(Gpu::get).collect()
    }

    /// The GPU with this CUDA ordinal. Initialises CUDA.
    pub fn get(ordinal: usize) -> Result<Gpu, Error> {
        let driver = Driver::initialised()?;
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        unsafe { driver.cuDeviceGet(&mut device, ordinal.try_into().unwrap_or(-1)) }?;
        // SAFETY: the buffer has the stated length.
        let bus_id = text(|id, len| unsafe { driver.cuDeviceGetPCIBusId(id, len, device) });
        let exports = attribute(device, DMA_BUF_SUPPORTED);
        Ok(Gpu {
            exports_memory: exports.is_ok_and(|yes| yes != 0),
            ordinal: device,
            pci_address: bus_id.ok().and_then(|id| id.parse().ok()),
        })
    }

    /// The GPU that holds the memory at `address`; `None` for host memory.
    pub fn of_address(address: u64) -> Result<Option<Gpu>, Error> {
        let context = Allocation::at(address)?.and_then(|allocation| allocation.context);
        Ok(context.map(|context| context.gpu.clone()))
    }

    /// The GPU's UUID.
    pub fn uuid(&self) -> Result<[u8; 16], Error> {
        let mut uuid = [0; 16];
        // SAFETY: the pointer is to a local of the right size.
        unsafe { Driver::get()?.cuDeviceGetUuid(&mut uuid, self.ordinal) }?;
        Ok(uuid)
    }

    /// The size of the GPU's largest PCI BAR, through which peers reach its memory, if sysfs says.
    pub fn bar_size(&self) -> Option<u64> {
        PciDevice::at(self.pci_address?).largest_bar()
    }

    /// The GPU's CUDA ordinal.
    pub fn ordinal(&self) -> usize {
        self.ordinal as usize
    }

    /// The GPU's place on the PCI bus, if it has one.
    pub fn pci_address(&self) -> Option<PciAddress> {
        self.pci_address
    }

    /// The GPU's product name.
    pub fn name(&self) -> Result<String, Error> {
        let driver = Driver::get()?;
        // SAFETY: the buffer has the stated length.
        text(|name, len| unsafe { driver.cuDeviceGetName(name, len, self.ordinal) })
    }

    /// Whether the driver says that it can export memory as a dma-buf.
    pub fn exports_memory(&self) -> bool {
        self.exports_memory
    }

    /// Whether a peer's writes need a flush before kernels see them.
    pub(super) fn needs_flush(&self) -> bool {
        let ordering = attribute(self.ordinal, GPU_DIRECT_RDMA_WRITES_ORDERING);
        !ordering.is_ok_and(|ordering| ordering >= CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER)
    }

    /// Makes what a disk wrote peer to peer visible on the GPU, where that needs a flush.
    pub fn flush_peer_writes(&self) -> Result<(), Error> {
        self.context()?.enter()?.flush_peer_writes()
    }

    /// Allocates device memory.
    pub fn alloc(&self, len: usize) -> Result<DeviceBuffer, Error> {
        DeviceBuffer::plain(self.context()?, len)
    }

    /// Allocates device memory through the virtual memory API.
    pub fn alloc_virtual(&self, len: usize) -> Result<DeviceBuffer, Error> {
        DeviceBuffer::virtual_range(self.context()?, len)
    }

    /// Allocates zeroed, pinned host memory.
    pub fn alloc_pinned(&self, len: usize) -> Result<PinnedBuffer, Error> {
        PinnedBuffer::new(self.context()?, len)
    }

    /// Creates a stream that does not wait for the default stream.
    pub fn stream(&self) -> Result<Stream, Error> {
        Stream::new(&self.context()?.enter()?, 0)
    }

    /// Creates an event.
    pub fn event(&self) -> Result<Event, Error> {
        Event::new(&self.context()?.enter()?)
    }

    fn context(&self) -> Result<&'static Context, Error> {
        Context::primary(self.ordinal)
    }
}
