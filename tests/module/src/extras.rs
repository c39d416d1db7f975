//! Refusals of features that a distribution's kernel has and the debug kernel lacks.

use std::fs::File;
use std::os::fd::AsRawFd;

use crate::rig::*;

const KEY: &str = "000102030405060708090a0b0c0d0e0f";

#[test]
#[ignore = "needs the lab"]
fn btrfs() {
    let (rig, node) = (Rig::new(), disk("a"));
    rig.enable(&node, "");
    let mount = Mount::new(&node, "mkfs.btrfs -qfK", "");
    rig.check_refused(Write, &mount.file("any", &noise(8 * KIB)), Refusal::Btrfs);
}

#[test]
#[ignore = "needs the lab"]
fn raid5() {
    let rig = Rig::new();
    let array = Array::new(5, &[&disk("a"), &disk("b"), &disk("c")]);
    rig.check_refused(Read, &open(array.node), Refusal::ParityRaid);
}

#[test]
#[ignore = "needs the lab"]
fn a_linear_volume_that_turns_into_dm_crypt() {
    let (rig, node) = (Rig::new(), disk("a"));
    let mapper = Mapper::linear(&node);
    rig.enable(mapper.node, "lvm");
    mapper.reload(&format!("crypt aes-ecb {KEY} 0 {node} 0"));
    rig.check_refused(Read, &open(mapper.node), Refusal::MapperTarget);
    assert_eq!(
        errno_of(rig.try_enable(mapper.node, "lvm")),
        libc::EOPNOTSUPP
    );
}

#[test]
#[ignore = "needs the lab"]
fn verity_and_encryption() {
    const ENABLE_VERITY: u64 = 0x4080_6685;
    let (rig, node) = (Rig::new(), disk("a"));
    rig.enable(&node, "");
    let mount = Mount::new(&node, &format!("{EXT4} -O verity"), "");
    drop(mount.file("sealed", &noise(8 * KIB)));
    let file = File::open(mount.path("sealed")).unwrap();
    // Version 1, SHA-256, blocks of 4096 bytes.
    let mut settings = [0u32; 32];
    settings[..3].copy_from_slice(&[1, 1, 4096]);
    // SAFETY: the argument is a whole `fsverity_enable_arg`, without pointers.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), ENABLE_VERITY, &settings) };
    assert_eq!(status, 0);
    rig.check_refused(Read, &file, Refusal::Verity);
    drop((file, mount));

    let mount = Mount::new(
        &node,
        &format!("{EXT4} -O encrypt"),
        "test_dummy_encryption",
    );
    rig.check_refused(
        Read,
        &mount.file("secret", &noise(8 * KIB)),
        Refusal::Encrypted,
    );
}

#[test]
#[ignore = "needs the lab"]
fn an_xfs_realtime_file_is_not_on_the_enabled_disk() {
    let (rig, node, other) = (Rig::new(), disk("a"), disk("b"));
    rig.enable(&node, "");
    let mkfs = format!("{XFS} -d rtinherit=1 -r rtdev={other}");
    let mount = Mount::new(&node, &mkfs, &format!("rtdev={other}"));
    rig.check_refused(Read, &mount.file("any", &noise(8 * KIB)), Refusal::Realtime);
}

#[test]
#[ignore = "needs the lab"]
fn a_namespace_with_protection_information() {
    let (rig, node) = (Rig::new(), disk("c"));
    rig.enable(&node, "");
    // The command fails after formatting if it cannot read the partition table again.
    sh(&format!(
        "nvme format --force --lbaf=1 --pi=1 {node} || true"
    ));
    let _undo = Undo(format!("nvme format --force --lbaf=0 {node}; true"));
    rig.check_refused(Read, &open(&node), Refusal::Integrity);
}
