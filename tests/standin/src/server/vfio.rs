//! BAR 2 of a device under vfio-pci.

use std::ffi::{CString, c_int, c_ulong};
use std::fs::{self, File};
use std::io::{self, Error};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::bar::{Bar, Driver, open_node, own};

const SET_IOMMU: c_ulong = 0x3b66;
const GROUP_SET_CONTAINER: c_ulong = 0x3b68;
const GROUP_GET_DEVICE_FD: c_ulong = 0x3b6a;
const DEVICE_GET_REGION_INFO: c_ulong = 0x3b6c;
const DEVICE_FEATURE: c_ulong = 0x3b75;
const TYPE1V2_IOMMU: c_ulong = 3;
const GET_DMA_BUF: u32 = (1 << 16) | 11;
const BAR_INDEX: u32 = 2;

#[repr(C)]
#[derive(Default)]
struct RegionInfo {
    argsz: u32,
    flags: u32,
    index: u32,
    cap_offset: u32,
    size: u64,
    offset: u64,
}

fn check(step: &str, result: c_int) -> io::Result<()> {
    if result < 0 {
        Err(Error::other(format!("{step}: {}", Error::last_os_error())))
    } else {
        Ok(())
    }
}

pub fn open(sysfs: &Path) -> io::Result<Bar> {
    let container = open_node(Path::new("/dev/vfio/vfio"))?;
    let group = fs::read_link(sysfs.join("iommu_group"))?;
    let group = open_node(&Path::new("/dev/vfio").join(group.file_name().unwrap_or_default()))?;
    let name = CString::new(sysfs.file_name().unwrap_or_default().as_bytes())?;
    let mut region = RegionInfo {
        argsz: size_of::<RegionInfo>() as u32,
        index: BAR_INDEX,
        ..RegionInfo::default()
    };
    // SAFETY: each argument is what <linux/vfio.h> asks for, and outlives its call.
    let device = unsafe {
        check(
            "joining a container",
            libc::ioctl(
                group.as_raw_fd(),
                GROUP_SET_CONTAINER,
                &container.as_raw_fd(),
            ),
        )?;
        check(
            "choosing the IOMMU",
            libc::ioctl(container.as_raw_fd(), SET_IOMMU, TYPE1V2_IOMMU),
        )?;
        let device = own(libc::ioctl(
            group.as_raw_fd(),
            GROUP_GET_DEVICE_FD,
            name.as_ptr(),
        ))?;
        check(
            "finding the BAR",
            libc::ioctl(device.as_raw_fd(), DEVICE_GET_REGION_INFO, &mut region),
        )?;
        device
    };
    let driver = Driver::Vfio {
        _group: group,
        _container: container,
    };
    Ok(Bar {
        device,
        mmap_offset: region.offset,
        size: region.size,
        driver,
    })
}

pub fn export(device: &File, ranges: &[[u64; 2]]) -> io::Result<File> {
    // `vfio_device_feature`, then `vfio_device_feature_dma_buf`, then the ranges.
    let size = (24 + size_of_val(ranges)) as u32;
    let open_flags = (libc::O_RDWR | libc::O_CLOEXEC) as u32;
    let header = [
        size,
        GET_DMA_BUF,
        BAR_INDEX,
        open_flags,
        0,
        ranges.len() as u32,
    ];
    let mut request: Vec<u8> = header.into_iter().flat_map(u32::to_ne_bytes).collect();
    request.extend(
        ranges
            .as_flattened()
            .iter()
            .flat_map(|number| number.to_ne_bytes()),
    );
    // SAFETY: the request is as long as it says, and the result is a new descriptor.
    unsafe {
        own(libc::ioctl(
            device.as_raw_fd(),
            DEVICE_FEATURE,
            request.as_mut_ptr(),
        ))
    }
}
