//! gdsio's job files: a `[global]` section, then one section for each job.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result};
use gpudio_host::text;

use super::workload::{self, Job, Target, Workload};
use crate::exit::Status;
use crate::output::units::{MIB, parse_size};
use crate::output::{printable, shown, warn};

const MAX_BYTES: u64 = MIB;

/// What is wrong, and on which line.
#[derive(Debug, PartialEq, Eq)]
struct LineError(usize, String);

struct Section {
    name: String,
    line: usize,
    /// Each key's line and value. Keys are taken out as they are used.
    entries: BTreeMap<String, (usize, String)>,
}

pub fn load(path: &Path) -> Result<Workload> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the job file {}", shown(path)))?;
    let (text, _) = text::decode(&bytes);
    if bytes.len() as u64 > MAX_BYTES || text.contains('\0') {
        return Err(Status::USAGE.because(format!(
            "{} is not a job file (text of at most 1 MiB). To measure a data file, name it with -f",
            shown(path)
        )));
    }
    let describe =
        |LineError(line, cause)| format!("{}:{line}: {}", shown(path), printable(&cause));
    let (workload, ignored) = parse(&text, &|name| std::env::var(name).ok())
        .map_err(|fault| Status::USAGE.because(describe(fault)))?;
    ignored.into_iter().map(describe).for_each(warn);
    Ok(workload)
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Parses a job file. Returns the workload, and a warning for each key that was ignored.
fn parse(text: &str, environment: Environment) -> Result<(Workload, Vec<LineError>), LineError> {
    let (mut global, mut jobs) = sections(text, environment)?;
    let mut load = Workload::default();
    global.set("xfer_type", str::parse, &mut load.transfer_type)?;
    global.set("rw", str::parse, &mut load.access)?;
    global.set("bs", str::parse, &mut load.io_sizes)?;
    global.set("mem_type", str::parse, &mut load.memory)?;
    global.set("runtime", workload::parse_run_length, &mut load.length)?;
    global.set("do_verify", flag, &mut load.verify)?;
    global.set("random_seed", number, &mut load.seed)?;
    global.set("fill_random", flag, &mut load.fill_random)?;
    global.set("refill_buffer", flag, &mut load.refill)?;
    global.set(
        "alignment_size",
        workload::parse_alignment,
        &mut load.alignment,
    )?;
    load.batch = global.take("batch_size", workload::parse_batch)?;
    load.register = global.take("skip_bufregister", flag)? != Some(true);
    if global.take("unaligned_random", flag)? == Some(true) {
        load.alignment = 1;
    }
    global.take("enable_nvlinks", flag)?;
    global.entries.remove("name");

    let mut defaults = Job::new("", Target::File("".into()));
    global.set_job(&mut defaults)?;
    for section in &mut jobs {
        let mut job = Job {
            name: printable(&section.name),
            target: section.target()?,
            has_own_size: section.entries.contains_key("size"),
            ..defaults.clone()
        };
        section.set_job(&mut job)?;
        load.jobs.push(job);
    }
    if load.jobs.is_empty() {
        let fix = "there is no job: add a section such as [job1] with a filename or a directory";
        return Err(LineError(text.lines().count().max(1), fix.into()));
    }
    let ignored = std::iter::once(global).chain(jobs).flat_map(|section| {
        let note = move |(key, (line, _))| {
            let name = &section.name;
            LineError(
                line,
                format!("{key} is not a key of [{name}], and is ignored"),
            )
        };
        section.entries.into_iter().map(note)
    });
    Ok((load, ignored.collect()))
}

/// Splits a job file into its global section and its jobs' sections.
fn sections(text: &str, environment: Environment) -> Result<(Section, Vec<Section>), LineError> {
    let section = |name: &str, line| Section {
        name: name.into(),
        line,
        entries: BTreeMap::new(),
    };
    let mut all = vec![section("global", 1)];
    let mut current = 0;
    for (line, content) in (1..).zip(text.lines().map(uncommented)) {
        if let Some(name) = content.strip_prefix('[').and_then(|c| c.strip_suffix(']')) {
            current = 0;
            if !name.trim().eq_ignore_ascii_case("global") {
                current = all.len();
                all.push(section(name.trim(), line));
            }
        } else if let Some((key, value)) = content.split_once('=') {
            let key = key.trim().to_ascii_lowercase();
            let value = expand(unquoted(value.trim()), environment);
            let value = value.map_err(|cause| LineError(line, cause))?;
            let earlier = all[current]
                .entries
                .insert(key.clone(), (line, value.clone()));
            if let Some((first, _)) = earlier.filter(|(_, earlier)| *earlier != value) {
                let cause = format!("{key} has another value on line {first}: remove one");
                return Err(LineError(line, cause));
            }
        } else if !content.is_empty() {
            let start: String = content.chars().take(40).collect();
            let cause = format!("expected key=value, [section] or a # comment, found {start:?}");
            return Err(LineError(line, cause));
        }
    }
    Ok((all.remove(0), all))
}

/// A line without its comment: `#` or `;` at the start, or after a space outside quotes.
fn uncommented(line: &str) -> &str {
    let (mut previous, mut quoted) = (' ', false);
    let end = line.find(|c: char| {
        quoted ^= c == '"';
        let after_space = std::mem::replace(&mut previous, c).is_whitespace();
        matches!(c, '#' | ';') && after_space && !quoted
    });
    line[..end.unwrap_or(line.len())].trim()
}

