//! Host memory that we map ourselves and have CUDA pin.
//!
//! If pinning fails, or the context that pinned it ends, the memory is still ours. The driver's
//! copies through it are then slower, but right.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

use super::driver::Driver;
use super::{Allocation, Context, ContextGuard, Error, Memcpy, abi};
use crate::sys::map::Map;
use crate::types::{DeviceSpan, Direction, HostSpan};

pub(crate) struct PinnedMap {
    map: ManuallyDrop<Map>,
    /// The address at which kernels see the memory.
    pub(super) device_address: u64,
    /// The context that has pinned it. Others can use the pin too, until that context ends.
    pinned_by: Option<&'static Context>,
}

impl PinnedMap {
    /// Takes over a mapping, which is not pinned yet.
    pub(crate) fn new(map: Map) -> PinnedMap {
        PinnedMap {
            device_address: map.span().address(),
            map: ManuallyDrop::new(map),
            pinned_by: None,
        }
    }

    /// Maps zeroed memory on the NUMA node of the entered context, and pins it.
    pub(crate) fn allocate(guard: &ContextGuard, len: u64) -> Result<PinnedMap, Error> {
        let map = Map::anonymous(len, guard.context.node.map(|node| node.id));
        let map = map.map_err(|_| Error::call("mmap", abi::status::OUT_OF_MEMORY))?;
        let mut memory = PinnedMap::new(map);
        memory.pin(guard).map(|()| memory)
    }

    pub(crate) fn span(&self) -> HostSpan<'_> {
        self.map.span()
    }

    /// The copy between a span of this memory and the GPU, for a file's read or write.
    pub(crate) fn memcpy<'a>(
        &self,
        direction: Direction,
        host: HostSpan<'a>,
        device: DeviceSpan<'a>,
    ) -> Memcpy<'a> {
        Memcpy {
            host_shift: self.device_address.wrapping_sub(self.span().address()),
            ..Memcpy::between(direction, host, device)
        }
    }

    pub(crate) fn is_pinned_for(&self, context: &Context) -> bool {
        let is_still_pinned = || matches!(Allocation::at(self.span().address()), Ok(Some(_)));
        (self.pinned_by).is_some_and(|owner| owner.id == context.id || is_still_pinned())
    }

    /// Pins the memory for every context, for copies in both directions and for kernels.
    pub(crate) fn pin(&mut self, guard: &ContextGuard) -> Result<(), Error> {
        let flags = abi::CU_MEMHOSTREGISTER_PORTABLE | abi::CU_MEMHOSTREGISTER_DEVICEMAP;
        self.register(guard, flags)?;
        let (driver, address) = (guard.driver(), self.span().address());
        // SAFETY: the pointer is to a field.
        unsafe { driver.cuMemHostGetDevicePointer_v2(&mut self.device_address, address, 0) }
            .inspect_err(|_| self.unpin())?;
        // A batch of copies may run as a kernel, which would fault on the host's address.
        if self.device_address != address {
            guard.context.copies_in_batches.store(false, Relaxed);
        }
        Ok(())
    }

    /// Pins memory that the GPU will only read, such as a file's cached pages.
    pub(crate) fn pin_read_only(&mut self, guard: &ContextGuard) -> Result<(), Error> {
        self.register(guard, abi::CU_MEMHOSTREGISTER_READ_ONLY)
    }

    fn register(&mut self, guard: &ContextGuard, flags: u32) -> Result<(), Error> {
        let (driver, span) = (guard.driver(), self.span());
        // SAFETY: `drop` unmaps the range only once it is no longer pinned.
        unsafe { driver.cuMemHostRegister_v2(span.address(), span.len() as usize, flags) }?;
        self.pinned_by = Some(guard.context);
        Ok(())
    }

    /// Unpinning waits for the context's running work, and blocks all other CUDA calls meanwhile.
    pub(crate) fn unpin(&mut self) {
        let (Some(context), address) = (self.pinned_by, self.span().address()) else {
            return;
        };
        // SAFETY: we pinned the range, and no copy borrows it.
        let unregister =
            |guard: ContextGuard| unsafe { guard.driver().cuMemHostUnregister(address) };
        // After a failure the pin is still there, unless it has gone with its context.
        if context.enter().and_then(unregister).is_ok()
            || matches!(Allocation::at(address), Ok(None))
        {
            self.pinned_by = None;
        }
    }

    /// Frees the pages. The addresses stay mapped, and read as zeros.
    pub(super) fn discard(&self) {
        self.map.discard(0, self.span().len());
    }
}

/// Makes no CUDA call. Memory that is still pinned stays mapped, because CUDA would take whatever
/// came to lie at its address for the old pages. A forked child, which never got the mapping, may
/// have something else there.
impl Drop for PinnedMap {
    fn drop(&mut self) {
        if self.pinned_by.is_none_or(Context::is_halted) && Driver::get().is_ok() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}
