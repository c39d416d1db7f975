//! Tests of reading and saving settings.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use super::keys::{IGNORED_KEYS, KEYS};
use super::save::save_tuning;
use super::value::{Kind, Value};
use super::*;

const CLEAN: &str = r#"{
  "properties": {
    "allow_compat_mode": false,
    "max_device_cache_size_kb": 2048
  },
  "denylist": { "mounts": ["/mnt/é"] },
  "gpudio": { "threads": 3, "chunk_size": "256KiB" }
}
"#;

fn load(file: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Loaded, SettingsError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cufile.json");
    fs::write(&path, file).unwrap();
    Loaded::from_sources(Some(&path), |name| {
        let found = variables.iter().find(|(known, _)| *known == name);
        found.map(|(_, value)| value.into())
    })
}

fn origin(loaded: &Loaded, name: &str) -> String {
    loaded.get(name).unwrap().origin.to_string()
}

#[test]
fn the_tables_defaults_are_the_engines() {
    let mut loaded = Loaded::default();
    for key in KEYS.iter().filter(|key| key.is_own()) {
        loaded.set(key.name, key.default).unwrap();
    }
    assert_eq!(loaded.settings, Settings::default());
}

#[test]
fn a_missing_or_empty_file_gives_the_defaults() {
    let missing = Loaded::from_sources(Some(Path::new("/no/such.json")), |_| None).unwrap();
    assert_eq!(
        (missing.settings, missing.file),
        (Settings::default(), None)
    );
    for text in ["", "{}", "// nothing yet\n", r#"{"gpudio": null}"#] {
        assert_eq!(load(text, &[]).unwrap().settings, Settings::default());
    }
}

#[test]
fn saved_forms_equal_the_clean_one() {
    let mut expected = Settings {
        allow_compat_mode: false,
        max_relay: 2 * MIB,
        threads: 3,
        chunk_size: 256 << 10,
        ..Settings::default()
    };
    expected.deny.mounts.push("/mnt/é".into());
    let commented = CLEAN.replace(",\n", ", // why\n/* and\nhow */");
    let texts = [
        CLEAN.to_owned(),
        format!("\u{feff}{CLEAN}"),
        commented.replace('\n', "\r\n"),
        commented.replace('\n', "\r"),
        CLEAN.replace("2048", "2048,").replace("\"]", "\",]"),
        CLEAN
            .replace("false", "\"False\"")
            .replace("2048", "\" 2048\""),
        CLEAN.replace("false", "0").replace("2048", "2048.0"),
        CLEAN
            .replace("256KiB", "0.25 mb")
            .replace("threads", "Threads"),
        CLEAN
            .replace("denylist", "blacklist")
            .replace(['[', ']'], ""),
        commented,
    ];
    let utf16 =
        |unit: fn(u16) -> [u8; 2]| -> Vec<u8> { texts[1].encode_utf16().flat_map(unit).collect() };
    let latin1_comment = [b"// f\xfcr das Labor\n", CLEAN.as_bytes()].concat();
    let encoded = [
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [utf16(u16::to_le_bytes), b"\n".to_vec()].concat(),
        latin1_comment,
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        let loaded = load(&bytes, &[]).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        assert_eq!(loaded.settings, expected, "{text}");
        assert_eq!(loaded.warnings, [], "{text}");
    }
}

