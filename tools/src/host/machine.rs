//! The kernel and the processors: facts that hold for the whole host.

use std::collections::BTreeMap;
use std::io::Read;

use super::sysroot::{Node, field};

#[derive(Debug, Default)]
pub struct Machine {
    /// As `uname -r` prints it.
    pub release: Option<String>,
    config: Option<String>,
    command_line: String,
    pub cpu: Option<String>,
    /// The kernel trusts every host bridge of these processors with peer traffic.
    pub is_amd_zen: bool,
    pub is_virtual: bool,
    /// The socket of each NUMA node that has processors.
    pub sockets: BTreeMap<u32, u32>,
    pub has_iommu: bool,
    /// The kernel loads only signed modules: Secure Boot's lockdown, or `module.sig_enforce`.
    pub needs_signed_modules: bool,
}

impl Machine {
    pub fn read(root: &Node) -> Machine {
        let release = root.label("proc/sys/kernel/osrelease");
        let cpuinfo = root.text("proc/cpuinfo").unwrap_or_default();
        let cpu = |key| field(&cpuinfo, key).unwrap_or_default();
        let lockdown = root.text("sys/kernel/security/lockdown");
        Machine {
            config: read_config(root, release.as_deref().unwrap_or_default()),
            release,
            command_line: root.text("proc/cmdline").unwrap_or_default(),
            cpu: field(&cpuinfo, "model name"),
            is_amd_zen: cpu("vendor_id") == "AuthenticAMD"
                && cpu("cpu family").parse().is_ok_and(|n: u32| n >= 0x17),
            is_virtual: cpu("flags").split(' ').any(|flag| flag == "hypervisor"),
            sockets: read_sockets(root),
            has_iommu: !root.list("sys/class/iommu").is_empty(),
            needs_signed_modules: lockdown.is_some_and(|modes| !modes.contains("[none]"))
                || root.text("sys/module/module/parameters/sig_enforce") == Some("Y".into()),
        }
    }

    /// Whether the kernel was built with `CONFIG_{name}`; `None` when it does not say.
    pub fn option(&self, name: &str) -> Option<bool> {
        let setting = format!("CONFIG_{name}=");
        let mut lines = self.config.as_ref()?.lines();
        Some(lines.any(|line| matches!(line.strip_prefix(&setting), Some("y" | "m"))))
    }

    /// The options that the module needs and this kernel lacks; `None` when it does not say.
    pub fn missing_options(&self) -> Option<Vec<String>> {
        let mut missing = Vec::new();
        for name in ["MODULES", "RUST", "PCI_P2PDMA", "DMA_SHARED_BUFFER"] {
            if !self.option(name)? {
                missing.push(format!("CONFIG_{name}"));
            }
        }
        Some(missing)
    }

    /// Whether all DMA is bounced through host memory.
    pub fn forces_swiotlb(&self) -> bool {
        (self.command_line.split(' ')).any(|word| {
            word.starts_with("swiotlb=") && word.split(['=', ',']).any(|v| v == "force")
        })
    }
}

fn read_config(root: &Node, release: &str) -> Option<String> {
    let packed = || {
        let mut text = String::new();
        flate2::read::GzDecoder::new(root.bytes("proc/config.gz")?.as_slice())
            .read_to_string(&mut text)
            .ok()?;
        Some(text)
    };
    packed()
        .or_else(|| root.text(&format!("boot/config-{release}")))
        .or_else(|| root.text(&format!("lib/modules/{release}/config")))
        .or_else(|| root.text(&format!("lib/modules/{release}/build/.config")))
        .filter(|text| text.contains("CONFIG_"))
}

fn read_sockets(root: &Node) -> BTreeMap<u32, u32> {
    let socket = |node: &Node| {
        let number = node.name().strip_prefix("node")?.parse().ok()?;
        let cpu = *cpu_list(&node.text("cpulist")?).first()?;
        let package = format!("sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id");
        Some((number, root.number(&package)?))
    };
    let nodes = root.list("sys/devices/system/node");
    nodes.iter().filter_map(socket).collect()
}

/// The processors in a list such as `0-3,8`.
pub fn cpu_list(text: &str) -> Vec<u16> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text.split(',').filter_map(range).flatten().collect()
}
