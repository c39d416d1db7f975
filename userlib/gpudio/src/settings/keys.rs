//! The one table of all settings.

use super::value::{Kind, Value};
use super::{Level, MIB, MIN_PINNED, Prefer, Settings};

const ANY: u64 = u64::MAX;
/// Sizes in KiB must fit the 32-bit fields of cuFile's driver properties.
const MAX_KIB: u64 = u32::MAX as u64;

/// A setting.
#[derive(Debug)]
pub struct Key {
    /// Its place in the file: sections and name, joined by dots.
    pub name: &'static str,
    /// Other spellings of the name.
    pub aliases: &'static [&'static str],
    /// The environment variable that sets it.
    pub variable: Option<&'static str>,
    /// Its type and range.
    pub kind: Kind,
    /// Its value when nothing sets it, as text.
    pub default: &'static str,
    /// What it does; empty if it has no effect.
    pub about: &'static str,
    /// Writes a value into the engine's settings. Keys without it steer libcufile alone.
    pub(super) apply: Option<fn(&mut Settings, &Value)>,
}

impl Key {
    /// The key with this name or alias.
    pub fn find(name: &str) -> Option<&'static Key> {
        let same = |known: &&str| known.eq_ignore_ascii_case(name);
        KEYS.iter()
            .find(|key| same(&key.name) || key.aliases.iter().any(same))
    }

    /// Whether it changes anything. The others are only kept for programs that read them back.
    pub fn has_effect(&self) -> bool {
        !self.about.is_empty()
    }

    /// Whether it is gpudio's own, not one of NVIDIA's.
    pub fn is_own(&self) -> bool {
        self.name.starts_with("gpudio.")
    }

    /// Its value when nothing sets it.
    pub fn default_value(&self) -> Value {
        self.kind
            .parse(self.default)
            .expect("every default is in its key's range")
    }

    const fn new(name: &'static str, kind: Kind, default: &'static str) -> Key {
        Key {
            name,
            aliases: &[],
            variable: None,
            kind,
            default,
            about: "",
            apply: None,
        }
    }

    const fn or(mut self, aliases: &'static [&'static str]) -> Key {
        self.aliases = aliases;
        self
    }

    const fn env(mut self, variable: &'static str) -> Key {
        self.variable = Some(variable);
        self
    }

    const fn does(mut self, about: &'static str) -> Key {
        self.about = about;
        self
    }

    const fn by(mut self, apply: fn(&mut Settings, &Value)) -> Key {
        self.apply = Some(apply);
        self
    }
}