#[test]
fn a_name_in_an_unmarked_encoding_is_refused_with_the_fix() {
    let latin1 = |text: &str| -> Vec<u8> { text.chars().map(|c| c as u8).collect() };
    let utf16 = |unit: fn(u16) -> [u8; 2]| CLEAN.encode_utf16().flat_map(unit).collect();
    for (bytes, place) in [
        (latin1(CLEAN), ":6: denylist.mounts: "),
        (
            latin1(r#"{"gpudio": {"mounts": {"/é": {}}}}"#),
            ":1: gpudio.mounts: ",
        ),
        (latin1("{\n\u{a0}}"), ":2: "),
        (utf16(u16::to_le_bytes), ":1: "),
        (utf16(u16::to_be_bytes), ":1: "),
    ] {
        let message = load(bytes, &[]).unwrap_err().to_string();
        assert!(
            message.contains(&format!("{place}the file is not UTF-8")),
            "{message}"
        );
        assert!(message.ends_with("save it as UTF-8"), "{message}");
    }
    // A key that is never read does no harm, nor does a U+FFFD that the file really holds.
    load(latin1(r#"{"fs": {"lustre": {"mount": "/é"}}}"#), &[]).unwrap();
    load(CLEAN.replace('é', "\u{fffd}"), &[]).unwrap();
}

#[test]
fn a_broken_file_gives_its_name_line_and_cause() {
    for (text, ending) in [
        (
            CLEAN.replace("false", "\"maybe\""),
            ":3: properties.allow_compat_mode: expected true or false",
        ),
        (
            CLEAN.replace("2048", "-1"),
            ":4: properties.max_device_cache_size_kb: expected a whole",
        ),
        (
            CLEAN.replace("256KiB", "65537"),
            ":7: gpudio.chunk_size: expected a size from 64KiB",
        ),
        (
            CLEAN.replace("\"threads\":", "\"threads\""),
            ":7: not JSON: Expected colon",
        ),
        (
            "{\n\"gpudio\": 4}".to_owned(),
            ":2: gpudio: expected a section",
        ),
        ("[]".to_owned(), ":1: the settings must be one object"),
        ("[".repeat(100_000), ":1: settings may nest at most 32 deep"),
        (
            " ".repeat(2 << 20),
            ": cannot read the settings: the file may hold at most 1 MiB",
        ),
    ] {
        let message = load(text, &[]).unwrap_err().to_string();
        assert!(
            message.contains(&format!("cufile.json{ending}")),
            "{message}"
        );
    }
    let message = load("", &[("GPUDIO_ROUTE", "fast")])
        .unwrap_err()
        .to_string();
    assert!(message.starts_with("GPUDIO_ROUTE: gpudio.route: expected one of auto,"));
}

#[test]
fn the_program_beats_variables_which_beat_the_file() {
    let variables = [("GPUDIO_THREADS", "5"), ("CUFILE_ALLOW_COMPAT_MODE", "1")];
    let mut loaded = load(CLEAN, &variables).unwrap();
    assert!(loaded.settings.allow_compat_mode);
    assert_eq!(loaded.settings.threads, 5);
    assert_eq!(origin(&loaded, "gpudio.threads"), "GPUDIO_THREADS");
    assert_eq!(origin(&loaded, "gpudio.route"), "default");
    assert!(origin(&loaded, "gpudio.max_relay").ends_with("cufile.json:4"));

    loaded.set("execution.max_io_threads", "4").unwrap();
    assert_eq!(loaded.settings.threads, 4);
    assert_eq!(origin(&loaded, "gpudio.threads"), "the program");
}

#[test]
fn nvidias_defaults_and_unknown_keys_change_nothing() {
    let text = r#"{
        "logging": { "level": "ERROR" },
        "execution": { "max_io_threads": 4, "max_request_parallelism": "many" },
        "properties": { "max_device_pinned_mem_size_kb": 33554432, "rdma_dev_addr_list": [] },
        "fs": { "lustre": { "posix_gds_min_kb": 0 } },
        "gpudio": { "treads": 2 }
    }"#;
    let loaded = load(text, &[]).unwrap();
    assert_eq!(loaded.settings, Settings::default());
    assert_eq!(loaded.settings.log.path(), None);
    let causes: Vec<_> = loaded.warnings.iter().map(|w| &w.cause[..15]).collect();
    assert_eq!(causes, ["execution.max_r", "\"gpudio.treads\""]);
}

#[test]
fn slabs_only_lower_the_caps() {
    let pinned = |sizes: &str, counts: &str| {
        let text = format!(
            r#"{{"properties": {{"posix_pool_slab_size_kb": {sizes}, "posix_pool_slab_count": {counts}}}}}"#
        );
        load(text, &[]).unwrap().settings.max_pinned
    };
    assert_eq!(pinned("[1024, 2048]", "[4, 2]"), 8 * MIB);
    assert_eq!(pinned("4", "1"), MIN_PINNED);
    assert_eq!(pinned("[18446744073709551615]", "[9]"), 256 * MIB);
}

#[test]
fn a_size_may_have_a_unit_and_a_count_may_not() {
    let (size, count) = (Kind::Size(0, u64::MAX), Kind::Count(0, u64::MAX));
    assert_eq!(size.parse("1.5 GiB"), Ok(Value::Size(3 << 29)));
    assert_eq!(count.parse("1.6e1"), Ok(Value::Count(16)));
    for text in ["16.000", "1,5M", "99999999999T"] {
        assert!(size.parse(text).is_err(), "{text}");
    }
    for text in ["4k", "4B", "1.5", "16.000"] {
        assert!(count.parse(text).is_err(), "{text}");
    }
}

#[test]
fn saving_keeps_the_users_file() {
    let folder = tempfile::tempdir().unwrap();
    let (path, link) = (folder.path().join("real"), folder.path().join("link"));
    let text = format!("\u{feff}// mine\n{CLEAN}").replace('\n', "\r\n");
    fs::write(&path, text).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&path, &link).unwrap();
    let mut tuning = MountTuning {
        path: r#"/mnt/a "b"\c"#.into(),
        chunk_size: Some(2 * MIB),
        ..MountTuning::default()
    };
    for threads in [2, 6] {
        tuning.threads = Some(threads);
        save_tuning(&link, &tuning).unwrap();
    }

    let saved = fs::read_to_string(&path).unwrap();
    assert!(saved.starts_with("\u{feff}// mine\r\n"));
    assert_eq!(saved.matches("/mnt/a").count(), 1);
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o640
    );
    let settings = load(&saved, &[]).unwrap().settings;
    assert_eq!((settings.threads, settings.allow_compat_mode), (3, false));
    assert_eq!(
        settings.tuning_for(&tuning.path.join("file")),
        Some(&tuning)
    );
    let overridden = load(&saved, &[("GPUDIO_THREADS", "1")]).unwrap().settings;
    assert_eq!(overridden.mounts[0].threads, None);

    tuning.chunk_size = Some(1);
    save_tuning(&link, &tuning).unwrap_err();
    assert_eq!(fs::read_to_string(&path).unwrap(), saved);
}

