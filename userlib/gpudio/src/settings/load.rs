//! Gathers the values from their sources and resolves them into [`Settings`].

use std::ffi::OsString;
use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gpudio_host::is_secure_execution;
use jsonc_parser::ast::{Object, Value as Json};
use jsonc_parser::common::Ranged;

use super::document::{self, Document};
use super::keys::{IGNORED_KEYS, KEYS, Key};
use super::value::Value;
use super::{MIN_PINNED, MountTuning, Settings, SettingsError};

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// No source set the value.
    Default,
    /// The settings file.
    File {
        /// The path of the file.
        path: PathBuf,
        /// The line, counted from 1, or `None` for the file as a whole.
        line: Option<usize>,
    },
    /// An environment variable.
    Variable(&'static str),
    /// A call by the program.
    Program,
}

impl Origin {
    fn precedence(&self) -> u8 {
        match self {
            Origin::Default => 0,
            Origin::File { .. } => 1,
            Origin::Variable(_) => 2,
            Origin::Program => 3,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Origin::Default => f.pad("default"),
            Origin::File { path, line: None } => f.pad(&path.to_string_lossy()),
            Origin::File {
                path,
                line: Some(line),
            } => f.pad(&format!("{}:{line}", path.display())),
            Origin::Variable(name) => f.pad(name),
            Origin::Program => f.pad("the program"),
        }
    }
}

/// One key with its value.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The key.
    pub key: &'static Key,
    /// The key's value. For one of gpudio's own keys this is the value in effect, even if it came
    /// from one of NVIDIA's keys.
    pub value: Value,
    /// Where the value came from.
    pub origin: Origin,
}

impl Entry {
    /// Whether somebody chose this value. NVIDIA's stock file spells out that library's defaults,
    /// such as four threads, so in a file one of NVIDIA's keys counts only if it differs from them.
    fn is_explicit(&self) -> bool {
        match self.origin {
            Origin::Default => false,
            Origin::File { .. } => self.key.is_own() || self.value != self.key.default_value(),
            Origin::Variable(_) | Origin::Program => true,
        }
    }
}

/// Settings together with the value and origin of every key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The settings that the engine reads.
    pub settings: Settings,
    /// One entry for each of [`KEYS`], in that order.
    #[doc(hidden)]
    pub entries: Vec<Entry>,
    /// The settings file, if there was one.
    pub file: Option<PathBuf>,
    /// What was ignored: a file that the user may not read, unknown keys, misspelt variables, and
    /// bad values of keys that have no effect.
    pub warnings: Vec<SettingsError>,
    /// The entries as their sources gave them, before one key could override another.
    unresolved: Vec<Entry>,
    /// The tuning of each mount, as the file gave it.
    pub(super) mounts: Vec<MountTuning>,
}

/// The path of the settings file: `CUFILE_ENV_PATH_JSON`, or else `/etc/cufile.json`.
pub fn file_path() -> PathBuf {
    variable("CUFILE_ENV_PATH_JSON").map_or("/etc/cufile.json".into(), PathBuf::from)
}

/// The value of an environment variable, unless it is empty. A set-uid program sees no variables,
/// because its caller must not choose which files it reads and writes.
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !is_secure_execution() && !value.is_empty())
}

/// A warning, if `name` is nearly that of one of our variables.
pub(super) fn misspelt(name: &str) -> Option<SettingsError> {
    const MAX_EDIT_DISTANCE: usize = 2;
    let upper = name.to_ascii_uppercase();
    let known =
        (KEYS.iter().filter_map(|key| key.variable)).filter(|_| upper.starts_with("GPUDIO_"));
    let (distance, meant) = known
        .map(|known| (strsim::levenshtein(&upper, known), known))
        .min()?;
    (distance <= MAX_EDIT_DISTANCE && name != meant).then(|| SettingsError {
        origin: Origin::Variable(meant),
        cause: format!("{name:?} is set and has no effect; rename it if you meant this one"),
    })
}

impl Default for Loaded {
    fn default() -> Self {
        let entry = |key: &'static Key| Entry {
            key,
            value: key.default_value(),
            origin: Origin::Default,
        };
        let unresolved: Vec<_> = KEYS.iter().map(entry).collect();
        Loaded {
            settings: Settings::default(),
            entries: unresolved.clone(),
            file: None,
            warnings: Vec::new(),
            unresolved,
            mounts: Vec::new(),
        }
    }
}

impl Loaded {
    /// Reads `file`, which may be missing, and the variables that `lookup` knows.
    #[doc(hidden)]
    pub fn from_sources(
        file: Option<&Path>,
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Loaded, SettingsError> {
        let mut loaded = Loaded::default();
        if let Some(path) = file {
            match document::read(path) {
                Ok(Some(bytes)) => loaded.read_file(path, &bytes)?,
                Ok(None) => {}
                // This is only a warning, because a user who may not read the file cannot fix it.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    loaded.warnings.push(document::unreadable(path, &error));
                }
                Err(error) => return Err(document::unreadable(path, &error)),
            }
        }
        for key in KEYS {
            let Some(name) = key.variable else { continue };
            let Some(text) = lookup(name).filter(|text| !text.is_empty()) else {
                continue;
            };
            let value = match text.to_str() {
                Some(text) => key.kind.parse(text),
                None => Err("expected UTF-8 text".to_owned()),
            };
            loaded.store(key, value, Origin::Variable(name))?;
        }
        loaded.resolve();
        Ok(loaded)
    }

