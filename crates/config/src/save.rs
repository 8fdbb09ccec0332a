//! Writes a tunnel's live state back to its file.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use tempfile::NamedTempFile;
use zeroize::Zeroizing;

use crate::memory::Budget;
use crate::source::Source;
use crate::{Error, Format, Tunnel, load_tunnel, redact, toml, wg_quick};

/// Rewrites `tunnel.file` atomically, with mode 0600, so that it loads as `tunnel`.
///
/// As in wg-quick, no MTU is added to a file that has none. If the result would not load, or
/// editing may take more than `memory` bytes, the file stays and the state goes to `FILE.unsaved`.
pub fn save_within(tunnel: &Tunnel, memory: usize) -> Result<(), Error> {
    let cannot = |error: io::Error| {
        let cure = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "make room on its file system",
            _ => "keep the tunnel in a regular file, in a directory that the gateway may write",
        };
        Error::new(format!("cannot save the tunnel: {error}"), cure).at(redact::path(&tunnel.file))
    };
    let target = fs::canonicalize(&tunnel.file).map_err(cannot)?;
    let metadata = fs::metadata(&target).map_err(cannot)?;
    if !metadata.is_file() {
        return Err(cannot(io::Error::other("it came from a pipe or a device")));
    }
    let refusal = match new_text(tunnel, &Budget::new(memory)) {
        Ok(text) => return replace(&target, &text, &metadata).map_err(cannot),
        Err(refusal) => refusal,
    };
    let aside = target.with_added_extension("unsaved");
    let text = match tunnel.format {
        Format::Toml => toml::write(tunnel, ""),
        Format::WgQuick => wg_quick::write(tunnel, ""),
    };
    replace(&aside, &text, &metadata).map_err(cannot)?;
    Err(Error::new(
        format!("the file is unchanged, since it would not load once saved: {refusal}"),
        format!("take what you need from {}", redact::path(&aside)),
    )
    .at(redact::path(&tunnel.file)))
}

fn new_text(live: &Tunnel, budget: &Budget) -> Result<Zeroizing<String>, Error> {
    let source = Source::read(&live.file, budget)?;
    let old = load_tunnel(&source).map(|(old, _)| old);
    let mut new = live.clone();
    if let Ok(old) = &old {
        new.mtu = old.mtu.and(live.mtu);
        // Clamping changes a key's text but not its public key, so the file's spelling is kept.
        let identity = |tunnel: &Tunnel| tunnel.private_key.as_ref().map(|key| key.public_key());
        if identity(old) == identity(live) {
            new.private_key.clone_from(&old.private_key);
        }
    }
    let text = match live.format {
        Format::WgQuick => wg_quick::write(&new, source.text()),
        Format::Toml => {
            let (old, folded) = (old?, toml::Folded::new(source.text()));
            budget.take(folded.bytes_to_edit())?;
            let edited = toml::edit(&folded.text, &old, &new)
                .ok_or_else(|| Error::new("the file is not TOML any more", "restore it"))?;
            folded.unfold(&edited)
        }
    };
    load_tunnel(&Source::in_memory(&live.file, live.format, text.clone())?)?;
    Ok(text)
}

fn replace(target: &Path, text: &str, original: &Metadata) -> io::Result<()> {
    persist(write_beside(target, text.as_bytes(), original)?, target).map(drop)
}

/// Writes a temporary file with mode 0600 and the owner of `original`.
pub(crate) fn write_beside(
    target: &Path,
    bytes: &[u8],
    original: &Metadata,
) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::with_prefix_in(".tightwire-", directory(target))?;
    // The group has no access, so it does not matter if we may not set it.
    fchown(&file, Some(original.uid()), Some(original.gid()))
        .or_else(|_| fchown(&file, Some(original.uid()), None))?;
    file.write_all(bytes)?;
    Ok(file)
}

/// Puts the file in the place of `target`, so that a crash leaves one or the other whole.
pub(crate) fn persist(file: NamedTempFile, target: &Path) -> io::Result<File> {
    file.as_file().sync_all()?;
    let file = file.persist(target)?;
    File::open(directory(target))?.sync_all()?;
    Ok(file)
}

fn directory(target: &Path) -> &Path {
    target.parent().unwrap_or(target)
}
