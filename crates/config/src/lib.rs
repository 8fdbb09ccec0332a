//! Configuration files as one checked model. Internal to Tightwire: no stable API.
//!
//! A file passes through three stages:
//!
//! 1. `source` reads and decodes it, and tells its format.
//! 2. That format's parser (`toml`, `wg_quick`) turns it into a `draft`: typed values, each with the
//!    place where it was written. The values' own syntax is in `value` and `secret`.
//! 3. `check` compares the drafts with each other and builds the [`Config`]. Some errors in TOML are
//!    only warnings in a `.conf`, because wg-quick accepts those files.
//!
//! [`import`] and [`save_within`] go the other way, from a [`Tunnel`] to text. [`LockedFile`] adds
//! and removes single peers.
//!
//! Secrets get pasted into the wrong places, so the user's text reaches a message only through
//! `redact`.

mod check;
mod draft;
mod edit;
mod error;
#[cfg(test)]
mod fuzz;
mod import;
pub mod limits;
mod memory;
mod model;
mod redact;
mod save;
mod secret;
mod snapshot;
mod source;
mod spelling;
mod toml;
mod value;
mod wg_quick;
mod whitespace;

use std::path::PathBuf;

pub use edit::{FileLock, LockedFile};
pub use error::Error;
pub use import::{Import, import};
pub use model::{
    Config, Cpus, Dataplane, Dns, Endpoint, Format, Hooks, Interrupts, Metrics, Overrides, Peer,
    Table, Threading, Tunnel, XdpMode,
};
pub use save::save_within;
pub use snapshot::Snapshot;
pub use value::{check_interface_name, parse_dns, parse_endpoint, parse_prefix};

use draft::Draft;
use error::Warnings;
use memory::Budget;
use source::Source;

/// Reads the files of one process and checks them, alone and together.
///
/// Needs no privileges, changes nothing and resolves no names.
pub fn load(files: &[PathBuf], overrides: &Overrides) -> Result<Config, Error> {
    load_within(files, overrides, usize::MAX)
}

/// Like [`load`], but refuses files that may take more than `memory` bytes to load.
pub fn load_within(
    files: &[PathBuf],
    overrides: &Overrides,
    memory: usize,
) -> Result<Config, Error> {
    load_through(files, overrides, memory, None)
}

/// Like [`load_within`], but takes each file from the snapshot, or else adds it to the snapshot.
pub fn load_through(
    files: &[PathBuf],
    overrides: &Overrides,
    memory: usize,
    snapshot: Option<&Snapshot>,
) -> Result<Config, Error> {
    let budget = Budget::new(memory);
    if files.len() > limits::FILES {
        return Err(check::too_many_tunnels());
    }
    let sources = files
        .iter()
        .map(|path| Source::read_through(path, &budget, snapshot))
        .collect::<Result<Vec<_>, _>>()?;
    let mut warnings = Warnings::default();
    let drafts = sources
        .iter()
        .map(|source| parse(source, &mut warnings))
        .collect::<Result<Vec<_>, _>>()?;
    check::config(drafts, overrides, warnings)
}

/// Loads one file's tunnel and warnings. Ignores `[dataplane]`, which may be invalid without flags.
fn load_tunnel(source: &Source) -> Result<(Tunnel, Vec<String>), Error> {
    let mut warnings = Warnings::default();
    let mut draft = parse(source, &mut warnings)?;
    draft.dataplane = None;
    let mut config = check::config(vec![draft], &Overrides::default(), warnings)?;
    let tunnel = config.tunnels.pop().ok_or_else(|| {
        Error::new("the file holds no tunnel", "add its [interface]").at(source.place(0))
    })?;
    Ok((tunnel, config.warnings))
}

fn parse<'a>(source: &'a Source, warnings: &mut Warnings) -> Result<Draft<'a>, Error> {
    match source.format() {
        Format::Toml => toml::parse(source, warnings),
        Format::WgQuick => wg_quick::parse(source, warnings),
    }
}
