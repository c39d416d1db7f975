//! Finds our libcufile, and makes it win over NVIDIA's in a child process.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpudio::internal::is_gpudio_library;

use crate::output::{listed, shown};

const SONAME: &str = "libcufile.so.0";

/// The folders in which our files may be installed or built. The last is this program's own.
pub fn folders() -> Result<Vec<PathBuf>> {
    let program = std::env::current_exe().context("cannot tell where gpudio is installed")?;
    let bin = program.parent().unwrap_or(&program);
    let prefix = bin.parent().unwrap_or(bin);
    let multiarch = format!("lib/{}-linux-gnu/gpudio", std::env::consts::ARCH);
    let folders = ["lib/gpudio", "lib64/gpudio", &multiarch, "lib"].map(|f| prefix.join(f));
    Ok(folders.into_iter().chain([bin.to_owned()]).collect())
}

/// Our library, which is installed or built next to this program.
pub fn find() -> Result<PathBuf> {
    let folders = folders()?;
    let mut candidates: Vec<_> = folders.iter().map(|f| f.join(SONAME)).collect();
    // Cargo leaves both in one folder, and the library without its version.
    candidates.extend(folders.last().map(|bin| bin.join("libcufile.so")));
    let found = candidates
        .iter()
        .find(|path| is_gpudio_library(path))
        .cloned();
    found.with_context(|| {
        format!(
            "gpudio's {SONAME} is not at {}. Build it with `make`, or name it with --library",
            listed(candidates.iter().map(shown))
        )
    })
}

/// Adds the library to `LD_PRELOAD`, and its folder to the front of `LD_LIBRARY_PATH`. Both are
/// needed, because with either alone some client still loads NVIDIA's library.
pub fn inject(command: &mut Command, library: &Path) -> Result<()> {
    let library = std::path::absolute(library)?;
    let bytes = library.as_os_str().as_bytes();
    ensure!(
        !bytes.iter().any(|byte| b":;$".contains(byte)),
        "the dynamic loader cannot take {}: move it to a path without ':', ';' or '$'",
        shown(&library)
    );
    // LD_PRELOAD cannot hold a space, but finds a bare name through LD_LIBRARY_PATH.
    let preload = match library.file_name() {
        Some(name) if bytes.contains(&b' ') => Path::new(name),
        _ => &library,
    };
    let folder = library.parent().unwrap_or(&library);
    prepend(command, "LD_PRELOAD", preload);
    prepend(command, "LD_LIBRARY_PATH", folder);
    Ok(())
}

/// Puts `first` at the front of a list of paths in the child's environment.
pub fn prepend(command: &mut Command, variable: &str, first: &Path) {
    let mut value = OsString::from(first);
    // An empty entry would mean the current folder.
    if let Some(rest) = std::env::var_os(variable).filter(|rest| !rest.is_empty()) {
        value.push(":");
        value.push(rest);
    }
    command.env(variable, value);
}
