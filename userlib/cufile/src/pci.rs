//! The cuFile calls about the PCI bus: a GPU's BAR size, and where GPUs, drives and adapters sit.

use std::ffi::{OsStr, c_char, c_int};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpudio::cuda::Gpu;
use gpudio::log;
use gpudio_host::{PciDevice, pci_ancestors, sysfs};
use serde_json::{Value, json};

use crate::pointer::{self, Out};
use crate::status::{Code, Status, status};

/// A device's entry in the exported topology, or `None` if it is no GPU, drive or network adapter.
fn describe(device: PciDevice) -> Option<Value> {
    let kind = match device.class()? {
        0x0300..=0x03ff => "gpu",
        0x0108 => "nvme",
        0x0200..=0x02ff => "network",
        _ => return None,
    };
    let text = |name| sysfs::text(&device.path().join(name));
    Some(json!({
        "address": device.path().file_name()?.to_str()?,
        "kind": kind,
        "vendor": text("vendor"),
        "device": text("device"),
        "numa_node": device.numa_node(),
        "link_speed": text("current_link_speed"),
        "link_width": sysfs::number::<u32>(&device.path().join("current_link_width")),
        "bridges": pci_ancestors(device.path()),
    }))
}

fn topology() -> Value {
    let devices = PciDevice::all(Path::new("/")).filter_map(describe);
    json!({ "version": 1, "devices": Vec::from_iter(devices) })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileGetBARSizeInKB(ordinal: c_int, out: Out<usize>) -> Status {
    status("cuFileGetBARSizeInKB", || {
        out.check()?;
        let gpus = Gpu::all().map_err(gpudio::Error::from)?;
        let gpu = gpus.get(ordinal as usize).ok_or(Code::InvalidValue)?;
        out.set((gpu.bar_size().ok_or(Code::DeviceNotFound)? >> 10) as usize)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileExportPCIeTopology(path: *const c_char) -> Status {
    status("cuFileExportPCIeTopology", || {
        // SAFETY: the caller passes null or a C string.
        let path = OsStr::from_bytes(unsafe { pointer::string(path) }?.to_bytes());
        fs::write(path, format!("{:#}\n", topology())).map_err(|error| {
            log!(Error, "cannot write {path:?}: {error}");
            Code::InvalidValue.into()
        })
    })
}
