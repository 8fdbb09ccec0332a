//! Converts a wg-quick file to TOML.

use std::path::Path;

use zeroize::Zeroizing;

use crate::memory::Budget;
use crate::source::Source;
use crate::{Error, Format, load_tunnel, redact, toml};

const HEADING: &str = "\
# Unlike a .conf, this file keeps the leak guard after a clean stop: packets for the tunnel are
# dropped until `tightwire down`. With leak_guard = false, a stop removes everything.

";

pub struct Import {
    /// Holds the secret keys.
    pub toml: Zeroizing<String>,
    /// As in [`Config`](crate::Config).
    pub warnings: Vec<String>,
}

/// Returns a wg-quick file's effective settings as TOML that loads as the same tunnel.
pub fn import(file: &Path) -> Result<Import, Error> {
    let source = Source::read(file, &Budget::unlimited())?;
    if source.format() != Format::WgQuick {
        let cure = "give a .conf file; TOML needs no import";
        return Err(Error::new("this is not a wg-quick file", cure).at(redact::path(file)));
    }
    let (tunnel, mut warnings) = load_tunnel(&source)?;
    let toml = toml::write(&tunnel, HEADING);
    // Unlike a `.conf`, TOML must have a private key, and routes that cannot loop.
    let written = Source::in_memory(Path::new("output"), Format::Toml, toml.clone());
    if let Err(error) = written.and_then(|written| load_tunnel(&written)) {
        warnings.push(format!(
            "the TOML needs a change before it loads: {}",
            error.with_cure_inline()
        ));
    }
    Ok(Import { toml, warnings })
}
