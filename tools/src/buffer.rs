//! A buffer in any kind of memory, registered with the engine for as long as it lives.
//!
//! The buffer owns its memory, which lets it wrap the library's raw requests in a safe call.

#![allow(unsafe_code)]

use std::ops::{DerefMut, Range};

use anyhow::{Context, Result};
use gpudio::cuda::DeviceBuffer;
use gpudio::stats::Transfer;
use gpudio::{Direction, Engine, File, Request, Route};

enum Memory {
    Device(DeviceBuffer),
    Host(Box<dyn DerefMut<Target = [u8]> + Send>),
}

pub struct Buffer {
    memory: Memory,
    address: u64,
    len: u64,
    registered_with: Option<Engine>,
}

impl Buffer {
    pub fn device(memory: DeviceBuffer) -> Buffer {
        Buffer {
            address: memory.address(),
            len: memory.len() as u64,
            memory: Memory::Device(memory),
            registered_with: None,
        }
    }

    pub fn host(memory: impl DerefMut<Target = [u8]> + Send + 'static) -> Buffer {
        let mut memory = Box::new(memory);
        Buffer {
            address: memory.as_mut_ptr() as u64,
            len: memory.len() as u64,
            memory: Memory::Host(memory),
            registered_with: None,
        }
    }

    pub fn registered(mut self, engine: &Engine) -> Result<Buffer> {
        engine
            .register(self.address, self.len)
            .context("cannot register the buffer")?;
        self.registered_with = Some(engine.clone());
        Ok(self)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The bytes of a buffer in host memory.
    pub fn as_host(&mut self) -> Option<&mut [u8]> {
        match &mut self.memory {
            Memory::Device(_) => None,
            Memory::Host(bytes) => Some(bytes),
        }
    }

    pub fn fill(&mut self, value: u8) -> Result<()> {
        match &mut self.memory {
            Memory::Device(memory) => memory.fill(value)?,
            Memory::Host(bytes) => bytes.fill(value),
        }
        Ok(())
    }

    pub fn store(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        match &mut self.memory {
            Memory::Device(memory) => memory.upload(offset as usize, data)?,
            Memory::Host(bytes) => bytes[offset as usize..][..data.len()].copy_from_slice(data),
        }
        Ok(())
    }

    pub fn load(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        match &self.memory {
            Memory::Device(memory) => memory.download(offset as usize, into)?,
            Memory::Host(bytes) => into.copy_from_slice(&bytes[offset as usize..][..into.len()]),
        }
        Ok(())
    }

    /// Moves a range of a file to or from the start of the buffer, and waits.
    pub fn transfer(
        &mut self,
        (engine, file): (&Engine, &File),
        direction: Direction,
        range: Range<u64>,
        route: Option<Route>,
    ) -> gpudio::Result<Transfer> {
        let len = range.end - range.start;
        if len > self.len {
            return Err(gpudio::Error::OutOfRange);
        }
        // SAFETY: the range lies in the buffer, which stays borrowed until the call returns.
        let request = unsafe { Request::new(file, direction, range.start, self.address, 0, len) };
        engine.run(match route {
            Some(route) => request.forcing(route),
            None => request,
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(engine) = &self.registered_with {
            // Deregistering fails only for an address that is not registered.
            let _ = engine.deregister(self.address);
        }
    }
}
