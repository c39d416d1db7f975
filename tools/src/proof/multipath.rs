//! Makes a multipath drive use all its paths, and tells which of them carried a transfer.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::host::block::{Block, Controller};
use crate::lock;
use crate::output::{shown, warn};

/// Sets the I/O policy of a volume's multipath drives to round-robin, and restores it on drop.
pub struct RoundRobin {
    policies: Vec<(PathBuf, String)>,
    /// Without this lock, another proof could take round-robin for the policy that it must restore.
    lock: Option<File>,
}

impl RoundRobin {
    pub fn start(volume: &Block) -> Result<RoundRobin> {
        let mut changed = RoundRobin {
            policies: Vec::new(),
            lock: None,
        };
        for drive in volume.legs().iter().filter(|d| d.controllers().len() > 1) {
            changed.lock = changed.lock.take().or_else(|| lock::take("iopolicy"));
            let file = drive.node.path().join("device/iopolicy");
            let failed = || format!("cannot make {} use all its paths", drive.name);
            let policy = fs::read_to_string(&file).with_context(failed)?;
            fs::write(&file, "round-robin").with_context(failed)?;
            changed.policies.push((file, policy));
        }
        Ok(changed)
    }
}

impl Drop for RoundRobin {
    fn drop(&mut self) {
        // Restore in reverse order, because the drives of one subsystem share the file.
        for (file, policy) in self.policies.iter().rev() {
            if let Err(error) = fs::write(file, policy) {
                warn(format!(
                    "cannot put {} back to {policy}: {error}",
                    shown(file)
                ));
            }
        }
    }
}

/// Runs `work`, and returns the paths of `drive` that moved no data meanwhile.
pub fn idle_during<E>(
    drive: &Block,
    work: impl FnOnce() -> Result<(), E>,
) -> Result<Vec<String>, E> {
    // Fields 2 and 6 of `stat` count the sectors read and the sectors written.
    let traffic = |controller: &&Controller| {
        let line = controller.path.text("stat").unwrap_or_default();
        [2, 6].map(|field| line.split_whitespace().nth(field).map(str::to_owned))
    };
    let paths = drive.controllers();
    let before: Vec<_> = paths.iter().map(traffic).collect();
    work()?;
    let idle = (paths.iter().zip(before))
        .filter(|(path, before)| paths.len() > 1 && traffic(path) == *before);
    Ok(idle.map(|(path, _)| path.name.clone()).collect())
}
