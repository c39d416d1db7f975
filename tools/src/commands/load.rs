//! `gpudio load` and `gpudio unload`, and why the kernel said no.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail};
use gpudio::kernel::{Module, sysfs};
use rustix::io::Errno;
use serde::Serialize;

use crate::exit::Status;
use crate::host::driver::{Driver, DriverWarning};
use crate::host::has_nvidia_fs;
use crate::host::machine::{KERNEL_FIX, Machine};
use crate::host::sysroot::SysPath;
use crate::output::units::MIB;
use crate::output::{Format, Page, Report, listed, printable, shown};

/// fastsafetensors uses cuFile only if this device node exists. It never opens the node.
pub const NVIDIA_FS_NAME: &str = "/dev/nvidia-fs0";
const NAME_TARGET: &str = "/dev/null";
const MODULE_INIT_COMPRESSED_FILE: i32 = 4;

/// Load the kernel module, or say why it cannot be loaded
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sudo gpudio load
  sudo gpudio load --module ./gpudio.ko
  sudo gpudio load --nvidia-fs-name --no-module    for fastsafetensors on any kernel")]
pub struct Args {
    /// Load this file instead of the installed module
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
    /// Also create /dev/nvidia-fs0, without which fastsafetensors skips cuFile
    #[arg(long)]
    nvidia_fs_name: bool,
    /// Only create that name; the host routes need no module
    #[arg(long, requires = "nvidia_fs_name", conflicts_with = "module")]
    no_module: bool,
}

#[derive(Serialize)]
struct State {
    loaded: bool,
    nvidia_fs_name: bool,
    #[serde(skip)]
    lines: Vec<String>,
}

impl Report for State {
    fn render(&self, page: &mut Page) {
        self.lines.iter().for_each(|line| page.hanging("", line));
    }
}

fn report(lines: Vec<String>, format: Format) -> Result<Status> {
    format.print(&State {
        loaded: sysfs::is_loaded(),
        nvidia_fs_name: Path::new(NVIDIA_FS_NAME).exists(),
        lines,
    })?;
    Ok(Status::DONE)
}

pub fn load(args: &Args, format: Format) -> Result<Status> {
    let mut lines = Vec::new();
    if !args.no_module {
        if sysfs::is_loaded() {
            lines.push("gpudio.ko is already loaded.".into());
        } else {
            insert(args.module.clone().or_else(built_beside).as_deref())?;
            lines.push("Loaded gpudio.ko. Next, prove a volume: `sudo gpudio enable PATH`".into());
        }
        Module::open()?;
        if let Some(DriverWarning { cause, fix }) =
            Driver::read(&SysPath::live()).and_then(|it| it.warning())
        {
            lines.push(format!("{cause}. Fix: {fix}"));
        }
    }
    if has_nvidia_fs(&SysPath::live()) {
        if args.nvidia_fs_name {
            lines.push(format!(
                "{NVIDIA_FS_NAME} is left to NVIDIA's module, which is loaded."
            ));
        }
    } else if !Path::new(NVIDIA_FS_NAME).exists() {
        lines.push(if args.nvidia_fs_name {
            std::os::unix::fs::symlink(NAME_TARGET, NVIDIA_FS_NAME)
                .with_context(|| format!("cannot create {NVIDIA_FS_NAME}, which takes root"))?;
            format!("Created {NVIDIA_FS_NAME}, until `gpudio unload` or the next boot.")
        } else {
            format!(
                "fastsafetensors skips cuFile unless {NVIDIA_FS_NAME} exists. To create it: \
                 `sudo gpudio load --nvidia-fs-name`"
            )
        });
    }
    report(lines, format)
}

