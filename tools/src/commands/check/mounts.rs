//! The route that the files of each mount take.

use std::path::PathBuf;

use anyhow::{Context, Result};
use gpudio::Reason;
use gpudio::internal::is_denied;
use gpudio::kernel::Refusal;
use gpudio::kernel::sysfs::{self, Pair};
use gpudio::settings::DenyList;
use gpudio_host::Mount;
use serde::Serialize;

use super::finding::{Finding, Level, grouped};
use crate::advice::fix_on;
use crate::host::Host;
use crate::host::block::Block;
use crate::host::mounts;
use crate::host::pairing::Reach;
use crate::host::verdicts;
use crate::output::{Shown, listed, shown};
use crate::repair::Damage;

/// Whether one mount can go peer to peer, leaving aside what else on the host is in the way.
#[derive(Serialize)]
pub struct MountStatus {
    pub path: Shown,
    file_system: String,
    volume: Option<String>,
    /// The GPUs that the mount is enabled for.
    pub gpus: Vec<String>,
    /// Why the mount is enabled for no GPU, or why it cannot be written peer to peer.
    reason: Option<Reason>,
    #[serde(skip)]
    pub uses_fabrics: bool,
    #[serde(skip)]
    pub finding: Finding,
}

/// The mounts that hold `paths`, or else each file system that holds data, once.
pub fn chosen(host: &Host, paths: &[PathBuf]) -> Result<Vec<Mount>> {
    let mut mounts: Vec<Mount> = Vec::new();
    for path in paths {
        let missing = || format!("cannot use {}", shown(path));
        // On a file system whose drive has gone, even `stat` may fail.
        if Damage::at(path).is_none() {
            path.metadata().with_context(missing)?;
        }
        mounts.push(mounts::holding(path).with_context(missing)?);
    }
    if paths.is_empty() {
        // Skip mounts that a later one hides, and the single files that containers mount.
        let is_visible = |(index, mount): &(usize, &Mount)| {
            host.mounts[index + 1..]
                .iter()
                .all(|later| later.point != mount.point)
        };
        for (_, mount) in host.mounts.iter().enumerate().filter(is_visible) {
            let is_new = mounts.iter().all(|other| other.device != mount.device);
            // Only mounts of a device are looked at, because `stat` on a network could hang.
            let is_file = || {
                mount.source.starts_with("/dev") && host.root.join(&mount.point).path().is_file()
            };
            if mounts::holds_data(mount) && is_new && !is_file() {
                mounts.push(mount.clone());
            }
        }
    }
    Ok(mounts)
}

pub fn judge(host: &Host, mounts: &[Mount], deny: &DenyList) -> Vec<MountStatus> {
    let pairs = host.root.is_live_root().then(sysfs::pairs);
    let pairs = pairs.and_then(Result::ok).unwrap_or_default();
    mounts
        .iter()
        .map(|mount| status_of(host, mount, deny, &pairs))
        .collect()
}

