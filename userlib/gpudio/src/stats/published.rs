//! A process's counters, where other processes can read them.
//!
//! The file starts with a JSON header, padded with zeros, that names the routes and reasons. Blocks
//! of counters follow, several so that threads do not share cache lines. Readers add them up.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::counters::{Counters, decode};
use super::{Snapshot, Transfer};
use crate::sys::{self, map::Map};
use crate::{Direction, Reason, Route};

/// The variable that names a folder for each process to leave its counters in.
pub const REPORT_DIR_VARIABLE: &str = "GPUDIO_REPORT_DIR";

const NAME: &str = "gpudio-stats";
const HEADER_LEN: usize = 8192;
const BLOCKS: usize = 16;
const LARGEST_FILE: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    pid: u32,
    command: String,
    block_len: usize,
    routes: Vec<String>,
    reasons: Vec<Reason>,
}

/// The counters of one process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessStats {
    /// Its id.
    pub pid: u32,
    /// Its name, as `ps` shows it.
    pub command: String,
    /// Its counters.
    pub stats: Snapshot,
}

/// This process's counters. They appear with its first request.
#[derive(Default)]
pub(crate) struct Published(OnceLock<&'static [Counters]>);

impl Published {
    pub(crate) fn record(&self, direction: Direction, transfer: Option<&Transfer>, times: u64) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static BLOCK: usize = THREADS.fetch_add(1, Relaxed) % BLOCKS;
        }
        let blocks = self.0.get_or_init(|| {
            let in_folder =
                std::env::var_os(REPORT_DIR_VARIABLE).map(|dir| create_in(dir.as_ref()));
            let published = in_folder.and_then(|file| file.and_then(publish).ok());
            (published.or_else(|| create_in_memory().and_then(publish).ok()))
                .unwrap_or_else(|| Vec::from_iter((0..BLOCKS).map(|_| Counters::default())).leak())
        });
        blocks[BLOCK.with(|block| *block)].record(direction, transfer, times);
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let mut sum = Counters::default().snapshot();
        for block in self.0.get().copied().unwrap_or_default() {
            sum += &block.snapshot();
        }
        sum
    }
}

fn create_in(folder: &Path) -> io::Result<File> {
    // The time tells apart the programs that one process id runs in turn.
    let time = SystemTime::now().duration_since(UNIX_EPOCH);
    let name = format!(
        "{NAME}-{}-{}",
        std::process::id(),
        time.unwrap_or_default().as_nanos()
    );
    (File::options().read(true).write(true).create_new(true)).open(folder.join(name))
}

fn create_in_memory() -> io::Result<File> {
    // SAFETY: the name is a C string, and the result is a new descriptor.
    unsafe {
        let fd = sys::retry(|| libc::memfd_create(c"gpudio-stats".as_ptr(), libc::MFD_CLOEXEC))?;
        Ok(File::from_raw_fd(fd as i32))
    }
}

fn publish(mut file: File) -> io::Result<&'static [Counters]> {
    let command = fs::read("/proc/self/comm").unwrap_or_default();
    let mut contents = serde_json::to_vec(&Header {
        pid: std::process::id(),
        command: String::from_utf8_lossy(&command).trim_end().to_owned(),
        block_len: size_of::<Counters>(),
        routes: Route::ALL.iter().map(Route::to_string).collect(),
        reasons: Reason::ALL.to_vec(),
    })?;
    contents.resize(HEADER_LEN + BLOCKS * size_of::<Counters>(), 0);
    if !sys::may_grow_files_to(contents.len() as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    // Written, not truncated to size: a store to a hole on a full disk would raise SIGBUS.
    file.write_all(&contents)?;
    let map = Map::file(file.as_raw_fd(), 0, contents.len(), true)?;
    let first = (map.address() + HEADER_LEN as u64) as *const Counters;
    // The descriptor is how `processes` finds the counters.
    std::mem::forget((file, map));
    // SAFETY: the mapping is never removed, is aligned, and holds this many blocks of zeros.
    Ok(unsafe { std::slice::from_raw_parts(first, BLOCKS) })
}

fn read(path: &Path) -> Option<ProcessStats> {
    let mut contents = Vec::new();
    // Without O_NONBLOCK, a pipe with our name would hold us for ever.
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    file.ok()?
        .take(LARGEST_FILE)
        .read_to_end(&mut contents)
        .ok()?;
    let (header, blocks) = contents.split_at_checked(HEADER_LEN)?;
    let header: Header = serde_json::from_slice(header.split(|&byte| byte == 0).next()?).ok()?;
    let routes: Vec<_> = header.routes.iter().map(|name| name.parse().ok()).collect();
    let mut stats = Snapshot::default();
    for block in blocks.chunks_exact(header.block_len.max(1024)) {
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

fn is_ours(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.trim_start_matches("memfd:").starts_with(NAME)
}

/// The counters that processes have left in a `GPUDIO_REPORT_DIR`, ordered by process id.
pub fn read_dir(folder: impl AsRef<Path>) -> io::Result<Vec<ProcessStats>> {
    let paths = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    let mut found: Vec<_> = paths
        .filter(|path| is_ours(path))
        .filter_map(|path| read(&path))
        .collect();
    found.sort_by_key(|process| process.pid);
    Ok(found)
}

/// The counters of each live process that has made a request and that the caller may inspect.
pub fn processes() -> Vec<ProcessStats> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found = Vec::new();
    for process in entries(Path::new("/proc")) {
        let Some(pid) = process
            .file_name()
            .to_str()
            .and_then(|pid| pid.parse::<u32>().ok())
        else {
            continue;
        };
        let links = entries(&process.path().join("fd")).map(|entry| entry.path());
        let ours = links.filter(|link| fs::read_link(link).is_ok_and(|target| is_ours(&target)));
        // A forked child also holds its parent's file.
        let own = |stats: &ProcessStats| stats.pid == innermost_pid(&process.path()).unwrap_or(pid);
        let stats = ours.filter_map(|link| read(&link)).find(own);
        found.extend(stats.map(|stats| ProcessStats { pid, ..stats }));
    }
    found.sort_by_key(|process| process.pid);
    found
}

/// The id by which a process knows itself, which differs in a container.
fn innermost_pid(process: &Path) -> Option<u32> {
    let status = fs::read_to_string(process.join("status")).ok()?;
    let ids = status
        .lines()
        .find_map(|line| line.strip_prefix("NSpid:"))?;
    ids.split_whitespace().last()?.parse().ok()
}
