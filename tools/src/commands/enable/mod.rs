//! `gpudio enable`: proves a volume with each GPU, and records the verdicts in the module.

pub mod overrides;
pub mod saved;

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpudio::Reason;
use gpudio::cuda::Gpu;
use gpudio::kernel::{DeviceNumber, Module, PairFlags, PciAddress, Refusal, sysfs};
use serde::{Deserialize, Serialize};

use crate::advice::fix_for;
use crate::exit::Status;
use crate::host::block::{Block, volume_number};
use crate::host::mounts;
use crate::host::sysroot::SysPath;
use crate::output::{
    Format, Page, Report, Shown, bad, caution, good, listed, progress, shown, warn,
};
use crate::proof::{CHANGED, ProofError, ProofTarget};
use crate::repair::{Damage, idle_member_fix};
use crate::{gpu, lock};
use overrides::{Overrides, Scope};
use saved::Volume;

/// Prove that data really moves between a volume and the GPUs, then allow it
///
/// Peer-to-peer DMA can fail in silence, so the module serves only what root has enabled. This
/// moves data both ways through a scratch file, over every drive of an array, and compares. It
/// writes nowhere else: a raw device is proved for reading only.
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sudo gpudio enable /mnt/nvme
  sudo gpudio enable --save --mirror-writes /data    and again at each boot, and after a change
  sudo gpudio enable --gpu 0 /dev/nvme1n1")]
pub struct Args {
    /// A folder or file on the volume, or a block device
    #[arg(required_unless_present = "saved")]
    path: Option<PathBuf>,
    /// Only this GPU, by number or PCI address; may be repeated
    #[arg(long = "gpu", value_name = "GPU")]
    gpus: Vec<String>,
    #[command(flatten)]
    opt_ins: OptIns,
    /// Add the volume to /etc/gpudio/volumes.json, to be proved again at boot and after a change
    #[arg(long)]
    save: bool,
    /// Prove every volume in that file
    #[arg(long, conflicts_with_all = ["path", "gpus", "save", "OptIns"])]
    saved: bool,
}

#[derive(clap::Args, Clone, Copy, Debug, Default, Hash, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OptIns {
    /// Also prove and allow writes to md raid1 and raid10
    #[arg(long)]
    mirror_writes: bool,
    /// Allow LVM, if its table is all linear and striped
    #[arg(long)]
    lvm: bool,
    /// Allow NVMe over Fabrics, if its adapter takes peer memory
    #[arg(long)]
    nvmeof: bool,
}

impl OptIns {
    pub fn flags(self) -> PairFlags {
        let mut flags = PairFlags::default();
        flags.mirror_writes = self.mirror_writes;
        flags.lvm = self.lvm;
        flags.nvmeof = self.nvmeof;
        flags
    }
}

/// Who wants a volume proved. `gpudio enable` may undo a `gpudio disable`, but the watcher may not.
#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    Root,
    Watcher,
}

#[derive(Default, Serialize)]
pub struct Enabled {
    volumes: Vec<VolumeResult>,
    /// This is always false, since the module leaves cache types alone. It remains because scripts
    /// may read every key of the JSON.
    write_combining_risk: bool,
    saved: bool,
}

#[derive(Serialize)]
struct VolumeResult {
    path: Shown,
    volume: Option<String>,
    #[serde(skip)]
    kind: String,
    gpus: Vec<PairResult>,
}

#[derive(Serialize)]
struct PairResult {
    gpu: usize,
    pci_address: Option<PciAddress>,
    #[serde(skip)]
    title: String,
    verdict: PairVerdict,
    legs: Vec<String>,
    reason: Option<Reason>,
    detail: Option<String>,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum PairVerdict {
    ReadWrite,
    ReadOnly,
    Refused,
    Failed,
}

impl PairResult {
    fn new(gpu: &Gpu, verdict: PairVerdict) -> PairResult {
        PairResult {
            gpu: gpu.ordinal(),
            pci_address: gpu.pci_address(),
            title: gpu::title(gpu),
            verdict,
            legs: Vec::new(),
            reason: None,
            detail: None,
            fix: None,
        }
    }

