//! The guest's disks, and what the tests build on them. Each value undoes itself when dropped.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use gpudio::kernel::DeviceNumber;

use super::{eventually, sh};

/// The node of the NVMe namespace with this serial number; it may change when a drive returns.
pub fn disk(serial: &str) -> String {
    let mut node = None;
    eventually("the disk appears", || {
        node = fs::read_dir("/sys/block").unwrap().find_map(|entry| {
            let folder = entry.unwrap().path();
            let found = fs::read_to_string(folder.join("device/serial")).ok()?;
            let node = format!("/dev/{}", folder.file_name()?.to_str()?);
            (found.trim() == serial && Path::new(&node).exists()).then_some(node)
        });
        node.is_some()
    });
    node.unwrap()
}

/// A block device's folder in sysfs.
pub fn block_folder(node: &str) -> PathBuf {
    format!("/sys/dev/block/{}", number(node)).into()
}

pub fn number(node: &str) -> DeviceNumber {
    DeviceNumber::from_raw(fs::metadata(node).unwrap().rdev())
}

/// A field of a block device's `stat` file, counted from 0.
pub fn disk_stat(node: &str, field: usize) -> u64 {
    let line = fs::read_to_string(block_folder(node).join("stat")).unwrap();
    line.split_whitespace().nth(field).unwrap().parse().unwrap()
}

/// Opens for reading and writing, creating a file if need be.
pub fn open(path: impl AsRef<Path>) -> File {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    options.open(path).unwrap()
}

pub fn store(file: &File, offset: u64, bytes: &[u8]) {
    file.write_all_at(bytes, offset).unwrap();
    file.sync_all().unwrap();
}

pub fn load(file: &File, offset: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

/// Gives `posix_fadvise` advice about a file's first mebibyte.
pub fn advise(file: &File, advice: i32) {
    // SAFETY: the call takes only numbers.
    let status = unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 1 << 20, advice) };
    assert_eq!(status, 0);
}

/// A shell command that runs on drop.
pub struct Undo(pub String);

impl Drop for Undo {
    fn drop(&mut self) {
        // A worker thread's last reference to a file is dropped a moment later.
        let script = format!(
            "for _ in 1 2 3 4 5 6 7 8; do {} && exit; sleep 0.2; done; exit 1",
            self.0
        );
        let output = Command::new("sh").args(["-c", &script]).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() || std::thread::panicking(),
            "{}: {errors}",
            self.0
        );
    }
}

/// A PCI function that is off the bus until this is dropped.
pub struct Pulled {
    _undo: Undo,
}

impl Pulled {
    pub fn function(folder: &Path) -> Self {
        fs::write(folder.join("remove"), "1").unwrap();
        Self {
            _undo: Undo("echo 1 >/sys/bus/pci/rescan".into()),
        }
    }

    /// The controller of a namespace that has one path.
    pub fn drive(node: &str) -> Self {
        Self::function(&block_folder(node).join("device/device"))
    }
}

pub const EXT4: &str = "mkfs.ext4 -qF -b 4096 -E nodiscard,assume_storage_prezeroed=1";
pub const XFS: &str = "mkfs.xfs -qfK";

pub struct Mount {
    pub folder: String,
    _undo: Undo,
}

impl Mount {
    pub fn new(node: &str, mkfs: &str, options: &str) -> Self {
        let folder = format!("/tmp/mount-{}", node.rsplit('/').next().unwrap());
        sh(&format!(
            "{mkfs} {node} && mount -m -o noatime,{options} {node} {folder}"
        ));
        Self {
            _undo: Undo(format!("umount {folder}")),
            folder,
        }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    pub fn file(&self, name: &str, contents: &[u8]) -> File {
        let file = open(self.path(name));
        file.set_len(0).unwrap();
        store(&file, 0, contents);
        file
    }
}

pub struct Array {
    pub node: &'static str,
    _undo: Undo,
}

impl Array {
    pub fn new(level: u32, legs: &[&str]) -> Self {
        let (node, count, legs) = ("/dev/md0", legs.len(), legs.join(" "));
        let shape = match level {
            0 => "--chunk=64",
            1 => "--size=32M --bitmap=none",
            _ => "--chunk=64 --size=32M --bitmap=none",
        };
        sh(&format!(
            "mdadm -C {node} -q --run --assume-clean -e 1.0 -l {level} -n {count} {shape} {legs}"
        ));
        Self {
            node,
            _undo: Undo(format!("mdadm -qS {node}")),
        }
    }
}

pub struct Mapper {
    pub node: &'static str,
    _undo: Undo,
}

impl Mapper {
    /// 256 MiB of one target, such as `linear /dev/nvme1n1 0`.
    pub fn new(target: &str) -> Self {
        sh(&format!("dmsetup create test --table '0 524288 {target}'"));
        Self {
            node: "/dev/mapper/test",
            _undo: Undo("dmsetup resume test; dmsetup remove test".into()),
        }
    }

    pub fn linear(node: &str) -> Self {
        Self::new(&format!("linear {node} 0"))
    }

    pub fn reload(&self, target: &str) {
        sh(&format!(
            "dmsetup reload test --table '0 524288 {target}' && dmsetup resume test"
        ));
    }

    /// Keeps all later I/O in flight until `release`, however slow or fast the machine is.
    pub fn hold(&self) {
        sh("dmsetup suspend --noflush --nolockfs test");
    }

    pub fn release(&self) {
        sh("dmsetup resume test");
    }
}
