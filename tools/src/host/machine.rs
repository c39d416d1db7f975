//! The kernel and the processors: facts that hold for the whole host.

use std::collections::BTreeMap;
use std::io::Read;

use gpudio_host::numa;

use super::sysroot::{SysPath, field};

/// What to do about a [`Machine::module_obstacle`].
pub const KERNEL_FIX: &str = if cfg!(target_arch = "x86_64") {
    "boot a distribution's x86-64 kernel, from Linux 5.15 or RHEL 9.2"
} else {
    "use an x86-64 host"
};
/// RHEL 9.2's kernel is 5.14.0-284.
const RHEL_9_2: u32 = 284;

#[derive(Debug, Default)]
pub struct Machine {
    /// The kernel's release, as `uname -r` prints it.
    pub release: Option<String>,
    /// The text of the kernel's `.config`, if the kernel shows it.
    config: Option<String>,
    command_line: String,
    pub cpu: Option<String>,
    /// Whether the CPUs are AMD Zen or later. The kernel trusts all their host bridges with peer
    /// traffic.
    pub is_amd_zen: bool,
    pub is_virtual: bool,
    /// The socket of each NUMA node that has processors.
    pub sockets: BTreeMap<u32, u32>,
    pub has_iommu: bool,
    /// Whether the kernel loads only signed modules, under Secure Boot's lockdown or
    /// `module.sig_enforce`.
    pub needs_signed_modules: bool,
}

impl Machine {
    pub fn read(root: &SysPath) -> Machine {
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

    /// Whether the kernel shows its configuration.
    pub fn has_config(&self) -> bool {
        self.config.is_some()
    }

    /// Why gpudio.ko cannot be built for this kernel, as the rest of a sentence about the kernel.
    /// These are the rules of `kmod/check-kernel`, as far as the release and the options tell.
    pub fn module_obstacle(&self) -> Option<String> {
        if !cfg!(target_arch = "x86_64") || self.option("X86_64") == Some(false) {
            return Some("is not for x86-64".into());
        }
        let release = self.release.as_deref().unwrap_or_default();
        let numbers = release
            .split(['.', '-'])
            .map_while(|part| part.parse::<u32>().ok());
        let (is_too_old, has_old_p2pdma) = match numbers.collect::<Vec<_>>()[..] {
            [5, 14, _, build, ..] if release.contains(".el9") => (false, build < RHEL_9_2),
            [major, minor, ..] => ((major, minor) < (5, 15), major < 6),
            _ => (false, false),
        };
        if is_too_old {
            return Some("is older than Linux 5.15 and RHEL 9".into());
        }
        let has = |name| self.option(name) == Some(true);
        let mut needed = vec!["MODULES", "ZONE_DEVICE", "DMA_SHARED_BUFFER"];
        if has("CFI") || has("CFI_CLANG") {
            // The module's portable build cannot be used with control-flow integrity. That leaves
            // the build on the kernel's own Rust crate.
            needed.push("RUST");
        }
        needed.retain(|name| self.option(name) == Some(false));
        if !needed.is_empty() {
            return Some(format!(
                "was built without CONFIG_{}",
                needed.join(", CONFIG_")
            ));
        }
        (has_old_p2pdma && has("PCI_P2PDMA"))
            .then(|| "has an early CONFIG_PCI_P2PDMA, under which merged I/O loses data".into())
    }

    /// Whether all DMA is bounced through host memory.
    pub fn forces_swiotlb(&self) -> bool {
        (self.command_line.split(' ')).any(|word| {
            word.starts_with("swiotlb=") && word.split(['=', ',']).any(|v| v == "force")
        })
    }
}

fn read_config(root: &SysPath, release: &str) -> Option<String> {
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

fn read_sockets(root: &SysPath) -> BTreeMap<u32, u32> {
    let socket = |node: &SysPath| {
        let number = node.name().strip_prefix("node")?.parse().ok()?;
        let cpu = *numa::cpu_list(node.join("cpulist").path())?.first()?;
        let package = format!("sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id");
        Some((number, root.number(&package)?))
    };
    let nodes = root.list("sys/devices/system/node");
    nodes.iter().filter_map(socket).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kernel_that_the_build_refuses_has_an_obstacle() {
        let obstacle = |release: &str, options: &str| {
            let options = format!("MODULES DMA_SHARED_BUFFER {options}");
            let lines = options.split(' ').map(|name| format!("CONFIG_{name}=y\n"));
            let machine = Machine {
                release: Some(release.into()),
                config: Some(lines.collect()),
                ..Machine::default()
            };
            machine.module_obstacle().unwrap_or_default()
        };
        let (plain, p2pdma) = ("X86_64 ZONE_DEVICE", "X86_64 ZONE_DEVICE PCI_P2PDMA");
        for (release, options) in [
            ("5.15.0-185-generic", plain),
            ("6.12.117+deb13-amd64", plain),
            ("6.8.0-59-generic", p2pdma),
            ("5.14.0-284.11.1.el9_2.x86_64", p2pdma),
        ] {
            assert_eq!(obstacle(release, options), "", "{release}");
        }
        for (release, options, cause) in [
            ("5.14.21-150500.55-default", plain, "older than"),
            ("4.18.0-553.el8_10.x86_64", p2pdma, "older than"),
            (
                "5.14.0-162.6.1.el9_1.x86_64",
                p2pdma,
                "early CONFIG_PCI_P2PDMA",
            ),
            ("5.15.0-1-custom", p2pdma, "early CONFIG_PCI_P2PDMA"),
            ("6.18.44", "X86_64", "without CONFIG_ZONE_DEVICE"),
            ("6.8.0-59-generic-64k", "ZONE_DEVICE", "not for x86-64"),
            ("7.3.8+deb13-arm64", "ZONE_DEVICE RUST", "not for x86-64"),
            (
                "6.12.1",
                "X86_64 ZONE_DEVICE CFI_CLANG",
                "without CONFIG_RUST",
            ),
        ] {
            assert!(obstacle(release, options).contains(cause), "{release}");
        }
    }
}