    fn is_enabled(&self) -> bool {
        matches!(self.verdict, PairVerdict::ReadWrite | PairVerdict::ReadOnly)
    }
}

pub fn run(args: &Args, format: Format) -> Result<Status> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "enabling a volume takes root: use sudo"
    );
    let module = Module::open()?;
    let mut report = Enabled::default();
    let mut status = Status::DONE;
    if let Some(path) = &args.path {
        let address = |gpu: &Gpu| gpu.pci_address().unwrap_or_default().to_string();
        let volume = Volume {
            path: std::path::absolute(path)?,
            mount: mounts::holding(path).map(|mount| mount.point),
            gpus: args
                .gpus
                .iter()
                .map(|g| Ok(address(&gpu::find(g)?)))
                .collect::<Result<_>>()?,
            opt_ins: args.opt_ins,
            ..Volume::default()
        };
        status = enable_for_root(&module, &volume, &mut report)?;
        let (path, gpus) = (volume.path.clone(), volume.addresses());
        report.saved = args.save && status == Status::DONE;
        if report.saved {
            saved::update(saved::FILE.as_ref(), |volumes| {
                volumes.retain(|other| other.path != volume.path);
                volumes.push(volume);
            })?;
        }
        overrides::record(&overrides::saved_at(&path, device_of(&path)), &gpus, false)?;
    } else {
        overrides::record(&[Scope::All], &[], false)?;
        // One volume that is missing must not cost the others their direct route.
        for volume in saved::load(saved::FILE.as_ref())? {
            let own = enable_for_root(&module, &volume, &mut report).unwrap_or_else(|error| {
                warn(format!("{}: {error:#}", shown(&volume.path)));
                Status::FAILED
            });
            status = status.max(own);
        }
    }
    format.print(&report)?;
    Ok(status)
}

fn device_of(path: &Path) -> Option<DeviceNumber> {
    Some(volume_number(&path.metadata().ok()?))
}

/// Takes the volume's lock, so that only one proof runs on it at a time. Two would compete for its
/// free space, and the watcher's verdict could replace root's.
pub fn lock_volume(path: &Path) -> Option<File> {
    lock::take(&format!("proof-{}", device_of(path)?))
}

fn enable_for_root(module: &Module, volume: &Volume, report: &mut Enabled) -> Result<Status> {
    let _lock = lock_volume(&volume.path);
    let gpus = gpu::chosen(&volume.gpus)?;
    enable(module, volume, &gpus, Caller::Root, report)
}

/// Proves a volume with each of `gpus`. The caller must hold [`lock_volume`].
pub fn enable(
    module: &Module,
    volume: &Volume,
    gpus: &[Gpu],
    caller: Caller,
    report: &mut Enabled,
) -> Result<Status> {
    if let (Some(wanted), Some(mount)) = (&volume.mount, mounts::holding(&volume.path)) {
        ensure!(
            *wanted == mount.point,
            "nothing is mounted at {}",
            shown(wanted)
        );
    }
    let (block, pairs): (_, Vec<PairResult>) = if let Some(damage) = Damage::at(&volume.path) {
        let refuse = |gpu| PairResult {
            reason: Some(Refusal::MissingDevice.into()),
            detail: Some(damage.cause.clone()),
            fix: Some(damage.fix.clone()),
            ..PairResult::new(gpu, PairVerdict::Refused)
        };
        let block = device_of(&volume.path).and_then(|n| Block::numbered(&SysPath::live(), n));
        (block, gpus.iter().map(refuse).collect())
    } else {
        let target = ProofTarget::at(&volume.path)?;
        let bar = progress::steps(gpus.len() as u64, "proving");
        let pairs = bar
            .wrap_iter(gpus.iter())
            .map(|gpu| prove(module, &target, gpu, volume, caller));
        let pairs = pairs.collect::<Result<_>>()?;
        (target.volume, pairs)
    };
    // On a large host some GPUs are out of any one drive's reach, and that is no failure.
    let excused =
        |pair: &PairResult| volume.gpus.is_empty() && pair.verdict == PairVerdict::Refused;
    let holds = pairs.iter().any(PairResult::is_enabled)
        && pairs.iter().all(|pair| pair.is_enabled() || excused(pair));
    report.volumes.push(VolumeResult {
        path: shown(&volume.path),
        kind: block.as_ref().map(Block::describe).unwrap_or_default(),
        volume: block.map(|block| block.name),
        gpus: pairs,
    });
    Ok(Status::holds(holds))
}

