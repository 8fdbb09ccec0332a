//! Adds a peer to a tunnel's file or removes one, and leaves the rest of the file as it is.

mod acl;
mod commented;
mod lines;
mod lock;

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use ipnet::IpNet;
use tightwire_protocol::PublicKey;
use zeroize::Zeroizing;

use self::lines::Lines;
pub use self::lock::FileLock;
use crate::source::{Source, read_bytes};
use crate::{
    Error, Format, Peer, Tunnel, check, limits, load_tunnel, redact, save, toml, wg_quick,
};

/// A tunnel's file, with its [`FileLock`].
///
/// Each change starts from the file as it was opened, and replaces it atomically.
pub struct LockedFile {
    lock: FileLock,
    /// The file that we have last seen or put at the lock's target.
    file: File,
    metadata: Metadata,
    bytes: Zeroizing<Vec<u8>>,
    source: Source,
    tunnel: Tunnel,
}

impl LockedFile {
    /// Waits for the lock, and loads the file.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::load(path, FileLock::take(path)?)
    }

    /// `lock` is that of `path`.
    pub fn load(path: &Path, lock: FileLock) -> Result<Self, Error> {
        let (target, cannot) = (lock.target(), |error| cannot_change(path, error));
        let file = File::open(target).map_err(cannot)?;
        let metadata = file.metadata().map_err(cannot)?;
        let (bytes, _) = read_bytes(target, limits::FILE_BYTES)
            .map_err(|it| it.explain().at(redact::path(path)))?;
        let source = Source::of_bytes(path, &bytes)?;
        Ok(Self {
            tunnel: load_tunnel(&source)?.0,
            lock,
            file,
            metadata,
            bytes,
            source,
        })
    }

    /// The tunnel as it was when the file was opened.
    pub fn tunnel(&self) -> &Tunnel {
        &self.tunnel
    }

    /// The allowed IPs of the peers that are commented out.
    pub fn commented_allowed_ips(&self) -> Vec<IpNet> {
        commented::allowed_ips(self.source.text())
    }

    /// Fails if a program that takes no lock, such as an editor, has replaced the file.
    pub fn check_unreplaced(&self) -> Result<(), Error> {
        let path = self.source.path();
        if is_at(&self.file, self.lock.target()).map_err(|error| cannot_change(path, error))? {
            return Ok(());
        }
        let cause = "another program has replaced the file meanwhile";
        Err(Error::new(cause, "check the file, and try again").at(redact::path(path)))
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

    fn replace(&mut self, bytes: &[u8], mode: u32) -> Result<(), Error> {
        self.check_unreplaced()?;
        let replace = || {
            let file = save::write_beside(self.lock.target(), bytes, &self.metadata)?;
            let is_same_group = file.as_file().metadata()?.gid() == self.metadata.gid();
            if is_same_group {
                acl::copy(&self.file, file.as_file())?;
            }
            let mode = mode & if is_same_group { 0o777 } else { 0o707 };
            file.as_file()
                .set_permissions(Permissions::from_mode(mode))?;
            save::persist(file, self.lock.target())
        };
        self.file = replace().map_err(|error| cannot_change(self.source.path(), error))?;
        Ok(())
    }
}

fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        present => Ok(identity(present?) == identity(file.metadata()?)),
    }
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
