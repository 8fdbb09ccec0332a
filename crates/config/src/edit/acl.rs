//! Carries a POSIX access ACL over to the new version of a file.
//!
//! With an ACL, the group bits of a mode are the ACL's mask. The same mode without the same ACL
//! would open the keys to the file's group, or to the users in the directory's default ACL.

use std::fs::File;
use std::io;

use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr};
use rustix::io::Errno;

const ATTRIBUTE: &str = "system.posix_acl_access";
const XATTR_SIZE_MAX: usize = 64 << 10;

/// Gives `new` the ACL of `old`, or none. Other users get no access until the mode is set.
pub(super) fn copy(old: &File, new: &File) -> io::Result<()> {
    let mut acl = vec![0; XATTR_SIZE_MAX];
    let copied = match fgetxattr(old, ATTRIBUTE, &mut acl[..]) {
        Ok(len) => {
            // The last entry is ACL_OTHER: a tag and permissions of two bytes each, and an ID.
            if let Some(other) = acl[..len].last_chunk_mut::<8>() {
                other[2..4].fill(0);
            }
            fsetxattr(new, ATTRIBUTE, &acl[..len], XattrFlags::empty())
        }
        Err(Errno::NODATA) => fremovexattr(new, ATTRIBUTE),
        Err(error) => Err(error),
    };
    match copied {
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(()),
        result => Ok(result?),
    }
}
