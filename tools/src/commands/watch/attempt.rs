//! One attempt to prove a saved pair: the child process, and what it does.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use gpudio::kernel::{Module, PciAddress};

use super::survey::Survey;
use crate::advice::fix_on;
use crate::commands::enable::saved::Volume;
use crate::commands::enable::{self, Caller, Enabled};
use crate::exit::Status;
use crate::gpu;
use crate::host::block::Block;
use crate::host::sysroot::Node;
use crate::output::{Format, shown, warn};
use crate::proof;
use crate::repair::Damage;

/// A driver that hangs must not keep the volume's other pairs waiting for ever.
const TIME_LIMIT: Duration = Duration::from_secs(600);

pub struct Attempt {
    pub gpu: Option<PciAddress>,
    child: Child,
    deadline: Option<Instant>,
}

impl Attempt {
    pub fn start(path: &Path, gpu: Option<PciAddress>, format: Format) -> Result<Attempt> {
        // This name still works after an upgrade has replaced the program's file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("gpudio")
            .arg("watch")
            .arg("--attempt")
            .arg(path);
        command.args(gpu.map(|gpu| format!("--gpu={gpu}")));
        command.args((format == Format::Json).then_some("--json"));
        Ok(Attempt {
            gpu,
            child: (command.stdin(Stdio::null()).spawn()).context("cannot start a proof")?,
            deadline: Some(Instant::now() + TIME_LIMIT),
        })
    }

    /// Whether it passed, once it has ended.
    pub fn outcome(&mut self) -> Option<bool> {
        if self.deadline.take_if(|end| *end < Instant::now()).is_some() {
            warn(format!("ending a proof after {TIME_LIMIT:?}"));
            // A child that has just ended by itself is as good.
            let _ = self.child.kill();
        }
        let ended = self.child.try_wait().transpose()?;
        Some(ended.is_ok_and(|status| status.success()))
    }
}

/// The child's work.
pub fn run(path: &Path, gpu: Option<PciAddress>, format: Format) -> Result<Status> {
    // SAFETY: it installs no handler. When the service is stopped, a proof still runs to its end,
    // and so puts back the I/O policy of a multipath drive.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };
    let whom = gpu.map_or(String::new(), |gpu| format!(" for GPU {gpu}"));
    prove(path, gpu, format).with_context(|| format!("cannot enable {}{whom}", shown(path)))
}

fn prove(path: &Path, gpu: Option<PciAddress>, format: Format) -> Result<Status> {
    // Root may be proving this volume too. What it still lacks is known only after that.
    let _turn = enable::take_turn(path);
    let survey = Survey::take()?;
    let lacks_proof = |volume: &&Volume| {
        // A list written by hand may have a path twice, with other GPUs and flags.
        let has_gpu = volume.gpus.is_empty() || volume.addresses().iter().any(|a| Some(*a) == gpu);
        volume.path == path && has_gpu && survey.need(volume, gpu).is_some()
    };
    let Some(volume) = survey.volumes.iter().find(lacks_proof) else {
        return Ok(Status::NO);
    };
    if let Some(Damage { cause, fix }) = Damage::at(path) {
        bail!("{cause}; fix: {fix}");
    }
    let module = Module::open()?;
    let gpus = match gpu {
        Some(address) => {
            ask_module(&module, &survey, volume, address)?;
            vec![gpu::find(address)?]
        }
        None => {
            let mut gpus = gpu::all()?;
            gpus.retain(|gpu| survey.need(volume, gpu.pci_address()).is_some());
            gpus
        }
    };
    if gpus.is_empty() {
        return Ok(Status::NO);
    }
    let mut report = Enabled::default();
    let status = enable::enable(&module, volume, &gpus, Caller::Watcher, &mut report)?;
    format.print(&report)?;
    Ok(status)
}

/// Fails if the module refuses the pair outright, as it does a GPU that is out of the drive's reach.
/// That takes neither CUDA nor a scratch file.
fn ask_module(module: &Module, survey: &Survey, volume: &Volume, gpu: PciAddress) -> Result<()> {
    let device = volume.device(&survey.mounts);
    let block = device.and_then(|device| Block::numbered(&Node::live(), device));
    let block = block.context("the volume has gone")?;
    let verdict = module.trial().query(block.open()?.as_fd(), gpu)?;
    if let Err(refusal) = proof::admit(&verdict, volume.opt_ins.flags()) {
        let fix = fix_on(refusal.into(), &volume.path, Some(&block));
        bail!("{refusal}; fix: {fix}");
    }
    Ok(())
}
