//! Locks between the processes that prove, enable and disable volumes.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{FlockOperation, flock};

/// The folder of the lock files and of other state that lasts only until the next boot.
pub const FOLDER: &str = "/run/gpudio";

/// Waits for the lock of this name, and holds it until the result is dropped.
///
/// Returns `None` where the folder cannot be written, as in a read-only container. No `gpudio
/// watch` shares the folder then, so the caller may go on without the lock.
pub fn take(name: &str) -> Option<File> {
    fs::create_dir_all(FOLDER).ok()?;
    let mut options = File::options();
    // Whoever can open the file can hold the lock, so only its owner may open it.
    options.append(true).create(true).mode(0o600);
    let file = options.open(format!("{FOLDER}/{name}.lock")).ok()?;
    rustix::io::retry_on_intr(|| flock(&file, FlockOperation::LockExclusive)).ok()?;
    Some(file)
}
