//! Writes the engine's `tracing` events to a log file, if one is configured.
//!
//! The library is a guest in its process, which may fork or close descriptors at any time. So the
//! writer holds no lock and no descriptor: it opens the file for each line.

use std::fmt::{self, Write as _};
use std::fs::OpenOptions;
use std::io::Write as _;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};

use crate::settings::LogSettings;
use crate::sys;

#[derive(PartialEq)]
struct Log {
    path: PathBuf,
    filter: LevelFilter,
}

/// Null, or a leaked box: another thread may still be writing through the previous one.
static LOG: AtomicPtr<Log> = AtomicPtr::new(ptr::null_mut());

fn current() -> Option<&'static Log> {
    // SAFETY: the pointer is null or comes from a box that is never freed.
    unsafe { LOG.load(Ordering::Acquire).as_ref() }
}

/// Starts, moves or stops the log. A program with a `tracing` subscriber of its own keeps it.
pub fn install(settings: &LogSettings) {
    let log = settings.path().map(|path| Log {
        path: std::path::absolute(&path).unwrap_or(path),
        filter: settings.level.filter(),
    });
    if log.as_ref() == current() {
        return;
    }
    let log = log.map_or(ptr::null_mut(), |log| Box::into_raw(Box::new(log)));
    LOG.store(log, Ordering::Release);
    if tracing::subscriber::set_global_default(Writer).is_err() {
        tracing::callsite::rebuild_interest_cache();
    }
}

struct Writer;

impl Subscriber for Writer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && current().is_some_and(|log| *metadata.level() <= log.filter)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(current().map_or(LevelFilter::OFF, |log| log.filter))
    }

    fn event(&self, event: &Event<'_>) {
        let Some(log) = current() else { return };
        let file = OpenOptions::new()
            .append(true)
            .create(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(&log.path);
        // A log that cannot be written must not fail the I/O that it describes.
        let _ = file.and_then(|mut file| {
            let line = line(event);
            // Past the limit on file sizes, the kernel would end the program with SIGXFSZ.
            if sys::may_grow_files_to(file.metadata()?.len() + line.len() as u64) {
                file.write_all(line.as_bytes())?;
            }
            Ok(())
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

fn line(event: &Event<'_>) -> String {
    let time = humantime::format_rfc3339_micros(SystemTime::now().max(UNIX_EPOCH));
    let level = event.metadata().level();
    let mut line = format!("{time} [{}] {level}", std::process::id());
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        let _ = match field.name() {
            "message" => write!(line, " {value:?}"),
            name => write!(line, " {name}={value:?}"),
        };
    });
    line.replace('\n', "\\n").replace('\r', "\\r") + "\n"
}
