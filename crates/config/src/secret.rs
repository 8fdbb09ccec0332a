//! Parses keys, inline or in key files. No message here repeats a key's text.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use tightwire_protocol::{PresharedKey, PrivateKey, PublicKey};

use crate::error::Warnings;
use crate::source::{Place, Source};
use crate::{Error, redact};

pub(crate) trait Key: FromStr<Err: Display> {
    const ORIGIN: &str;
}

impl Key for PrivateKey {
    const ORIGIN: &str = "`tightwire genkey` prints";
}

impl Key for PresharedKey {
    const ORIGIN: &str = "`tightwire genpsk` prints";
}

impl Key for PublicKey {
    const ORIGIN: &str = "`tightwire pubkey` prints on the peer";
}

pub(crate) fn key<K: Key>(text: &str) -> Result<K, Error> {
    text.trim().parse().map_err(|error: K::Err| {
        Error::new(
            error.to_string(),
            format!("use the 44 characters that {}", K::ORIGIN),
        )
    })
}

/// Reads the secrets of one configuration file, and warns once for each world-readable file.
pub(crate) struct Secrets<'a, 'w> {
    source: &'a Source,
    pub(crate) warnings: &'w mut Warnings,
    exposed: HashSet<PathBuf>,
}

impl<'a, 'w> Secrets<'a, 'w> {
    pub(crate) fn new(source: &'a Source, warnings: &'w mut Warnings) -> Self {
        Self {
            source,
            warnings,
            exposed: HashSet::new(),
        }
    }

    pub(crate) fn inline<K: Key>(&mut self, text: &str, place: Place<'_>) -> Result<K, Error> {
        if self.source.access.others_can_read {
            self.warn_exposed(self.source.path(), "this file", place);
        }
        key(text)
    }

    /// `written` is relative to the configuration file.
    pub(crate) fn in_file<K: Key>(&mut self, written: &str, place: Place<'_>) -> Result<K, Error> {
        if written.is_empty() {
            return Err(Error::new("the path is empty", "name the key's file"));
        }
        let directory = self.source.path().parent().unwrap_or(Path::new(""));
        let path = directory.join(written);
        let shown = if redact::may_be_secret(written) {
            redact::quoted(written)
        } else {
            redact::path(&path)
        };
        let contents = self.source.read_key_file(&path).map_err(|unreadable| {
            if redact::holds_key(written) {
                Error::new(
                    "this looks like a key, not like a file's path",
                    "put the key in a file and name that, or drop `_file` from the setting's name",
                )
            } else if unreadable.is_missing() {
                Error::new(
                    format!("{shown} does not exist"),
                    format!(
                        "correct the path, which starts from this file's directory, \
                         or save there what {}",
                        K::ORIGIN
                    ),
                )
            } else {
                unreadable.explain().about(&shown)
            }
        })?;
        if contents.access.others_can_read {
            self.warn_exposed(&path, &shown, place);
        }
        key(&contents.text).map_err(|error| error.about(&shown))
    }

    fn warn_exposed(&mut self, path: &Path, shown: &str, place: Place<'_>) {
        if self.exposed.insert(path.to_owned()) {
            self.warnings.add(|| {
                Error::new(
                    format!("{shown} holds a secret key, and every user can read it"),
                    "restrict it with `chmod 600`",
                )
                .at(place)
            });
        }
    }
}
