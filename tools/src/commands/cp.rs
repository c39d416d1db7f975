//! `gpudio cp`: copies a file through GPU memory, verifies the copy, and tells its routes.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use gpudio::stats::Snapshot;
use gpudio::{Direction, Engine, Reason, Route};
use rustix::fs::{AtFlags, CWD};
use serde::Serialize;
use tempfile::TempPath;

use crate::buffer::Buffer;
use crate::datafile::{self, BLOCK};
use crate::exit::Status;
use crate::gpu;
use crate::output::table::Table;
use crate::output::units::{self, MIB, parse_size};
use crate::output::{Format, Page, Report, Shown, good, progress, routes, shown};
use crate::pattern::first_difference;

/// Copy a file through GPU memory, verify it, and show the routes
///
/// DEST is replaced in one step, and only once the copy is on the disk and has been compared with
/// SOURCE by the CPU.
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  gpudio cp model.safetensors /mnt/nvme/
  gpudio cp --gpu 1 --route staged a.bin b.bin")]
pub struct Args {
    /// A file or a block device
    source: PathBuf,
    /// The new file, or a folder to put it in
    dest: PathBuf,
    /// The GPU, by number or PCI address
    #[arg(long, default_value = "0")]
    gpu: String,
    /// Ask for this route: direct, relay, mapped or staged [default: the fastest]
    #[arg(long)]
    route: Option<Route>,
    /// The most GPU memory to use
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = parse_size)]
    buffer: u64,
}

#[derive(Serialize)]
struct Copied {
    source: Shown,
    dest: Shown,
    gpu: String,
    bytes: u64,
    verified: bool,
    routes: Vec<Leg>,
    stats: Snapshot,
}

#[derive(Serialize)]
struct Leg {
    direction: Direction,
    route: Route,
    bytes: u64,
    /// `None` for a route that only ever had the smaller part of a request.
    bytes_per_second: Option<f64>,
}

/// The bytes and seconds of the requests that each route had the most of.
type Times = BTreeMap<(Direction, Route), (u64, f64)>;

pub fn run(args: &Args, format: Format) -> Result<Status> {
    if args.route == Some(Route::Host) {
        return Err(Status::USAGE.because("the `host` route reaches no GPU; choose another"));
    }
    let source = datafile::open(&args.source, File::options().read(true))?;
    let dest = destination(args, &source)?;
    let (engine, gpu) = (Engine::from_env()?, gpu::find(&args.gpu)?);
    let len = datafile::len(&source).unwrap_or(0);
    let step = args.buffer.min(len).max(1).next_multiple_of(BLOCK);
    let memory = gpu.alloc(step as usize).with_context(|| {
        format!(
            "cannot allocate {} of GPU memory; try a smaller --buffer",
            units::size(step)
        )
    })?;
    let mut buffer = Buffer::device(memory).registered(&engine)?;
    let draft = Draft::beside(&dest).with_context(|| format!("cannot create {}", shown(&dest)))?;
    let from = engine.adopt(source.try_clone()?)?;
    let to = engine.adopt(draft.file.try_clone()?)?;

    let (bar, mut times, mut done) = (progress::bytes(len, "copying"), Times::new(), 0);
    let mut timed = |file, direction, range, name: &Path| {
        let start = Instant::now();
        let transfer = (buffer.transfer((&engine, file), direction, range, args.route))
            .with_context(|| format!("cannot {direction} {}", shown(name)))?;
        if let Some(route) = transfer.route() {
            let (bytes, seconds) = times.entry((direction, route)).or_default();
            *bytes += transfer.bytes;
            *seconds += start.elapsed().as_secs_f64();
        }
        anyhow::Ok(transfer.bytes)
    };
    // The size is only a guide: files of /proc state none.
    loop {
        let read = timed(&from, Direction::Read, done..done + step, &args.source)?;
        timed(&to, Direction::Write, done..done + read, &dest)?;
        done += read;
        bar.set_position(done);
        if read < step {
            break;
        }
    }
    drop((bar, from, to));
    datafile::evict(&draft.file).with_context(|| format!("cannot write {}", shown(&dest)))?;
    if let Some(at) = compare(&source, &draft.file, done).context("cannot verify the copy")? {
        return Err(Status::NO.because(format!(
            "the copy differs from {} at byte {at}, so {} was left as it was. Unless the source \
             changed meanwhile, run `gpudio check --prove` on both folders",
            shown(&args.source),
            shown(&dest)
        )));
    }
    draft
        .publish(&dest, &source)
        .with_context(|| format!("cannot create {}", shown(&dest)))?;

    let stats = engine.stats();
    let leg = |(direction, route, count): (_, _, gpudio::stats::Count)| Leg {
        direction,
        route,
        bytes: count.bytes,
        bytes_per_second: times
            .get(&(direction, route))
            .map(|&(bytes, time)| units::per(bytes as f64, time)),
    };
    format.print(&Copied {
        source: shown(&args.source),
        dest: shown(&dest),
        gpu: gpu::title(&gpu),
        bytes: done,
        verified: true,
        routes: routes::rows(&stats).map(leg).collect(),
        stats,
    })?;
    Ok(Status::DONE)
}

