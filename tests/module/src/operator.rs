//! What an operator sees: the log, uevents, sysfs, tracepoints, fdinfo and the module's parameters.

use std::fs::{self, File};
use std::io::Read as _;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};

use crate::rig::scene::*;
use crate::rig::*;

/// The module's lines in the kernel log, since the last call.
fn take_log() -> Vec<String> {
    let log = sh("dmesg --read-clear --notime");
    let ours = log.lines().filter_map(|line| line.strip_prefix("gpudio: "));
    ours.map(str::to_owned).collect()
}

fn name(node: &str) -> &str {
    node.strip_prefix("/dev/").unwrap()
}

/// A pair's line in sysfs, without the volume's number.
fn state(gpu: PciAddress, volume: &str) -> String {
    let path = format!("{}/gpus/{gpu}/volumes/{volume}", sysfs::ROOT);
    let line = fs::read_to_string(path).unwrap();
    line.trim().split_once(' ').unwrap().1.to_owned()
}

/// The verdicts granted and lapsed, which the module and the GPU must agree on.
fn verdict_counts(gpu: PciAddress) -> [u64; 2] {
    let read = |folder: &str| {
        ["granted", "lapsed"]
            .map(|what| read_number(&format!("{}/{folder}/verdicts_{what}", sysfs::ROOT)))
    };
    assert_eq!(read("stats"), read(&format!("gpus/{gpu}/stats")));
    read("stats")
}

/// The kernel's uevents, as udev gets them.
struct Uevents(File);

impl Uevents {
    fn listen() -> Self {
        let kind = libc::SOCK_DGRAM | libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
        // SAFETY: the descriptor is new, and the address is valid for its size.
        unsafe {
            let fd = libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_KOBJECT_UEVENT);
            let mut address: libc::sockaddr_nl = std::mem::zeroed();
            (address.nl_family, address.nl_groups) = (libc::AF_NETLINK as u16, 1);
            let size = size_of_val(&address) as u32;
            assert_eq!(libc::bind(fd, (&raw const address).cast(), size), 0);
            Self(File::from_raw_fd(fd))
        }
    }

    /// Waits for one from the module, and gives the module's own variables.
    fn next(&mut self) -> Vec<String> {
        let (mut message, mut variables) = ([0; 4096], Vec::new());
        eventually("the module sends a uevent", || {
            let len = self.0.read(&mut message).unwrap_or(0);
            let text = String::from_utf8_lossy(&message[..len]);
            let ours = text.split('\0').filter(|it| it.starts_with("GPUDIO_"));
            variables = ours.map(str::to_owned).collect();
            text.starts_with("change@/devices/virtual/misc/gpudio\0")
        });
        variables
    }
}

