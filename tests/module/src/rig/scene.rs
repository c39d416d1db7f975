//! I/O in flight for a fault to meet, and the checks that follow the fault.
//!
//! A suspended device-mapper volume holds the requests, so the fault is sure to meet them. They
//! then drain through a throttled disk, so that DMA is still landing while the module waits.

use std::fs::File;
use std::thread;
use std::time::Duration;

use super::*;

pub const COUNT: u64 = 64;
pub const SIZE: u64 = 16 * KIB;
pub const TOTAL: u64 = COUNT * SIZE;

pub struct Scene {
    pub file: File,
    pub data: Vec<u8>,
    pub mapper: Mapper,
    pub rig: Rig,
}

impl Scene {
    pub fn new() -> Self {
        Self::on("slow")
    }

    pub fn on(serial: &str) -> Self {
        let (rig, mapper) = (Rig::new(), Mapper::linear(&disk(serial)));
        rig.enable(mapper.node, "lvm");
        let (file, data) = (open(mapper.node), noise(TOTAL));
        store(&file, 0, &data);
        Self {
            file,
            data,
            mapper,
            rig,
        }
    }

    pub fn start_reads(&self) -> Region {
        let buffer = self.rig.buffer(0, TOTAL);
        self.mapper.hold();
        self.rig.submit_all(Read, &self.file, &buffer, SIZE);
        assert_eq!(in_flight(), COUNT);
        buffer
    }

    /// Checks that all the data has landed, and that nothing lands later.
    pub fn check_quiet(&self) {
        assert!(self.rig.gpu.get(0, TOTAL) == self.data);
        self.rig.gpu.put(0, &guard(TOTAL));
        eventually("the disk is idle", || in_flight() == 0);
        assert!(self.rig.gpu.get(0, TOTAL) == guard(TOTAL));
        assert_eq!(self.rig.gpu_state().registered_bytes, 0);
    }

    /// Checks that the module unloads, loads and works.
    pub fn finish(self) {
        drop(self);
        check_recovery();
    }
}

pub fn check_recovery() {
    reload_module();
    let (rig, node) = (Rig::new(), disk("a"));
    rig.enable(&node, "");
    rig.check_both_ways(&open(node), 0, 64 * KIB);
}

/// Checks that `action` waits until `release` has run.
pub fn check_waits(action: impl FnOnce() + Send, release: impl FnOnce()) {
    thread::scope(|scope| {
        let waiter = scope.spawn(action);
        thread::sleep(Duration::from_millis(150));
        let waited = !waiter.is_finished();
        release();
        assert!(waited);
    });
}

/// Fails each step of `attempt` in turn, until it has none left. Returns how many it has.
pub fn fail_each_step(mut attempt: impl FnMut() -> bool, mut check: impl FnMut()) -> u64 {
    for step in 1.. {
        control("fail_step", &step.to_string()).unwrap();
        let succeeded = attempt();
        let unused = read_number(&format!("{}/fail_step", sysfs::ROOT));
        control("fail_step", "0").unwrap();
        assert_eq!(succeeded, unused != 0, "step {step}");
        if succeeded {
            return step - 1;
        }
        check();
    }
    unreachable!()
}
