//! A seeded fuzzer of the ioctls. Two threads share one open node; most fields are plausible, so
//! that calls get deep, and a few are wild. `FUZZ_CALLS` and `FUZZ_SEED` set the run.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use gpudio::internal::abi::*;

use crate::rig::*;

const THREADS: u64 = 2;
/// The exported ranges of the BAR, in two pagemaps, each with guard bytes around it.
const RANGES: [[u64; 2]; 2] = [[64 * MIB + 64 * KIB, 128 * KIB], [64 * KIB, 128 * KIB]];
const SPAN: u64 = 256 * KIB;
const EDGES: [u64; 9] = [
    0,
    1,
    511,
    1 << 30,
    (1 << 30) + 4096,
    1 << 44,
    (1 << 63) - 4096,
    1 << 63,
    !4095,
];
/// Nothing of this process is mapped at any of these.
const BAD_POINTERS: [u64; 4] = [0, 8, 0xffff_8880_0000_0000, u64::MAX - 8];

#[derive(Debug, Default)]
struct Tally {
    last_region: AtomicU64,
    accepted: AtomicU64,
    reaped: AtomicU64,
}

struct Fuzzer<'a> {
    rng: Rng,
    rig: &'a Rig,
    /// The dma-buf first.
    fds: &'a [RawFd],
    volume: &'a str,
    tally: &'a Tally,
    scratch: Vec<u8>,
}

