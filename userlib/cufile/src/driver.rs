//! Opening and closing, the version, and the driver's properties.

use std::ffi::{c_int, c_long, c_uint};

use gpudio::internal::NEWEST_CUFILE;
use gpudio::log;
use gpudio::settings::Loaded;

use crate::caller;
use crate::peer_flags::{FLAG_PCI_P2PDMA, NVME, NVME_P2P, PeerFlags};
use crate::pointer::Out;
use crate::session::{LIBRARY, value};
use crate::status::{Code, Status, count, status};

/// Clients take a driver version of 0.0 for "no cuFile here" and go round the library.
const DRIVER_VERSION: [c_uint; 2] = [2, 27];

const FLAG_C2C: c_uint = 1 << 3;

const FEATURES_BATCH_STREAMS_PARALLEL: c_uint = 0b1110;
const FEATURE_P2P: c_uint = 1 << 4;

/// `CUfileDrvProps_t`. Sizes are in KiB.
#[repr(C)]
pub struct Properties {
    version: [c_uint; 2],
    poll_threshold: usize,
    max_direct_io: usize,
    storage_flags: c_uint,
    control_flags: c_uint,
    feature_flags: c_uint,
    max_device_cache: c_uint,
    per_buffer_cache: c_uint,
    max_device_pinned: c_uint,
    max_batch_size: c_uint,
    max_batch_timeout_ms: c_uint,
}

/// The version to report to the code that has called us, as 1000 times the major plus 10 times the
/// minor number.
pub fn version() -> c_int {
    // Clients ask before they open, and the open is the place to hear of broken settings.
    let loaded = LIBRARY.get().driver().try_settings().unwrap_or_default();
    let version = match value(&loaded, "gpudio.cufile_version").text() {
        "auto" if caller::knows_vectored_calls() => NEWEST_CUFILE,
        "auto" => "1.18",
        chosen => chosen,
    };
    let weighted = version.split('.').zip([1000, 10]);
    weighted
        .map(|(number, weight)| number.parse().unwrap_or(0) * weight)
        .sum()
}

fn properties(loaded: &Loaded, peer_flags: &PeerFlags) -> Properties {
    let number = |name| value(loaded, name).number();
    let narrow = |name| c_uint::try_from(number(name)).unwrap_or(c_uint::MAX - 3);
    let bit = |name, position: u32| c_uint::from(value(loaded, name).flag()) << position;
    let peer_to_peer = peer_flags.allow_nvme()
        && !loaded.settings.force_compat_mode
        && gpudio::kernel::Module::open().is_ok();
    let if_peer_to_peer = |flags: c_uint| if peer_to_peer { flags } else { 0 };
    Properties {
        version: DRIVER_VERSION,
        poll_threshold: number("properties.poll_mode_max_size_kb") as usize,
        max_direct_io: number("properties.max_direct_io_size_kb") as usize,
        storage_flags: if_peer_to_peer((1 << NVME) | (1 << NVME_P2P)),
        control_flags: bit("properties.use_poll_mode", 0)
            | bit("properties.allow_compat_mode", 1)
            | bit("properties.vanilla_posix_io_mode", 2)
            | bit("properties.gds_fallback_io", 4),
        feature_flags: FEATURES_BATCH_STREAMS_PARALLEL | if_peer_to_peer(FEATURE_P2P),
        max_device_cache: narrow("properties.max_device_cache_size_kb"),
        per_buffer_cache: narrow("properties.per_buffer_cache_size_kb"),
        max_device_pinned: narrow("properties.max_device_pinned_mem_size_kb"),
        max_batch_size: narrow("properties.io_batchsize"),
        max_batch_timeout_ms: narrow("properties.batch_io_timeout_ms"),
    }
}

fn set(function: &str, values: &[(&'static str, String)]) -> Status {
    status(function, || {
        let library = LIBRARY.get();
        library.set(&mut library.driver(), values)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverOpen() -> Status {
    status("cuFileDriverOpen", || {
        LIBRARY.get().open()?;
        // Some programs rely on this call to initialise CUDA. Host buffers work without it.
        if let Err(error) = gpudio::cuda::initialise() {
            log!(Info, "no GPU can be used: {error}");
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverClose() -> Status {
    status("cuFileDriverClose", || LIBRARY.get().close())
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverClose_v2() -> Status {
    status("cuFileDriverClose_v2", || LIBRARY.get().close())
}

#[unsafe(no_mangle)]
extern "C" fn cuFileUseCount() -> c_long {
    count("cuFileUseCount", || Ok(LIBRARY.get().driver().opens)) as c_long
}

#[unsafe(no_mangle)]
extern "C" fn cuFileGetVersion(out: Out<c_int>) -> Status {
    status("cuFileGetVersion", || out.set(version()))
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverGetProperties(out: Out<Properties>) -> Status {
    status("cuFileDriverGetProperties", || {
        let driver = LIBRARY.get().driver();
        out.set(properties(&driver.settings()?, &driver.peer_flags))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverSetPollMode(poll: u8, threshold_kib: usize) -> Status {
    let values = [
        ("properties.use_poll_mode", (poll != 0).to_string()),
        (
            "properties.poll_mode_max_size_kb",
            threshold_kib.to_string(),
        ),
    ];
    set("cuFileDriverSetPollMode", &values)
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverSetMaxDirectIOSize(kib: usize) -> Status {
    let values = [("properties.max_direct_io_size_kb", kib.to_string())];
    set("cuFileDriverSetMaxDirectIOSize", &values)
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverSetMaxCacheSize(kib: usize) -> Status {
    let values = [("properties.max_device_cache_size_kb", kib.to_string())];
    set("cuFileDriverSetMaxCacheSize", &values)
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverSetMaxPinnedMemSize(kib: usize) -> Status {
    let values = [("properties.max_device_pinned_mem_size_kb", kib.to_string())];
    set("cuFileDriverSetMaxPinnedMemSize", &values)
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverGetP2PFlags(storage: c_uint, out: Out<c_uint>) -> Status {
    status("cuFileDriverGetP2PFlags", || {
        out.set(*LIBRARY.get().driver().peer_flags.of(storage)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverSetP2PFlags(storage: c_uint, flags: c_uint) -> Status {
    status("cuFileDriverSetP2PFlags", || {
        let chip_to_chip = if cfg!(target_arch = "aarch64") {
            FLAG_C2C
        } else {
            0
        };
        Code::InvalidValue.unless(flags & !(FLAG_PCI_P2PDMA | chip_to_chip) == 0)?;
        *LIBRARY.get().driver().peer_flags.of(storage)? = flags;
        Ok(())
    })
}
