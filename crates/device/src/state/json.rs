//! The format of all stored files: a JSON object that begins with its version.

use std::io::{self, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Fields may be added with defaults. Any other change to a stored type needs a new version.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

pub fn write(out: impl Write, content: &impl Serialize) -> io::Result<()> {
    let version = VERSION;
    Ok(serde_json::to_writer(out, &Versioned { version, content })?)
}

/// The error omits the parser's own message, which might quote a key.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let damaged = |error: serde_json::Error| format!("it is damaged at byte {}", error.column());
    match serde_json::from_slice(bytes).map_err(damaged)? {
        Header { version: VERSION } => serde_json::from_slice(bytes).map_err(damaged),
        Header { version } => Err(format!("it has version {version}, of a later release")),
    }
}
