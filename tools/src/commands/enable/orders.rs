//! What root has disabled since the boot, which `gpudio watch` must leave alone.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpudio::kernel::{DeviceNumber, PciAddress};
use gpudio_host::replace::Target;
use serde::{Deserialize, Serialize};

use super::saved;
use crate::host::mounts;
use crate::host::sysroot::Node;
use crate::lock;

/// The volumes that an order is about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    All,
    /// A saved volume, by its path: its device's number changes when the drive comes back.
    Saved(PathBuf),
    /// A device on which no saved volume was mounted at the time.
    Device(DeviceNumber),
}

#[derive(Debug, Serialize, Deserialize)]
struct Order {
    scope: Scope,
    /// `None` for every GPU.
    gpu: Option<PciAddress>,
    disabled: bool,
}

/// Root's uses of `enable` and `disable`, oldest first. The last one that covers a pair holds.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Orders(Vec<Order>);

fn file() -> PathBuf {
    Path::new(lock::FOLDER).join("orders.json")
}

/// Held from reading the orders to acting on them, and while they change.
pub fn lock() -> Option<File> {
    lock::take("orders")
}

impl Orders {
    pub fn load() -> Result<Orders> {
        let read = || match fs::read(file()) {
            Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(Orders::default()),
            text => Ok(serde_json::from_slice(&text?)?),
        };
        read().with_context(|| format!("cannot read {}", file().display()))
    }

    /// Whether root has disabled a saved volume for this GPU or, with `None`, for every GPU at once.
    pub fn forbid(
        &self,
        path: &Path,
        device: Option<DeviceNumber>,
        gpu: Option<PciAddress>,
    ) -> bool {
        let covers = |order: &&Order| {
            let has_volume = match &order.scope {
                Scope::All => true,
                Scope::Saved(own) => own == path,
                Scope::Device(own) => Some(*own) == device,
            };
            has_volume && (order.gpu.is_none() || order.gpu == gpu)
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
            self.0.push(Order {
                scope: scope.clone(),
                gpu,
                disabled,
            });
        }
    }
}

/// The saved volumes that have this path, or lie on this device.
pub fn saved_at(path: &Path, device: Option<DeviceNumber>) -> Vec<Scope> {
    // A broken list must not keep root from disabling a volume; the order then goes by the device.
    let volumes = saved::load(saved::FILE.as_ref()).unwrap_or_default();
    let mounts = mounts::all(&Node::live());
    (volumes.into_iter())
        .filter(|own| own.path == path || device.is_some() && own.device(&mounts) == device)
        .map(|own| Scope::Saved(own.path))
        .collect()
}

/// Notes an order for these GPUs, or with none for all. It waits for a verdict that the watcher is
/// recording, so what root disables afterwards stays disabled.
pub fn give(scopes: &[Scope], gpus: &[PciAddress], disabled: bool) -> Result<()> {
    let Some(_lock) = scopes.first().and_then(|_| lock()) else {
        return Ok(());
    };
    let mut orders = Orders::load()?;
    for scope in scopes {
        orders.add(scope, gpus, disabled);
    }
    let text = serde_json::to_vec(&orders)?;
    (Target::new(&file()).and_then(|target| target.write(&text, 0o644)))
        .with_context(|| format!("cannot save {}", file().display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_order_that_covers_a_pair_holds() {
        let [one, two] = ["0000:01:00.0", "0000:02:00.0"].map(|text| text.parse().unwrap());
        let (a, device) = (Scope::Saved("/a".into()), DeviceNumber::from_raw(0x900));
        let forbidden = |orders: &Orders, path: &str| {
            [one, two].map(|gpu| orders.forbid(path.as_ref(), Some(device), Some(gpu)))
        };
        let mut orders = Orders::default();
        orders.add(&a, &[two], true);
        assert_eq!(forbidden(&orders, "/a"), [false, true]);
        assert_eq!(forbidden(&orders, "/b"), [false, false]);
        orders.add(&Scope::All, &[], true);
        orders.add(&a, &[two], false);
        assert_eq!(forbidden(&orders, "/a"), [true, false]);
        assert_eq!(forbidden(&orders, "/b"), [true, true]);
        orders.add(&Scope::All, &[], false);
        orders.add(&Scope::Device(device), &[one], true);
        assert_eq!(forbidden(&orders, "/b"), [true, false]);
        assert_eq!(orders.0.len(), 3, "a repeated order replaces the old one");
    }
}
