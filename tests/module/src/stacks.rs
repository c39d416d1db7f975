//! Volumes of several devices, and the verdicts on them.

use std::fs;
use std::os::fd::AsFd;

use crate::rig::*;

fn kinds(verdict: &Verdict) -> Vec<(u32, DeviceKind)> {
    let devices = verdict.devices.iter();
    devices.map(|device| (device.depth, device.kind)).collect()
}

#[track_caller]
fn check_lapsed(rig: &Rig, file: &fs::File) {
    rig.check_refused(Read, file, Refusal::VerdictLapsed);
    assert!(sysfs::pairs().unwrap()[0].lapsed);
}

#[test]
#[ignore = "needs the lab"]
fn only_what_root_has_enabled_is_served() {
    let (rig, node) = (Rig::new(), disk("a"));
    let file = open(&node);
    rig.check_refused(Read, &file, Refusal::NotEnabled);
    assert_eq!(refusal_of(rig.register(&[[0, MIB]])), Refusal::NotEnabled);

    rig.enable(&node, "read-only");
    rig.check_read(&file, 0, 64 * KIB);
    rig.check_refused(Write, &file, Refusal::EnabledReadOnly);
    rig.check_refused(Read, &open(disk("b")), Refusal::NotEnabled);

    rig.enable(&node, "failed");
    rig.check_refused(Read, &file, Refusal::ProofFailed);

    let mut flags = PairFlags::default();
    flags.proved = true;
    sysfs::enable(rig.gpu.address, number(&node), flags, None).unwrap();
    rig.check_write(&file, 0, 64 * KIB);
    let pairs = sysfs::pairs().unwrap();
    assert_eq!(pairs.len(), 1);
    assert_eq!(
        (pairs[0].volume, pairs[0].flags, pairs[0].lapsed),
        (number(&node), flags, false)
    );

    sysfs::disable(rig.gpu.address, number(&node)).unwrap();
    rig.check_refused(Read, &file, Refusal::NotEnabled);
    assert_eq!(
        errno_of(sysfs::disable(rig.gpu.address, number(&node))),
        libc::ENOENT
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_trial_needs_no_verdict_and_leaves_none() {
    let rig = Rig::new();
    let (file, buffer, data) = (open(disk("a")), rig.buffer(0, 64 * KIB), noise(64 * KIB));
    store(&file, 0, &data);
    let trial = rig.module.trial();
    assert_eq!(
        trial.query(file.as_fd(), rig.gpu.address).unwrap().write,
        Ok(())
    );
    assert_eq!(
        trial.transfer(io(Read, &file, 0, &buffer, 0, 64 * KIB)),
        done(64 * KIB)
    );
    assert!(rig.gpu.get(0, 64 * KIB) == data);
    rig.check_refused(Read, &file, Refusal::NotEnabled);
}

#[test]
#[ignore = "needs the lab"]
fn malformed_lines_enable_nothing() {
    let (rig, node) = (Rig::new(), disk("a"));
    let gpu = rig.gpu.address;
    for (line, errno) in [
        (gpu.to_string(), libc::EINVAL),
        (format!("gpu {node}"), libc::EINVAL),
        (format!("{gpu} 99999:1"), libc::EINVAL),
        (format!("{gpu} {node} quickly"), libc::EINVAL),
        (format!("{gpu} /dev/{}", "x".repeat(300)), libc::EINVAL),
        (format!("{gpu} /dev/null"), libc::ENODEV),
        (format!("{gpu} 4000:1"), libc::ENODEV),
        (format!("00ff:00:00.0 {node}"), libc::ENODEV),
        (format!("{gpu} {node} layout=1"), libc::ESTALE),
    ] {
        assert_eq!(errno_of(control("enable", &line)), errno, "{line}");
    }
    assert_eq!(sysfs::pairs().unwrap(), []);
}

#[test]
#[ignore = "needs the lab"]
fn a_disk_covers_its_partitions_but_not_the_reverse() {
    let (rig, node) = (Rig::new(), disk("b"));
    sh(&format!("echo 2048,65536 | sfdisk -q {node}"));
    let _undo = Undo(format!("wipefs -qaf {node} && blockdev --rereadpt {node}"));
    let partition = format!("{node}p1");
    let file = open(&partition);
    rig.enable(&node, "");
    rig.check_both_ways(&file, 0, 64 * KIB);
    assert_eq!(
        rig.query(&file).volume().unwrap().number,
        Some(number(&partition))
    );

    sysfs::disable(rig.gpu.address, number(&node)).unwrap();
    rig.enable(&partition, "");
    rig.check_read(&file, 0, 64 * KIB);
    rig.check_refused(Read, &open(&node), Refusal::NotEnabled);
    let buffer = rig.buffer(0, 64 * KIB);
    let past_the_end = rig.transfer(Read, &file, 32 * MIB - 512, &buffer, 64 * KIB);
    assert_eq!(past_the_end, outcome(512, Stop::EndOfFile { tail: 0 }));
}

#[test]
#[ignore = "needs the lab"]
fn a_stripe_goes_direct_on_every_leg() {
    let (rig, legs) = (Rig::new(), [disk("a"), disk("b")]);
    let array = Array::new(0, &[&legs[0], &legs[1]]);
    let file = open(array.node);
    let verdict = rig.query(&file);
    assert_eq!(
        kinds(&verdict),
        [
            (0, DeviceKind::Stripe),
            (1, DeviceKind::Nvme),
            (1, DeviceKind::Nvme)
        ]
    );
    for node in &legs {
        let leg = verdict
            .legs()
            .find(|leg| leg.number == Some(number(node)))
            .unwrap();
        let controller = fs::canonicalize(block_folder(node).join("device/device")).unwrap();
        assert!(controller.ends_with(leg.controller.unwrap().to_string()));
    }
    rig.enable(array.node, &format!("layout={:x}", verdict.layout));
    rig.check_both_ways(&file, 4 * KIB, MIB);
}

#[test]
#[ignore = "needs the lab"]
fn mirrors_are_read_freely_and_written_by_opt_in() {
    let (rig, legs) = (Rig::new(), [disk("a"), disk("b")]);
    for level in [1, 10] {
        let array = Array::new(level, &[&legs[0], &legs[1]]);
        let file = open(array.node);
        assert!(rig.query(&file).opt_ins.mirror_writes);
        rig.enable(array.node, "");
        rig.check_read(&file, 0, MIB);
        rig.check_refused(Write, &file, Refusal::MirrorWritesOff);
        rig.enable(array.node, "mirror-writes");
        rig.check_write(&file, 0, MIB);

        let (written, buffer) = (rig.gpu.get(0, MIB), rig.buffer(MIB, MIB));
        for leg in &legs {
            let leg = fs::File::open(leg).unwrap();
            let request = io(Read, &leg, 0, &buffer, 0, MIB);
            assert_eq!(rig.module.trial().transfer(request), done(MIB));
            assert!(rig.gpu.get(MIB, MIB) == written);
        }
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_verdict_lapses_when_a_leg_comes_or_goes() {
    let (rig, legs) = (Rig::new(), [disk("a"), disk("b"), disk("c")]);
    let array = Array::new(1, &[&legs[0], &legs[1]]);
    let file = open(array.node);
    let layout = rig.query(&file).layout;
    rig.enable(array.node, "");
    sh(&format!("mdadm -q {} --add-spare {}", array.node, legs[2]));
    check_lapsed(&rig, &file);
    assert_eq!(
        errno_of(rig.try_enable(array.node, &format!("layout={layout:x}"))),
        libc::ESTALE
    );

    rig.enable(array.node, "");
    rig.check_read(&file, 0, 64 * KIB);
    sh(&format!("mdadm -q {} --remove {}", array.node, legs[2]));
    check_lapsed(&rig, &file);
}

#[test]
#[ignore = "needs the lab"]
fn lvm_is_by_opt_in_and_lapses_with_its_legs() {
    let (rig, legs) = (Rig::new(), [disk("a"), disk("b")]);
    let mapper = Mapper::linear(&legs[0]);
    let file = open(mapper.node);
    assert_eq!(errno_of(rig.try_enable(mapper.node, "")), libc::EOPNOTSUPP);
    rig.check_refused(Read, &file, Refusal::LvmOff);
    rig.enable(mapper.node, "lvm");
    rig.check_both_ways(&file, 0, MIB);

    // The legs change under a request that was admitted before.
    let buffer = rig.buffer(0, 64 * KIB);
    mapper.hold();
    rig.submit_all(Read, &file, &buffer, 64 * KIB);
    mapper.reload(&format!("striped 2 128 {} 0 {} 0", legs[0], legs[1]));
    assert_eq!(rig.reap_all(1), [refused(Refusal::VerdictLapsed)]);
    check_lapsed(&rig, &file);
    rig.enable(mapper.node, "lvm");
    rig.check_both_ways(&file, 0, MIB);
}

#[test]
#[ignore = "needs the lab"]
fn lvm_on_a_mirror_needs_both_opt_ins() {
    let rig = Rig::new();
    let array = Array::new(1, &[&disk("a"), &disk("b")]);
    sh(&format!(
        "dmsetup create small --table '0 8192 linear {} 0'",
        array.node
    ));
    let (_undo, node) = (Undo("dmsetup remove small".into()), "/dev/mapper/small");
    let file = open(node);
    assert_eq!(
        rig.query(&file)
            .legs()
            .map(|leg| leg.depth)
            .collect::<Vec<_>>(),
        [2, 2]
    );
    rig.enable(node, "lvm");
    rig.check_refused(Write, &file, Refusal::MirrorWritesOff);
    rig.enable(node, "lvm mirror-writes");
    rig.check_both_ways(&file, 0, MIB);
}

#[test]
#[ignore = "needs the lab"]
fn multipath_lists_its_paths_and_lapses_with_them() {
    let (rig, node) = (Rig::new(), disk("multi"));
    let file = open(&node);
    let verdict = rig.query(&file);
    assert_eq!(
        kinds(&verdict),
        [
            (0, DeviceKind::Multipath),
            (1, DeviceKind::Nvme),
            (1, DeviceKind::Nvme)
        ]
    );
    rig.enable(&node, "");
    rig.check_both_ways(&file, 0, MIB);

    let path = verdict.legs().next().unwrap();
    assert_eq!(path.number, None);
    fs::write(gpu::folder(path.controller.unwrap()).join("remove"), "1").unwrap();
    check_lapsed(&rig, &file);
    rig.enable(&node, "");
    rig.check_read(&file, 0, MIB);
    fs::write("/sys/bus/pci/rescan", "1").unwrap();
    eventually("the path returns", || rig.query(&file).legs().count() == 2);
    check_lapsed(&rig, &file);
}

#[test]
#[ignore = "needs the lab"]
fn multipath_lapses_when_a_known_controller_gains_the_namespace_and_not_for_other_disks() {
    let (rig, node) = (Rig::new(), disk("multi"));
    let file = open(&node);
    let paths = |count| {
        eventually("the paths change", || {
            rig.query(&file).legs().count() == count
        })
    };
    paths(2);
    let path = rig.query(&file).legs().next().unwrap().name.clone();
    let folder = fs::canonicalize(format!("/sys/class/block/{path}/device")).unwrap();
    let controller = folder.file_name().unwrap().to_str().unwrap();
    let id = read_number(&format!("{}/cntlid", folder.display()));
    let change = |how| {
        sh(&format!(
            "nvme {how}-ns /dev/{controller} -n 1 -c {id}; nvme ns-rescan /dev/{controller}"
        ))
    };
    change("detach");
    paths(1);
    rig.enable(&node, "");
    drop(Mapper::linear(&disk("a")));
    rig.check_read(&file, 0, 64 * KIB);
    change("attach");
    paths(2);
    check_lapsed(&rig, &file);
}

#[test]
#[ignore = "needs the lab"]
fn a_disk_may_go_while_it_is_being_enabled() {
    let (rig, leg) = (Rig::new(), disk("a"));
    let volume = number(Mapper::linear(&leg).node).to_string();
    let mut enabled = 0;
    std::thread::scope(|scope| {
        let churn = scope.spawn(|| (0..10).for_each(|_| drop(Mapper::linear(&leg))));
        while !churn.is_finished() {
            match rig.try_enable(&volume, "lvm") {
                Ok(()) => enabled += 1,
                refused => assert!([libc::ENODEV, libc::EOPNOTSUPP].contains(&errno_of(refused))),
            }
        }
    });
    assert!(enabled > 0 && sysfs::pairs().unwrap()[0].lapsed);
}

#[test]
#[ignore = "needs the lab"]
fn disks_without_peer_memory_are_refused_by_name() {
    let rig = Rig::new();
    rig.check_refused(Read, &open("/dev/lab/virtual"), Refusal::Virtio);
    assert_eq!(
        errno_of(rig.try_enable("/dev/lab/virtual", "")),
        libc::EOPNOTSUPP
    );

    let node =
        sh("modprobe loop; truncate -s 1M /mnt/nvme/image; losetup -f --show /mnt/nvme/image");
    let _undo = Undo(format!("losetup -d {node}"));
    rig.check_refused(Read, &open(&node), Refusal::Loop);

    let array = Array::new(0, &[&disk("a"), "/dev/lab/virtual"]);
    rig.check_refused(Read, &open(array.node), Refusal::Virtio);
}

#[test]
#[ignore = "needs the lab"]
fn a_disk_that_comes_to_need_stable_writes_is_refused() {
    let (rig, node) = (Rig::new(), disk("a"));
    rig.enable(&node, "");
    let setting = block_folder(&node).join("queue/stable_writes");
    fs::write(&setting, "1").unwrap();
    let _undo = Undo(format!("echo 0 >{}", setting.display()));
    rig.check_refused(Write, &open(&node), Refusal::StableWrites);
}

#[test]
#[ignore = "needs the lab"]
fn a_stopped_array_can_be_made_again_and_is_not_trusted() {
    let (rig, legs) = (Rig::new(), [disk("a"), disk("b")]);
    let array = Array::new(0, &[&legs[0], &legs[1]]);
    rig.enable(array.node, "");
    drop(array);
    let array = Array::new(0, &[&legs[0], &legs[1]]);
    check_lapsed(&rig, &open(array.node));
}
