//! The one table of all settings.

use super::value::{Kind, Value};
use super::{Level, MIB, MIN_PINNED, Prefer, Settings};

const ANY: u64 = u64::MAX;
/// Sizes in KiB must fit the 32-bit fields of cuFile's driver properties.
const MAX_KIB: u64 = u32::MAX as u64;

/// One setting: its names, its type, and its effect.
#[derive(Debug)]
pub struct Key {
    /// The key's place in the file: its sections and its name, joined by dots.
    pub name: &'static str,
    /// Other spellings of the name.
    pub aliases: &'static [&'static str],
    /// The environment variable that sets the key.
    pub variable: Option<&'static str>,
    /// The type and range of the key's value.
    pub kind: Kind,
    /// The key's default value, as text.
    pub default: &'static str,
    /// What the key does, for the manual. It is empty if the key has no effect.
    pub about: &'static str,
    /// Writes a value into the engine's settings. If a key has an effect but no such function, then
    /// libcufile reads it, or `Loaded::apply_slabs` does.
    pub(super) apply: Option<fn(&mut Settings, &Value)>,
}

impl Key {
    /// The key with this name or alias.
    pub fn find(name: &str) -> Option<&'static Key> {
        let same = |known: &&str| known.eq_ignore_ascii_case(name);
        KEYS.iter()
            .find(|key| same(&key.name) || key.aliases.iter().any(same))
    }

    /// Whether the key changes anything. The others are kept only for programs that read them back.
    pub fn has_effect(&self) -> bool {
        !self.about.is_empty()
    }

    /// Whether the key is gpudio's own, not one of NVIDIA's.
    pub fn is_own(&self) -> bool {
        self.name.starts_with("gpudio.")
    }

    /// The key's value when nothing sets it.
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

    const fn aliases(mut self, aliases: &'static [&'static str]) -> Key {
        self.aliases = aliases;
        self
    }

    const fn env(mut self, variable: &'static str) -> Key {
        self.variable = Some(variable);
        self
    }

    const fn about(mut self, about: &'static str) -> Key {
        self.about = about;
        self
    }

    const fn apply(mut self, apply: fn(&mut Settings, &Value)) -> Key {
        self.apply = Some(apply);
        self
    }
}

