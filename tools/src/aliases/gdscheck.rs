//! What the program does when it is called as `gdscheck`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpudio::{Direction, Engine};
use gpudio_host::replace::Target;

use super::platform;
use crate::buffer::Buffer;
use crate::commands::check::{Check, Verdict};
use crate::commands::explain;
use crate::commands::topology::Topology;
use crate::datafile::{self, BLOCK};
use crate::exit::Status;
use crate::gpu;
use crate::host::Host;
use crate::output::{self, Format, Page, shown, warn};

/// gdscheck's flags, served by `gpudio check`, `explain` and `topology`
#[derive(clap::Parser)]
#[command(
    name = "gdscheck",
    arg_required_else_help = true,
    args_override_self = true
)]
#[command(group = clap::ArgGroup::new("result").multiple(true).args(["output", "info"]))]
pub struct Args {
    /// Check the platform
    #[arg(short)]
    platform: bool,
    /// Read the start of a file into each GPU, and explain its route
    #[arg(short, allow_hyphen_values = true)]
    file: Option<PathBuf>,
    /// Print versions
    #[arg(short)]
    versions: bool,
    /// List the storage drivers, and check the platform
    #[arg(short = 'V')]
    drivers: bool,
    /// Print the best GPU for each drive
    #[arg(short = 't')]
    pairings: bool,
    /// Export the topology, as `gpudio topology --json` prints it in every mode
    #[arg(short, value_name = "MODE", value_parser = ["cufile", "sysfs", "latency"], requires = "result")]
    export: Option<String>,
    /// The file to export to
    #[arg(
        short,
        value_name = "FILE",
        requires = "export",
        allow_hyphen_values = true
    )]
    output: Option<PathBuf>,
    /// At level 2, also print the exported tree
    #[arg(short, requires = "export", value_parser = clap::value_parser!(u8).range(0..=2))]
    level: Option<u8>,
    /// Print the tree
    #[arg(short, requires = "export")]
    info: bool,
    /// No effect
    #[arg(short, value_name = "SECONDS", requires = "export")]
    duration: Option<u32>,
}

pub fn run(args: Args) -> Result<Status> {
    let (mut page, mut status) = (Page::default(), Status::DONE);
    if args.platform || args.drivers {
        let host = Host::live();
        let check = Check::of(&host, &[])?;
        if check.verdict != Verdict::Direct {
            output::note("gpudio: `gpudio check` says what stands in the way, and the fix\n");
        }
        if args.drivers {
            platform::storage_drivers(&mut page, &host);
        }
        platform::report(&mut page, &host, &check);
        status = Status::holds(check.verdict != Verdict::Broken);
    } else if args.versions {
        platform::versions(&mut page, &gpudio::settings::Settings::load()?);
    }
    if args.pairings {
        Topology::of(&Host::live()).render_pairs(&mut page);
    }
    output::print(&page.into_text())?;
    if let Some(file) = args.file {
        let explained = Format::Text.render(&explain::explain(&explain::Args::reading(&file))?)?;
        let read = read_start(&file).with_context(|| format!("cannot read {}", shown(&file)));
        let verdict = if read.is_ok() {
            "GDS register success\n"
        } else {
            ""
        };
        output::print(&format!("{verdict}{explained}"))?;
        read.map_err(|error| Status::NO.because(format!("{error:#}")))?;
    }
    if let Some(mode) = &args.export {
        if mode == "latency" {
            warn("gpudio measures no latencies here; the export is the PCIe tree");
        }
        let topology = Topology::of(&Host::live());
        if let Some(path) = &args.output {
            export(path, &Format::Json.render(&topology)?)
                .with_context(|| format!("cannot write {}", shown(path)))?;
        }
        if args.info || args.level == Some(2) {
            Format::Text.print(&topology)?;
        }
    }
    Ok(status)
}

/// Reads the first block of a file into each GPU, and compares it with what the CPU reads.
fn read_start(path: &Path) -> Result<()> {
    let file = datafile::open(path, File::options().read(true))?;
    let (engine, len) = (Engine::from_env()?, datafile::len(&file)?.min(BLOCK));
    let handle = engine.adopt(file.try_clone()?)?;
    let (mut expected, mut arrived) = (vec![0; len as usize], vec![0; len as usize]);
    for gpu in gpu::all()? {
        let mut buffer = Buffer::device(gpu.alloc(BLOCK as usize)?).registered(&engine)?;
        buffer.transfer((&engine, &handle), Direction::Read, 0..len, None)?;
        buffer.load(0, &mut arrived)?;
        file.read_exact_at(&mut expected, 0)?;
        ensure!(
            arrived == expected,
            "{} got other bytes than the CPU",
            gpu::title(&gpu)
        );
    }
    Ok(())
}

fn export(path: &Path, json: &str) -> std::io::Result<()> {
    // A name such as /dev/stdout must be written to, not replaced.
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return std::fs::write(path, json);
    }
    Target::new(path)?.write(json.as_bytes(), 0o666)
}
