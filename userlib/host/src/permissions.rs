//! Gives a new file the owner, group, mode, ACL and other attributes of the one that it replaces.

use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};
use rustix::io::Errno;

const POSIX_ACL: &[u8] = b"system.posix_acl_access";
const NFS_ACL: &[u8] = b"system.nfs4_acl";
const SELINUX_LABEL: &[u8] = b"security.selinux";
/// The kernel's limit for one extended attribute, and for the list of their names.
const MAX_XATTR_LEN: usize = 65536;

/// Copies the permissions of the file at `path`, whose metadata is `old`, to `new`.
///
/// Afterwards nobody but the caller has more access to `new` than they had to the file at `path`.
pub(crate) fn copy(path: &Path, old: &Metadata, new: &File) -> io::Result<()> {
    // Only root may give a file away, but any member of a group may give a file to that group.
    let _ = fchown(new, Some(old.uid()), Some(old.gid()))
        .or_else(|_| fchown(new, None, Some(old.gid())));
    copy_attributes(path, new)?;
    let mut mode = old.mode() & 0o777;
    if new.metadata()?.gid() != old.gid() {
        // The old file treated the new group's members as "others", and they must gain nothing.
        mode &= !0o070 | (mode & 0o007) << 3;
    }
    set_mode(new, mode)
}

fn copy_attributes(path: &Path, new: &File) -> io::Result<()> {
    let (mut names, mut value) = (vec![0; MAX_XATTR_LEN], vec![0; MAX_XATTR_LEN]);
    let len = match listxattr(path, &mut names[..]) {
        Err(Errno::NOTSUP | Errno::NOSYS) => 0,
        other => other?,
    };
    // The folder's default ACL may grant what the old file did not. Usually `new` has no ACL,
    // and then this call fails.
    let _ = fremovexattr(new, POSIX_ACL);
    // Other attributes are not copied, because they describe the old content or where it lies.
    for name in names[..len].split(|&byte| byte == 0) {
        let mut copy = || {
            let len = getxattr(path, name, &mut value[..])?;
            fsetxattr(new, name, &value[..len], XattrFlags::empty())
        };
        if [POSIX_ACL, NFS_ACL].contains(&name) {
            copy()?;
        } else if name == SELINUX_LABEL || name.starts_with(b"user.") {
            // A caller who may write the file need not be allowed to read or set these.
            let _ = copy();
        }
    }
    Ok(())
}

fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    // On NFS, even a chmod that changes nothing can drop the ACL.
    if file.metadata()?.mode() & 0o777 == mode {
        return Ok(());
    }
    let result = file.set_permissions(Permissions::from_mode(mode));
    match result.as_ref().err().and_then(Errno::from_io_error) {
        // File systems such as FAT have no modes.
        Some(Errno::PERM | Errno::NOTSUP | Errno::NOSYS) => Ok(()),
        _ => result,
    }
}
