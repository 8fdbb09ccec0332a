//! Why a command failed, and the cure.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The error type of commands and the daemon. It is also sent over the control socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
    pub cure: Option<String>,
}

impl Failure {
    pub fn new(cause: impl Display, cure: impl Display) -> Self {
        Self::with_optional_cure(cause, Some(&cure.to_string()))
    }

    pub fn with_optional_cure(cause: impl Display, cure: Option<&str>) -> Self {
        Self {
            cause: cause.to_string(),
            cure: cure.map(str::to_owned),
        }
    }

    /// Adds the cure to `error` if `os` says that `directory` is not writable or is full.
    pub fn in_directory(error: tightwire_sys::Error, directory: &Path, os: &io::Error) -> Self {
        let directory = directory.display();
        let cure = match os.kind() {
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                format!("run as root, and check that {directory} is writable")
            }
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                format!("make room on the file system of {directory}")
            }
            _ => return error.into(),
        };
        error.with_cure(cure).into()
    }
}

/// Cause and cure on one line.
impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cause)?;
        self.cure.iter().try_for_each(|cure| write!(f, "; {cure}"))
    }
}

impl From<tightwire_config::Error> for Failure {
    fn from(error: tightwire_config::Error) -> Self {
        Self::with_optional_cure(&error, error.help())
    }
}

impl From<tightwire_sys::Error> for Failure {
    fn from(error: tightwire_sys::Error) -> Self {
        Self::with_optional_cure(&error, error.help())
    }
}

/// Runs all steps, and retries the failed ones for as long as any step succeeds. A step may depend
/// on a later one, as when a tunnel takes over another tunnel's route.
pub fn in_any_order<S, T>(
    mut steps: Vec<S>,
    mut take: impl FnMut(&S) -> Result<T, Failure>,
) -> Result<Vec<T>, Failure> {
    let mut results = Vec::new();
    loop {
        let (before, mut first) = (steps.len(), None);
        steps.retain(|step| match take(step) {
            Ok(result) => {
                results.push(result);
                false
            }
            Err(failure) => {
                first.get_or_insert(failure);
                true
            }
        });
        match first {
            None => return Ok(results),
            Some(failure) if steps.len() == before => return Err(failure),
            Some(_) => {}
        }
    }
}
