//! Findings about the kernel, the module, the settings and cuFile's clients.

use std::path::Path;

use gpudio::internal::variable;
use gpudio::kernel::{Module, OpenError, Refusal};
use gpudio::settings::{Loaded, Settings, SettingsError};
use gpudio::{Reason, Route};

use super::finding::{Finding, Level};
use crate::commands::load::NVIDIA_FS_NAME;
use crate::commands::run::library;
use crate::host::machine::KERNEL_FIX;
use crate::host::{Host, has_nvidia_fs};
use crate::output::{printable, shown};

/// Whether files that the module cannot serve may take the `nvidia` route.
pub fn hands_over(host: &Host, settings: &Settings) -> bool {
    let is_allowed = settings.allow_nvidia && !settings.force_compat_mode;
    has_nvidia_fs(&host.root)
        && is_allowed
        && settings.route.is_none_or(|route| route == Route::Nvidia)
}

pub fn kernel(host: &Host, settings: &Settings) -> Vec<Finding> {
    let machine = &host.machine;
    let linux = format!(
        "Linux {}",
        machine
            .release
            .as_deref()
            .unwrap_or("of an unknown release")
    );
    let is_loaded = host.root.has("sys/kernel/gpudio");
    let options =
        |level: Level, text: &str| level.says("kernel_options", format!("{linux} {text}"));
    let mut found = vec![match machine.module_obstacle().filter(|_| !is_loaded) {
        Some(obstacle) => options(
            Level::NoDirect,
            &format!("{obstacle}, so it cannot run gpudio.ko"),
        )
        .fix(KERNEL_FIX),
        None if !is_loaded && !machine.has_config() => options(
            Level::Unknown,
            "shows no configuration in /proc/config.gz or /boot",
        )
        .fix("run this outside the container; gpudio.ko needs CONFIG_ZONE_DEVICE"),
        None => options(Level::Ok, "can run gpudio.ko"),
    }];
    let can_load = found[0].level != Level::NoDirect;
    let opened = if host.root.is_live_root() {
        Module::open().map(drop)
    } else if is_loaded {
        Ok(())
    } else {
        Err(OpenError::NotLoaded)
    };
    match opened.as_ref().map_err(Reason::from) {
        Ok(()) => found.push(Level::Ok.says("module", "gpudio.ko is loaded")),
        Err(Reason::ModuleNotLoaded) if !can_load => {}
        Err(reason) => found.push(Level::Todo.says("module", reason).fix(reason.fix())),
    }
    if can_load && !is_loaded && machine.needs_signed_modules {
        found.push(
            Level::Note
                .says(
                    "secure_boot",
                    "this kernel loads only signed modules (Secure Boot)",
                )
                .fix("enrol DKMS's key: `sudo mokutil --import /var/lib/dkms/mok.pub`"),
        );
    }
    if machine.forces_swiotlb() {
        let refusal = Refusal::BounceForced;
        found.push(Level::NoDirect.says("swiotlb", refusal).fix(refusal.fix()));
    }
    if !allows_io_uring(host) {
        found.push(
            Level::Slower
                .says(
                    "io_uring",
                    "io_uring is not available, so uncached reads use threads and more CPU",
                )
                .fix("allow it in the container's seccomp profile and in kernel.io_uring_disabled"),
        );
    }
    if has_nvidia_fs(&host.root) {
        let effect = if hands_over(host, settings) {
            "files that gpudio.ko cannot serve are offered to it, by the nvidia route"
        } else {
            "the settings rule out the nvidia route, so its direct path is not used"
        };
        let text = format!("NVIDIA's nvidia-fs is loaded: {effect}");
        found.push(Level::Note.says("nvidia_fs", text));
    }
    found
}

fn allows_io_uring(host: &Host) -> bool {
    if !host.root.is_live_root() {
        return host.root.number("proc/sys/kernel/io_uring_disabled") != Some(2);
    }
    io_uring::IoUring::new(1).is_ok()
}

pub fn load_settings(host: &Host) -> Result<Loaded, SettingsError> {
    if host.root.is_live_root() {
        Settings::load()
    } else {
        Loaded::from_sources(Some(host.root.join("etc/cufile.json").path()), |_| None)
    }
}

