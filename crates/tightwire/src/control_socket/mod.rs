//! How commands reach a running tunnel, from any network namespace.
//!
//! Each tunnel listens on `/run/tightwire/NAME.sock`, for its owner alone. A client sends one line
//! with a [`Verb`], and reads one `Result` in JSON. The format is internal.

mod claim;
mod client;
mod server;

use std::path::{Path, PathBuf};

pub use claim::Claim;
pub use client::{ask, names};
pub use server::{Caller, serve};

const DIRECTORY: &str = "/run/tightwire";
const SUFFIX: &str = ".sock";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Show,
    Down,
}

impl Verb {
    const ALL: [Self; 2] = [Self::Show, Self::Down];

    fn line(self) -> &'static str {
        match self {
            Self::Show => "show\n",
            Self::Down => "down\n",
        }
    }
}

fn path(name: &str) -> PathBuf {
    Path::new(DIRECTORY).join(format!("{name}{SUFFIX}"))
}

/// The cure for what keeps us from the directory.
fn explain(action: std::fmt::Arguments, os: &std::io::Error) -> crate::Failure {
    let error = tightwire_linux::Error::system(action, os);
    match os.kind() {
        std::io::ErrorKind::PermissionDenied | std::io::ErrorKind::ReadOnlyFilesystem => error
            .with_cure(format_args!("run as root, with a writable {DIRECTORY}"))
            .into(),
        _ => error.into(),
    }
}