#[test]
#[ignore = "needs the lab"]
fn an_idle_volumes_lapse_is_logged_counted_and_sent_once() {
    reload_module();
    let (rig, leg) = (Rig::new(), disk("b"));
    let (array, gpu) = (Array::new(1, &[&disk("a"), &leg]), rig.gpu.address);
    take_log();
    rig.enable(array.node, "proved mirror-writes");
    assert_eq!(verdict_counts(gpu), [1, 0]);

    let mut uevents = Uevents::listen();
    sh(&format!("mdadm -q {} --fail {leg}", array.node));
    let expected = [
        "GPUDIO_EVENT=lapse",
        &format!("GPUDIO_GPU={gpu}"),
        "GPUDIO_VOLUME=md0",
    ];
    assert_eq!(uevents.next(), expected);
    assert_eq!(
        state(gpu, "md0"),
        "lapsed proved mirror-writes cause=changed device=md0"
    );
    rig.check_refused(Read, &open(array.node), Refusal::VerdictLapsed);

    rig.enable(array.node, "failed");
    sysfs::disable(gpu, number(array.node)).unwrap();
    assert_eq!(verdict_counts(gpu), [1, 1]);
    let expected = [
        "enabled proved mirror-writes",
        "lapsed, since md0 has changed",
        "refused, since its proof failed",
        "disabled",
    ];
    assert_eq!(
        take_log(),
        expected.map(|what| format!("md0 with GPU {gpu}: {what}"))
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_request_that_outlasts_its_verdict_reports_no_lapse() {
    let scene = Scene::on("a");
    let (rig, _buffer) = (&scene.rig, scene.start_reads());
    sysfs::disable(rig.gpu.address, number(scene.mapper.node)).unwrap();
    take_log();
    scene.mapper.reload(&format!("linear {} 0", disk("b")));
    assert!(
        rig.reap_all(COUNT as usize)
            .contains(&refused(Refusal::VerdictLapsed))
    );
    assert_eq!(take_log(), [""; 0]);
}

#[test]
#[ignore = "needs the lab"]
fn a_pulled_leg_is_named_until_its_array_lets_go_of_it() {
    let (rig, leg) = (Rig::new(), disk("b"));
    let (array, gpu) = (Array::new(1, &[&disk("a"), &leg]), rig.gpu.address);
    let file = open(array.node);
    rig.enable(array.node, "");
    take_log();
    let pulled = Pulled::drive(&leg);
    rig.check_refused(Read, &file, Refusal::MissingDevice);
    let leg = name(&leg);
    assert_eq!(
        state(gpu, "md0"),
        format!("lapsed cause=removed device={leg}")
    );
    assert_eq!(
        take_log(),
        [format!(
            "md0 with GPU {gpu}: lapsed, since {leg} was removed"
        )]
    );

    // The cure that the refusal names.
    assert!(
        Refusal::MissingDevice
            .fix()
            .contains("--fail detached --remove detached")
    );
    sh(&format!(
        "mdadm -q {} --fail detached --remove detached",
        array.node
    ));
    rig.check_refused(Read, &file, Refusal::VerdictLapsed);
    rig.enable(array.node, "");
    rig.check_read(&file, 0, 64 * KIB);
    drop((file, array, pulled));
}

#[test]
#[ignore = "needs the lab"]
fn a_gpu_without_a_driver_or_off_the_bus_is_never_called_enabled() {
    let (rig, node) = (Rig::new(), disk("a"));
    let (other, file) = (Rig::on(1), open(&node));
    other.enable(&node, "");
    other.check_read(&file, 0, 64 * KIB);
    let gpu = other.gpu.address;
    drop(other);
    let query = || {
        rig.module
            .query(file.as_fd(), gpu)
            .unwrap()
            .allows(Read)
            .err()
    };
    let driver = fs::canonicalize(gpu::folder(gpu).join("driver")).unwrap();

    fs::write(driver.join("unbind"), gpu.to_string()).unwrap();
    assert_eq!(state(gpu, name(&node)), "refused cause=no-gpu-driver");
    assert_eq!(query(), Some(Refusal::NoGpuDriver));
    fs::write(driver.join("bind"), gpu.to_string()).unwrap();
    assert_eq!(state(gpu, name(&node)), "enabled");
    assert_eq!(query(), None);

    let pulled = Pulled::function(&gpu::folder(gpu));
    rig.enable(&node, "");
    assert_eq!(state(gpu, name(&node)), "lapsed cause=gpu-removed");
    assert_eq!(query(), Some(Refusal::NoSuchGpu));

    // The device that comes back has the same address and BAR, but it is another.
    drop(pulled);
    assert_eq!(state(gpu, name(&node)), "lapsed cause=gpu-removed");
    assert_eq!(query(), Some(Refusal::NotEnabled));
    let gpus = sysfs::gpus().unwrap();
    let old = gpus.iter().find(|it| it.address == gpu).unwrap();
    assert_eq!((old.bar_bytes, old.pages_bytes), (0, 0));
    let other = Rig::on(1);
    other.enable(&node, "");
    other.check_read(&file, 0, 64 * KIB);
}

#[test]
#[ignore = "needs the lab"]
fn tracepoints_show_each_request_and_refusal() {
    let (rig, node) = (Rig::new(), disk("a"));
    rig.enable(&node, "");
    let (file, buffer) = (open(&node), rig.buffer(0, 8 * KIB));
    let folder = "/sys/kernel/tracing";
    sh(&format!(
        "mount -t tracefs none {folder} && echo 1 >{folder}/events/gpudio/enable"
    ));
    let _stop = Undo(format!(
        "echo 0 >{folder}/events/gpudio/enable && umount {folder}"
    ));
    let write = io(Write, &file, 4096, &buffer, 0, 8 * KIB);
    rig.module.submit(&[(write, 7)]).unwrap();
    rig.module.reap(&mut Vec::new(), 1, Some(PATIENCE)).unwrap();
    assert_eq!(
        rig.transfer(Read, &file, 1, &buffer, 512),
        refused(Refusal::Misaligned)
    );
    rig.query(&open("/tmp/on-tmpfs"));

    let trace = fs::read_to_string(format!("{folder}/trace")).unwrap();
    let events = trace
        .lines()
        .filter_map(|line| Some(line.split_once(": gpudio_")?.1));
    let timeless: Vec<_> = events
        .map(|it| it.split(" time_ns=").next().unwrap())
        .collect();
    let (gpu, volume) = (rig.gpu.address, number(&node));
    let expected = [
        &format!("submit: cookie=7 write gpu={gpu} volume={volume} offset=4096 bytes=8192"),
        "complete: cookie=7 bytes=8192 stop=done detail=0",
        "refuse: call=request reason=misaligned",
        "refuse: call=query reason=filesystem",
    ];
    assert_eq!(timeless, expected);
}

#[test]
#[ignore = "needs the lab"]
fn fdinfo_shows_what_one_open_file_holds_and_has_moved() {
    let usage = |module: &Module| {
        let path = format!("/proc/self/fdinfo/{}", module.as_fd().as_raw_fd());
        let text = fs::read_to_string(path).unwrap();
        [
            "regions",
            "registered-bytes",
            "in-flight",
            "unreaped",
            "read-bytes",
            "write-bytes",
        ]
        .map(|key| {
            let prefix = format!("gpudio-{key}:\t");
            let value = text.lines().find_map(|line| line.strip_prefix(&prefix));
            value.expect(&text).parse::<u64>().unwrap()
        })
    };
    let scene = Scene::on("a");
    let (rig, buffer) = (&scene.rig, scene.start_reads());
    assert_eq!(usage(&rig.module), [1, TOTAL, COUNT, 0, 0, 0]);
    assert_eq!(usage(&Module::open().unwrap()), [0; 6]);
    scene.mapper.release();
    eventually("all have ended", || usage(&rig.module)[3] == COUNT);
    assert_eq!(usage(&rig.module), [1, TOTAL, 0, COUNT, TOTAL, 0]);
    rig.reap_all(COUNT as usize);
    assert_eq!(
        rig.transfer(Write, &scene.file, 0, &buffer, SIZE),
        done(SIZE)
    );
    drop(buffer);
    assert_eq!(usage(&rig.module), [0, 0, 0, 0, TOTAL, SIZE]);
}

#[test]
#[ignore = "needs the lab"]
fn the_module_has_a_version_and_takes_its_limits_as_parameters() {
    assert_eq!(
        sh("cat /sys/module/gpudio/version"),
        env!("CARGO_PKG_VERSION")
    );
    sh("rmmod gpudio && insmod $LAB_MODULE \
        max_regions=1 max_registered_bytes=8192 max_requests=3 max_pages_bytes=0x40000000");
    let _defaults = Undo("rmmod gpudio && insmod $LAB_MODULE".into());
    assert_eq!(
        Limit::ALL.map(|limit| limit.get().unwrap()),
        [1, 8192, 3, 1 << 30]
    );
    let rig = Rig::new();
    rig.enable(&disk("a"), "");
    let _first = rig.register(&[[0, 4096]]).unwrap();
    assert_eq!(refusal_of(rig.register(&[[0, 4096]])), Refusal::RegionLimit);
    fs::write("/sys/module/gpudio/parameters/max_regions", "2").unwrap();
    rig.register(&[[0, 4096]]).unwrap();
}