/// The regular file to create or replace.
fn destination(args: &Args, source: &File) -> Result<PathBuf> {
    let mut dest = args.dest.clone();
    if let Some(name) = args.source.file_name().filter(|_| dest.is_dir()) {
        dest.push(name);
    }
    let Ok(existing) = dest.metadata() else {
        let is_folder = dest.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(!is_folder, "there is no folder {}", shown(&dest));
        ensure!(!dest.is_symlink(), "{} is a link to nothing", shown(&dest));
        return Ok(dest);
    };
    let own = source.metadata()?;
    if (existing.dev(), existing.ino()) == (own.dev(), own.ino()) {
        bail!(
            "{} and {} are the same file",
            shown(&args.source),
            shown(&dest)
        );
    }
    ensure!(
        existing.is_file(),
        "{} is not a regular file, and cp replaces only those",
        shown(&dest)
    );
    rustix::fs::access(&dest, rustix::fs::Access::WRITE_OK)
        .with_context(|| format!("cannot write {}", shown(&dest)))?;
    // Replace what a link points to, not the link.
    Ok(if dest.is_symlink() {
        dest.canonicalize()?
    } else {
        dest
    })
}

/// The first offset at which two files differ, looking one byte past `len` too.
fn compare(a: &File, b: &File, len: u64) -> std::io::Result<Option<u64>> {
    let bar = progress::bytes(len, "verifying");
    let step = (4 * MIB).min(len.max(1));
    let mut blocks = [vec![0; step as usize], vec![0; step as usize]];
    for offset in (0..len).step_by(step as usize) {
        let [ours, theirs] = blocks
            .each_mut()
            .map(|block| &mut block[..step.min(len - offset) as usize]);
        a.read_exact_at(ours, offset)?;
        b.read_exact_at(theirs, offset)?;
        if let Some(at) = first_difference(ours, theirs) {
            return Ok(Some(offset + at as u64));
        }
        bar.set_position(offset);
    }
    let surplus = a.read_at(&mut [0], len)? + b.read_at(&mut [0], len)?;
    Ok((surplus > 0).then_some(len))
}

/// The copy before it has its name. Where the file system allows, it has none, and so cannot be
/// left behind.
struct Draft {
    file: File,
    name: Option<TempPath>,
}

fn folder_of(path: &Path) -> &Path {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

fn hidden() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".gpudio-");
    builder
}

impl Draft {
    fn beside(dest: &Path) -> std::io::Result<Draft> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .mode(0o600)
            .custom_flags(libc::O_TMPFILE);
        if let Ok(file) = options.open(folder_of(dest)) {
            return Ok(Draft { file, name: None });
        }
        let (file, name) = hidden().tempfile_in(folder_of(dest))?.into_parts();
        Ok(Draft {
            file,
            name: Some(name),
        })
    }

    /// As with cp(1), a file that is replaced keeps its mode, and a new one gets the source's.
    fn publish(self, dest: &Path, source: &File) -> std::io::Result<()> {
        let mode = match dest.metadata() {
            Ok(old) => {
                // Only root may give a file away; others keep it, as they would a new one.
                let _ = std::os::unix::fs::fchown(&self.file, Some(old.uid()), Some(old.gid()));
                old.mode()
            }
            Err(_) => {
                let mask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
                rustix::process::umask(mask);
                source.metadata()?.mode() & !mask.as_raw_mode()
            }
        };
        // Some file systems have no modes.
        let _ = self
            .file
            .set_permissions(Permissions::from_mode(mode & 0o777));
        let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |path: &Path| {
            Ok(rustix::fs::linkat(
                CWD,
                &own,
                CWD,
                path,
                AtFlags::SYMLINK_FOLLOW,
            )?)
        };
        let name = match self.name {
            Some(name) => name,
            None => hidden().make_in(folder_of(dest), link)?.into_temp_path(),
        };
        name.persist(dest)?;
        File::open(folder_of(dest)).map_or(Ok(()), |folder| folder.sync_all())
    }
}

impl Report for Copied {
    fn render(&self, page: &mut Page) {
        page.line(format_args!(
            "{} -> {} -> {}",
            self.source, self.gpu, self.dest
        ));
        let mut table = Table::new(["", "route", ">bytes", ">speed"]);
        for leg in &self.routes {
            let speed = leg.bytes_per_second.map_or("-".into(), units::speed);
            table.row([
                leg.direction.to_string(),
                leg.route.to_string(),
                units::size(leg.bytes),
                speed,
            ]);
        }
        if !self.routes.is_empty() {
            page.table(2, &table);
        }
        let of_the_file = [Reason::EndOfFile, Reason::Hole, Reason::UnalignedEdge];
        routes::render_reasons(page, &self.stats, &of_the_file);
        page.line(format_args!(
            "{}: all {} bytes match.",
            good("Verified"),
            self.bytes
        ));
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_comparison_sees_a_wrong_byte_and_a_wrong_length() {
        let file = |bytes: &[u8]| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(bytes).unwrap();
            file
        };
        assert_eq!(compare(&file(b"abcd"), &file(b"abcd"), 4).unwrap(), None);
        assert_eq!(compare(&file(b"abcd"), &file(b"abXd"), 4).unwrap(), Some(2));
        assert_eq!(
            compare(&file(b"abcde"), &file(b"abcd"), 4).unwrap(),
            Some(4)
        );
    }
}
