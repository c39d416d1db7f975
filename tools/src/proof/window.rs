//! GPU memory that the module moves on trial, and the comparison of what arrived.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use anyhow::Context;
use gpudio::cuda::{DeviceBuffer, Gpu};
use gpudio::kernel::{self, Io, Module, PciAddress, Region, Stop};
use gpudio::{Direction, Reason};

use super::Setback;
use crate::datafile::Aligned;
use crate::output::units::KIB;
use crate::pattern::first_difference;

/// Small enough that round-robin sends some requests down each path of a multipath drive.
const PIECE: u64 = 128 * KIB;
/// How often to compare bytes of a live drive that someone else keeps changing.
const TRIES: usize = 5;

/// An offset in a file that is open with `O_DIRECT`.
#[derive(Clone, Copy)]
pub struct Spot<'a> {
    pub file: &'a File,
    /// The device to name in a message.
    pub name: &'a str,
    pub offset: u64,
}

pub struct Window {
    module: Module,
    // Declared before the buffer, so that it is deregistered before the memory is freed.
    region: Region,
    buffer: DeviceBuffer,
}

impl Window {
    pub fn new(
        module: &Module,
        gpu: &Gpu,
        address: PciAddress,
        len: u64,
    ) -> Result<Window, Setback> {
        let buffer = gpu
            .alloc(len as usize)
            .context("cannot allocate GPU memory")?;
        let dmabuf = buffer.export().map_err(|_| Reason::GpuNoExport)?;
        let region = match module.register(dmabuf.as_fd(), address, len) {
            Err(kernel::Error::Refused(refusal)) => return Err(Reason::from(refusal).into()),
            other => other.context("cannot register GPU memory")?,
        };
        Ok(Window {
            module: module.clone(),
            region,
            buffer,
        })
    }

    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Reads by DMA and by the CPU, and compares.
    /// `around` runs the DMA, so that the caller can watch it.
    pub fn compare_read(
        &mut self,
        spot: Spot,
        len: usize,
        mut around: impl FnMut(&dyn Fn() -> Result<(), Setback>) -> Result<(), Setback>,
    ) -> Result<(), Setback> {
        let Spot { file, name, offset } = spot;
        let by_cpu =
            || Aligned::read(file, offset, len).with_context(|| format!("cannot read {name}"));
        for _ in 0..TRIES {
            let expected = by_cpu()?;
            // Every byte starts out wrong, so that even a drive full of zeros proves something.
            let mut got: Vec<u8> = expected.iter().map(|byte| !byte).collect();
            self.upload(&got)?;
            around(&|| self.transfer(spot, Direction::Read, len as u64))?;
            (self.buffer.gpu().flush_peer_writes())
                .and_then(|()| self.buffer.download(0, &mut got))
                .context("cannot copy from the GPU")?;
            match first_difference(&expected, &got) {
                None => return Ok(()),
                Some(at) if *by_cpu()? == *expected => {
                    return Err(Setback::Lost(format!(
                        "a read from {name} reported success, but byte {at} did not reach the GPU"
                    )));
                }
                Some(_) => {}
            }
        }
        Err(
            anyhow::anyhow!("the start of {name} keeps changing; try again when it is quieter")
                .into(),
        )
    }

    /// Writes `data` by DMA, down to the drives.
    pub fn write(&mut self, spot: Spot, data: &[u8]) -> Result<(), Setback> {
        self.upload(data)?;
        self.transfer(spot, Direction::Write, data.len() as u64)?;
        spot.file
            .sync_all()
            .map_err(|error| Setback::Lost(format!("fsync of {} failed: {error}", spot.name)))
    }

    fn upload(&mut self, data: &[u8]) -> anyhow::Result<()> {
        self.buffer
            .upload(0, data)
            .context("cannot copy to the GPU")
    }

    fn transfer(&self, spot: Spot, direction: Direction, len: u64) -> Result<(), Setback> {
        let Spot { file, name, offset } = spot;
        let mut done = 0;
        while done < len {
            let outcome = self.module.transfer(Io {
                fd: file.as_fd(),
                region: &self.region,
                region_offset: done,
                file_offset: offset + done,
                len: PIECE.min(len - done),
                direction,
            });
            done += outcome.bytes;
            let cause = match outcome.stop {
                Stop::Done | Stop::Short if outcome.bytes > 0 => continue,
                Stop::Refused(refusal) => return Err(Reason::from(refusal).into()),
                Stop::Failed(errno) => io::Error::from_raw_os_error(errno).to_string(),
                _ if done == len => continue,
                other => format!("{other:?}"),
            };
            return Err(Setback::Lost(format!(
                "a peer-to-peer {direction} of {name} stopped at byte {done}: {cause}"
            )));
        }
        Ok(())
    }
}
