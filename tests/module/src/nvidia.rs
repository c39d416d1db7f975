//! What NVIDIA's driver adds, acted out by the test exporter under a translating IOMMU.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};

use crate::rig::scene::*;
use crate::rig::*;

const RUN: u64 = 64 * KIB;
const OUTSIDE_BAR: u32 = 1;
const BAR_FULL: u32 = 2;
const SERIES: [&str; 3] = ["series=535", "series=580", "series=615"];

fn restart_exporter(parameters: &str) -> (Rig, fs::File) {
    drop(Undo("rmmod lab_exporter".into()));
    sh(&format!("insmod $LAB_EXPORTER {parameters}"));
    let (rig, node) = (Rig::new(), disk("a"));
    rig.enable(&node, "");
    (rig, open(node))
}

fn mappings() -> u64 {
    read_number("/sys/class/misc/lab-gpu0/mappings")
}

/// Adds or removes nvidia-uvm's pagemap. Removing waits for those who hold it.
fn set_uvm_pagemap(present: bool) {
    fs::write(
        "/sys/class/misc/lab-gpu0/uvm",
        if present { "1" } else { "0" },
    )
    .unwrap();
}

/// Another program's mapping of a part of the BAR.
struct BarMapping {
    at: *mut libc::c_void,
    len: usize,
    physical: u64,
}

impl BarMapping {
    /// `resource2` asks for an uncached mapping, and `resource2_wc` for a write-combined one.
    fn new(gpu: PciAddress, name: &str, offset: u64, len: u64) -> Self {
        let resource = open(gpu::folder(gpu).join(name));
        let (anywhere, fd, len) = (std::ptr::null_mut(), resource.as_raw_fd(), len as usize);
        let (access, kind) = (libc::PROT_READ, libc::MAP_SHARED);
        // SAFETY: a new mapping disturbs nothing.
        let at = unsafe { libc::mmap(anywhere, len, access, kind, fd, offset as i64) };
        assert_ne!(at, libc::MAP_FAILED, "{}", std::io::Error::last_os_error());
        let bars = fs::read_to_string(gpu::folder(gpu).join("resource")).unwrap();
        let start = &bars.lines().nth(2).unwrap()[2..18];
        let physical = u64::from_str_radix(start, 16).unwrap() + offset;
        Self { at, len, physical }
    }

    /// The type that the kernel gave it, which need not be the one that was asked for.
    fn cache_type(&self) -> String {
        let (start, end) = (self.physical, self.physical + self.len as u64);
        let entry = format!("[mem 0x{start:016x}-0x{end:016x}] ");
        let list = fs::read_to_string("/sys/kernel/debug/x86/pat_memtype_list").unwrap();
        let found = list.lines().find_map(|line| line.split_once(&entry));
        found.expect(&list).1.to_owned()
    }
}

impl Drop for BarMapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and unused.
        unsafe { libc::munmap(self.at, self.len) };
    }
}

fn driver(action: &str, gpu: PciAddress) {
    fs::write(
        format!("/sys/bus/pci/drivers/lab_exporter/{action}"),
        gpu.to_string(),
    )
    .unwrap();
}

#[test]
#[ignore = "needs the lab"]
fn scattered_runs_lead_to_the_right_pages() {
    let (rig, raw) = restart_exporter("");
    let group = gpu::folder(rig.gpu.address).join("iommu_group/type");
    assert!(fs::read_to_string(group).unwrap().starts_with("DMA"));
    rig.enable(&disk("nvme"), "");
    let mut starts: Vec<u64> = (0..64)
        .map(|run| run % 3 * 64 * MIB + 2 * run * RUN)
        .collect();
    fastrand::Rng::with_seed(1).shuffle(&mut starts);
    let region = rig
        .register(&starts.iter().map(|&start| [start, RUN]).collect::<Vec<_>>())
        .unwrap();
    let len = region.size();
    for file in [raw, open("/mnt/nvme/scattered")] {
        let data = noise(len);
        store(&file, 0, &data);
        starts
            .iter()
            .for_each(|&start| rig.gpu.put(start, &guard(2 * RUN)));
        assert_eq!(
            rig.module.transfer(io(Read, &file, 0, &region, 0, len)),
            done(len)
        );
        for (&start, run) in starts.iter().zip(data.chunks(RUN as usize)) {
            assert!(rig.gpu.get(start, 2 * RUN) == [run, &guard(RUN)].concat());
        }
        assert_eq!(
            rig.module
                .transfer(io(Write, &file, len, &region, 512, len - 4096)),
            done(len - 4096)
        );
        assert!(load(&file, len, len - 4096) == data[512..][..len as usize - 4096]);
    }
    assert_eq!(mappings(), 1);
    drop(region);
    assert_eq!(mappings(), 0);
}

