//! Threads with a descriptor table of their own, and the descriptors in it.
//!
//! A file that is open with `O_DIRECT` needs a second, buffered descriptor. Closing any descriptor
//! for a file drops every POSIX lock that the table's owner holds on that file, so the second one
//! lives apart from the program's table. Code that runs on these threads must not call CUDA or log,
//! because the descriptors that those need are not in this table.
//!
//! A call runs on its caller's CPU, while the caller stands back. So no other CPU has to wake, and
//! the data ends up in the caller's own cache.

use std::io::{Error, ErrorKind, Result};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustix::fs::{Advice, Mode, OFlags};
use rustix::io::retry_on_intr;
use rustix::thread::UnshareFlags;

use super::cpu::{current_cpu, move_to};
use super::io::{file_id, has_lease, stat};
use super::per_process::{PerProcess, generation};
use super::pool::{Pool, Work};
use super::sync::{Cooldown, Oneshot, SPIN, catch_panic, lock};
use super::thread::{self, Role};

/// CPUs share a pool only on a machine that has more than this.
const POOLS: usize = 256;

/// The threads by their CPU, and the lock under which the first is started.
static THREADS: PerProcess<(OnceLock<Vec<Pool>>, Mutex<()>)> = PerProcess::new();

/// Proof that this thread has the private table.
pub(crate) struct Table(PhantomData<*const ()>);

/// Runs `call` on a thread with the private table, and waits for it.
pub(crate) fn run<T: Send>(call: impl FnOnce(&Table) -> Result<T> + Send) -> Result<T> {
    let (pools, cpu) = (pools().ok_or(ErrorKind::Unsupported)?, current_cpu());
    let reply = Arc::new(Oneshot::default());
    let sender = Arc::clone(&reply);
    let work: Box<dyn FnOnce() + Send + '_> = Box::new(move || {
        move_to(cpu);
        sender.put(catch_panic(|| call(&Table(PhantomData))));
    });
    // SAFETY: the work's borrows end before it replies. We wait for that, or get the work back.
    let work = unsafe { std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Work>(work) };
    // At a limit on threads, another CPU's thread has to come over.
    let others = pools.iter().filter(|pool| pool.has_threads());
    let mut candidates = std::iter::once(&pools[cpu % POOLS]).chain(others);
    let hand_over = |work, pool: &'static Pool| pool.run(None, work, Duration::ZERO).err();
    if candidates.try_fold(work, hand_over).is_some() {
        return Err(ErrorKind::OutOfMemory.into());
    }
    reply.take_yielding(SPIN).ok_or(ErrorKind::Other)?
}

/// A descriptor in the private table, which is opened on first use.
///
/// Threads may race to open it: the first keeps its descriptor, and the others close theirs. A
/// forked child has no private table, and so finds it closed.
#[derive(Default)]
pub(crate) struct PrivateFd {
    /// The process's [`generation`] above the descriptor's number, which is 0 while there is none.
    packed: AtomicU64,
    refused: Cooldown,
}

fn unpack(packed: u64) -> Option<RawFd> {
    let (opened_in, fd) = ((packed >> 32) as u32, packed as RawFd);
    (fd != 0 && opened_in == generation()).then_some(fd)
}

impl PrivateFd {
    /// Opens the file behind `original` again with `flags`, unless that has been done. Returns
    /// whether the descriptor is open now.
    pub(crate) fn open(&self, original: BorrowedFd<'_>, flags: OFlags) -> bool {
        let before = self.packed.load(Acquire);
        if unpack(before).is_none() && self.refused.is_over() {
            if let Ok(fd) = reopen(original, flags) {
                let packed = u64::from(generation()) << 32 | fd as u64;
                let stored = (self.packed).compare_exchange(before, packed, AcqRel, Acquire);
                if stored.is_err() {
                    close(fd);
                }
            } else {
                self.refused.start();
            }
        }
        unpack(self.packed.load(Acquire)).is_some()
    }

