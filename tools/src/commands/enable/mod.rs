//! `gpudio enable`: proves a volume with each GPU, and records the verdicts in the module.

pub mod saved;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpudio::Reason;
use gpudio::cuda::Gpu;
use gpudio::kernel::{Module, PairFlags, PciAddress, Refusal, sysfs};
use serde::{Deserialize, Serialize};

use crate::advice::fix_for;
use crate::exit::Status;
use crate::gpu;
use crate::host::mounts::Mount;
use crate::host::sysroot::Node;
use crate::host::{WRITE_COMBINING_FIX, WRITE_COMBINING_RISK, maps_bar_write_combined};
use crate::output::{
    Format, Page, Report, Shown, bad, caution, good, listed, progress, shown, warn,
};
use crate::proof::{Setback, Subject};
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
  sudo gpudio enable --save --mirror-writes /data    and again at each boot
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
    /// Add the volume to /etc/gpudio/volumes.json, for gpudio-enable.service
    #[arg(long)]
    save: bool,
    /// Prove every volume in that file
    #[arg(long, conflicts_with_all = ["path", "gpus", "save", "OptIns"])]
    saved: bool,
}

#[derive(clap::Args, Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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

#[derive(Default, Serialize)]
struct Enabled {
    volumes: Vec<VolumeResult>,
    /// The GPU's driver maps the BAR write-combined, which the module's pages may disturb.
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
            mount: Mount::holding(path).map(|mount| mount.point),
            gpus: args
                .gpus
                .iter()
                .map(|g| Ok(address(&gpu::find(g)?)))
                .collect::<Result<_>>()?,
            opt_ins: args.opt_ins,
            ..Volume::default()
        };
        status = enable(&module, &volume, &mut report)?;
        report.saved = args.save && status == Status::DONE;
        if report.saved {
            saved::update(saved::FILE.as_ref(), |volumes| {
                volumes.retain(|other| other.path != volume.path);
                volumes.push(volume);
            })?;
        }
    } else {
        // One volume that is missing must not cost the others their direct route.
        for volume in saved::load(saved::FILE.as_ref())? {
            let own = enable(&module, &volume, &mut report).unwrap_or_else(|error| {
                warn(format!("{}: {error:#}", shown(&volume.path)));
                Status::FAILED
            });
            status = status.max(own);
        }
    }
    let mut pairs = report.volumes.iter().flat_map(|volume| &volume.gpus);
    report.write_combining_risk =
        pairs.any(PairResult::is_enabled) && maps_bar_write_combined(&Node::live());
    format.print(&report)?;
    Ok(status)
}

fn enable(module: &Module, volume: &Volume, report: &mut Enabled) -> Result<Status> {
    if let (Some(wanted), Some(mount)) = (&volume.mount, Mount::holding(&volume.path)) {
        ensure!(
            *wanted == mount.point,
            "nothing is mounted at {}",
            shown(wanted)
        );
    }
    let (subject, gpus) = (Subject::at(&volume.path)?, gpu::chosen(&volume.gpus)?);
    let bar = progress::steps(gpus.len() as u64, "proving");
    let pairs = bar
        .wrap_iter(gpus.iter())
        .map(|gpu| prove(module, &subject, gpu, volume));
    let pairs: Vec<PairResult> = pairs.collect::<Result<_>>()?;
    // On a large host some GPUs are out of any one drive's reach, and that is no failure.
    let excused =
        |pair: &PairResult| volume.gpus.is_empty() && pair.verdict == PairVerdict::Refused;
    let holds = pairs.iter().any(PairResult::is_enabled)
        && pairs.iter().all(|pair| pair.is_enabled() || excused(pair));
    report.volumes.push(VolumeResult {
        path: shown(&volume.path),
        volume: subject.volume.as_ref().map(|block| block.name.clone()),
        kind: subject
            .volume
            .map(|block| block.describe())
            .unwrap_or_default(),
        gpus: pairs,
    });
    Ok(Status::holds(holds))
}

/// Proves one pair and records the verdict.
fn prove(module: &Module, subject: &Subject, gpu: &Gpu, volume: &Volume) -> Result<PairResult> {
    let allowed = PairFlags {
        mirror_writes: volume.opt_ins.mirror_writes,
        lvm: volume.opt_ins.lvm,
        nvmeof: volume.opt_ins.nvmeof,
        ..PairFlags::default()
    };
    let pair = gpu
        .pci_address()
        .zip(subject.volume.as_ref().map(|block| block.number));
    let record = |flags, layout| {
        let (address, number) = pair.context("the pair has no address")?;
        sysfs::enable(address, number, flags, layout).map_err(|error| match error.kind() {
            ErrorKind::StaleNetworkFileHandle => {
                anyhow::anyhow!("the volume changed during the proof; try again")
            }
            _ => anyhow::Error::new(error).context("cannot record the verdict in the module"),
        })
    };
    let (verdict, legs, reason, detail) = match subject.prove(module, gpu, allowed) {
        Ok(proof) => {
            record(proof.flags, Some(proof.layout))?;
            let verdict = match proof.no_writes {
                None => PairVerdict::ReadWrite,
                Some(_) => PairVerdict::ReadOnly,
            };
            (verdict, proof.legs, None, proof.no_writes)
        }
        Err(Setback::Lost(detail)) => {
            record(
                PairFlags {
                    failed: true,
                    ..allowed
                },
                None,
            )?;
            (
                PairVerdict::Failed,
                vec![],
                Some(Refusal::ProofFailed.into()),
                Some(detail),
            )
        }
        Err(Setback::Refused(reason)) => (
            PairVerdict::Refused,
            vec![],
            Some(reason),
            Some(reason.to_string()),
        ),
        Err(Setback::Unprovable(detail)) => (PairVerdict::Refused, vec![], None, Some(detail)),
        Err(Setback::Error(error)) => return Err(error),
    };
    Ok(PairResult {
        gpu: gpu.ordinal(),
        pci_address: gpu.pci_address(),
        title: gpu::title(gpu),
        verdict,
        legs,
        reason,
        detail,
        fix: reason.map(|reason| fix_for(reason, Path::new(&volume.path))),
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
        if self.write_combining_risk {
            page.gap();
            page.hanging(&caution("risk: "), WRITE_COMBINING_RISK);
            page.hanging("fix:  ", WRITE_COMBINING_FIX);
        }
        if self.saved {
            page.gap();
            let unit = "`sudo systemctl enable gpudio-enable.service`";
            page.hanging(
                "",
                &format!("Saved in {}. To prove it at each boot: {unit}", saved::FILE),
            );
        }
    }
}