#[test]
#[ignore = "needs the lab"]
fn memory_outside_the_bar_is_refused() {
    let (rig, _file) = restart_exporter("");
    let dmabuf = rig.gpu.export_with(&[[0, RUN]], OUTSIDE_BAR);
    assert_eq!(
        refusal_of(rig.module.register(dmabuf.as_fd(), rig.gpu.address, RUN)),
        Refusal::OutsideBar
    );
    let others = Gpu::open(1).export(&[[0, RUN]]);
    assert_eq!(
        refusal_of(rig.module.register(others.as_fd(), rig.gpu.address, RUN)),
        Refusal::OutsideBar
    );
    assert_eq!((mappings(), rig.gpu_state().pages_bytes), (0, 0));
}

#[test]
#[ignore = "needs the lab"]
fn on_each_series_the_command_proves_a_volume_and_copies_through_the_gpu() {
    let (from, to, len) = ("/mnt/nvme/original", "/mnt/nvme/copy", 2 * MIB);
    for series in SERIES {
        drop(restart_exporter(&format!("{series} peers=bridged")));
        sh("gpudio enable --gpu 0 /mnt/nvme");
        let data = noise(len);
        store(&open(from), 0, &data);
        let before = sysfs::counters().unwrap();
        sh(&format!("GPUDIO_ROUTE=direct gpudio cp {from} {to}"));
        let after = sysfs::counters().unwrap();
        assert_eq!(after.read.bytes - before.read.bytes, len, "{series}");
        assert_eq!(after.write.bytes - before.write.bytes, len, "{series}");
        assert!(fs::read(to).unwrap() == data, "{series}");
        fs::remove_file(to).unwrap();
    }
}

