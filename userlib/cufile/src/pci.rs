//! What sysfs says of the PCI bus: BAR sizes, and where GPUs, drives and adapters sit.

use std::ffi::{OsStr, c_char, c_int};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpudio::cuda::Gpu;
use gpudio::kernel::PciAddress;
use serde_json::{Value, json};

use crate::pointer::{self, Out};
use crate::status::{Code, Status, status};

const DEVICES: &str = "/sys/bus/pci/devices";

fn attribute(device: &Path, name: &str) -> Option<String> {
    Some(
        fs::read_to_string(device.join(name))
            .ok()?
            .trim()
            .to_owned(),
    )
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

fn describe(device: &Path) -> Option<Value> {
    let kind = match hex(&attribute(device, "class")?)? >> 8 {
        0x0300..=0x03ff => "gpu",
        0x0108 => "nvme",
        0x0200..=0x02ff => "network",
        _ => return None,
    };
    let path = fs::canonicalize(device).unwrap_or_default();
    let above = path
        .parent()
        .into_iter()
        .flatten()
        .filter_map(OsStr::to_str);
    let bridges: Vec<_> = above
        .filter(|name| name.parse::<PciAddress>().is_ok())
        .collect();
    let number = |name| attribute(device, name)?.parse::<u32>().ok();
    Some(json!({
        "address": device.file_name()?.to_str()?,
        "kind": kind,
        "vendor": attribute(device, "vendor"),
        "device": attribute(device, "device"),
        "numa_node": number("numa_node"),
        "link_speed": attribute(device, "current_link_speed"),
        "link_width": number("current_link_width"),
        "bridges": bridges,
    }))
}

fn topology() -> Value {
    // Containers and some virtual machines show no bus at all.
    let entries = fs::read_dir(DEVICES).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    let devices: Vec<_> = paths.iter().filter_map(|path| describe(path)).collect();
    json!({ "version": 1, "devices": devices })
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
            tracing::error!("cannot write {path:?}: {error}");
            Code::InvalidValue.into()
        })
    })
}