pub fn unload(format: Format) -> Result<Status> {
    let mut lines = Vec::new();
    if sysfs::is_loaded() {
        rustix::system::delete_module(c"gpudio", libc::O_NONBLOCK).map_err(
            |errno| match errno {
                Errno::PERM => anyhow!("unloading the module takes root: use sudo"),
                Errno::AGAIN | Errno::BUSY => anyhow!("the module is in use{}", holders()),
                errno => anyhow!("cannot unload the module: {errno}"),
            },
        )?;
        lines.push("Unloaded gpudio.ko.".into());
    } else {
        lines.push("gpudio.ko is not loaded.".into());
    }
    if fs::read_link(NVIDIA_FS_NAME).is_ok_and(|target| target == Path::new(NAME_TARGET)) {
        fs::remove_file(NVIDIA_FS_NAME)
            .with_context(|| format!("cannot remove {NVIDIA_FS_NAME}"))?;
        lines.push(format!("Removed {NVIDIA_FS_NAME}."));
    }
    report(lines, format)
}

/// The processes that have the module's node open, as the end of a sentence.
fn holders() -> String {
    let is_node = |fd: &SysPath| {
        fs::read_link(fd.path()).is_ok_and(|target| target == Path::new(gpudio::kernel::NODE))
    };
    let describe = |p: SysPath| format!("{} ({})", p.label("comm").unwrap_or_default(), p.name());
    let processes = SysPath::live().list("proc").into_iter();
    let holders = processes.filter(|process| process.list("fd").iter().any(is_node));
    match listed(holders.map(describe)) {
        none if none.is_empty() => ": try again when its I/O has ended".into(),
        some => format!(" by {some}: end them first"),
    }
}

/// The module that `make module` leaves in the checkout, when this program runs from `build/bin`.
fn built_beside() -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    let folder = program.parent().filter(|f| f.ends_with("build/bin"))?;
    Some(folder.with_file_name("module").join("gpudio.ko")).filter(|module| module.exists())
}

fn insert(module: Option<&Path>) -> Result<()> {
    let machine = Machine::read(&SysPath::live());
    let (errno, built_for) = match module {
        Some(path) => {
            let file = File::open(path).with_context(|| format!("cannot open {}", shown(path)))?;
            let packed = ["xz", "zst", "gz"]
                .map(|e| Some(e.as_ref()))
                .contains(&path.extension());
            let flags = if packed {
                MODULE_INIT_COMPRESSED_FILE
            } else {
                0
            };
            match rustix::system::finit_module(&file, c"", flags) {
                Ok(()) | Err(Errno::EXIST) => return Ok(()),
                Err(errno) => (Some(errno), vermagic(&file)),
            }
        }
        None => match modprobe() {
            Ok(()) => return Ok(()),
            Err(errno) => (errno, installed_for(&machine)),
        },
    };
    let failure = Failure {
        errno,
        built_for,
        is_root: rustix::process::geteuid().is_root(),
        obstacle: machine.module_obstacle(),
        release: machine.release.unwrap_or_default(),
        needs_signature: machine.needs_signed_modules,
    };
    bail!("cannot load the module: {}", failure.explain())
}

/// Loads the installed module. The error holds the kernel's errno, or `None` if modprobe never got
/// as far as asking the kernel.
fn modprobe() -> Result<(), Option<Errno>> {
    let run = |program| {
        Command::new(program)
            .arg("gpudio")
            .env("LC_ALL", "C")
            .output()
    };
    let output = (run("modprobe").or_else(|_| run("/sbin/modprobe"))).map_err(|_| None)?;
    if output.status.success() {
        return Ok(());
    }
    let message = String::from_utf8_lossy(&output.stderr);
    let Some((_, cause)) = message.trim().rsplit_once("could not insert 'gpudio': ") else {
        return Err(None);
    };
    // Recover the errno from modprobe's message. That is strerror's text, except for ENOENT.
    let matches = |raw: &i32| {
        io::Error::from_raw_os_error(*raw)
            .to_string()
            .starts_with(cause)
    };
    let raw = (1..=libc::EHWPOISON).find(matches).unwrap_or(libc::ENOENT);
    Err(Some(Errno::from_raw_os_error(raw)))
}

