//! What root has disabled or enabled by hand since the boot. `gpudio watch` must not undo a `gpudio
//! disable`.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpudio::kernel::{DeviceNumber, PciAddress};
use gpudio_host::replace::Target;
use serde::{Deserialize, Serialize};

use super::saved;
use crate::host::mounts;
use crate::host::sysroot::SysPath;
use crate::lock;

/// The volumes that an override applies to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    All,
    /// A saved volume. It is named by its path, because its device's number changes when the drive
    /// comes back.
    Saved(PathBuf),
    /// A device on which no saved volume was mounted at the time.
    Device(DeviceNumber),
}

/// One use of `gpudio disable` or `gpudio enable`.
#[derive(Debug, Serialize, Deserialize)]
struct Override {
    scope: Scope,
    /// The GPU, or `None` for every GPU.
    gpu: Option<PciAddress>,
    disabled: bool,
}

/// Root's uses of `enable` and `disable`, oldest first. The last one that covers a pair holds.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Overrides(Vec<Override>);

fn file() -> PathBuf {
    Path::new(lock::FOLDER).join("orders.json")
}

/// Takes the lock of the overrides. It must be held while they change, and from reading them until
/// acting on them.
pub fn lock() -> Option<File> {
    lock::take("orders")
}

impl Overrides {
    pub fn load() -> Result<Overrides> {
        let read = || match fs::read(file()) {
            Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(Overrides::default()),
            text => Ok(serde_json::from_slice(&text?)?),
        };
        read().with_context(|| format!("cannot read {}", file().display()))
    }

    /// Whether root has disabled a saved volume for this GPU or, with `None`, for every GPU at once.
    pub fn is_disabled(
        &self,
        path: &Path,
        device: Option<DeviceNumber>,
        gpu: Option<PciAddress>,
    ) -> bool {
        let covers = |entry: &&Override| {
            let has_volume = match &entry.scope {
                Scope::All => true,
                Scope::Saved(own) => own == path,
                Scope::Device(own) => Some(*own) == device,
            };
            has_volume && (entry.gpu.is_none() || entry.gpu == gpu)
        };
        self.0
            .iter()
            .rfind(covers)
            .is_some_and(|last| last.disabled)
    }

    fn add(&mut self, scope: &Scope, gpus: &[PciAddress], disabled: bool) {
        let every = gpus.is_empty().then_some(None);
        for gpu in gpus.iter().copied().map(Some).chain(every) {
            self.0.retain(|old| (&old.scope, old.gpu) != (scope, gpu));
            self.0.push(Override {
                scope: scope.clone(),
                gpu,
                disabled,
            });
        }
    }
}

/// The saved volumes that have this path, or lie on this device.
pub fn saved_at(path: &Path, device: Option<DeviceNumber>) -> Vec<Scope> {
    // A broken volumes.json must not keep root from disabling a volume. The caller then names the
    // volume by its device.
    let volumes = saved::load(saved::FILE.as_ref()).unwrap_or_default();
    let mounts = mounts::all(&SysPath::live());
    (volumes.into_iter())
        .filter(|own| own.path == path || device.is_some() && own.device(&mounts) == device)
        .map(|own| Scope::Saved(own.path))
        .collect()
}

/// Records an override for `gpus`, or for every GPU if that is empty.
///
/// This waits for a verdict that the watcher is recording, so whatever root disables afterwards
/// stays disabled.
pub fn record(scopes: &[Scope], gpus: &[PciAddress], disabled: bool) -> Result<()> {
    let Some(_lock) = scopes.first().and_then(|_| lock()) else {
        return Ok(());
    };
    let mut overrides = Overrides::load()?;
    for scope in scopes {
        overrides.add(scope, gpus, disabled);
    }
    let text = serde_json::to_vec(&overrides)?;
    (Target::new(&file()).and_then(|target| target.write(&text, 0o644)))
        .with_context(|| format!("cannot save {}", file().display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_override_that_covers_a_pair_holds() {
        let [one, two] = ["0000:01:00.0", "0000:02:00.0"].map(|text| text.parse().unwrap());
        let (a, device) = (Scope::Saved("/a".into()), DeviceNumber::from_raw(0x900));
        let forbidden = |overrides: &Overrides, path: &str| {
            [one, two].map(|gpu| overrides.is_disabled(path.as_ref(), Some(device), Some(gpu)))
        };
        let mut overrides = Overrides::default();
        overrides.add(&a, &[two], true);
        assert_eq!(forbidden(&overrides, "/a"), [false, true]);
        assert_eq!(forbidden(&overrides, "/b"), [false, false]);
        overrides.add(&Scope::All, &[], true);
        overrides.add(&a, &[two], false);
        assert_eq!(forbidden(&overrides, "/a"), [true, false]);
        assert_eq!(forbidden(&overrides, "/b"), [true, true]);
        overrides.add(&Scope::All, &[], false);
        overrides.add(&Scope::Device(device), &[one], true);
        assert_eq!(forbidden(&overrides, "/b"), [true, false]);
        assert_eq!(
            overrides.0.len(),
            3,
            "a repeated override replaces the old one"
        );
    }
}
