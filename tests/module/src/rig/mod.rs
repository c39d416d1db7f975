//! What every test starts from: an open module with no pair enabled, a GPU, and buffers in it.

pub mod gpu;
pub mod scene;
mod storage;

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

pub use gpudio::Direction::{self, Read, Write};
pub use gpudio::kernel::sysfs::{self, Limit};
pub use gpudio::kernel::*;

pub use gpu::Gpu;
pub use storage::*;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GUARD: u8 = 0xa5;
/// Far more than anything takes, even on a busy host.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Rig {
    pub module: Module,
    pub gpu: Gpu,
}

impl Rig {
    pub fn new() -> Self {
        for pair in sysfs::pairs().unwrap() {
            sysfs::disable(pair.gpu, pair.volume).unwrap();
        }
        Self::on(0)
    }

    pub fn on(gpu: usize) -> Self {
        Self {
            module: Module::open().unwrap(),
            gpu: Gpu::open(gpu),
        }
    }

    /// Vouches for a volume by sysfs alone.
    pub fn try_enable(&self, node: &str, words: &str) -> std::io::Result<()> {
        control("enable", &format!("{} {node} {words}\n", self.gpu.address))
    }

    pub fn enable(&self, node: &str, words: &str) {
        self.try_enable(node, words).unwrap();
    }

    pub fn register(&self, ranges: &[[u64; 2]]) -> Result<Region, Error> {
        let len = ranges.iter().map(|[_, len]| len).sum();
        self.module
            .register(self.gpu.export(ranges).as_fd(), self.gpu.address, len)
    }

    /// Filled with guard bytes, as is a page after it. It needs no enabled pair.
    pub fn buffer(&self, at: u64, len: u64) -> Region {
        self.gpu.put(at, &guard(len + 4 * KIB));
        let dmabuf = self.gpu.export(&[[at, len.next_multiple_of(4 * KIB)]]);
        let region = self
            .module
            .trial()
            .register(dmabuf.as_fd(), self.gpu.address, len);
        region.unwrap()
    }

    pub fn query(&self, file: &File) -> Verdict {
        self.module.query(file.as_fd(), self.gpu.address).unwrap()
    }

    /// Between the file and the start of the buffer.
    pub fn transfer(
        &self,
        way: Direction,
        file: &File,
        offset: u64,
        buffer: &Region,
        len: u64,
    ) -> Outcome {
        self.module.transfer(io(way, file, offset, buffer, 0, len))
    }

    /// Reads `len` bytes by DMA, and checks them and the guard after them.
    #[track_caller]
    pub fn check_read(&self, file: &File, offset: u64, len: u64) {
        let (buffer, data) = (self.buffer(0, len), noise(len));
        store(file, offset, &data);
        let before = sysfs::counters().unwrap().read.bytes;
        assert_eq!(self.transfer(Read, file, offset, &buffer, len), done(len));
        assert!(self.gpu.get(0, len + 4 * KIB) == [data, guard(4 * KIB)].concat());
        assert_eq!(sysfs::counters().unwrap().read.bytes - before, len);
    }

    /// Writes `len` bytes by DMA, and checks them through the page cache.
    #[track_caller]
    pub fn check_write(&self, file: &File, offset: u64, len: u64) {
        let (buffer, data) = (self.buffer(0, len), noise(len));
        self.gpu.put(0, &data);
        let before = sysfs::counters().unwrap().write.bytes;
        assert_eq!(self.transfer(Write, file, offset, &buffer, len), done(len));
        assert!(load(file, offset, len) == data);
        assert_eq!(sysfs::counters().unwrap().write.bytes - before, len);
    }

    #[track_caller]
    pub fn check_both_ways(&self, file: &File, offset: u64, len: u64) {
        self.check_read(file, offset, len);
        self.check_write(file, offset, len);
    }

    /// Checks that a query and a request both give this refusal, and that it is counted.
    #[track_caller]
    pub fn check_refused(&self, way: Direction, file: &File, refusal: Refusal) {
        assert_eq!(self.query(file).allows(way), Err(refusal));
        let buffer = self.buffer(0, 4 * KIB);
        let count = || read_number(&format!("{}/refusals/{}", sysfs::ROOT, refusal.name()));
        let before = count();
        assert_eq!(
            self.transfer(way, file, 0, &buffer, 4 * KIB),
            refused(refusal)
        );
        assert_eq!(count() - before, 1);
        assert!(self.gpu.get(0, 4 * KIB) == guard(4 * KIB));
    }