fn unquoted(value: &str) -> &str {
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or(inside('\'')).unwrap_or(value)
}

/// Replaces `$NAME` and `${NAME}`.
fn expand(value: &str, environment: Environment) -> Result<String, String> {
    let mut parts = value.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let braced = part.strip_prefix('{').and_then(|p| p.split_once('}'));
        let (name, rest) = braced.unwrap_or_else(|| {
            let end = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            part.split_at(end.unwrap_or(part.len()))
        });
        expanded += &match name {
            "" => "$".into(),
            name => environment(name).ok_or(format!("the variable {name} is not set"))?,
        };
        expanded += rest;
    }
    Ok(expanded)
}

impl Section {
    fn take<T>(
        &mut self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, LineError> {
        let parse = |(line, value): (usize, String)| {
            parse(&value).map_err(|cause| LineError(line, format!("{key}: {cause}")))
        };
        self.entries.remove(key).map(parse).transpose()
    }

    fn set<T>(
        &mut self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
        setting: &mut T,
    ) -> Result<(), LineError> {
        if let Some(value) = self.take(key, parse)? {
            *setting = value;
        }
        Ok(())
    }

    fn set_job(&mut self, job: &mut Job) -> Result<(), LineError> {
        self.set("gpu_dev_id", number, &mut job.gpu)?;
        self.set("num_threads", workload::parse_threads, &mut job.threads)?;
        self.set("start_offset", parse_size, &mut job.offset)?;
        self.set("size", |text| parse_size(text).map(Some), &mut job.size)?;
        self.set("numa_node", workload::parse_node, &mut job.numa_node)
    }

    fn target(&mut self) -> Result<Target, LineError> {
        self.take("rdma_url", |_| Err::<(), _>(super::NO_SOCKETS.into()))?;
        let path = |text: &str| match text {
            "" => Err("the path is empty".into()),
            _ if text.contains('\u{fffd}') => Err("save the job file as UTF-8".into()),
            _ => Ok(text.into()),
        };
        match (self.take("filename", path)?, self.take("directory", path)?) {
            (Some(file), None) => Ok(Target::File(file)),
            (None, Some(folder)) => Ok(Target::Folder(folder)),
            _ => {
                let cause = format!("[{}] needs either a filename or a directory", self.name);
                Err(LineError(self.line, cause))
            }
        }
    }
}

fn number<T: FromStr>(text: &str) -> Result<T, String> {
    let wrong = |_| format!("{text:?} is not a whole number of 0 or more");
    text.parse().map_err(wrong)
}

fn flag(text: &str) -> Result<bool, String> {
    text::parse_flag(text).ok_or_else(|| format!("{text:?} is neither 0 nor 1"))
}

#[cfg(test)]
mod tests {
    use super::super::workload::TransferType;
    use super::*;

    const CLEAN: &str = "[global]\nxfer_type=6\nrw=randwrite\nbs=4K:64K:4K\nsize=2G\ndo_verify=1\n\n\
        [a]\nnum_threads=$THREADS\ndirectory=/mnt/a#1\n\n[b]\ngpu_dev_id=1\nsize=8M\nfilename=/mnt/b\n";

    fn read(bytes: &[u8]) -> Result<(Workload, Vec<LineError>), LineError> {
        let environment = |name: &str| (name == "THREADS").then(|| "4".into());
        parse(&text::decode(bytes).0, &environment)
    }

    #[test]
    fn jobs_inherit_from_the_global_section() {
        let (load, ignored) = read(CLEAN.as_bytes()).unwrap();
        assert_eq!(
            (load.transfer_type, load.verify, ignored),
            (TransferType::Batch, true, vec![])
        );
        let [a, b] = &load.jobs[..] else { panic!() };
        assert_eq!(a.target, Target::Folder("/mnt/a#1".into()));
        assert_eq!((a.threads, a.size, a.gpu), (4, Some(2 << 30), 0));
        assert_eq!((b.threads, b.size, b.gpu), (1, Some(8 << 20), 1));
    }

    #[test]
    fn files_as_people_save_them() {
        let utf16 = format!("\u{feff}{CLEAN}");
        for variant in [
            format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into_bytes(),
            CLEAN.replace('\n', " ; note\r").into_bytes(),
            CLEAN.replace('=', " =\t").replace("rw", "RW").into_bytes(),
            CLEAN.replace("/mnt/b", "\"/mnt/b\"").into_bytes(),
            CLEAN.replace("$THREADS", "${THREADS}").into_bytes(),
            CLEAN.replace("y=1", "y=True").into_bytes(),
            utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ] {
            assert_eq!(read(&variant), read(CLEAN.as_bytes()));
        }
    }

    #[test]
    fn faults_name_their_line() {
        for (old, new, line, cause) in [
            ("size=2G", "size=2,5G", 5, "not a size"),
            ("$THREADS", "$NONE", 9, "NONE is not set"),
            ("filename=/mnt/b", "", 12, "either a filename"),
            ("do_verify=1", "rw=read", 6, "another value on line 3"),
            ("[a]", "[a", 8, "expected key=value"),
        ] {
            let fault = read(CLEAN.replace(old, new).as_bytes()).unwrap_err();
            assert!(fault.0 == line && fault.1.contains(cause), "{fault:?}");
        }
        let (_, ignored) = read(CLEAN.replace("do_verify", "do_verfy").as_bytes()).unwrap();
        assert!(ignored[0].1.starts_with("do_verfy is not a key"));
    }
}
