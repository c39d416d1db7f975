//! An open BAR, under either of the drivers that the lab binds to its GPUs.

use std::fs::{self, File};
use std::io::{self, Error};
use std::os::fd::FromRawFd;
use std::path::Path;

use crate::{exporter, vfio};

pub struct Bar {
    /// Maps the BAR at `mmap_offset`.
    pub device: File,
    pub mmap_offset: u64,
    pub size: u64,
    pub driver: Driver,
}

pub enum Driver {
    Vfio { _group: File, _container: File },
    Exporter,
}

impl Bar {
    pub fn open(sysfs: &Path) -> io::Result<Self> {
        match fs::read_link(sysfs.join("driver")) {
            Ok(driver) if driver.ends_with("vfio-pci") => vfio::open(sysfs),
            Ok(_) => exporter::open(sysfs),
            Err(_) => Err(Error::other("unbound")),
        }
    }

    /// Makes one dma-buf of `[offset, length]` ranges.
    pub fn export(&self, ranges: &[[u64; 2]], outside_bar: bool) -> io::Result<File> {
        match self.driver {
            Driver::Exporter => exporter::export(&self.device, ranges, outside_bar),
            Driver::Vfio { .. } if outside_bar => Err(Error::other("vfio exports only its BAR")),
            Driver::Vfio { .. } => vfio::export(&self.device, ranges),
        }
    }
}

pub fn open_node(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).open(path);
    file.map_err(|error| Error::other(format!("{}: {error}", path.display())))
}

/// # Safety
/// `fd` is a system call's result: a descriptor that nobody owns yet, or negative.
pub unsafe fn own(fd: libc::c_int) -> io::Result<File> {
    if fd < 0 {
        return Err(Error::last_os_error());
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { File::from_raw_fd(fd) })
}
