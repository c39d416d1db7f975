//! Saves a mount's tuning into a settings file, keeping its comments and other keys.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};

use super::document::{self, BOM};
use super::{Loaded, MountTuning, SettingsError, Value};

/// Adds or replaces the tuning of one mount in the settings file at `path`, which may be missing.
///
/// The file is replaced in one step, and is left alone if it is broken or anything fails.
pub fn save_tuning(path: &Path, tuning: &MountTuning) -> Result<(), SettingsError> {
    let fail = |cause: String| SettingsError::in_file(path, None, format!("cannot save: {cause}"));
    // Replace the file that a link names, not the link.
    let target = fs::canonicalize(path)
        .or_else(|_| std::path::absolute(path))
        .map_err(|error| fail(error.to_string()))?;
    let folder = lock_folder(&target).map_err(|error| fail(error.to_string()))?;

    let old = document::read(path).map_err(|error| document::unreadable(path, &error))?;
    let old = old.unwrap_or_default();
    Loaded::default().read_file(path, &old)?;
    let new = edit(&old, tuning).map_err(fail)?;

    let mut check = Loaded::default();
    check
        .read_file(path, new.as_bytes())
        .map_err(|error| fail(error.cause))?;
    if !check.has_tuning(tuning) {
        return Err(fail(
            "the file names this mount twice: remove one".to_owned(),
        ));
    }
    replace(&target, new.as_bytes())
        .and_then(|()| folder.sync_all())
        .map_err(|error| fail(error.to_string()))
}

/// Keeps two savers from losing each other's change, where the file system has locks.
fn lock_folder(target: &Path) -> io::Result<File> {
    let folder = File::open(target.parent().unwrap_or(target))?;
    // SAFETY: the descriptor is open.
    unsafe { libc::flock(folder.as_raw_fd(), libc::LOCK_EX) };
    Ok(folder)
}

fn edit(old: &[u8], tuning: &MountTuning) -> Result<String, String> {
    let old = std::str::from_utf8(old).ok().filter(|t| !t.contains('\0'));
    let old = old.ok_or("the file is not UTF-8: convert it first")?;
    let mount = tuning
        .path
        .to_str()
        .ok_or("the mount's path is not UTF-8")?;
    let body = old.trim_start_matches(BOM);
    let root = CstRootNode::parse(body, &Default::default()).map_err(|error| error.to_string())?;

    let mounts = section(&section(&root.object_value_or_set(), "gpudio"), "mounts");
    let fields = CstInputValue::Object(fields(tuning));
    match mounts.get(mount) {
        Some(earlier) => earlier.set_value(fields),
        // The editor escapes quotes but not backslashes.
        None => drop(mounts.append(&mount.replace('\\', "\\\\"), fields)),
    }
    Ok(format!("{}{root}", &old[..old.len() - body.len()]))
}

fn section(parent: &CstObject, name: &str) -> CstObject {
    let section = parent.object_value_or_set(name);
    section.ensure_multiline();
    section
}

fn fields(tuning: &MountTuning) -> Vec<(String, CstInputValue)> {
    let count = |count: usize| CstInputValue::Number(count.to_string());
    let size = |size: u64| CstInputValue::String(Value::Size(size).to_string());
    [
        ("threads", tuning.threads.map(count)),
        ("chunk_size", tuning.chunk_size.map(size)),
        ("queue_depth", tuning.queue_depth.map(count)),
        ("mapped_min", tuning.mapped_min.map(size)),
        ("direct_min", tuning.direct_min.map(size)),
    ]
    .into_iter()
    .filter_map(|(name, value)| Some((name.to_owned(), value?)))
    .collect()
}

fn replace(target: &Path, content: &[u8]) -> io::Result<()> {
    let old = fs::metadata(target).ok();
    if let Some(old) = &old {
        if !old.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        // Renaming would get round the file's own permissions.
        OpenOptions::new().write(true).open(target)?;
    }
    let draft = target.with_extension(format!("new-{}", std::process::id()));
    let mut file = File::create_new(&draft)?;
    let mut fill = || {
        if let Some(old) = &old {
            // Only root may give a file away; anyone else becomes its owner.
            let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
            file.set_permissions(old.permissions())?;
        }
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&draft, target)
    };
    fill().inspect_err(|_| drop(fs::remove_file(&draft)))
}