fn status_of(host: &Host, mount: &Mount, deny: &DenyList, pairs: &[Pair]) -> MountStatus {
    let volume = mounts::volume(&host.root, mount);
    let mut title = format!("{} ({}", shown(&mount.point), mount.kind);
    if let Some(volume) = &volume {
        title += &format!(" on {}, {}", volume.name, volume.describe());
    }
    title += ")";
    let damage = Damage::under(&host.root, mount);
    let own = (volume.as_ref()).map_or(Vec::new(), |volume| verdicts::deciding(pairs, volume));
    let verdict = match (host.file_system_obstacle(mount), &volume) {
        _ if is_denied(deny, host.root.path(), Some(mount), mount.device) => Err(Reason::Denied),
        (Some(obstacle), _) => Err(obstacle),
        _ if damage.is_some() => Err(Refusal::MissingDevice.into()),
        (None, None) => Err(Refusal::DeviceNoP2p.into()),
        (None, Some(volume)) => enabled_pairs(host, volume, &own).map_err(Reason::from),
    };
    let names = |enabled: &[&Pair]| enabled.iter().map(|pair| gpu_name(host, pair)).collect();
    let gpus: Vec<String> = verdict.as_deref().map(names).unwrap_or_default();
    let (level, text, reason) = match (verdict, &volume) {
        (Ok(enabled), Some(volume)) => {
            let writes = |pair: &&Pair| match pair.flags {
                flags if flags.read_only => Some(Refusal::EnabledReadOnly),
                flags if volume.is_mirrored() && !flags.mirror_writes => {
                    Some(Refusal::MirrorWritesOff)
                }
                _ => None,
            };
            let mut text = format!("enabled for {}", listed(&gpus));
            let refused =
                |pair: &&Pair| Some((gpu_name(host, pair), verdicts::describe_refusal(pair)?));
            for (names, why) in grouped(own.iter().filter_map(refused)) {
                text += &format!(" (not for {names}: {why})");
            }
            match enabled
                .iter()
                .find_map(writes)
                .filter(|_| !mount.has_option("ro"))
            {
                None => (Level::Ok, text, None),
                Some(refusal) => (
                    Level::Slower,
                    format!("{text}, but {refusal}"),
                    Some(refusal.into()),
                ),
            }
        }
        (verdict, _) => {
            let reason = verdict.err().unwrap_or(Refusal::NotEnabled.into());
            let level = match reason {
                Reason::Module(Refusal::NotEnabled | Refusal::VerdictLapsed) => Level::Todo,
                _ => Level::NoDirect,
            };
            let mut pairs = own.iter().copied();
            let pair = pairs.find(|pair| verdicts::refusal(pair).map(Reason::from) == Some(reason));
            let text = pair.and_then(verdicts::describe_refusal);
            (level, text.unwrap_or(reason.to_string()), Some(reason))
        }
    };
    let (text, fix) = match damage.filter(|_| reason == Some(Refusal::MissingDevice.into())) {
        Some(damage) => (damage.cause, Some(damage.fix)),
        None => (
            text,
            reason.map(|reason| fix_on(reason, &mount.point, volume.as_ref())),
        ),
    };
    MountStatus {
        path: shown(&mount.point),
        file_system: mount.kind.clone(),
        uses_fabrics: volume.as_ref().is_some_and(Block::uses_fabrics),
        volume: volume.map(|volume| volume.name),
        gpus,
        reason,
        finding: Finding {
            fix,
            ..level.says("mount", format!("{title}: {text}"))
        },
    }
}

fn gpu_name(host: &Host, pair: &Pair) -> String {
    let address = pair.gpu.to_string();
    host.pci
        .get(&address)
        .map_or(address, |gpu| host.gpu_name(gpu))
}

/// Those of a volume's pairs that the module serves, or else the reason why it serves none.
fn enabled_pairs<'a>(
    host: &Host,
    volume: &Block,
    own: &[&'a Pair],
) -> Result<Vec<&'a Pair>, Refusal> {
    let is_served = |pair: &&Pair| verdicts::refusal(pair).is_none();
    let enabled: Vec<&Pair> = own.iter().copied().filter(is_served).collect();
    if !enabled.is_empty() {
        return Ok(enabled);
    }
    let is_cut_off = |gpu| {
        host.worst_path(gpu, volume)
            .is_some_and(|path| path.reach == Reach::Unreachable)
    };
    let some = |refusal| {
        own.iter()
            .any(|pair| verdicts::refusal(pair) == Some(refusal))
    };
    Err(match host.volume_obstacle(volume) {
        Some(obstacle) => obstacle,
        None if some(Refusal::ProofFailed) => Refusal::ProofFailed,
        None if host.gpus().next().is_some() && host.gpus().all(is_cut_off) => Refusal::Unreachable,
        None if some(Refusal::VerdictLapsed) => Refusal::VerdictLapsed,
        None if some(Refusal::NoGpuDriver) => Refusal::NoGpuDriver,
        None if some(Refusal::NoSuchGpu) => Refusal::NoSuchGpu,
        None if some(Refusal::Unknown) => Refusal::Unknown,
        None => Refusal::NotEnabled,
    })
}
