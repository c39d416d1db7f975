//! Saves a mount's tuning into a settings file, keeping its comments and other keys.

use std::fmt::Display;
use std::path::Path;

use gpudio_host::replace::Target;
use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};

use super::value::Value;
use super::{Loaded, MountTuning, SettingsError, document};

/// Adds or replaces the tuning of one mount in the settings file at `path`, which may be missing.
///
/// The file is replaced in one step, and is left alone if it is broken or anything fails.
pub fn save_tuning(path: &Path, tuning: &MountTuning) -> Result<(), SettingsError> {
    let fail =
        |cause: &dyn Display| SettingsError::in_file(path, None, format!("cannot save: {cause}"));
    let target = Target::new(path).map_err(|error| fail(&error))?;
    // Without the lock, two processes that save at once would lose one of the changes.
    let _lock = target.lock().map_err(|error| fail(&error))?;

    let old = document::read(path).map_err(|error| document::unreadable(path, &error))?;
    let old = old.unwrap_or_default();
    Loaded::default().read_file(path, &old)?;
    let new = edit(&old, tuning).map_err(|cause| fail(&cause))?;

    let mut check = Loaded::default();
    check
        .read_file(path, new.as_bytes())
        .map_err(|error| fail(&error.cause))?;
    if !check.mounts.contains(tuning) {
        return Err(fail(&"the file names this mount twice: remove one"));
    }
    (target.write(new.as_bytes(), 0o666)).map_err(|error| fail(&error))
}

/// Returns the text of the settings file `old`, with the mount's tuning added or replaced.
fn edit(old: &[u8], tuning: &MountTuning) -> Result<String, String> {
    let old = std::str::from_utf8(old).ok().filter(|t| !t.contains('\0'));
    let old = old.ok_or("the file is not UTF-8: convert it first")?;
    let mount = tuning
        .path
        .to_str()
        .ok_or("the mount's path is not UTF-8")?;
    // The parser refuses a byte order mark, so it is cut off here and put back below.
    let body = old.trim_start_matches('\u{feff}');
    let root = CstRootNode::parse(body, &Default::default()).map_err(|error| error.to_string())?;

    let mounts = section(&section(&root.object_value_or_set(), "gpudio"), "mounts");
    let fields = CstInputValue::Object(fields(tuning));
    match mounts.get(mount) {
        Some(earlier) => earlier.set_value(fields),
        None => drop(mounts.append(&escape_all_but_quotes(mount), fields)),
    }
    Ok(format!("{}{root}", &old[..old.len() - body.len()]))
}

/// Escapes a name for a JSON string. `jsonc_parser` escapes quotes itself, but nothing else.
fn escape_all_but_quotes(name: &str) -> String {
    let escape = |part| {
        let quoted = serde_json::Value::from(part).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    };
    Vec::from_iter(name.split('"').map(escape)).join("\"")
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

#[cfg(test)]
mod tests {
    use super::*;

    fn tuning(path: &str) -> MountTuning {
        MountTuning {
            path: path.into(),
            threads: Some(2),
            ..MountTuning::default()
        }
    }

    #[test]
    fn any_mount_name_gives_strict_json() {
        let name = "/mnt/a\n\u{1b}\\\"b";
        let once = edit(b"{}", &tuning(name)).unwrap();
        assert_eq!(edit(once.as_bytes(), &tuning(name)).unwrap(), once);
        let saved: serde_json::Value = serde_json::from_str(&once).unwrap();
        assert_eq!(saved["gpudio"]["mounts"][name]["threads"], 2);
    }

    #[test]
    fn savers_that_overlap_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("cufile.json");
        std::thread::scope(|scope| {
            for number in 0..8 {
                scope.spawn(move || save_tuning(path, &tuning(&format!("/{number}"))).unwrap());
            }
        });
        let loaded = Loaded::from_sources(Some(path), |_| None).unwrap();
        assert_eq!(loaded.settings.mounts.len(), 8);
    }
}
