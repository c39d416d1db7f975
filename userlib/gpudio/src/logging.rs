//! The log. Each message goes to the log file, if one is configured, and to the program's own
//! `tracing` subscriber, if it has one.
//!
//! The library is a guest in its process, which may fork or close descriptors at any time. So the
//! writer holds no lock and no descriptor: it opens the file for each line. Nor does it use a
//! thread-local with a destructor. Registering one takes the dynamic loader's lock, whose holder may
//! be a library's constructor that waits for this very worker.

use std::fmt::Arguments;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use crossbeam_utils::atomic::AtomicCell;
use tracing::level_filters::LevelFilter;

use crate::settings::{Level, LogSettings};
use crate::sys;

/// Logs a message at a [`Level`], as in `log!(Warn, "cannot pin: {error}")`.
#[doc(hidden)]
#[macro_export]
macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        if $crate::internal::may_log($crate::settings::Level::$level) {
            $crate::internal::write_log($crate::settings::Level::$level, format_args!($($message)+))
        }
    };
}
pub(crate) use log;

/// The log file's path, and the most detailed level that it takes. Each new value is leaked, since
/// another thread may still be writing with the one before.
static LOG_FILE: AtomicCell<Option<&(PathBuf, Level)>> = AtomicCell::new(None);

/// Starts, moves or stops the log file of this process.
pub fn configure_log(settings: &LogSettings) {
    let absolute = |path| std::path::absolute(&path).unwrap_or(path);
    let file = settings.path().map(|path| (absolute(path), settings.level));
    if file.as_ref() != LOG_FILE.load() {
        LOG_FILE.store(file.map(|file| &*Box::leak(Box::new(file))));
    }
}

/// Returns false, quickly, if nobody takes messages of this level.
#[inline]
pub fn may_log(level: Level) -> bool {
    LevelFilter::current() != LevelFilter::OFF
        || LOG_FILE.load().is_some_and(|file| level <= file.1)
}

/// The function behind [`log!`].
pub fn write_log(level: Level, message: Arguments<'_>) {
    match level {
        Level::Error => tracing::error!("{message}"),
        Level::Warn => tracing::warn!("{message}"),
        Level::Info => tracing::info!("{message}"),
        Level::Debug => tracing::debug!("{message}"),
        Level::Trace => tracing::trace!("{message}"),
    }
    if let Some((path, _)) = LOG_FILE.load().filter(|file| level <= file.1) {
        // A log that cannot be written must not fail the I/O that it describes.
        let _ = append(path, level, message);
    }
}

fn append(path: &Path, level: Level, message: Arguments<'_>) -> io::Result<()> {
    let time = humantime::format_rfc3339_micros(SystemTime::now().max(UNIX_EPOCH));
    let level = format!("{level:?}").to_uppercase();
    let line = format!("{time} [{}] {level} {message}", std::process::id());
    let line = line.replace('\n', "\\n").replace('\r', "\\r") + "\n";
    let mut file = OpenOptions::new()
        .append(true)
        .create(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    if sys::may_grow_files_to(file.metadata()?.len() + line.len() as u64) {
        file.write_all(line.as_bytes())?;
    }
    Ok(())
}
