//! Replaces a file in one step, so that a reader or a crash finds the old content or the new.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, FlockOperation};
use rustix::io::Errno;
use tempfile::TempPath;

use crate::{permissions, sys};

/// A regular file to replace, or the place for a new one.
#[derive(Clone, Debug)]
pub struct Target(PathBuf);

impl Target {
    /// Follows `path` if it is a link. Fails if the caller could not overwrite the file in place.
    pub fn new(path: &Path) -> io::Result<Target> {
        match fs::metadata(path) {
            Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a regular file")),
            // Renaming would get round the file's own permissions.
            Ok(_) => rustix::fs::access(path, Access::WRITE_OK)?,
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            Err(_) if path.is_symlink() => return Err(io::Error::other("it is a link to nothing")),
            Err(_) => {}
        }
        Ok(Target(if path.is_symlink() {
            path.canonicalize()?
        } else {
            path.to_owned()
        }))
    }

    /// The path of the file, after a link has been followed.
    pub fn path(&self) -> &Path {
        &self.0
    }

    fn folder(&self) -> &Path {
        let parent = self.0.parent().filter(|parent| *parent != Path::new(""));
        parent.unwrap_or(Path::new("."))
    }

    /// Takes an exclusive lock, where the file system has locks. Dropping the result releases it.
    ///
    /// The lock is on the folder, because each replacement gives the file a new inode.
    pub fn lock(&self) -> io::Result<File> {
        let folder = File::open(self.folder())?;
        let lock = || rustix::fs::flock(&folder, FlockOperation::LockExclusive);
        match rustix::io::retry_on_intr(lock) {
            Ok(()) | Err(Errno::NOTSUP | Errno::NOSYS | Errno::NOLCK | Errno::BADF) => Ok(folder),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Replaces the content. A new file gets `mode`, less the umask.
    pub fn write(&self, content: &[u8], mode: u32) -> io::Result<()> {
        let draft = self.draft(mode)?;
        draft.file().write_all(content)?;
        draft.publish()
    }

    /// Creates an empty file in the target's folder. If the target is new, the draft gets `mode`
    /// under the umask or the folder's default ACL. Otherwise only the caller can read the draft
    /// until it is published.
    pub fn draft(&self, mode: u32) -> io::Result<Draft<'_>> {
        let mode = if self.0.exists() { 0o600 } else { mode & 0o777 };
        let mut options = File::options();
        options.read(true).write(true).mode(mode);
        // A crash cannot leave an `O_TMPFILE` file behind, but linking one in later needs /proc.
        let unnamed = options.custom_flags(libc::O_TMPFILE).open(self.folder());
        let (file, name) = match unnamed {
            Ok(file) if proc_path(&file).exists() => (file, None),
            _ => {
                let mut builder = hidden();
                builder.permissions(Permissions::from_mode(mode));
                let (file, name) = builder.tempfile_in(self.folder())?.into_parts();
                (file, Some(name))
            }
        };
        Ok(Draft {
            target: self,
            file,
            name,
        })
    }
}

/// The new content before it has the target's name. Dropping it leaves the target as it was.
#[derive(Debug)]
pub struct Draft<'a> {
    target: &'a Target,
    file: File,
    name: Option<TempPath>,
}

impl Draft<'_> {
    /// The open file to write the new content to.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Gives the draft the target's permissions, syncs it, and renames it over the target.
    pub fn publish(self) -> io::Result<()> {
        let (path, folder) = (self.target.path(), self.target.folder());
        match fs::metadata(path) {
            Ok(old) => permissions::copy(path, &old, &self.file)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        flush(&self.file)?;
        let unnamed = proc_path(&self.file);
        let link = |name: &Path| {
            rustix::fs::linkat(CWD, &unnamed, CWD, name, AtFlags::SYMLINK_FOLLOW)
                .map_err(Into::into)
        };
        let name = match self.name {
            Some(name) => name,
            None => hidden().make_in(folder, link)?.into_temp_path(),
        };
        name.persist(path)?;
        // A folder that may be written but not read cannot be synced.
        File::open(folder).map_or(Ok(()), |folder| flush(&folder))
    }
}

/// Returns the errors that a file system holds back until a file is synced or closed.
pub fn flush(file: &File) -> io::Result<()> {
    match file.sync_all() {
        // Pipes and terminals have nothing to sync, nor have the folders of some file systems.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOTSUP)) => {}
        other => other?,
    }
    // Closing a duplicate reports the same errors as closing the file itself.
    sys::close(file.try_clone()?)
}

fn hidden() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".gpudio-");
    builder
}

fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
