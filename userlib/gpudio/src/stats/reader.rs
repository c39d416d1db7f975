//! Reads the counters that other processes have published.
//!
//! The reader may be root, and any process can give any file our name. Merely opening a pipe or a
//! device has effects, and a FUSE file can block for ever. So the reader takes an `O_PATH` handle,
//! which opens nothing, checks what the handle is, and only then opens that very file.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Snapshot;
use super::counters::decode;
use super::published::{BLOCKS, HEADER_LEN, Header, NAME, create_in_memory};
use crate::sys;
use crate::types::Direction;

const MAX_FILE_LEN: u64 = 1 << 20;
/// The kernel allows a name 15 bytes, and each invalid one becomes three.
const MAX_COMMAND_LEN: usize = 45;
/// What `/proc/PID/fd` shows for our memfd.
const MEMFD_LINK: &str = "/memfd:gpudio-stats (deleted)";
/// A process holds one memfd for each copy of the engine, and those of the ancestors that forked it.
const MAX_MEMFDS: usize = 256;

/// The counters of one process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessStats {
    /// The process's id.
    pub pid: u32,
    /// Its name, as `ps` shows it.
    pub command: String,
    /// Its counters.
    pub stats: Snapshot,
}

/// An `O_PATH` descriptor. It keeps naming the same file, whatever becomes of the path.
struct Handle(File);

impl Handle {
    fn take(path: &Path, flags: i32) -> Option<Handle> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_PATH | flags);
        options.open(path).ok().map(Handle)
    }

    /// The counters in the file, if it is a regular file that has exactly our layout.
    fn read(&self) -> Option<ProcessStats> {
        let len = self.0.metadata().ok().filter(fs::Metadata::is_file)?.len();
        if !(HEADER_LEN as u64..=MAX_FILE_LEN).contains(&len) {
            return None;
        }
        // Without O_NONBLOCK, the holder of a lease could keep us waiting.
        let file = (File::options().read(true).custom_flags(libc::O_NONBLOCK))
            .open(format!("/proc/self/fd/{}", self.0.as_raw_fd()));
        let mut contents = vec![0; len as usize];
        file.ok()?.read_exact_at(&mut contents, 0).ok()?;
        parse(&contents)
    }
}

fn parse(contents: &[u8]) -> Option<ProcessStats> {
    let (header, blocks) = contents.split_at_checked(HEADER_LEN)?;
    let header: Header = serde_json::from_slice(header.split(|&byte| byte == 0).next()?).ok()?;
    let pairs = Direction::ALL.len() * (1 + header.routes.len()) + header.reasons.len();
    let is_whole = header.block_len >= pairs * size_of::<[u64; 2]>()
        && header.block_len.checked_mul(BLOCKS) == Some(blocks.len());
    if !is_whole || header.command.len() > MAX_COMMAND_LEN {
        return None;
    }
    let routes: Vec<_> = header.routes.iter().map(|name| name.parse().ok()).collect();
    let mut stats = Snapshot::default();
    for block in blocks.chunks_exact(header.block_len) {
        let words = block
            .chunks_exact(8)
            .filter_map(|word| word.try_into().ok());
        let values: Vec<u64> = words.map(u64::from_ne_bytes).collect();
        stats += &decode(&values, &routes, &header.reasons);
    }
    Some(ProcessStats {
        pid: header.pid,
        command: header.command,
        stats,
    })
}

/// The counters that processes have left in a `GPUDIO_REPORT_DIR`, ordered by process id.
pub fn read_dir(folder: impl AsRef<Path>) -> io::Result<Vec<ProcessStats>> {
    if !Path::new("/proc/self/fd").exists() {
        return Err(io::Error::other("reading counters needs /proc: mount it"));
    }
    let mut found: Vec<_> = (fs::read_dir(folder)?.flatten())
        .filter(|entry| entry.file_name().as_bytes().starts_with(NAME.as_bytes()))
        .filter_map(|entry| Handle::take(&entry.path(), libc::O_NOFOLLOW)?.read())
        .collect();
    found.sort_by_key(|process| process.pid);
    Ok(found)
}

/// The counters of each live process that has made a request and that the caller may inspect.
pub fn processes() -> Vec<ProcessStats> {
    // All memfds lie on one mount inside the kernel, which can hold nothing else of our name.
    let Ok(memfd_mount) = create_in_memory().map(|sample| mount_id(&sample)) else {
        return Vec::new();
    };
    let pids = entries("/proc").filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut found: Vec<_> = pids.filter_map(|pid| process(pid, memfd_mount)).collect();
    found.sort_by_key(|process| process.pid);
    found
}

fn process(pid: u32, memfd_mount: Option<u32>) -> Option<ProcessStats> {
    let mut inodes = BTreeSet::new();
    let own = (entries(format!("/proc/{pid}/fd")).map(|entry| entry.path()))
        .filter(|link| fs::read_link(link).is_ok_and(|target| target.as_os_str() == MEMFD_LINK))
        .take(MAX_MEMFDS)
        .filter_map(|link| Handle::take(&link, 0))
        // The mount is checked first, because even `fstat` calls into a foreign file system.
        .filter(|handle| mount_id(&handle.0) == memfd_mount)
        .filter(|handle| (handle.0.metadata()).is_ok_and(|file| inodes.insert(file.ino())))
        .filter_map(|handle| handle.read())
        // A forked child also holds its parent's file.
        .filter(|found| found.pid == innermost_pid(pid).unwrap_or(pid));
    // A program that uses both libcufile and the Python package has two sets of counters.
    let sum = own.reduce(|mut sum, other| {
        sum.stats += &other.stats;
        sum
    })?;
    Some(ProcessStats { pid, ..sum })
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn mount_id(file: &File) -> Option<u32> {
    last_number(
        &format!("/proc/self/fdinfo/{}", file.as_raw_fd()),
        "mnt_id:",
    )
}

/// The id by which a process knows itself, which differs in a container.
fn innermost_pid(pid: u32) -> Option<u32> {
    last_number(&format!("/proc/{pid}/status"), "NSpid:")
}

/// The last number on the line of a `/proc` file that starts with `key`.
fn last_number(path: &str, key: &str) -> Option<u32> {
    let numbers = sys::proc_field(path, key)?;
    numbers.split_whitespace().last()?.parse().ok()
}