pub fn settings(host: &Host, loaded: &Result<Loaded, SettingsError>) -> Vec<Finding> {
    let loaded = match loaded {
        Ok(loaded) => loaded,
        Err(error) => {
            let finding = Level::Broken.says("settings", printable(&error.to_string()));
            return vec![finding.fix("correct that value, or remove it")];
        }
    };
    let source = match &loaded.file {
        Some(file) => format!("{} is valid", shown(file)),
        None => "there is no cufile.json, and gpudio needs none".into(),
    };
    let mut found = vec![Level::Ok.says(
        "settings",
        format!("{source}; `gpudio config` lists the values"),
    )];
    let named = variable("CUFILE_ENV_PATH_JSON").filter(|_| host.root.is_live_root());
    if let Some(path) = named.filter(|path| !Path::new(path).exists()) {
        let text = format!(
            "CUFILE_ENV_PATH_JSON names {}, which does not exist",
            shown(path)
        );
        found[0] = Level::Note
            .says("settings", text)
            .fix("correct the path, or unset it");
    }
    let warnings = loaded.warnings.iter().map(|w| printable(&w.to_string()));
    found.extend(warnings.map(|warning| Level::Note.says("settings_warning", warning)));
    let settings = &loaded.settings;
    if settings.force_compat_mode {
        let reason = Reason::CompatModeForced;
        found.push(
            Level::NoDirect
                .says("force_compat_mode", reason)
                .fix(reason.fix()),
        );
    }
    if let Some(route) = settings.route {
        let level = if route.is_peer_to_peer() {
            Level::Note
        } else {
            Level::NoDirect
        };
        let finding = level.says("forced_route", format!("the route `{route}` is forced"));
        found.push(finding.fix(Reason::Forced.fix()));
    }
    if !settings.allow_compat_mode && !settings.force_compat_mode {
        found.push(
            Level::Note
                .says(
                    "allow_compat_mode",
                    "compatibility mode is off: GPU I/O that cannot go peer to peer fails",
                )
                .fix("set `properties.allow_compat_mode` to true, unless that is what you want"),
        );
    }
    found
}

/// The clients that would skip cuFile on this host without saying so.
pub fn clients(host: &Host, has_settings_file: bool) -> Vec<Finding> {
    let mut found = Vec::new();
    if host.root.is_live_root() {
        found.push(match library::find() {
            Ok(path) => Level::Ok.says(
                "library",
                format!("`gpudio run` gives programs {}", shown(path)),
            ),
            Err(_) => Level::Note
                .says(
                    "library",
                    "`gpudio run` does not find gpudio's libcufile.so.0",
                )
                .fix("build it with `make`, or install it in lib/gpudio beside this program's bin"),
        });
        found.push(Level::Note.says(
            "pytorch",
            "PyTorch's own loads and saves skip cuFile; `gpudio run --accelerate` serves them",
        ));
    }
    found.push(if host.root.has(NVIDIA_FS_NAME) {
        Level::Ok.says(
            "fastsafetensors",
            format!("fastsafetensors finds {NVIDIA_FS_NAME}"),
        )
    } else {
        Level::Slower
            .says(
                "fastsafetensors",
                format!("fastsafetensors skips cuFile, because there is no {NVIDIA_FS_NAME}"),
            )
            .fix("`sudo gpudio load --nvidia-fs-name --no-module`")
    });
    found.push(kvikio(host, has_settings_file));
    found
}

fn kvikio(host: &Host, has_settings_file: bool) -> Finding {
    let variable = |name| {
        std::env::var(name)
            .ok()
            .filter(|_| host.root.is_live_root())
    };
    let mode = variable("KVIKIO_COMPAT_MODE").map_or("auto".into(), |mode| mode.to_lowercase());
    let insists = matches!(mode.as_str(), "off" | "false" | "no" | "0");
    let fault = if !insists && mode != "auto" {
        "skips cuFile, because of KVIKIO_COMPAT_MODE"
    } else if !insists && !host.root.has("run/udev") {
        "skips cuFile, because there is no /run/udev"
    } else if !has_settings_file && insists {
        "fails on stream calls, because there is no cufile.json"
    } else if !has_settings_file {
        "skips cuFile for small requests and, because there is no cufile.json, for stream calls"
    } else if variable("KVIKIO_GDS_THRESHOLD").as_deref() != Some("0") {
        "skips cuFile for small requests"
    } else {
        return Level::Ok.says("kvikio", "KvikIO uses cuFile for GPU buffers");
    };
    let mut fix = "`export KVIKIO_COMPAT_MODE=OFF KVIKIO_GDS_THRESHOLD=0`".to_owned();
    if !has_settings_file {
        fix += ", and create /etc/cufile.json, if only with `{}` in it";
    }
    Level::Slower
        .says("kvikio", format!("KvikIO {fault}"))
        .fix(fix)
}