impl Fuzzer<'_> {
    fn rarely(&mut self) -> bool {
        self.rng.u8(..32) == 0
    }

    fn or_wild(&mut self, plausible: u64) -> u64 {
        match self.rng.u8(..48) {
            0 => self.rng.u64(..),
            1 => self.rng.choice(EDGES).unwrap(),
            _ => plausible,
        }
    }

    fn or_bad<T>(&mut self, pointer: *const T) -> u64 {
        if self.rarely() {
            self.rng.choice(BAD_POINTERS).unwrap()
        } else {
            pointer as u64
        }
    }

    fn span(&mut self, limit: u64) -> u64 {
        let unit = if self.rng.u8(..4) == 0 { 512 } else { 4096 };
        let plausible = self.rng.u64(..=limit / unit) * unit;
        self.or_wild(plausible)
    }

    fn flags(&mut self) -> u32 {
        if self.rarely() { self.rng.u32(..4) } else { 0 }
    }

    fn fd(&mut self) -> RawFd {
        *self.rng.choice(self.fds).unwrap()
    }

    fn gpu(&mut self) -> gpudio_pci_address {
        let mut raw = gpudio_pci_address::from(self.rig.gpu.address);
        if self.rarely() {
            (raw.bus, raw.device) = (self.rng.u8(..12), self.rng.u8(..2) * self.rng.u8(..));
            raw.domain = self.or_wild(0) as u32;
        }
        raw
    }

    fn region(&mut self) -> u64 {
        let recent = self
            .tally
            .last_region
            .load(Relaxed)
            .saturating_sub(self.rng.u64(..3));
        self.or_wild(recent)
    }

    fn request(&mut self) -> gpudio_request {
        let direction = self.rng.u64(..2);
        gpudio_request {
            cookie: self.rng.u64(..),
            region: self.region(),
            region_offset: self.span(SPAN / 2),
            file_offset: self.span(SPAN),
            length: self.span(SPAN / 8),
            fd: self.fd(),
            direction: self.or_wild(direction) as u16,
            flags: self.flags() as u16,
        }
    }

    /// Calls with `argument` at the start of a larger buffer, under a size that may be wrong.
    fn call<T: Copy>(&mut self, command: u32, argument: T) -> std::io::Result<T> {
        let mut buffer = [0u64; 512];
        let pointer = buffer.as_mut_ptr().cast::<T>();
        let size = size_of::<T>() as u64 + if self.rarely() { self.rng.u64(..64) } else { 0 };
        // SAFETY: the buffer holds any argument of up to a page, which is the most that the module
        // takes. Every pointer in it is valid for the count beside it, or one of the bad ones.
        unsafe {
            pointer.write(argument);
            pointer.cast::<u32>().write(self.or_wild(size) as u32);
            raw_ioctl(&self.rig.module, command, pointer).map(|()| pointer.read())
        }
    }

    fn step(&mut self) {
        match self.rng.u8(..100) {
            0..8 => self.register(),
            8..14 => {
                let call = gpudio_deregister {
                    size: 0,
                    flags: self.flags(),
                    region: self.region(),
                };
                let _ = self.call(GPUDIO_IOCTL_DEREGISTER, call);
            }
            14..22 => self.query(),
            22..60 => self.transfer(),
            60..78 => self.submit(),
            78..96 => self.reap(),
            96 => drop(self.call(GPUDIO_IOCTL_INFO, gpudio_info::default())),
            97 => {
                let command = (GPUDIO_IOCTL_TYPE << 8) | self.rng.u32(7..256);
                assert_eq!(
                    errno_of(self.call(command, gpudio_info::default())),
                    libc::ENOTTY
                );
            }
            98 => control("fail_step", &self.rng.u8(1..12).to_string()).unwrap(),
            _ => {
                let words = self
                    .rng
                    .choice(["", "", "", "read-only", "failed"])
                    .unwrap();
                let _ = self.rig.try_enable(self.volume, words);
            }
        }
    }

    fn register(&mut self) {
        let call = gpudio_register {
            flags: self.flags(),
            gpu: self.gpu(),
            offset: if self.rarely() { self.span(SPAN) } else { 0 },
            length: if self.rarely() { self.span(SPAN) } else { SPAN },
            dmabuf_fd: if self.rarely() {
                self.fd()
            } else {
                self.fds[0]
            },
            ..Default::default()
        };
        if let Ok(answer) = self.call(GPUDIO_IOCTL_REGISTER, call) {
            assert_eq!(answer.region == 0, answer.refusal != 0);
            self.tally.last_region.fetch_max(answer.region, Relaxed);
        }
    }

    fn query(&mut self) {
        let mut devices = [0u8; 4 * 4096];
        let call = gpudio_query {
            flags: self.flags(),
            gpu: self.gpu(),
            devices: self.or_bad(devices.as_mut_ptr()),
            device_size: self.or_wild(size_of::<gpudio_device>() as u64) as u32,
            device_capacity: self.rng.u32(..=4),
            fd: self.fd(),
            ..Default::default()
        };
        let _ = self.call(GPUDIO_IOCTL_QUERY, call);
    }

    fn scratch(&mut self) -> u64 {
        let pointer = self.scratch.as_mut_ptr();
        self.or_bad(pointer)
    }

    fn transfer(&mut self) {
        let call = gpudio_transfer {
            flags: self.flags(),
            scratch: self.scratch(),
            request: self.request(),
            ..Default::default()
        };
        if let Ok(gpudio_transfer {
            request,
            completion,
            ..
        }) = self.call(GPUDIO_IOCTL_TRANSFER, call)
        {
            assert!(completion.cookie == request.cookie && completion.bytes <= request.length);
            assert_eq!(
                completion.stop == GPUDIO_STOP_DONE,
                completion.bytes == request.length && completion.detail == 0
            );
        }
    }

    fn submit(&mut self) {
        let requests: Vec<_> = (0..self.rng.u8(..6)).map(|_| self.request()).collect();
        let call = gpudio_submit {
            flags: self.flags(),
            scratch: self.scratch(),
            requests: self.or_bad(requests.as_ptr()),
            request_size: if self.rarely() {
                self.rng.u32(..48)
            } else {
                48
            },
            count: if self.rarely() {
                GPUDIO_MAX_BATCH + 1
            } else {
                requests.len() as u32
            },
            ..Default::default()
        };
        if let Ok(answer) = self.call(GPUDIO_IOCTL_SUBMIT, call) {
            self.tally
                .accepted
                .fetch_add(answer.accepted.into(), Relaxed);
        }
    }

    fn reap(&mut self) {
        let mut completions = [0u8; 8 * 4096];
        let call = gpudio_reap {
            flags: self.flags(),
            completions: self.or_bad(completions.as_mut_ptr()),
            timeout_ns: self.rng.u64(..200_000),
            completion_size: self.or_wild(size_of::<gpudio_completion>() as u64) as u32,
            capacity: self.rng.u32(..=8),
            minimum: self.rng.u32(..3),
            ..Default::default()
        };
        if let Ok(answer) = self.call(GPUDIO_IOCTL_REAP, call) {
            self.tally.reaped.fetch_add(answer.count.into(), Relaxed);
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    let text = std::env::var(name).unwrap_or_default();
    if text.is_empty() {
        default
    } else {
        text.parse().unwrap()
    }
}

#[test]
#[ignore = "needs the lab"]
fn random_calls_stay_within_their_buffers_and_lose_no_completion() {
    let (calls, seed) = (setting("FUZZ_CALLS", 6000), setting("FUZZ_SEED", 1));
    let (rig, raw, formatted) = (Rig::new(), disk("a"), disk("b"));
    rig.enable(&raw, "");
    rig.enable(&formatted, "");
    let _limits = (
        Lowered::new(Limit::Regions, 4096),
        Lowered::new(Limit::Requests, 256),
    );
    let (mount, constant) = (Mount::new(&formatted, EXT4, ""), noise(SPAN));
    mount.file("constant", &constant);
    let files = [
        open(&raw),
        open(&raw),
        mount.file("dense", &noise(SPAN - 1000)),
        mount.file("sparse", &[]),
        File::open(mount.path("constant")).unwrap(),
        open("/tmp/fuzzed"),
    ];
    let dmabuf = rig.gpu.export(&RANGES);
    let mut fds = vec![dmabuf.as_raw_fd(), rig.module.as_fd().as_raw_fd(), -1];
    fds.extend(files.iter().chain(&files).map(File::as_raw_fd));
    let guards = RANGES.map(|[start, len]| [start - 64 * KIB, start + len]);
    guards
        .as_flattened()
        .iter()
        .for_each(|&at| rig.gpu.put(at, &guard(64 * KIB)));

    let (tally, before) = (Tally::default(), sysfs::counters().unwrap());
    std::thread::scope(|scope| {
        for thread in 0..THREADS {
            let mut fuzzer = Fuzzer {
                rng: Rng::with_seed(seed * THREADS + thread),
                rig: &rig,
                fds: &fds,
                volume: &raw,
                tally: &tally,
                scratch: vec![0; GPUDIO_SCRATCH_SIZE as usize],
            };
            scope.spawn(move || (0..calls / THREADS).for_each(|_| fuzzer.step()));
        }
    });
    control("fail_step", "0").unwrap();

    let owed = (tally.accepted.load(Relaxed) - tally.reaped.load(Relaxed)) as usize;
    assert_eq!(
        rig.module
            .reap(&mut Vec::new(), owed, Some(PATIENCE))
            .unwrap(),
        owed
    );
    assert!(
        guards
            .as_flattened()
            .iter()
            .all(|&at| rig.gpu.get(at, 64 * KIB) == guard(64 * KIB))
    );
    assert!(load(&files[4], 0, SPAN) == constant);
    let after = sysfs::counters().unwrap();
    let (reads, writes) = (
        after.read.ops - before.read.ops,
        after.write.ops - before.write.ops,
    );
    println!(
        "seed {seed}: {calls} calls, {reads} reads and {writes} writes at the disk, {tally:?}"
    );
    assert!(after.in_flight == 0 && reads.min(writes) > calls / 100);
}
