//! `--accelerate`: turns on the Python package's switch in the children, and reports its calls.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::library;
use crate::output::table::Table;
use crate::output::{Page, listed, printable, shown, units};

/// The Python package's `_switch/_calls.py` leaves each count in a file whose name starts so.
const FILE_PREFIX: &[u8] = b"gpudio-calls-";
const MAX_FILE_LEN: u64 = 64 << 10;
/// `_calls.py` gives this reason for CPU tensors.
const ON_CPU: &str = "the tensors are on the device cpu";

/// Which tensors the switch serves.
#[derive(clap::ValueEnum, Clone, Copy, Debug)]
pub enum Tensors {
    /// Those on a GPU
    Gpu,
    /// Those on the CPU too
    All,
}

/// The calls of one function that were served, or passed by for one reason.
#[derive(Serialize, Deserialize)]
pub struct Calls {
    call: String,
    passed_by: Option<String>,
    count: u64,
    bytes: u64,
}

/// Makes each Python among the children run our `sitecustomize`, which turns the switch on.
pub fn turn_on(command: &mut Command, tensors: Tensors) -> Result<()> {
    let folders = library::folders()?;
    let candidates: Vec<_> = folders.iter().map(|one| one.join("startup")).collect();
    let has_file = |folder: &&_| Path::new(folder).join("sitecustomize.py").is_file();
    let folder = candidates.iter().find(has_file).with_context(|| {
        format!(
            "gpudio's sitecustomize.py is not in {}. Build gpudio with `make`, or install it again",
            listed(candidates.iter().map(shown))
        )
    })?;
    ensure!(
        !folder.as_os_str().as_bytes().contains(&b':'),
        "PYTHONPATH cannot take {}: move gpudio to a path without ':'",
        shown(folder)
    );
    library::prepend(command, "PYTHONPATH", folder);
    let value = match tensors {
        Tensors::Gpu => "gpu",
        Tensors::All => "all",
    };
    command.env("GPUDIO_ACCELERATE", value);
    Ok(())
}

/// Adds up the counts that the children have left in a report's folder.
pub fn read_calls(folder: &Path) -> io::Result<Vec<Calls>> {
    let mut sums = BTreeMap::<_, (u64, u64)>::new();
    let found = (fs::read_dir(folder)?.flatten())
        .filter(|entry| entry.file_name().as_bytes().starts_with(FILE_PREFIX))
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()))
        .filter_map(|entry| read_one(&entry.path()));
    for one in found {
        let sum = sums.entry((one.call, one.passed_by)).or_default();
        *sum = (
            sum.0.saturating_add(one.count),
            sum.1.saturating_add(one.bytes),
        );
    }
    let calls = |((call, passed_by), (count, bytes))| Calls {
        call,
        passed_by,
        count,
        bytes,
    };
    Ok(sums.into_iter().map(calls).collect())
}

fn read_one(path: &Path) -> Option<Calls> {
    // A child that is still running may have put a link or a pipe in the file's place.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options()
        .read(true)
        .custom_flags(flags)
        .open(path)
        .ok()?;
    serde_json::from_reader(io::BufReader::new(file.take(MAX_FILE_LEN))).ok()
}

pub fn render(page: &mut Page, calls: &[Calls]) {
    if calls.is_empty() {
        return page.hanging(
            "gpudio: ",
            "--accelerate saw no load or save. If the program made one, check that its Python has \
             the gpudio package, has none of -E, -I and -S, and keeps the PYTHONPATH that it gets.",
        );
    }
    page.heading("gpudio: loads and saves");
    let mut table = Table::new(["call", ">count", ">bytes", "outcome"]);
    for one in calls {
        table.row([
            printable(&one.call),
            one.count.to_string(),
            if one.bytes == 0 {
                String::new()
            } else {
                units::size(one.bytes)
            },
            (one.passed_by.as_ref()).map_or("served".to_owned(), |why| {
                format!("passed by: {}", printable(why))
            }),
        ]);
    }
    page.table(2, &table);
    let reasons = || calls.iter().map(|one| one.passed_by.as_deref());
    if reasons().all(|why| why.is_some()) && reasons().any(|why| why == Some(ON_CPU)) {
        page.hanging(
            "  ",
            "Nothing was served. --accelerate serves GPU tensors, and --accelerate=all those on \
             the CPU too.",
        );
    }
}
