//! cuFile's statistics: the functions that steer and read them.

use std::ffi::c_int;

use gpudio::cuda::Gpu;

use crate::counters::{STATS, Stats};
use crate::driver;
use crate::pointer::{self, Out};
use crate::session::LIBRARY;
use crate::status::{Code, Result, Status, status};

const LEVEL_KEY: &str = "profile.cufile_stats";
const FIRST_VERSION_WITH_VECTORED: c_int = 1190;

/// The statistics of an open driver.
fn open_stats() -> Result<&'static Stats> {
    let library = LIBRARY.get();
    Code::NotOpen.unless(library.driver().opens > 0)?;
    Ok(STATS.get())
}

/// # Safety
/// `out` is null or has room for that level's struct in the version that the library reports.
unsafe fn export(level: u8, out: *mut u64) -> Result<()> {
    let stats = open_stats()?;
    Code::InvalidValue.unless(level <= stats.level())?;
    let mut counters = stats.totals();
    if level == 3 {
        // A host without GPUs has statistics too.
        for (gpu, slot) in Gpu::all()
            .unwrap_or_default()
            .iter()
            .zip(&mut counters.gpus)
        {
            slot.uuid = gpu.uuid().unwrap_or_default();
            counters.gpu_count += 1;
        }
    }
    let with_vectored = driver::version() >= FIRST_VERSION_WITH_VECTORED;
    // SAFETY: the caller's promise.
    unsafe { pointer::fill(out, &counters.export(level, with_vectored)) }
}

#[unsafe(no_mangle)]
extern "C" fn cuFileSetStatsLevel(level: c_int) -> Status {
    status("cuFileSetStatsLevel", || {
        let library = LIBRARY.get();
        let mut driver = library.driver();
        library.set(&mut driver, &[(LEVEL_KEY, level.to_string())])?;
        STATS.get().set_level(level as u8);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileGetStatsLevel(out: Out<c_int>) -> Status {
    status("cuFileGetStatsLevel", || {
        out.set(LIBRARY.get().driver().value(LEVEL_KEY)?.number() as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileStatsStart() -> Status {
    status("cuFileStatsStart", || {
        let library = LIBRARY.get();
        library.opened().map(|_| STATS.get().set_stopped(false))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileStatsStop() -> Status {
    status("cuFileStatsStop", || {
        open_stats().map(|stats| stats.set_stopped(true))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFileStatsReset() -> Status {
    status("cuFileStatsReset", || open_stats().map(Stats::reset))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileGetStatsL1(out: *mut u64) -> Status {
    // SAFETY: the caller passes null or room for the struct.
    status("cuFileGetStatsL1", || unsafe { export(1, out) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileGetStatsL2(out: *mut u64) -> Status {
    // SAFETY: the caller passes null or room for the struct.
    status("cuFileGetStatsL2", || unsafe { export(2, out) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuFileGetStatsL3(out: *mut u64) -> Status {
    // SAFETY: the caller passes null or room for the struct.
    status("cuFileGetStatsL3", || unsafe { export(3, out) })
}
