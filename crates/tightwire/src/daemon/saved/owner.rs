//! Keeps apart the files that tunnels of one name have left in different network namespaces.
//!
//! Only one of those tunnels runs at a time, and it uses the plain file names. The symbolic link
//! `NAME.namespace` has the cookie of the namespace that these belong to. Any other namespace's
//! files wait as `NAME.EXTENSION@COOKIE` for its next `up` or `down`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::Failure;
use crate::api::control_socket::DIRECTORY;
use crate::daemon::caller::own_namespace;

pub const STATE: &str = "state";
pub const HOOKS: &str = "hooks";
pub const MOVED: &str = "moved";
const EXTENSIONS: [&str; 3] = [STATE, HOOKS, MOVED];
const LINK: &str = "namespace";
/// Linux does not say whether a cookie's namespace still exists, so only this many keep their files.
const MAX_NAMESPACES: usize = 16;

/// Where this namespace's file is.
pub(super) fn path(tunnel: &str, extension: &str) -> PathBuf {
    match (owner(tunnel), own_namespace()) {
        (Some(owner), Ok(own)) if owner != own => set_aside(tunnel, extension, own),
        _ => plain(tunnel, extension),
    }
}

/// Whether the namespace with this cookie has files set aside.
pub fn has_files(tunnel: &str, cookie: u64) -> bool {
    (EXTENSIONS.iter()).any(|it| set_aside(tunnel, it, cookie).exists())
}

/// Gives the plain names to this namespace. The caller must hold the tunnel's name.
///
/// A missing file is normal. Any other error is ignored too, since writing a file will report it.
pub fn take(tunnel: &str) -> Result<(), Failure> {
    let (own, earlier) = (own_namespace()?, owner(tunnel));
    if earlier == Some(own) {
        return Ok(());
    }
    for extension in EXTENSIONS {
        let path = plain(tunnel, extension);
        if let Some(earlier) = earlier {
            let aside = set_aside(tunnel, extension, earlier);
            let _ = match extension {
                // A container may get a new namespace at each start. Its state stays on offer,
                // since that is restored only for the same private key.
                STATE => fs::hard_link(&path, aside),
                _ => fs::rename(&path, aside),
            };
        }
        let own_file = set_aside(tunnel, extension, own);
        // `rename` does nothing if the two names are links to one file.
        let _ = fs::rename(&own_file, path).and_then(|()| fs::remove_file(own_file));
        if earlier.is_some() {
            remove_oldest(tunnel, extension);
        }
    }
    let _ = fs::remove_file(plain(tunnel, LINK));
    let _ = symlink(own.to_string(), plain(tunnel, LINK));
    Ok(())
}

/// Removes the link once no file needs it. The caller must hold the tunnel's name.
pub fn release(tunnel: &str) {
    if !EXTENSIONS.iter().any(|it| plain(tunnel, it).exists()) {
        let _ = fs::remove_file(plain(tunnel, LINK));
    }
}

/// The files of release 0.1.0 have no owner, and count as any namespace's.
fn owner(tunnel: &str) -> Option<u64> {
    let cookie = fs::read_link(plain(tunnel, LINK)).ok()?;
    cookie.to_str()?.parse().ok()
}

fn remove_oldest(tunnel: &str, extension: &str) {
    let prefix = format!("{tunnel}.{extension}@");
    let cookie = |it: fs::DirEntry| it.file_name().to_str()?.strip_prefix(&prefix)?.parse().ok();
    let entries = fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
    let mut cookies: Vec<u64> = entries.filter_map(cookie).collect();
    cookies.sort_unstable();
    for &cookie in cookies.iter().rev().skip(MAX_NAMESPACES) {
        let _ = fs::remove_file(set_aside(tunnel, extension, cookie));
    }
}

fn plain(tunnel: &str, extension: &str) -> PathBuf {
    Path::new(DIRECTORY).join(format!("{tunnel}.{extension}"))
}

fn set_aside(tunnel: &str, extension: &str, cookie: u64) -> PathBuf {
    plain(tunnel, &format!("{extension}@{cookie}"))
}
