//! `gpudio cp`: copies a file through GPU memory, verifies the copy, and tells its routes.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use gpudio::stats::Snapshot;
use gpudio::{Direction, Engine, Reason, Route};
use gpudio_host::replace::{Target, flush};
use serde::Serialize;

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
    routes: Vec<RouteTotal>,
    stats: Snapshot,
}

/// What one route carried in one direction.
#[derive(Serialize)]
struct RouteTotal {
    direction: Direction,
    route: Route,
    bytes: u64,
    /// The speed, or `None` if the route never carried the largest part of a request.
    bytes_per_second: Option<f64>,
}

/// The bytes and seconds of all requests, each counted for the route that carried most of it.
type Times = BTreeMap<(Direction, Route), (u64, f64)>;

pub fn run(args: &Args, format: Format) -> Result<Status> {
    if args.route == Some(Route::Host) {
        return Err(Status::USAGE.because("the `host` route reaches no GPU; choose another"));
    }
    let source = datafile::open(&args.source, File::options().read(true))?;
    let target = destination(args, &source)?;
    let dest = target.path();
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
    let draft = target
        .draft(source.metadata()?.mode())
        .with_context(|| format!("cannot create {}", shown(dest)))?;
    let from = engine.adopt(source.try_clone()?)?;
    let to = engine.adopt(draft.file().try_clone()?)?;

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
    // Copy until a read falls short, not up to `len`: files in /proc state a size of 0.
    loop {
        let read = timed(&from, Direction::Read, done..done + step, &args.source)?;
        timed(&to, Direction::Write, done..done + read, dest)?;
        done += read;
        bar.set_position(done);
        if read < step {
            break;
        }
    }
    // The first `close` receives any error that the file system has held back. So flush here,
    // before the library closes its own descriptor.
    let flushed = flush(draft.file()).and_then(|()| datafile::evict(draft.file()));
    drop((bar, from, to));
    flushed.with_context(|| format!("cannot write {}", shown(dest)))?;
    if let Some(at) = compare(&source, draft.file(), done).context("cannot verify the copy")? {
        return Err(Status::NO.because(format!(
            "the copy differs from {} at byte {at}, so {} was left as it was. Unless the source \
             changed meanwhile, run `gpudio check --prove` on both folders",
            shown(&args.source),
            shown(dest)
        )));
    }
    draft
        .publish()
        .with_context(|| format!("cannot create {}", shown(dest)))?;

    let stats = engine.stats();
    let total = |(direction, route, count): (_, _, gpudio::stats::Count)| RouteTotal {
        direction,
        route,
        bytes: count.bytes,
        bytes_per_second: times
            .get(&(direction, route))
            .map(|&(bytes, time)| units::per(bytes as f64, time)),
    };
    format.print(&Copied {
        source: shown(&args.source),
        dest: shown(dest),
        gpu: gpu::title(&gpu),
        bytes: done,
        verified: true,
        routes: routes::rows(&stats).map(total).collect(),
        stats,
    })?;
    Ok(Status::DONE)
}

/// The regular file to create or replace.
fn destination(args: &Args, source: &File) -> Result<Target> {
    let mut dest = args.dest.clone();
    if let Some(name) = args.source.file_name().filter(|_| dest.is_dir()) {
        dest.push(name);
    }
    let names_a_folder = dest.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(!names_a_folder, "there is no folder {}", shown(&dest));
    let identity = |file: Metadata| (file.dev(), file.ino());
    ensure!(
        dest.metadata().ok().map(identity) != Some(identity(source.metadata()?)),
        "{} and {} are the same file",
        shown(&args.source),
        shown(&dest)
    );
    Target::new(&dest).with_context(|| format!("cannot write {}", shown(&dest)))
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

impl Report for Copied {
    fn render(&self, page: &mut Page) {
        page.line(format_args!(
            "{} -> {} -> {}",
            self.source, self.gpu, self.dest
        ));
        let mut table = Table::new(["", "route", ">bytes", ">speed"]);
        for total in &self.routes {
            let speed = total.bytes_per_second.map_or("-".into(), units::speed);
            table.row([
                total.direction.to_string(),
                total.route.to_string(),
                units::size(total.bytes),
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
