//! Finds the file system that holds a file. On a network that costs a round trip, so a program that
//! opens many files there asks only now and then.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpudio_host::Filesystem;

use crate::sys::sync::lock;
use crate::sys::{self, PerProcess};

/// Answers expire, so that those for mounts that have gone do not pile up.
const MAX_AGE: Duration = Duration::from_secs(1);

static REMOTE_MOUNTS: PerProcess<Mutex<Vec<Arc<RemoteMount>>>> = PerProcess::new();

/// The answer for one mount. Each open file that got it holds a reference.
pub(super) struct RemoteMount {
    device: u64,
    unique_id: Option<u64>,
    filesystem: Filesystem,
    asked: Instant,
}

pub(super) struct Identified {
    pub filesystem: Filesystem,
    /// The file system's block size, where `O_DIRECT` accepts that.
    pub disk_block: Option<u64>,
    /// The file keeps this for as long as it is open.
    pub mount: Option<Arc<RemoteMount>>,
}

/// The file system of a regular file on `device`.
pub(super) fn identify(fd: BorrowedFd<'_>, device: u64) -> Identified {
    if let Some(mount) = recent_answer(fd, device) {
        return Identified {
            filesystem: mount.filesystem,
            disk_block: None,
            mount: Some(mount),
        };
    }
    let (magic, block) = rustix::io::retry_on_intr(|| rustix::fs::fstatfs(fd))
        .map_or((0, 0), |stat| (stat.f_type as u32, stat.f_bsize as u64));
    let filesystem = Filesystem::from_magic(magic);
    let mount = filesystem.is_remote().then(|| {
        let mount = Arc::new(RemoteMount {
            device,
            unique_id: sys::io::unique_mount_id(fd),
            filesystem,
            asked: Instant::now(),
        });
        let mut mounts = lock(REMOTE_MOUNTS.get());
        mounts.retain(|other| other.device != device && other.asked.elapsed() < MAX_AGE);
        mounts.push(Arc::clone(&mount));
        mount
    });
    Identified {
        filesystem,
        disk_block: filesystem.has_disk_blocks().then_some(block),
        mount,
    }
}

/// A new mount may get the device number of one that has gone. So an answer counts only while an
/// open file keeps its mount alive, or if the kernel says that the mount is the same.
fn recent_answer(fd: BorrowedFd<'_>, device: u64) -> Option<Arc<RemoteMount>> {
    let mounts = lock(REMOTE_MOUNTS.get());
    let is_recent =
        |mount: &&Arc<RemoteMount>| mount.device == device && mount.asked.elapsed() < MAX_AGE;
    let mount = mounts.iter().find(is_recent)?;
    let Some(id) = mount.unique_id else {
        return (Arc::strong_count(mount) > 1).then(|| Arc::clone(mount));
    };
    let mount = Arc::clone(mount);
    drop(mounts);
    (sys::io::unique_mount_id(fd) == Some(id)).then_some(mount)
}