/// Every setting. Of two that steer the same thing from the same source, the later one wins.
#[rustfmt::skip]
pub static KEYS: &[Key] = &[
    Key::new("logging.dir", Kind::Text, "")
        .does("Log to `cufile_PID.log` in this folder.")
        .by(|s, v| s.log.dir = path(v)),
    Key::new("logging.file", Kind::Text, "").env("CUFILE_LOGFILE_PATH")
        .does("Log to this file, whatever `logging.dir` says.")
        .by(|s, v| s.log.file = path(v)),
    Key::new("logging.level", Kind::Choice(Level::NAMES), "ERROR").env("CUFILE_LOGGING_LEVEL")
        .does("How much to log. Above ERROR, with no folder or file, the log is `./cufile.log`.")
        .by(|s, v| s.log.level = Level::named(v.text())),
    Key::new("profile.cufile_stats", Kind::Count(0, 3), "0")
        .does("The level of cuFile's statistics. Bytes per route are always counted."),
    Key::new("properties.allow_compat_mode", Kind::Flag, "true").env("CUFILE_ALLOW_COMPAT_MODE")
        .does("If false, GPU I/O that cannot go peer to peer fails.")
        .by(|s, v| s.allow_compat_mode = v.flag()),
    Key::new("properties.force_compat_mode", Kind::Flag, "false").env("CUFILE_FORCE_COMPAT_MODE")
        .does("Never go peer to peer.")
        .by(|s, v| s.force_compat_mode = v.flag()),
    Key::new("properties.vanilla_posix_io_mode", Kind::Flag, "false")
        .does("The same as `properties.force_compat_mode`.")
        .by(|s, v| s.force_compat_mode |= v.flag()),
    Key::new("properties.max_direct_io_size_kb", Kind::Count(64, MAX_KIB), "16384")
        .does("Lowers `gpudio.chunk_size`.")
        .by(|s, v| s.chunk_size = s.chunk_size.min(v.number() / 4 * 4096)),
    Key::new("properties.max_device_cache_size_kb", Kind::Count(0, MAX_KIB), "131072")
        .does("Sets `gpudio.max_relay`.")
        .by(|s, v| s.max_relay = v.number() << 10),
    Key::new("properties.max_device_pinned_mem_size_kb", Kind::Count(4, ANY), "33554432")
        .does("Sets `gpudio.max_registered`.")
        .by(|s, v| s.max_registered = v.number().saturating_mul(1024)),
    Key::new("properties.posix_pool_slab_size_kb", Kind::Counts, "4, 1024, 16384")
        .does("The sum of sizes times counts lowers `gpudio.max_pinned`."),
    Key::new("properties.posix_pool_slab_count", Kind::Counts, "128, 64, 64")
        .does("The counts for those sizes."),
    Key::new("properties.gpu_bounce_buffer_slab_config.slab_size_kb", Kind::Counts, "1024, 8192, 16384, 65536")
        .or(&["properties.gpu_bounce_buffer_slab_size_kb"])
        .does("The sum of sizes times counts lowers `gpudio.max_relay`."),
    Key::new("properties.gpu_bounce_buffer_slab_config.slab_count", Kind::Counts, "128, 8, 4, 2")
        .or(&["properties.gpu_bounce_buffer_slab_count"])
        .does("The counts for those sizes."),
    Key::new("properties.use_poll_mode", Kind::Flag, "false")
        .does("Wait for batches of small entries by polling, not by sleeping."),
    Key::new("properties.poll_mode_max_size_kb", Kind::Count(0, MAX_KIB), "4")
        .does("The largest entry that counts as small."),
    Key::new("execution.max_io_threads", Kind::Count(0, 1024), "4")
        .does("Sets `gpudio.threads`.")
        .by(|s, v| s.threads = v.number().max(1) as usize),
    Key::new("execution.parallel_io", Kind::Flag, "true")
        .does("If false, sets `gpudio.threads` to 1.")
        .by(|s, v| if !v.flag() { s.threads = 1 }),
    Key::new("execution.max_io_queue_depth", Kind::Count(0, 1 << 20), "128")
        .does("Sets `gpudio.queue_depth`, within its range.")
        .by(|s, v| s.queue_depth = v.number().clamp(1, 4096) as usize),
    Key::new("denylist.mounts", Kind::Texts, "").or(&["blacklist.mounts"])
        .does("Mount points that are ruled out.")
        .by(|s, v| s.deny.mounts = v.texts().to_vec()),
    Key::new("denylist.devices", Kind::Texts, "").or(&["blacklist.devices"])
        .does("Block devices that are ruled out.")
        .by(|s, v| s.deny.devices = v.texts().to_vec()),
    Key::new("denylist.drivers", Kind::Texts, "").or(&["blacklist.drivers"])
        .does("Storage drivers that are ruled out.")
        .by(|s, v| s.deny.drivers = v.texts().to_vec()),
    Key::new("denylist.filesystems", Kind::Texts, "").or(&["blacklist.filesystems"])
        .does("File system types that are ruled out.")
        .by(|s, v| s.deny.filesystems = v.texts().to_vec()),

    Key::new("gpudio.route", Kind::Choice(&["auto", "direct", "relay", "mapped", "staged", "host"]), "auto")
        .env("GPUDIO_ROUTE")
        .does("The route to force.")
        .by(|s, v| s.route = v.text().parse().ok()),
    Key::new("gpudio.prefer", Kind::Choice(&["speed", "low-cpu"]), "speed").env("GPUDIO_PREFER")
        .does("Whether the automatic route saves time or CPU time.")
        .by(|s, v| s.prefer = if v.text() == "speed" { Prefer::Speed } else { Prefer::LowCpu }),
    Key::new("gpudio.threads", Kind::Count(0, 1024), "0").env("GPUDIO_THREADS")
        .does("Worker threads; 0 follows the CPU affinity and quota.")
        .by(|s, v| s.threads = v.number() as usize),
    Key::new("gpudio.chunk_size", Kind::Pages(64 << 10, 16 * MIB), "1MiB").env("GPUDIO_CHUNK_SIZE")
        .does("The size of one pipelined piece. Cached reads of over 256 MiB take two at a time.")
        .by(|s, v| s.chunk_size = v.number()),
    Key::new("gpudio.queue_depth", Kind::Count(1, 4096), "128").env("GPUDIO_QUEUE_DEPTH")
        .does("Disk requests in flight.")
        .by(|s, v| s.queue_depth = v.number() as usize),
    Key::new("gpudio.io_uring", Kind::Flag, "true").env("GPUDIO_IO_URING")
        .does("Use io_uring where the kernel allows it.")
        .by(|s, v| s.io_uring = v.flag()),
    Key::new("gpudio.max_pinned", Kind::Size(MIN_PINNED, ANY), "256MiB").env("GPUDIO_MAX_PINNED")
        .does("The most pinned host memory.")
        .by(|s, v| s.max_pinned = v.number()),
    Key::new("gpudio.max_relay", Kind::Size(0, ANY), "128MiB").env("GPUDIO_MAX_RELAY")
        .does("The most GPU memory for the `relay` route.")
        .by(|s, v| s.max_relay = v.number()),
    Key::new("gpudio.max_registered", Kind::Size(0, ANY), "0").env("GPUDIO_MAX_REGISTERED")
        .does("The most GPU memory that a process maps for peer access; 0 leaves it to the module.")
        .by(|s, v| s.max_registered = v.number()),
    Key::new("gpudio.mapped_min", Kind::Size(0, ANY), "32MiB").env("GPUDIO_MAPPED_MIN")
        .does("The smallest read that `low-cpu` sends by the `mapped` route.")
        .by(|s, v| s.mapped_min = v.number()),
    Key::new("gpudio.direct_min", Kind::Size(0, ANY), "0").env("GPUDIO_DIRECT_MIN")
        .does("The smallest request that may go peer to peer.")
        .by(|s, v| s.direct_min = v.number()),
    Key::new("gpudio.cufile_version", Kind::Choice(VERSIONS), "auto").env("GPUDIO_CUFILE_VERSION")
        .does("The version that `cuFileGetVersion` reports, and so the layout of the statistics; auto follows the caller."),

    Key::new("profile.nvtx", Kind::Flag, "false").env("CUFILE_NVTX"),
    Key::new("properties.per_buffer_cache_size_kb", Kind::Count(4, MAX_KIB), "1024"),
    Key::new("properties.io_batchsize", Kind::Count(1, 1 << 20), "128"),
    Key::new("properties.batch_io_timeout_ms", Kind::Count(0, u32::MAX as u64), "5")
        .or(&["properties.max_batch_io_timeout_msecs"]),
    Key::new("properties.allow_system_memory", Kind::Flag, "true"),
    Key::new("properties.use_pci_p2pdma", Kind::Flag, "true").env("CUFILE_USE_PCIP2PDMA"),
    Key::new("properties.prefer_iouring", Kind::Flag, "false"),
    Key::new("properties.force_odirect_mode", Kind::Flag, "false"),
    Key::new("properties.gds_fallback_io", Kind::Flag, "false"),
    Key::new("properties.rdma_transport_type", Kind::Text, "DC_V1"),
    Key::new("execution.min_io_threshold_size_kb", Kind::Count(0, MAX_KIB), "8192"),
    Key::new("execution.max_request_parallelism", Kind::Count(0, 1024), "4"),
    Key::new("miscellaneous.api_check_aggressive", Kind::Flag, "false"),
    Key::new("miscellaneous.skip_topology_detection", Kind::Flag, "false").env("CUFILE_SKIP_TOPOLOGY_DETECTION"),
    Key::new("miscellaneous.stream_memops_bypass", Kind::Flag, "false"),
];

/// NVIDIA's keys that are passed over unread. A `*` stands for any ending.
pub static IGNORED_KEYS: &[&str] = &[
    "block.*",
    "fs.*",
    "sparse.*",
    "profile.io_batchsize",
    "properties.allow_rdma_token_reset",
    "properties.compat_odirect_*",
    "properties.gds_rdma_write_support",
    "properties.io_priority",
    "properties.max_batch_io_size",
    "properties.rdma_*",
    "properties.use_compat_mode",
    "miscellaneous.enable_static_routing",
    "miscellaneous.static_routing_filepath",
    "miscellaneous.rdma_*",
];

/// The newest release of cuFile whose whole interface the library has.
pub const NEWEST_CUFILE: &str = "1.20";

const VERSIONS: &[&str] = &[
    "auto",
    "1.7",
    "1.8",
    "1.9",
    "1.10",
    "1.11",
    "1.12",
    "1.13",
    "1.14",
    "1.15",
    "1.16",
    "1.17",
    "1.18",
    "1.19",
    NEWEST_CUFILE,
];

fn path(value: &Value) -> Option<std::path::PathBuf> {
    Some(value.text())
        .filter(|text| !text.is_empty())
        .map(Into::into)
}
