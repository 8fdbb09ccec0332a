//! Configuration files as one checked model. Internal to Tightwire: no stable API.
//!
//! A file passes through three stages:
//!
//! 1. `source` reads and decodes it.
//! 2. A parser for its format (`toml`) turns it into a `draft`: typed values, each with the place
//!    where it was written. The values' own syntax is in `value` and `secret`.
//! 3. `check` holds the drafts against each other and builds the [`Config`]. It knows no format.
//!
//! Secrets get pasted into the wrong places, so the user's text reaches a message only through
//! `echo`.

mod check;
mod draft;
mod echo;
mod error;
pub mod limits;
mod model;
mod save;
mod secret;
mod source;
mod toml;
mod value;

use std::path::PathBuf;

pub use error::Error;
pub use model::{
    Config, Cpus, Dataplane, Dns, Endpoint, Format, Hooks, Interrupts, Metrics, Overrides, Peer,
    Table, Threading, Tunnel, XdpMode,
};
pub use save::save;
pub use value::check_interface_name;

use draft::Draft;
use error::Warnings;
use source::Source;

/// Reads the files of one process and checks them, alone and together.
///
/// Needs no privileges, changes nothing and resolves no names.
pub fn load(files: &[PathBuf], overrides: &Overrides) -> Result<Config, Error> {
    if files.len() > limits::FILES {
        return Err(check::too_many_tunnels());
    }
    let sources = files
        .iter()
        .map(|path| Source::read(path))
        .collect::<Result<Vec<_>, _>>()?;
    let mut warnings = Warnings::default();
    let drafts = sources
        .iter()
        .map(|source| parse(source, &mut warnings))
        .collect::<Result<Vec<_>, _>>()?;
    check::config(drafts, overrides, warnings)
}

fn parse<'a>(source: &'a Source, warnings: &mut Warnings) -> Result<Draft<'a>, Error> {
    toml::parse(source, warnings)
}
