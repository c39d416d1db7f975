//! Thin wrappers of system calls, and the threads and locks that the other layers use.

pub(crate) mod arch;
pub(crate) mod callback;
pub(crate) mod cpu;
pub(crate) mod io;
pub(crate) mod map;
pub(crate) mod per_process;
pub(crate) mod pool;
pub(crate) mod private_table;
pub(crate) mod ring;
pub(crate) mod sync;
pub(crate) mod thread;

use std::io::{Error, ErrorKind, Result};
use std::mem::MaybeUninit;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use rustix::time::ClockId;

pub(crate) use per_process::PerProcess;

pub(crate) fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// Runs a C call that returns -1 on failure, and again whenever a signal interrupts it.
fn retry<T: TryInto<u64>>(mut call: impl FnMut() -> T) -> Result<u64> {
    loop {
        match call().try_into().map_err(|_| Error::last_os_error()) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            other => return other,
        }
    }
}

/// The time by one of the kernel's clocks.
pub(crate) fn clock(id: ClockId) -> Duration {
    Duration::try_from(rustix::time::clock_gettime(id)).unwrap_or_default()
}

/// Whether a file may reach `size` bytes. A write past the limit would raise `SIGXFSZ`.
pub(crate) fn may_grow_files_to(size: u64) -> bool {
    let limit = getrlimit(Resource::Fsize).current;
    limit.is_none_or(|limit| size <= limit)
}

/// Whether the process's address space is limited.
pub(crate) fn has_address_limit() -> bool {
    getrlimit(Resource::As).current.is_some()
}

/// The kernel's counts for the calling thread. Each is `None` if a sandbox hides them.
pub(crate) struct Usage {
    /// The blocks that disks have read for it.
    pub blocks_read: Option<libc::c_long>,
    /// Its page faults that had to wait for storage.
    pub major_faults: Option<libc::c_long>,
    pub sleeps: Option<libc::c_long>,
}

pub(crate) fn usage() -> Usage {
    let mut usage = MaybeUninit::uninit();
    // SAFETY: on success the kernel has filled the structure.
    let usage = unsafe {
        let asked = retry(|| libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr()));
        asked.ok().map(|_| usage.assume_init())
    };
    Usage {
        blocks_read: usage.map(|usage| usage.ru_inblock),
        major_faults: usage.map(|usage| usage.ru_majflt),
        sleeps: usage.map(|usage| usage.ru_nvcsw),
    }
}

/// The rest of the line of a `/proc` file that starts with `key`.
pub(crate) fn proc_field(path: &str, key: &str) -> Option<String> {
    let bytes = std::fs::read(path).ok()?;
    // The process's name, on another line, need not be UTF-8.
    let text = String::from_utf8_lossy(&bytes);
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.trim().to_owned())
}