    pub(crate) fn get<'a>(&'a self, _: &'a Table) -> Result<BorrowedFd<'a>> {
        let fd = unpack(self.packed.load(Acquire)).ok_or(ErrorKind::NotFound)?;
        // SAFETY: this thread has the descriptor's table, and only `drop` closes the descriptor.
        Ok(unsafe { BorrowedFd::borrow_raw(fd) })
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        if let Some(fd) = unpack(*self.packed.get_mut()) {
            close(fd);
        }
    }
}

fn reopen(original: BorrowedFd<'_>, flags: OFlags) -> Result<RawFd> {
    // Opening would break the lease, and the kernel's signal for that ends most programs.
    if has_lease(original) {
        return Err(ErrorKind::WouldBlock.into());
    }
    let id = file_id(&stat(original)?);
    // A lease that is being broken already would hold a blocking open for 45 seconds.
    let flags = flags | OFlags::NONBLOCK | OFlags::CLOEXEC;
    // The ids in /proc are those of its own PID namespace, which need not be ours.
    let thread = std::fs::read_link("/proc/thread-self")?;
    let path = format!("/proc/{}/fd/{}", thread.display(), original.as_raw_fd());
    run(|_| {
        let fd = retry_on_intr(|| rustix::fs::open(&path, flags, Mode::empty()))?;
        if file_id(&stat(fd.as_fd())?) != id {
            return Err(ErrorKind::NotFound.into());
        }
        // Only cached data is read through this descriptor, so readahead would waste the cache.
        let _ = rustix::fs::fadvise(&fd, 0, None, Advice::Random);
        Ok(fd.into_raw_fd())
    })
}

fn close(fd: RawFd) {
    // SAFETY: the descriptor lies in the private table, and its owner has given it up.
    let _ = run(|_| Ok(unsafe { libc::close(fd) }));
}

/// Returns `None` if the kernel or a sandbox forbids a private table. The next call tries again.
fn pools() -> Option<&'static Vec<Pool>> {
    let (pools, starting) = THREADS.get();
    pools.get().or_else(|| {
        let _alone = lock(starting);
        let started = || start().map(|new| pools.get_or_init(|| new));
        pools.get().or_else(started)
    })
}

/// Starts the one thread that creates all the others, since a thread inherits its creator's table.
fn start() -> Option<Vec<Pool>> {
    let (requests, queue) = channel::<(Work, Sender<Result<()>>)>();
    let (report, has_left) = channel();
    let spawner = move || {
        let is_usable = leave_shared_table().is_ok();
        if report.send(is_usable).is_ok() && is_usable {
            for (body, reply) in queue {
                let _ = reply.send(thread::spawn(Role::PrivateTable, body));
            }
        }
    };
    thread::spawn(Role::PrivateTable, spawner).ok()?;
    let spawn = move |body| {
        let (reply, spawned) = channel();
        let _ = requests.send((body, reply));
        spawned.recv().map_err(Error::other)?
    };
    let pools = std::iter::repeat_n(spawn, POOLS).map(Pool::with_spawner);
    has_left.recv().ok()?.then(|| pools.collect())
}

fn leave_shared_table() -> Result<()> {
    let unshare = libc::CLOSE_RANGE_UNSHARE;
    // SAFETY: this closes descriptors only in the new table, which nothing else uses.
    if unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, unshare) } != 0 {
        // Kernels before 5.9 lack that call, so the table is copied and then emptied.
        // SAFETY: from here on this thread uses no descriptor of another table.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FILES) }?;
        let entries = std::fs::read_dir("/proc/thread-self/fd")?.flatten();
        let open = entries.filter_map(|fd| fd.file_name().to_str()?.parse().ok());
        for fd in open.collect::<Vec<RawFd>>() {
            // SAFETY: every descriptor of the new table is ours.
            unsafe { libc::close(fd) };
        }
    }
    // If a file got descriptor 2, a message from the C library would land in the user's data.
    for _ in 0..3 {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        std::mem::forget(rustix::fs::open("/", flags, Mode::empty())?);
    }
    Ok(())
}
