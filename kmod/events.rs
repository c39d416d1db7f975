// SPDX-License-Identifier: GPL-2.0

//! Tells the operator when a verdict is given, lapses or is withdrawn: in the kernel log, in
//! counters, and for a lapse by a uevent, on which user space can prove the volume again.

use core::fmt::Display;

use kernel::prelude::*;

use crate::stats::Verdicts;
use crate::sys::text::Name;
use crate::sys::{node, pci};

/// Reports the changes of one GPU's verdicts.
#[derive(Clone)]
pub(crate) struct Events {
    pub(crate) gpu: pci::Address,
    /// The counters of this GPU, and those of the whole module.
    pub(crate) counters: [Verdicts; 2],
}

impl Events {
    /// Reports that root has enabled a volume. `options` must print a space before each word.
    pub(crate) fn granted(&self, volume: &str, options: impl Display) {
        self.counters.iter().for_each(Verdicts::granted);
        self.log(false, volume, format_args!("enabled{options}"));
    }

    pub(crate) fn failed(&self, volume: &str) {
        self.log(true, volume, "refused, since its proof failed");
    }

    pub(crate) fn disabled(&self, volume: &str) {
        self.log(false, volume, "disabled");
    }

    pub(crate) fn lapsed(&self, volume: &str, cause: impl Display) {
        self.counters.iter().for_each(Verdicts::lapsed);
        self.log(true, volume, format_args!("lapsed, since {cause}"));
        let variables = (
            Name::new("GPUDIO_EVENT=lapse"),
            Name::new(format_args!("GPUDIO_GPU={}", self.gpu)),
            Name::new(format_args!("GPUDIO_VOLUME={volume}")),
        );
        if let (Ok(event), Ok(gpu), Ok(volume)) = variables {
            node::send_uevent(&[event, gpu, volume]);
        }
    }

    // Inlining this would put the line's buffer in the stack frame of every request.
    #[inline(never)]
    fn log(&self, is_warning: bool, volume: &str, what: impl Display) {
        let gpu = self.gpu;
        let Ok(line) = Name::<192>::new(format_args!("{volume} with GPU {gpu}: {what}")) else {
            return;
        };
        if is_warning {
            pr_warn!("{}\n", line.as_str());
        } else {
            pr_info!("{}\n", line.as_str());
        }
    }
}
