//! How commands reach a running tunnel, from any network namespace.
//!
//! Each tunnel listens on `/run/tightwire/NAME.sock`, for its owner alone. A client sends one line
//! with a [`Verb`], and reads one `Result` in JSON. The format is internal.

mod claim;
mod client;
#[cfg(test)]
mod fuzz;
mod server;

use std::path::{Path, PathBuf};

pub use claim::Claim;
pub use client::{ask, names, none_running, not_running, subscribe};
use serde::{Deserialize, Serialize};
pub use server::{Caller, serve};

use crate::api::capture::Filter;
use crate::api::explanation::Question;

pub const DIRECTORY: &str = "/run/tightwire";
const SUFFIX: &str = ".sock";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Show,
    /// `show` without waiting for readiness, and without the costly look for missing routes.
    Peek,
    Down,
    Reload,
    Explain(Question),
    Capture(Filter),
}

impl Verb {
    /// A lone word has no quotes, so that a gateway of the first release can be stopped.
    fn line(&self) -> String {
        let json = serde_json::to_string(self).unwrap_or_default();
        format!("{}\n", json.trim_matches('"'))
    }

    fn parse(line: &str) -> Option<Self> {
        let line = line.strip_suffix('\n')?;
        let word = || serde_json::from_value(line.into());
        serde_json::from_str(line).or_else(|_| word()).ok()
    }
}

fn path(directory: &str, name: &str) -> PathBuf {
    Path::new(directory).join(format!("{name}{SUFFIX}"))
}

/// The cure for what keeps us from the directory.
fn explain(action: std::fmt::Arguments, directory: &str, os: &std::io::Error) -> crate::Failure {
    let error = tightwire_sys::Error::system(action, os);
    crate::Failure::in_directory(error, Path::new(directory), os)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_verbs_are_unchanged() {
        for (verb, line) in [(Verb::Show, "show\n"), (Verb::Down, "down\n")] {
            assert_eq!(verb.line(), line);
            assert_eq!(Verb::parse(line), Some(verb));
        }
        assert_eq!(Verb::parse("down"), None);
    }
}
