//! Why a command failed, and the cure.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// It also crosses the control socket.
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

    /// `error` with the cure for what keeps us from this directory, if that is its cause.
    pub fn in_directory(error: tightwire_sys::Error, directory: &Path, os: &io::Error) -> Self {
        let directory = directory.display();
        let cure = match os.kind() {
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                format!("run as root, and see that {directory} is writable")
            }
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                format!("make room on the file system of {directory}")
            }
            _ => return error.into(),
        };
        error.with_cure(cure).into()
    }
}

/// DropReason and cure on one line.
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

/// Takes all steps. One that fails may have needed another to go first, as a tunnel does that takes
/// over a route, so it is tried again after those.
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