    /// The entry of the key with this name.
    #[doc(hidden)]
    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key.name == name)
    }

    /// Sets a key for the program. That takes precedence over every other source.
    pub fn set(&mut self, name: &str, text: &str) -> Result<(), SettingsError> {
        let refuse = |cause| SettingsError {
            origin: Origin::Program,
            cause: format!("{name}: {cause}"),
        };
        let key = Key::find(name).ok_or_else(|| refuse("there is no such setting".to_owned()))?;
        let value = key.kind.parse(text).map_err(refuse)?;
        self.store(key, Ok(value), Origin::Program)?;
        self.resolve();
        Ok(())
    }

    pub(super) fn read_file(&mut self, path: &Path, bytes: &[u8]) -> Result<(), SettingsError> {
        self.file = Some(path.to_owned());
        let document = Document::new(path, bytes);
        match document.root()? {
            Some(root) => self.read_section(&document, "", &root),
            None => Ok(()),
        }
    }

    /// Reads one JSON object. `prefix` holds the names of the sections around it, each with its
    /// dot.
    fn read_section(
        &mut self,
        document: &Document,
        prefix: &str,
        section: &Object,
    ) -> Result<(), SettingsError> {
        for property in &section.properties {
            let name = format!("{prefix}{}", property.name.as_str().trim()).to_ascii_lowercase();
            let position = property.start();
            let inner = format!("{name}.");
            match (Key::find(&name), &property.value) {
                (_, Json::NullKeyword(_)) => {}
                (Some(key), json) => {
                    let origin = document.error(position, "").origin;
                    self.store(key, value_of(document, key, json), origin)?;
                }
                (None, Json::Object(mounts)) if name == "gpudio.mounts" => {
                    self.read_mounts(document, mounts)?;
                }
                (None, Json::Object(section)) if is_section(&inner) => {
                    self.read_section(document, &inner, section)?;
                }
                _ if is_section(&inner) => {
                    let cause = format!("{name}: expected a section, in {{ and }}");
                    return Err(document.error(position, cause));
                }
                _ if is_ignored(&name) || is_ignored(&inner) => {}
                _ => self.warn_unknown(document, position, &name),
            }
        }
        Ok(())
    }

    /// Reads the `gpudio.mounts` section.
    fn read_mounts(&mut self, document: &Document, mounts: &Object) -> Result<(), SettingsError> {
        for mount in &mounts.properties {
            let name = mount.name.as_str();
            let path = Path::new(name);
            let error = |why| document.error(mount.start(), format!("gpudio.mounts: {why}"));
            document.check_encoding(name).map_err(error)?;
            let (true, Json::Object(fields)) = (path.is_absolute(), &mount.value) else {
                return Err(error(
                    "expected an absolute path with a section, in { and }",
                ));
            };
            let mut tuning = MountTuning {
                path: path.to_owned(),
                ..MountTuning::default()
            };
            for field in &fields.properties {
                let name = field.name.as_str().trim();
                let key = Key::find(&format!("gpudio.{name}"));
                let Some(key) = key.filter(|key| set_mount_value(&mut tuning, key, None)) else {
                    self.warn_unknown(document, field.start(), name);
                    continue;
                };
                if field.value.as_null_keyword().is_none() {
                    let value = value_of(document, key, &field.value)
                        .map_err(|why| document.error(field.start(), format!("{name}: {why}")))?;
                    set_mount_value(&mut tuning, key, Some(value.number()));
                }
            }
            self.mounts.retain(|earlier| earlier.path != path);
            self.mounts.push(tuning);
        }
        Ok(())
    }

    fn warn_unknown(&mut self, document: &Document, position: usize, name: &str) {
        let cause = format!("{name:?} is not a setting and was passed over");
        self.warnings.push(document.error(position, cause));
    }

    /// Stores a key's value. A bad value is an error, or a warning if the key has no effect.
    fn store(
        &mut self,
        key: &'static Key,
        value: Result<Value, String>,
        origin: Origin,
    ) -> Result<(), SettingsError> {
        match value {
            Ok(value) => self.unresolved[index_of(key.name)] = Entry { key, value, origin },
            Err(why) => {
                let cause = format!("{}: {why}", key.name);
                let error = SettingsError { origin, cause };
                if key.has_effect() {
                    return Err(error);
                }
                self.warnings.push(error);
            }
        }
        Ok(())
    }

    /// Computes `settings` and `entries`, by applying the values from the weakest source to the
    /// strongest.
    fn resolve(&mut self) {
        let mut settings = Settings {
            mounts: self.mounts.clone(),
            ..Settings::default()
        };
        self.entries = self.unresolved.clone();
        let mut explicit: Vec<_> = self.unresolved.iter().filter(|e| e.is_explicit()).collect();
        explicit.sort_by_key(|entry| entry.origin.precedence());
        for entry in explicit {
            let before = shared_values(&settings);
            match entry.key.apply {
                Some(apply) => apply(&mut settings, &entry.value),
                None => self.apply_slabs(entry.key, &mut settings),
            }
            for ((name, old), (_, new)) in before.into_iter().zip(shared_values(&settings)) {
                if old != new || name == entry.key.name {
                    let own = &mut self.entries[index_of(name)];
                    (own.value, own.origin) = (new, entry.origin.clone());
                }
            }
        }
        // A mount's tuning comes from the file, so a variable or the program overrides it.
        for entry in self.entries.iter().filter(|e| e.origin.precedence() > 1) {
            for mount in &mut settings.mounts {
                set_mount_value(mount, entry.key, None);
            }
        }
        self.settings = settings;
    }

    /// If `key` is one of NVIDIA's lists of slab sizes or counts, lowers the matching memory limit
    /// to the total size of those slabs.
    fn apply_slabs(&self, key: &Key, settings: &mut Settings) {
        let total = |sizes: &str, counts: &str| {
            let [sizes_kib, slabs] =
                [sizes, counts].map(|n| self.unresolved[index_of(n)].value.counts());
            let applies = [sizes, counts].contains(&key.name) && sizes_kib.len() == slabs.len();
            let bytes = sizes_kib.iter().zip(slabs);
            let bytes = bytes.map(|(size, count)| size.saturating_mul(*count).saturating_mul(1024));
            applies.then(|| bytes.fold(0, u64::saturating_add))
        };
        if let Some(bytes) = total(
            "properties.posix_pool_slab_size_kb",
            "properties.posix_pool_slab_count",
        ) {
            settings.max_pinned = settings.max_pinned.min(bytes.max(MIN_PINNED));
        }
        if let Some(bytes) = total(
            "properties.gpu_bounce_buffer_slab_config.slab_size_kb",
            "properties.gpu_bounce_buffer_slab_config.slab_count",
        ) {
            settings.max_relay = settings.max_relay.min(bytes);
        }
    }
}

