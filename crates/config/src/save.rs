//! Writing a tunnel's live state back to its file.

use crate::{Error, Tunnel, echo};

/// Rewrites `tunnel.file` atomically and for its owner alone, so that it loads as `tunnel`.
pub fn save(tunnel: &Tunnel) -> Result<(), Error> {
    Err(Error::new("saving is not built yet", "edit the file").at(echo::path(&tunnel.file)))
}