#[test]
fn saving_creates_a_missing_file_and_spares_a_broken_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cufile.json");
    let tuning = MountTuning {
        path: "/data".into(),
        queue_depth: Some(8),
        ..MountTuning::default()
    };
    save_tuning(&path, &tuning).unwrap();
    let loaded = load(fs::read(&path).unwrap(), &[]).unwrap();
    assert_eq!(loaded.settings.mounts, std::slice::from_ref(&tuning));

    fs::write(&path, "{ broken").unwrap();
    save_tuning(&path, &tuning).unwrap_err();
    assert_eq!(fs::read_to_string(&path).unwrap(), "{ broken");
}

fn table_of_keys() -> String {
    let code = |text: &str| match text {
        "" => String::new(),
        _ => format!("`{text}`"),
    };
    let own = KEYS.iter().filter(|key| key.is_own());
    let rows = own
        .chain(KEYS.iter().filter(|key| !key.is_own()))
        .map(|key| {
            let names: Vec<_> = [&key.name]
                .into_iter()
                .chain(key.aliases)
                .map(|name| code(name))
                .collect();
            let effect = if key.has_effect() { key.about } else { "None." };
            let (variable, default) = (code(key.variable.unwrap_or_default()), code(key.default));
            format!(
                "| {} | {variable} | {} | {default} | {effect} |\n",
                names.join(" or "),
                key.kind
            )
        });
    let ignored: Vec<_> = IGNORED_KEYS.iter().map(|name| code(name)).collect();
    format!(
        "| key | variable | value | default | effect |\n|---|---|---|---|---|\n{}| {} | | | | None; not read. |\n",
        rows.collect::<String>(),
        ignored.join(", ")
    )
}

#[test]
fn the_docs_have_the_table_of_keys_and_a_true_example() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    let docs = fs::read_to_string(path).unwrap();
    let (before, rest) = docs.split_once("writes this table. -->\n").unwrap();
    let after = &rest[rest.find("<!-- end").unwrap()..];
    let expected = format!(
        "{before}writes this table. -->\n\n{}\n{after}",
        table_of_keys()
    );
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, &expected).unwrap();
    }
    assert!(
        docs == expected,
        "docs/settings.md is stale: run this test with UPDATE_DOCS=1"
    );

    let example = docs.split("```").nth(1).unwrap();
    let loaded = load(example.trim_start_matches("jsonc"), &[]).unwrap();
    assert_eq!(loaded.warnings, []);
    assert_eq!(loaded.settings.mounts[0].chunk_size, Some(2 * MIB));
}

#[test]
fn a_variable_that_is_nearly_ours_draws_a_warning() {
    let meant = |name| super::load::misspelt(name).map(|warning| warning.origin);
    for slip in ["GPUDIO_THREAD", "GPUDIO_TRHEADS", "gpudio_threads"] {
        assert_eq!(meant(slip), Some(Origin::Variable("GPUDIO_THREADS")));
    }
    for fine in [
        "GPUDIO_THREADS",
        "GPUDIO_REPORT_DIR",
        "GPUDIO_CACHE",
        "PATH",
    ] {
        assert_eq!(meant(fine), None, "{fine}");
    }
}
