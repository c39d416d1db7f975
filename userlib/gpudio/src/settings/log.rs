//! The settings of the log: how much to write, and to which file.

use std::path::PathBuf;

use serde::Serialize;

/// How much to log; each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Level {
    /// Calls that failed.
    #[default]
    Error,
    /// Problems that do not fail a call, such as a setting that was ignored.
    Warn,
    /// Opens, closes and fallbacks.
    Info,
    /// The registration of handles and buffers.
    Debug,
    /// Every request.
    Trace,
}

impl Level {
    /// The words that `logging.level` accepts.
    pub(super) const NAMES: &[&str] = &[
        "ERROR", "NOTICE", "WARN", "WARNING", "INFO", "DEBUG", "TRACE",
    ];

    /// The level for one of [`Self::NAMES`]. `NOTICE` logs what `ERROR` does.
    pub(super) fn named(name: &str) -> Level {
        match name {
            "WARN" | "WARNING" => Level::Warn,
            "INFO" => Level::Info,
            "DEBUG" => Level::Debug,
            "TRACE" => Level::Trace,
            _ => Level::Error,
        }
    }
}

/// Where and how much to log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LogSettings {
    /// How much to log.
    pub level: Level,
    /// The log file. It takes precedence over `dir`.
    pub file: Option<PathBuf>,
    /// The folder for a log file named after the process.
    pub dir: Option<PathBuf>,
}

impl LogSettings {
    /// This process's log file, if it has one. A level above `Error` with no file or folder logs
    /// to `cufile.log` in the current folder.
    pub fn path(&self) -> Option<PathBuf> {
        let in_dir = |dir: &PathBuf| dir.join(format!("cufile_{}.log", std::process::id()));
        let asked_for = || (self.level > Level::Error).then(|| "cufile.log".into());
        let path = self.file.clone().or(self.dir.as_ref().map(in_dir));
        path.or_else(asked_for)
    }
}