/// The settings that one of NVIDIA's keys can change as well as one of ours.
fn shared_values(s: &Settings) -> [(&'static str, Value); 6] {
    [
        ("gpudio.threads", Value::Count(s.threads as u64)),
        ("gpudio.chunk_size", Value::Size(s.chunk_size)),
        ("gpudio.queue_depth", Value::Count(s.queue_depth as u64)),
        ("gpudio.max_pinned", Value::Size(s.max_pinned)),
        ("gpudio.max_relay", Value::Size(s.max_relay)),
        ("gpudio.max_registered", Value::Size(s.max_registered)),
    ]
}

/// Sets or clears a mount's value for `key`. Returns false if the key cannot be set per mount.
fn set_mount_value(mount: &mut MountTuning, key: &Key, number: Option<u64>) -> bool {
    match key.name {
        "gpudio.threads" => mount.threads = number.map(|n| n as usize),
        "gpudio.chunk_size" => mount.chunk_size = number,
        "gpudio.queue_depth" => mount.queue_depth = number.map(|n| n as usize),
        "gpudio.mapped_min" => mount.mapped_min = number,
        "gpudio.direct_min" => mount.direct_min = number,
        _ => return false,
    }
    true
}

fn index_of(name: &str) -> usize {
    let index = KEYS.iter().position(|key| key.name == name);
    index.expect("the name is in the table")
}

fn is_section(prefix: &str) -> bool {
    let mut names = KEYS
        .iter()
        .flat_map(|key| key.aliases.iter().chain([&key.name]));
    prefix == "gpudio.mounts." || names.any(|name| name.starts_with(prefix))
}

fn is_ignored(name: &str) -> bool {
    IGNORED_KEYS.iter().any(|key| match key.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == *key,
    })
}

fn value_of(document: &Document, key: &Key, json: &Json) -> Result<Value, String> {
    let nested = || format!("expected {}, found a section or a list", key.kind);
    let value = match json {
        Json::Array(list) => {
            let items: Option<Vec<_>> = list.elements.iter().map(text_of).collect();
            key.kind.parse_list(items.ok_or_else(nested)?.into_iter())
        }
        _ => key.kind.parse(text_of(json).ok_or_else(nested)?),
    }?;
    document.check_encoding(&value.to_string())?;
    Ok(value)
}

fn text_of<'a>(json: &'a Json) -> Option<&'a str> {
    match json {
        Json::StringLit(text) => Some(&text.value),
        Json::NumberLit(number) => Some(number.value),
        Json::BooleanLit(flag) => Some(if flag.value { "true" } else { "false" }),
        Json::NullKeyword(_) => Some(""),
        Json::Object(_) | Json::Array(_) => None,
    }
}
