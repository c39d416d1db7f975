//! What the module makes of the pairs that it lists. Whatever says "enabled" takes the word from here.

use gpudio::kernel::sysfs::Pair;
use gpudio::kernel::{PciAddress, Refusal};
use gpudio_host::PciDevice;

use super::block::{Block, Kind};
use super::sysroot::Node;
use crate::output::printable;

pub fn gpu_node(gpu: PciAddress) -> Node {
    Node::at(PciDevice::at(gpu).path())
}

/// Why the module moves no data for a pair, if it does not.
pub fn refusal(pair: &Pair) -> Option<Refusal> {
    let gpu = gpu_node(pair.gpu);
    let refusals = [
        (!gpu.path().exists(), Refusal::NoSuchGpu),
        // The verdict outlasts the GPU's driver, but no memory can be registered without one.
        (!gpu.has("driver"), Refusal::NoGpuDriver),
        (pair.lapsed, Refusal::VerdictLapsed),
        (pair.flags.failed, Refusal::ProofFailed),
        (!pair.enabled, Refusal::Unknown),
    ];
    let mut refusals = refusals.into_iter();
    refusals.find_map(|(holds, refusal)| holds.then_some(refusal))
}

/// For each GPU, the pair that the module goes by: a partition's own or else its whole disk's, and
/// a current one before a lapsed one.
pub fn deciding<'a>(pairs: &'a [Pair], volume: &Block) -> Vec<&'a Pair> {
    let is_partition = matches!(volume.kind, Kind::Partition);
    let whole = volume.lower.first().filter(|_| is_partition);
    let covers = |pair: &&Pair| {
        pair.volume == volume.number || whole.is_some_and(|disk| disk.number == pair.volume)
    };
    let mut found: Vec<&Pair> = pairs.iter().filter(covers).collect();
    found.sort_by_key(|pair| (pair.gpu, pair.lapsed, pair.volume != volume.number));
    found.dedup_by_key(|pair| pair.gpu);
    found
}

/// Why the module refuses a pair, as a clause that names the device; `None` if it does not.
pub fn describe_refusal(pair: &Pair) -> Option<String> {
    let device = pair.device.as_deref().map(printable);
    Some(match (refusal(pair)?, pair.cause.as_deref(), device) {
        (Refusal::NoSuchGpu, ..) => "the GPU has left the bus".into(),
        (Refusal::VerdictLapsed, Some("gpu-removed"), _) => {
            "the verdict lapsed when the GPU left the bus".into()
        }
        (Refusal::VerdictLapsed, Some("removed"), Some(device)) => {
            format!("the verdict lapsed when {device} was removed")
        }
        (Refusal::VerdictLapsed, Some("changed"), Some(device)) => {
            format!("the verdict lapsed when {device} changed")
        }
        (refusal, ..) => refusal.to_string(),
    })
}