/// Every setting. If one source sets two keys that steer the same field, the later key here wins.
#[rustfmt::skip]
pub static KEYS: &[Key] = &[
    Key::new("logging.dir", Kind::Text, "")
        .about("Log to `cufile_PID.log` in this folder.")
        .apply(|s, v| s.log.dir = path(v)),
    Key::new("logging.file", Kind::Text, "").env("CUFILE_LOGFILE_PATH")
        .about("Log to this file, whatever `logging.dir` says.")
        .apply(|s, v| s.log.file = path(v)),
    Key::new("logging.level", Kind::Choice(Level::NAMES), "ERROR").env("CUFILE_LOGGING_LEVEL")
        .about("How much to log. Above ERROR, with no folder or file, the log is `./cufile.log`.")
        .apply(|s, v| s.log.level = Level::named(v.text())),
    Key::new("profile.cufile_stats", Kind::Count(0, 3), "0")
        .about("The level of cuFile's statistics. Bytes per route are always counted."),
    Key::new("properties.allow_compat_mode", Kind::Flag, "true").env("CUFILE_ALLOW_COMPAT_MODE")
        .about("If false, GPU I/O that cannot go peer to peer fails.")
        .apply(|s, v| s.allow_compat_mode = v.flag()),
    Key::new("properties.force_compat_mode", Kind::Flag, "false").env("CUFILE_FORCE_COMPAT_MODE")
        .about("Never go peer to peer.")
        .apply(|s, v| s.force_compat_mode = v.flag()),
    Key::new("properties.vanilla_posix_io_mode", Kind::Flag, "false")
        .about("The same as `properties.force_compat_mode`.")
        .apply(|s, v| s.force_compat_mode |= v.flag()),
    Key::new("properties.max_direct_io_size_kb", Kind::Count(64, MAX_KIB), "16384")
        .about("Lowers `gpudio.chunk_size`.")
        .apply(|s, v| s.chunk_size = s.chunk_size.min(v.number() / 4 * 4096)),
    Key::new("properties.max_device_cache_size_kb", Kind::Count(0, MAX_KIB), "131072")
        .about("Sets `gpudio.max_relay`.")
        .apply(|s, v| s.max_relay = v.number() << 10),
    Key::new("properties.max_device_pinned_mem_size_kb", Kind::Count(4, ANY), "33554432")
        .about("Sets `gpudio.max_registered`.")
        .apply(|s, v| s.max_registered = v.number().saturating_mul(1024)),
    Key::new("properties.posix_pool_slab_size_kb", Kind::Counts, "4, 1024, 16384")
        .about("The sum of sizes times counts lowers `gpudio.max_pinned`."),
    Key::new("properties.posix_pool_slab_count", Kind::Counts, "128, 64, 64")
        .about("The counts for those sizes."),
    Key::new("properties.gpu_bounce_buffer_slab_config.slab_size_kb", Kind::Counts, "1024, 8192, 16384, 65536")
        .aliases(&["properties.gpu_bounce_buffer_slab_size_kb"])
        .about("The sum of sizes times counts lowers `gpudio.max_relay`."),
    Key::new("properties.gpu_bounce_buffer_slab_config.slab_count", Kind::Counts, "128, 8, 4, 2")
        .aliases(&["properties.gpu_bounce_buffer_slab_count"])
        .about("The counts for those sizes."),
    Key::new("properties.use_poll_mode", Kind::Flag, "false")
        .about("Wait for batches of small entries by polling, not by sleeping."),
    Key::new("properties.poll_mode_max_size_kb", Kind::Count(0, MAX_KIB), "4")
        .about("The largest entry that counts as small."),
    Key::new("properties.gds_rdma_write_support", Kind::Flag, "true")
        .about("If false, writes to network file systems do not take the `nvidia` route.")
        .apply(|s, v| s.nvidia_writes_rdma = v.flag()),
    Key::new("fs.gpfs.gds_write_support", Kind::Flag, "false")
        .about("If true, writes to GPFS may take the `nvidia` route.")
        .apply(|s, v| s.nvidia_writes_gpfs = v.flag()),
    Key::new("fs.weka.rdma_write_support", Kind::Flag, "false")
        .about("If true, writes to Weka may take the `nvidia` route.")
        .apply(|s, v| s.nvidia_writes_weka = v.flag()),
    Key::new("execution.max_io_threads", Kind::Count(0, 1024), "4")
        .about("Sets `gpudio.threads`.")
        .apply(|s, v| s.threads = v.number().max(1) as usize),
    Key::new("execution.parallel_io", Kind::Flag, "true")
        .about("If false, sets `gpudio.threads` to 1.")
        .apply(|s, v| if !v.flag() { s.threads = 1 }),
    Key::new("execution.max_io_queue_depth", Kind::Count(0, 1 << 20), "128")
        .about("Sets `gpudio.queue_depth`, within its range.")
        .apply(|s, v| s.queue_depth = v.number().clamp(1, 4096) as usize),
    Key::new("denylist.mounts", Kind::Texts, "").aliases(&["blacklist.mounts"])
        .about("Mount points that are ruled out.")
        .apply(|s, v| s.deny.mounts = v.texts().to_vec()),
    Key::new("denylist.devices", Kind::Texts, "").aliases(&["blacklist.devices"])
        .about("Block devices that are ruled out.")
        .apply(|s, v| s.deny.devices = v.texts().to_vec()),
    Key::new("denylist.drivers", Kind::Texts, "").aliases(&["blacklist.drivers"])
        .about("Storage drivers that are ruled out.")
        .apply(|s, v| s.deny.drivers = v.texts().to_vec()),
    Key::new("denylist.filesystems", Kind::Texts, "").aliases(&["blacklist.filesystems"])
        .about("File system types that are ruled out.")
        .apply(|s, v| s.deny.filesystems = v.texts().to_vec()),

    Key::new("gpudio.route", Kind::Choice(&["auto", "direct", "relay", "nvidia", "mapped", "staged", "host"]), "auto")
        .env("GPUDIO_ROUTE")
        .about("The route to force.")
        .apply(|s, v| s.route = v.text().parse().ok()),
    Key::new("gpudio.prefer", Kind::Choice(&["speed", "low-cpu"]), "speed").env("GPUDIO_PREFER")
        .about("Whether the automatic route saves time or CPU time.")
        .apply(|s, v| s.prefer = if v.text() == "speed" { Prefer::Speed } else { Prefer::LowCpu }),
    Key::new("gpudio.threads", Kind::Count(0, 1024), "0").env("GPUDIO_THREADS")
        .about("Worker threads; 0 follows the CPU affinity, the quota and the need.")
        .apply(|s, v| s.threads = v.number() as usize),
    Key::new("gpudio.chunk_size", Kind::Pages(64 << 10, 16 * MIB), "1MiB").env("GPUDIO_CHUNK_SIZE")
        .about("The size of one pipelined piece. Cached reads of over 256 MiB take two at a time.")
        .apply(|s, v| s.chunk_size = v.number()),
    Key::new("gpudio.queue_depth", Kind::Count(1, 4096), "128").env("GPUDIO_QUEUE_DEPTH")
        .about("Disk requests in flight.")
        .apply(|s, v| s.queue_depth = v.number() as usize),
    Key::new("gpudio.io_uring", Kind::Flag, "true").env("GPUDIO_IO_URING")
        .about("Use io_uring where the kernel allows it.")
        .apply(|s, v| s.io_uring = v.flag()),
    Key::new("gpudio.max_pinned", Kind::Size(MIN_PINNED, ANY), "256MiB").env("GPUDIO_MAX_PINNED")
        .about("The most pinned host memory.")
        .apply(|s, v| s.max_pinned = v.number()),
    Key::new("gpudio.max_relay", Kind::Size(0, ANY), "128MiB").env("GPUDIO_MAX_RELAY")
        .about("The most GPU memory for the `relay` route.")
        .apply(|s, v| s.max_relay = v.number()),
    Key::new("gpudio.max_registered", Kind::Size(0, ANY), "0").env("GPUDIO_MAX_REGISTERED")
        .about("The most GPU memory that a process maps for peer access; 0 leaves it to the module.")
        .apply(|s, v| s.max_registered = v.number()),
    Key::new("gpudio.mapped_min", Kind::Size(0, ANY), "32MiB").env("GPUDIO_MAPPED_MIN")
        .about("The smallest read that `low-cpu` sends by the `mapped` route.")
        .apply(|s, v| s.mapped_min = v.number()),
    Key::new("gpudio.direct_min", Kind::Size(0, ANY), "0").env("GPUDIO_DIRECT_MIN")
        .about("The smallest request that may go peer to peer.")
        .apply(|s, v| s.direct_min = v.number()),
    Key::new("gpudio.allow_nvidia", Kind::Flag, "true").env("GPUDIO_ALLOW_NVIDIA")
        .about("If false, the `nvidia` route is never taken, and NVIDIA's library is never loaded.")
        .apply(|s, v| s.allow_nvidia = v.flag()),
    Key::new("gpudio.nvidia_library", Kind::Text, "").env("GPUDIO_NVIDIA_LIBRARY")
        .about("The path of NVIDIA's `libcufile.so.0`, in place of a search.")
        .apply(|s, v| s.nvidia_library = path(v)),
    Key::new("gpudio.cufile_version", Kind::Choice(VERSIONS), "auto").env("GPUDIO_CUFILE_VERSION")
        .about("The version that `cuFileGetVersion` reports, and so the layout of the statistics; auto follows the caller."),

    Key::new("profile.nvtx", Kind::Flag, "false").env("CUFILE_NVTX"),
    Key::new("properties.per_buffer_cache_size_kb", Kind::Count(4, MAX_KIB), "1024"),
    Key::new("properties.io_batchsize", Kind::Count(1, 1 << 20), "128"),
    Key::new("properties.batch_io_timeout_ms", Kind::Count(0, u32::MAX as u64), "5")
        .aliases(&["properties.max_batch_io_timeout_msecs"]),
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

/// NVIDIA's keys that are ignored without a warning. A `*` stands for any ending.
pub static IGNORED_KEYS: &[&str] = &[
    "block.*",
    "fs.*",
    "sparse.*",
    "profile.io_batchsize",
    "properties.allow_rdma_token_reset",
    "properties.compat_odirect_*",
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

/// The values of `gpudio.cufile_version`.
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