#[test]
#[ignore = "needs the lab"]
fn on_each_series_a_full_bar_is_named() {
    for series in SERIES {
        let (rig, _file) = restart_exporter(series);
        let dmabuf = rig.gpu.export_with(&[[0, RUN]], BAR_FULL);
        let registered = rig.module.register(dmabuf.as_fd(), rig.gpu.address, RUN);
        assert_eq!(refusal_of(registered), Refusal::BarFull, "{series}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_driver_that_allows_no_peer_is_named() {
    for series in ["series=580", "series=615"] {
        let (rig, _file) = restart_exporter(&format!("{series} peers=none"));
        let registered = rig.register(&[[0, RUN]]);
        assert_eq!(refusal_of(registered), Refusal::ExporterTopology);
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_region_outlives_the_drive_that_it_first_served() {
    let (rig, file) = restart_exporter("");
    let (buffer, data) = (rig.register(&[[0, RUN]]).unwrap(), noise(RUN));
    assert_eq!(rig.transfer(Read, &file, 0, &buffer, RUN), done(RUN));
    // Under a translating IOMMU, Linux 6.1's NVMe driver crashes at the last close of a drive that
    // was pulled while open, with or without the module.
    drop(file);
    let pulled = Pulled::drive(&disk("a"));
    let file = open("/mnt/nvme/other");
    store(&file, 0, &data);
    rig.enable(&disk("nvme"), "");
    assert_eq!(rig.transfer(Read, &file, 0, &buffer, RUN), done(RUN));
    assert!(rig.gpu.get(0, RUN) == data);
    drop((buffer, pulled));
}

#[test]
#[ignore = "needs the lab"]
fn later_mappings_get_the_cache_types_that_they_ask_for() {
    let (rig, file) = restart_exporter("series=535");
    // The first piece has the driver's doorbell and write-combined memory; the second has nothing.
    let region = rig.register(&[[0, 8 * MIB], [64 * MIB, 8 * MIB]]).unwrap();
    assert_eq!(rig.transfer(Read, &file, 0, &region, RUN), done(RUN));
    for (name, offset, len, expected) in [
        ("resource2_wc", 0, RUN, "write-combining"),
        ("resource2", 2 * MIB, RUN, "uncached-minus"),
        ("resource2_wc", 65 * MIB, RUN, "write-combining"),
        // Across pagemaps that took different types.
        ("resource2_wc", 2 * MIB - RUN, 2 * RUN, "write-combining"),
    ] {
        let mapping = BarMapping::new(rig.gpu.address, name, offset, len);
        assert_eq!(mapping.cache_type(), expected, "{name} at {offset}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn mixed_cache_types_cost_only_their_own_two_mebibytes_and_expose_nothing() {
    let (rig, file) = restart_exporter("");
    let address = rig.gpu.address;
    let others = [("resource2_wc", 6 * MIB), ("resource2", 6 * MIB + RUN)]
        .map(|(name, offset)| BarMapping::new(address, name, offset, RUN));
    let mixed = [[7 * MIB, RUN]];
    assert_eq!(refusal_of(rig.register(&mixed)), Refusal::WriteCombined);
    assert!(!gpu::folder(address).join("p2pmem/allocate").exists());
    assert_eq!(mappings(), 0);

    rig.check_both_ways(&file, 0, MIB);
    rig.register(&[[0, 6 * MIB], [8 * MIB, 56 * MIB]]).unwrap();
    assert_eq!(rig.gpu_state().pages_bytes, 62 * MIB);
    let types = others.each_ref().map(BarMapping::cache_type);
    assert_eq!(types, ["write-combining", "uncached-minus"]);
    drop(others);
    rig.register(&mixed).unwrap();
}

#[test]
#[ignore = "needs the lab"]
fn uvms_pagemap_is_used_and_no_region_delays_its_removal() {
    let (rig, file) = restart_exporter("series=580 iomap_wc=0");
    set_uvm_pagemap(true);
    rig.check_both_ways(&file, 0, MIB);
    assert_eq!(rig.gpu_state().pages_bytes, gpu::BAR_SIZE);

    std::thread::scope(|scope| {
        let buffer = rig.buffer(0, RUN);
        let removal = scope.spawn(|| set_uvm_pagemap(false));
        eventually("the pagemap is removed", || removal.is_finished());
        let read = || rig.transfer(Read, &file, 0, &buffer, RUN);
        assert_eq!(read(), refused(Refusal::ForeignPages));
        assert!(rig.gpu.get(0, RUN) == guard(RUN));

        // Pages of the module's own would be in the way of the next pagemap.
        assert_eq!(
            refusal_of(rig.register(&[[128 * MIB, RUN]])),
            Refusal::ForeignPages
        );
        set_uvm_pagemap(true);
        assert_eq!(read(), done(RUN));
        assert!(rig.gpu.get(0, RUN) == load(&file, 0, RUN));
    });

    // A driver that is loaded anew may have other options.
    drop(rig);
    let (rig, file) = restart_exporter("series=580");
    rig.check_read(&file, 0, MIB);
}

#[test]
#[ignore = "needs the lab"]
fn uvms_pagemap_may_come_and_go_between_requests() {
    let (rig, file) = restart_exporter("series=580 iomap_wc=0");
    set_uvm_pagemap(true);
    let (buffer, data) = (rig.buffer(0, RUN), noise(RUN));
    store(&file, 0, &data);
    std::thread::scope(|scope| {
        let uvm = scope.spawn(|| {
            [false, true]
                .repeat(4)
                .into_iter()
                .for_each(set_uvm_pagemap)
        });
        while !uvm.is_finished() {
            rig.gpu.put(0, &guard(RUN));
            let outcome = rig.transfer(Read, &file, 0, &buffer, RUN);
            if outcome != refused(Refusal::ForeignPages) {
                assert_eq!(outcome, done(RUN));
                assert!(rig.gpu.get(0, RUN) == data);
            }
        }
    });
    assert_eq!(rig.transfer(Read, &file, 0, &buffer, RUN), done(RUN));
}

#[test]
#[ignore = "needs the lab"]
fn a_region_borrows_no_pagemap_once_its_driver_is_leaving() {
    let (rig, file) = restart_exporter("series=580 iomap_wc=0");
    set_uvm_pagemap(true);
    let (buffer, gpu) = (rig.buffer(0, RUN), rig.gpu.address);
    std::thread::scope(|scope| {
        let (rig, buffer) = (rig, buffer);
        scope.spawn(|| driver("unbind", gpu));
        eventually("requests are refused", || {
            rig.transfer(Read, &file, 0, &buffer, RUN) == refused(Refusal::ForeignPages)
        });
    });
    driver("bind", gpu);
}

#[test]
#[ignore = "needs the lab"]
fn uvms_pagemap_outlasts_the_requests_at_the_disk() {
    drop(restart_exporter("series=580 iomap_wc=0"));
    set_uvm_pagemap(true);
    let scene = Scene::on("a");
    let buffer = scene.start_reads();
    check_waits(|| set_uvm_pagemap(false), || scene.mapper.release());
    let outcomes = scene.rig.reap_all(COUNT as usize);
    assert_eq!(outcomes, [done(SIZE); COUNT as usize]);
    drop(buffer);
    scene.check_quiet();
}

#[test]
#[ignore = "needs the lab"]
fn pages_outlive_the_module_and_are_found_again() {
    let (rig, file) = restart_exporter("");
    rig.check_read(&file, 0, MIB);
    drop(rig);
    reload_module();
    let rig = Rig::new();
    rig.enable(&disk("a"), "");
    rig.check_read(&file, 0, MIB);
    assert_eq!(rig.gpu_state().pages_bytes, 64 * MIB);
}

#[test]
#[ignore = "needs the lab"]
fn each_step_of_registration_may_fail() {
    let (rig, file) = restart_exporter("");
    let _limit = Lowered::new(Limit::Regions, 1);
    let register = || rig.register(&[[64 * MIB, RUN], [0, RUN]]).is_ok();
    let leaks_nothing = || assert_eq!((mappings(), rig.gpu_state().registered_bytes), (0, 0));
    assert!(fail_each_step(register, leaks_nothing) >= 8);
    rig.check_read(&file, 0, MIB);
    // A leaked reference to a pagemap would block this for ever.
    drop(rig);
    restart_exporter("");
}

#[test]
#[ignore = "needs the lab"]
fn an_unbind_waits_for_the_holders_while_registrations_fail_fast() {
    let (rig, file) = restart_exporter("");
    let (buffer, dmabuf) = (rig.buffer(0, RUN), rig.gpu.export(&[[0, RUN]]));
    let (module, gpu) = (rig.module.clone(), rig.gpu.address);
    std::thread::scope(|scope| {
        let unbind = scope.spawn(|| driver("unbind", gpu));
        eventually("registrations are refused", || {
            let registered = module.register(dmabuf.as_fd(), gpu, RUN);
            matches!(registered, Err(Error::Refused(Refusal::GpuBusy)))
        });
        assert_eq!(rig.transfer(Read, &file, 0, &buffer, RUN), done(RUN));
        assert!(!unbind.is_finished());
        drop((buffer, dmabuf, rig));
    });

    // With no driver, no pages may be added: they would make the next bind fail.
    let others = Gpu::open(1).export(&[[0, RUN]]);
    assert_eq!(
        refusal_of(module.register(others.as_fd(), gpu, RUN)),
        Refusal::NoGpuDriver
    );
    driver("bind", gpu);
    Rig::on(0).check_read(&file, 0, RUN);
}