    /// Submits one request for each `size` bytes of the buffer, with its index as cookie.
    pub fn submit_all(&self, way: Direction, file: &File, buffer: &Region, size: u64) -> usize {
        let request = |index| {
            (
                io(way, file, index * size, buffer, index * size, size),
                index,
            )
        };
        let requests: Vec<_> = (0..buffer.size() / size).map(request).collect();
        assert_eq!(self.module.submit(&requests).unwrap(), requests.len());
        requests.len()
    }

    /// The outcomes of cookies 0 to `count`, each of which must come once.
    pub fn reap_all(&self, count: usize) -> Vec<Outcome> {
        let mut completions = Vec::new();
        self.module
            .reap(&mut completions, count, Some(PATIENCE))
            .unwrap();
        completions.sort_by_key(|completion| completion.cookie);
        assert!(
            completions.iter().map(|it| it.cookie).eq(0..count as u64),
            "{completions:?}"
        );
        completions.iter().map(|it| it.outcome).collect()
    }

    pub fn gpu_state(&self) -> sysfs::Gpu {
        let mut gpus = sysfs::gpus().unwrap().into_iter();
        gpus.find(|gpu| gpu.address == self.gpu.address).unwrap()
    }
}

pub fn io<'a>(
    direction: Direction,
    file: &'a File,
    file_offset: u64,
    region: &'a Region,
    region_offset: u64,
    len: u64,
) -> Io<'a> {
    Io {
        fd: file.as_fd(),
        region,
        region_offset,
        file_offset,
        len,
        direction,
    }
}

pub fn outcome(bytes: u64, stop: Stop) -> Outcome {
    Outcome::new(bytes, stop)
}

pub fn done(bytes: u64) -> Outcome {
    outcome(bytes, Stop::Done)
}

pub fn refused(refusal: Refusal) -> Outcome {
    outcome(0, Stop::Refused(refusal))
}

pub fn failed(errno: i32) -> Outcome {
    outcome(0, Stop::Failed(errno))
}

#[track_caller]
pub fn refusal_of(registration: Result<Region, Error>) -> Refusal {
    match registration {
        Err(Error::Refused(refusal)) => refusal,
        other => panic!("not refused: {other:?}"),
    }
}

#[track_caller]
pub fn errno_of<T: std::fmt::Debug>(result: std::io::Result<T>) -> i32 {
    result.unwrap_err().raw_os_error().unwrap()
}

pub fn guard(len: u64) -> Vec<u8> {
    vec![GUARD; len as usize]
}

/// Different bytes at each call, so that stale data never passes, and the same in each run.
pub fn noise(len: u64) -> Vec<u8> {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(CALLS.fetch_add(1, Relaxed)).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{script}: {errors}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Writes a file of the module's in sysfs.
pub fn control(name: &str, text: &str) -> std::io::Result<()> {
    fs::write(format!("{}/{name}", sysfs::ROOT), text)
}

pub fn read_number(path: &str) -> u64 {
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// Whether the guest's kernel has `CONFIG_PCI_P2PDMA`.
pub fn has_p2pdma() -> bool {
    !std::env::var("LAB_P2PDMA").unwrap().is_empty()
}

/// Whether the guest's kernel is this Linux or later. The lab's version numbers tell the truth.
pub fn is_linux_from(major: u32, minor: u32) -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let numbers = release
        .split(['.', '+'])
        .map_while(|part| part.parse::<u32>().ok());
    numbers.ge([major, minor])
}

pub fn in_flight() -> u64 {
    sysfs::counters().unwrap().in_flight
}

pub fn reload_module() {
    sh("rmmod gpudio && insmod $LAB_MODULE");
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(
            started.elapsed() < PATIENCE,
            "timed out waiting until {what}"
        );
        thread::sleep(Duration::from_millis(5));
    }
}

/// Runs `action` on a thread that belongs to `user` and has no capabilities.
pub fn as_user<T: Send>(user: u32, action: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let run = || {
            // SAFETY: unlike libc's wrapper, the bare call changes only this thread.
            let status = unsafe { libc::syscall(libc::SYS_setresuid, user, user, user) };
            assert_eq!(status, 0);
            action()
        };
        scope.spawn(run).join().unwrap()
    })
}

/// Sets a limit until dropped.
pub struct Lowered(Limit, u64);

impl Lowered {
    pub fn new(limit: Limit, value: u64) -> Self {
        let old = limit.get().unwrap();
        limit.set(value).unwrap();
        Self(limit, old)
    }
}

impl Drop for Lowered {
    fn drop(&mut self) {
        self.0.set(self.1).unwrap();
    }
}

/// Calls an ioctl of the module without the library's checks.
///
/// # Safety
///
/// Each pointer in the argument must be valid, or point to nothing that is mapped.
pub unsafe fn raw_ioctl<T>(module: &Module, command: u32, argument: *mut T) -> std::io::Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(module.as_fd().as_raw_fd(), command.into(), argument) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}
