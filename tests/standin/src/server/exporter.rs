//! BAR 2 of a device under the lab's own driver, which exports as NVIDIA's does.

use std::ffi::c_ulong;
use std::fs::{self, File};
use std::io::{self, Error};
use std::os::fd::AsRawFd;
use std::path::Path;

use crate::bar::{self, Bar, Driver};

/// From `tests/exporter/lab_exporter.h`.
const LAB_EXPORT: c_ulong = 0x4010_4c01;

#[repr(C)]
struct Export {
    ranges: *const [u64; 2],
    count: u32,
    flags: u32,
}

pub fn open(sysfs: &Path) -> io::Result<Bar> {
    let node = fs::read_dir(sysfs.join("misc"))?
        .next()
        .ok_or_else(|| Error::other("no node"))??;
    let device = bar::open_node(&Path::new("/dev").join(node.file_name()))?;
    let size = fs::metadata(sysfs.join("resource2"))?.len();
    Ok(Bar {
        device,
        mmap_offset: 0,
        size,
        driver: Driver::Exporter,
    })
}

pub fn export(device: &File, ranges: &[[u64; 2]], outside_bar: bool) -> io::Result<File> {
    let request = Export {
        ranges: ranges.as_ptr(),
        count: ranges.len() as u32,
        flags: outside_bar.into(),
    };
    // SAFETY: the request and its ranges outlive the call, and the result is a new descriptor.
    unsafe { bar::own(libc::ioctl(device.as_raw_fd(), LAB_EXPORT, &request)) }
}
