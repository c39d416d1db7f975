//! The GPUs that CUDA offers.

use anyhow::{Context, Result, ensure};
use gpudio::cuda::Gpu;
use gpudio::kernel::PciAddress;

use crate::exit::Status;
use crate::output::{listed, printable};

/// Every GPU. Fails if there is none.
pub fn all() -> Result<Vec<Gpu>> {
    let gpus = Gpu::all().context("no GPU can be used (`gpudio check` says more)")?;
    ensure!(
        !gpus.is_empty(),
        "CUDA finds no GPU; `gpudio check` says more"
    );
    Ok(gpus)
}

/// The GPU with this CUDA number or PCI address.
pub fn find(wanted: impl ToString) -> Result<Gpu> {
    let (wanted, gpus) = (wanted.to_string(), all()?);
    let (ordinal, address) = (
        wanted.parse::<usize>().ok(),
        wanted.parse::<PciAddress>().ok(),
    );
    let is_wanted = |gpu: &&Gpu| {
        Some(gpu.ordinal()) == ordinal || address.is_some() && gpu.pci_address() == address
    };
    gpus.iter().find(is_wanted).cloned().ok_or_else(|| {
        let known = listed(gpus.iter().map(title));
        Status::USAGE.because(format!("there is no GPU {wanted:?}; CUDA offers {known}"))
    })
}

/// The GPUs that `--gpu` names, or all of them.
pub fn chosen(wanted: &[String]) -> Result<Vec<Gpu>> {
    match wanted {
        [] => all(),
        some => some.iter().map(find).collect(),
    }
}

pub fn model(gpu: &Gpu) -> String {
    gpu.name().map_or("unknown model".into(), |n| printable(&n))
}

/// A GPU's name in reports, such as `GPU0 (NVIDIA H100, 0000:3b:00.0)`.
pub fn title(gpu: &Gpu) -> String {
    let address = gpu.pci_address().map(|address| address.to_string());
    let facts = listed([model(gpu)].into_iter().chain(address));
    format!("GPU{} ({facts})", gpu.ordinal())
}

/// The PCI address and the model of each GPU, in CUDA's order. The list is empty without a working
/// driver.
pub fn addresses_and_models() -> Vec<(String, String)> {
    let describe = |gpu: &Gpu| {
        (
            gpu.pci_address().unwrap_or_default().to_string(),
            model(gpu),
        )
    };
    all().unwrap_or_default().iter().map(describe).collect()
}
