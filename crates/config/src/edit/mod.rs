//! Adds a peer to a tunnel's file or removes one, and leaves the rest of the file as it is.

mod acl;
mod lines;

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tightwire_protocol::PublicKey;
use zeroize::Zeroizing;

use self::lines::Lines;
use crate::source::{Source, read_bytes};
use crate::{
    Error, Format, Peer, Tunnel, check, limits, load_tunnel, redact, save, toml, wg_quick,
};

/// A tunnel's file, which no other [`LockedFile`] can change until this one is dropped.
///
/// Each change starts from the file as it was opened, and replaces it atomically.
pub struct LockedFile {
    /// The file behind any symbolic link.
    target: PathBuf,
    /// The file that is at `target` now, with an exclusive `flock`.
    lock: File,
    metadata: Metadata,
    bytes: Zeroizing<Vec<u8>>,
    source: Source,
    tunnel: Tunnel,
}

impl LockedFile {
    /// Waits for the lock, and loads the file.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let cannot = |error| cannot_change(path, error);
        let target = fs::canonicalize(path).map_err(cannot)?;
        let (lock, metadata) = lock(&target).map_err(cannot)?;
        let (bytes, _) = read_bytes(&target, limits::FILE_BYTES)
            .map_err(|it| it.explain().at(redact::path(path)))?;
        let source = Source::of_bytes(path, &bytes)?;
        Ok(Self {
            tunnel: load_tunnel(&source)?.0,
            target,
            lock,
            metadata,
            bytes,
            source,
        })
    }

    /// The tunnel as it was when the file was opened.
    pub fn tunnel(&self) -> &Tunnel {
        &self.tunnel
    }

    /// Fails unless the file then loads as the same tunnel with exactly this peer added.
    pub fn add_peer(&mut self, peer: &Peer) -> Result<(), Error> {
        self.check_name(peer)?;
        let mut lines = Lines::decode(&self.bytes);
        lines.append(&match self.source.format() {
            Format::Toml => toml::peer_section(peer),
            Format::WgQuick => wg_quick::peer_section(peer),
        });
        let bytes = self.checked(lines, |new| {
            new.peers.split_last() == Some((peer, &self.tunnel.peers))
        })?;
        // A file whose secrets are all in key files may be readable by everyone.
        let hidden_bits = if peer.preshared_key.is_some() {
            0o007
        } else {
            0
        };
        self.replace(&bytes, self.metadata.mode() & !hidden_bits)
    }

    /// Removes the peer's section, and in a `.conf` also the comments that name it.
    pub fn remove_peer(&mut self, key: &PublicKey) -> Result<(), Error> {
        let extents = match self.source.format() {
            Format::Toml => toml::extents_of(&self.source, key)?,
            Format::WgQuick => wg_quick::extents_of(self.source.text(), key),
        };
        let mut lines = Lines::decode(&self.bytes);
        for extent in extents.into_iter().rev() {
            let line = |offset| self.source.line_number(offset);
            lines.remove(line(extent.start) - 1..line(extent.end - 1));
        }
        let bytes = self.checked(lines, |new| {
            let identity = |peer: &Peer| (peer.public_key, peer.name.clone());
            let others = self.tunnel.peers.iter().filter(|it| it.public_key != *key);
            new.peers.iter().map(identity).eq(others.map(identity))
        })?;
        self.replace(&bytes, self.metadata.mode())
    }

    /// Puts back the file as it was opened.
    pub fn restore(&mut self) -> Result<(), Error> {
        self.replace(&self.bytes.clone(), self.metadata.mode())
    }

    fn check_name(&self, peer: &Peer) -> Result<(), Error> {
        let Some(name) = &peer.name else {
            return Ok(());
        };
        check::check_peer_name(name, &peer.public_key)?;
        let fits_a_comment = !name.contains(['\n', '\r', '\0'])
            && name.trim_matches(crate::whitespace::is_blank) == name;
        if self.source.format() == Format::WgQuick && !fits_a_comment {
            return Err(Error::new(
                "a wg-quick file keeps the peer's name in a comment, which cannot hold this one",
                "choose a name without line breaks, and without spaces at its ends",
            ));
        }
        Ok(())
    }

    /// Returns the edited file, if it loads as intended.
    fn checked(
        &self,
        lines: Lines,
        is_intended: impl FnOnce(&Tunnel) -> bool,
    ) -> Result<Zeroizing<Vec<u8>>, Error> {
        let (path, bytes) = (self.source.path(), lines.encode());
        let loaded = Source::of_bytes(path, &bytes).and_then(|source| load_tunnel(&source));
        if loaded.as_ref().is_ok_and(|(tunnel, _)| is_intended(tunnel)) {
            return Ok(bytes);
        }
        if self.source.format() == Format::Toml && toml::has_inline_peers(&self.source) {
            let cause = "the peers are an inline list, which only an editor can change";
            let cure = "write each peer as a [[peer]] section, and remove `peer = [...]`";
            return Err(Error::new(cause, cure).at(redact::path(path)));
        }
        loaded.map_err(|error| error.about("with this change"))?;
        let cause = "this change would also alter the name or the allowed IPs of another peer";
        let cure = "make it in an editor, and run `tightwire reload`";
        Err(Error::new(cause, cure).at(redact::path(path)))
    }

    /// The new file is locked before it appears, so that the next command waits for this one.
    fn replace(&mut self, bytes: &[u8], mode: u32) -> Result<(), Error> {
        let cannot = |error| cannot_change(self.source.path(), error);
        // Neither an editor nor `SaveConfig` takes the lock, and what they have written must stay.
        if !is_at(&self.lock, &self.target).map_err(cannot)? {
            let cause = "another program has replaced the file meanwhile";
            let cure = "check the file, and try again";
            return Err(Error::new(cause, cure).at(redact::path(self.source.path())));
        }
        let replace = || {
            let file = save::write_beside(&self.target, bytes, &self.metadata)?;
            let is_same_group = file.as_file().metadata()?.gid() == self.metadata.gid();
            if is_same_group {
                acl::copy(&self.lock, file.as_file())?;
            }
            let mode = mode & if is_same_group { 0o777 } else { 0o707 };
            file.as_file()
                .set_permissions(Permissions::from_mode(mode))?;
            file.as_file().lock()?;
            save::persist(file, &self.target)
        };
        self.lock = replace().map_err(cannot)?;
        Ok(())
    }
}

/// The previous holder may have replaced the file, and its lock is then on a deleted one.
fn lock(target: &Path) -> io::Result<(File, Metadata)> {
    loop {
        if !fs::metadata(target)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let file = File::open(target)?;
        file.lock()?;
        if is_at(&file, target)? {
            return file.metadata().map(|metadata| (file, metadata));
        }
    }
}

fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    let (open, present) = (file.metadata()?, fs::metadata(path)?);
    Ok((open.dev(), open.ino()) == (present.dev(), present.ino()))
}

fn cannot_change(path: &Path, error: io::Error) -> Error {
    let cure = match error.kind() {
        ErrorKind::NotFound => "check the path",
        ErrorKind::PermissionDenied => "run as root",
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "make room on its file system",
        _ => "keep the tunnel in a regular file, in a directory that can be written",
    };
    Error::new(format!("cannot change the file: {error}"), cure).at(redact::path(path))
}