/// Proves one pair and records the verdict.
fn prove(
    module: &Module,
    target: &ProofTarget,
    gpu: &Gpu,
    volume: &Volume,
    caller: Caller,
) -> Result<PairResult> {
    let (allowed, block) = (volume.opt_ins.flags(), target.volume.as_ref());
    let pair = gpu.pci_address().zip(block.map(|block| block.number));
    let record = |flags, layout| {
        let (address, number) = pair.context("the pair has no address")?;
        let _lock = overrides::lock();
        ensure!(
            caller == Caller::Root
                || !Overrides::load()?.is_disabled(&volume.path, Some(number), Some(address)),
            "root disabled the volume during the proof"
        );
        sysfs::enable(address, number, flags, layout).map_err(|error| match error.kind() {
            ErrorKind::StaleNetworkFileHandle => anyhow::anyhow!(CHANGED),
            _ => anyhow::Error::new(error).context("cannot record the verdict in the module"),
        })
    };
    let not_enabled = |verdict, reason: Option<Reason>, detail| PairResult {
        reason,
        detail: Some(detail),
        fix: reason.map(|reason| fix_for(reason, &volume.path)),
        ..PairResult::new(gpu, verdict)
    };
    Ok(match target.prove(module, gpu, allowed) {
        Ok(proof) => {
            record(proof.flags, Some(proof.layout))?;
            let verdict = match proof.no_writes {
                None => PairVerdict::ReadWrite,
                Some(_) => PairVerdict::ReadOnly,
            };
            let without_writes = block.filter(|_| proof.flags.read_only && target.is_writable());
            PairResult {
                legs: proof.legs,
                detail: proof.no_writes,
                fix: without_writes.and_then(|block| idle_member_fix(block, &volume.path)),
                ..PairResult::new(gpu, verdict)
            }
        }
        Err(ProofError::DataLost(detail)) => {
            let mut flags = allowed;
            flags.failed = true;
            record(flags, None)?;
            not_enabled(
                PairVerdict::Failed,
                Some(Refusal::ProofFailed.into()),
                detail,
            )
        }
        Err(ProofError::Refused(reason)) => {
            not_enabled(PairVerdict::Refused, Some(reason), reason.to_string())
        }
        Err(ProofError::Unprovable(detail)) => not_enabled(PairVerdict::Refused, None, detail),
        Err(ProofError::Error(error)) => return Err(error),
    })
}

impl Report for Enabled {
    fn render(&self, page: &mut Page) {
        if self.volumes.is_empty() {
            page.line("No volume was proved. `sudo gpudio enable --save PATH` saves one.");
        }
        for volume in &self.volumes {
            page.heading(match &volume.volume {
                Some(name) => format!("{} on {name} ({})", volume.path, volume.kind),
                None => volume.path.to_string(),
            });
            for pair in &volume.gpus {
                let over = listed(&pair.legs);
                let verdict = match pair.verdict {
                    PairVerdict::ReadWrite => format!(
                        "{} for reads and writes, proved over {over}",
                        good("enabled")
                    ),
                    PairVerdict::ReadOnly => {
                        format!("{} for reads only, proved over {over}", good("enabled"))
                    }
                    PairVerdict::Refused => caution("not enabled"),
                    PairVerdict::Failed => bad("not enabled: the proof failed"),
                };
                page.line(format_args!("  {}", pair.title));
                page.hanging("    ", &verdict);
                pair.detail
                    .iter()
                    .for_each(|why| page.hanging("    why: ", why));
                pair.fix
                    .iter()
                    .for_each(|fix| page.hanging("    fix: ", fix));
            }
            if !volume.gpus.iter().all(PairResult::is_enabled) {
                page.line("  Pairs that are not enabled still work, through host memory.");
            }
        }
        if self.saved {
            page.gap();
            let unit = "`sudo systemctl enable --now gpudio-enable.service`";
            page.hanging(
                "",
                &format!(
                    "Saved in {}. To prove it at each boot and after a change: {unit}",
                    saved::FILE
                ),
            );
        }
    }
}