/// The kernel release that a module file was built for.
fn vermagic(file: &File) -> Option<String> {
    let mut bytes = Vec::new();
    file.take(256 * MIB).read_to_end(&mut bytes).ok()?;
    let mut strings = bytes.split(|&byte| byte == 0);
    let magic = strings.find_map(|string| string.strip_prefix(b"vermagic="))?;
    Some(printable(
        std::str::from_utf8(magic).ok()?.split(' ').next()?,
    ))
}

/// The kernel for which the module is installed: the running one, or else any other.
fn installed_for(machine: &Machine) -> Option<String> {
    let has_module = |kernel: &SysPath| {
        let list = kernel.text("modules.dep").unwrap_or_default();
        list.contains("/gpudio.ko")
    };
    let kernels = SysPath::live().list("lib/modules").into_iter();
    let releases = kernels.filter(has_module).map(|kernel| kernel.name());
    releases.max_by_key(|release| Some(release) == machine.release.as_ref())
}

/// What is known after a load has failed.
#[derive(Default)]
struct Failure {
    /// The kernel's error, or `None` if no module was found.
    errno: Option<Errno>,
    built_for: Option<String>,
    release: String,
    is_root: bool,
    obstacle: Option<String>,
    needs_signature: bool,
}

impl Failure {
    fn explain(&self) -> String {
        let release = &self.release;
        if let Some(obstacle) = &self.obstacle {
            return format!(
                "kernel {release} {obstacle}. Without the module, all I/O still works by the host \
                 routes. To have it, {KERNEL_FIX}"
            );
        }
        if let Some(other) = self.built_for.as_ref().filter(|other| *other != release) {
            return format!(
                "it was built for kernel {other}, and this is {release}. Rebuild it: \
                 `make module`, or `sudo dkms autoinstall`"
            );
        }
        let unsigned = "this kernel loads only signed modules (Secure Boot), and does not trust \
            this one. Enrol DKMS's key with `sudo mokutil --import /var/lib/dkms/mok.pub` and \
            reboot, or sign the module with a key that is enrolled";
        match self.errno {
            None => format!(
                "none is installed for kernel {release}. Install the DKMS package, or build it \
                 with `make module` and pass the file with --module"
            ),
            Some(Errno::PERM) if !self.is_root => "that takes root: use sudo".into(),
            Some(Errno::KEYREJECTED | Errno::NOKEY) => unsigned.into(),
            Some(Errno::PERM) if self.needs_signature => unsigned.into(),
            Some(Errno::PERM | Errno::NOSYS) => {
                "loading modules is forbidden here, as in a container \
                or under kernel.modules_disabled. Load it on the host"
                    .into()
            }
            Some(Errno::NOEXEC | Errno::INVAL | Errno::NOENT) => format!(
                "it is not a module for this build of kernel {release}; `dmesg` has the detail. \
                 Rebuild it with `make module`, against this kernel's own headers"
            ),
            Some(errno) => format!("{errno}; `dmesg` may say more"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_failure_names_its_cause() {
        let explain = |errno, change: fn(&mut Failure)| {
            let mut failure = Failure {
                errno,
                release: "7.3.8".into(),
                is_root: true,
                ..Failure::default()
            };
            change(&mut failure);
            failure.explain()
        };
        let denied = Some(Errno::PERM);
        for (message, cause) in [
            (explain(None, |_| ()), "none is installed for kernel 7.3.8"),
            (
                explain(None, |f| f.obstacle = Some("is too old".into())),
                "kernel 7.3.8 is too old",
            ),
            (
                explain(Some(Errno::NOEXEC), |f| f.built_for = Some("7.2.1".into())),
                "built for kernel 7.2.1",
            ),
            (explain(Some(Errno::KEYREJECTED), |_| ()), "Secure Boot"),
            (explain(denied, |f| f.needs_signature = true), "Secure Boot"),
            (explain(denied, |f| f.is_root = false), "use sudo"),
            (explain(denied, |_| ()), "container"),
        ] {
            assert!(message.contains(cause), "{message}");
        }
    }
}
