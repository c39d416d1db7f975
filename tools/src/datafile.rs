//! Files that the command measures or proves with: the user's, or scratch files of its own.

use std::fs::{File, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Advice, OFlags};
use rustix::io::Errno;

use crate::output::units::{self, MIB};
use crate::output::{Shown, progress, shown};
use crate::pattern::Pattern;

/// An alignment that suits `O_DIRECT` on every common disk.
pub const BLOCK: u64 = 4096;

/// One file with two descriptors: a buffered one and, where the file system allows, one with
/// `O_DIRECT`.
pub struct DataFile {
    pub name: Shown,
    pub plain: File,
    pub direct: Option<File>,
}

/// Opens a regular file or a block device. A pipe is refused, not waited for.
pub fn open(path: &Path, options: &OpenOptions) -> Result<File> {
    let kind = std::fs::metadata(path).map(|found| found.file_type());
    if kind.is_ok_and(|kind| !kind.is_file() && !kind.is_block_device()) {
        bail!(
            "{} is neither a regular file nor a block device",
            shown(path)
        );
    }
    let file = options.open(path);
    file.with_context(|| format!("cannot open {}", shown(path)))
}

/// The size of a regular file or a block device.
pub fn len(mut file: &File) -> io::Result<u64> {
    file.seek(SeekFrom::End(0))
}

/// Writes a file's dirty pages out, and asks the kernel to drop it from the page cache.
pub fn evict(file: &File) -> io::Result<()> {
    let is_written = rustix::fs::fcntl_getfl(file)?.intersects(OFlags::WRONLY | OFlags::RDWR);
    match rustix::fs::fdatasync(file) {
        Err(Errno::INVAL) => {}
        // A read-only file system has nothing to sync. But if the file is open for writing, this
        // error means that the file system has failed and turned read-only.
        Err(Errno::ROFS) if !is_written => {}
        other => other?,
    }
    Ok(rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?)
}

impl DataFile {
    pub fn open(path: &Path, options: &OpenOptions) -> Result<DataFile> {
        Ok(DataFile {
            name: shown(path),
            plain: open(path, options)?,
            direct: options.clone().custom_flags(libc::O_DIRECT).open(path).ok(),
        })
    }

    /// Creates an empty file in `folder` and unlinks it, so that not even a kill leaves it behind.
    pub fn scratch(folder: &Path) -> Result<DataFile> {
        let named = (tempfile::Builder::new()
            .prefix(".gpudio-")
            .tempfile_in(folder))
        .with_context(|| format!("cannot create a scratch file in {}", shown(folder)))?;
        Ok(DataFile {
            name: shown(folder),
            ..DataFile::open(named.path(), File::options().read(true).write(true))?
        })
    }

    /// Creates a scratch file, writes `size` bytes of `pattern` and syncs it. Fails if that would
    /// take more than half of the free space.
    pub fn filled_scratch(folder: &Path, size: u64, pattern: Pattern) -> Result<DataFile> {
        let (file, free) = (DataFile::scratch(folder)?, free_space(folder));
        ensure!(
            size <= free / 2,
            "{} has {} free, too little for a scratch file of {}",
            shown(folder),
            units::size(free),
            units::size(size)
        );
        let (bar, mut block) = (progress::bytes(size, "preparing"), vec![0; MIB as usize]);
        let mut write = || {
            for offset in (0..size).step_by(MIB as usize) {
                let block = &mut block[..MIB.min(size - offset) as usize];
                pattern.fill(offset, block);
                file.plain.write_all_at(block, offset)?;
                bar.set_position(offset);
            }
            file.plain.sync_all()
        };
        write().with_context(|| format!("cannot write a scratch file in {}", shown(folder)))?;
        Ok(file)
    }

    /// The `O_DIRECT` descriptor, or the buffered one if there is none.
    pub fn uncached(&self) -> &File {
        self.direct.as_ref().unwrap_or(&self.plain)
    }

    /// Brings a range into the page cache.
    pub fn warm(&self, range: std::ops::Range<u64>) -> io::Result<()> {
        let mut block = vec![0; MIB as usize];
        (range.step_by(MIB as usize))
            .try_for_each(|at| self.plain.read_at(&mut block, at).map(drop))
    }
}

/// The bytes that an unprivileged user may still write in a folder, or `u64::MAX` if the file
/// system does not say.
pub fn free_space(folder: &Path) -> u64 {
    let known = rustix::fs::statvfs(folder)
        .ok()
        .filter(|fs| fs.f_blocks > 0);
    known.map_or(u64::MAX, |fs| fs.f_bavail.saturating_mul(fs.f_frsize))
}

/// Zeroed host memory that `O_DIRECT` accepts.
pub struct Aligned {
    bytes: Vec<u8>,
    range: std::ops::Range<usize>,
}

impl Aligned {
    pub fn new(len: usize) -> io::Result<Aligned> {
        let mut bytes = Vec::<u8>::new();
        bytes.try_reserve_exact(len + BLOCK as usize)?;
        bytes.resize(len + BLOCK as usize, 0);
        let start = bytes.as_ptr().align_offset(BLOCK as usize);
        Ok(Aligned {
            bytes,
            range: start..start + len,
        })
    }

    /// The bytes of `file` at `offset`.
    pub fn read(file: &File, offset: u64, len: usize) -> io::Result<Aligned> {
        let mut bytes = Aligned::new(len)?;
        file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.range.clone()]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.range.clone()]
    }
}
