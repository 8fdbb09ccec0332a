//! Errors that name what failed, why, and the cure.

use std::fmt::Display;
use std::io;

const CURE_FOR_MEMORY: &str =
    "free some memory, or raise the limit on memory (`ulimit -v`, `ulimit -d`, MemoryMax)";

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    cause: String,
    cure: Option<String>,
    errno: Option<i32>,
}

impl Error {
    pub fn new(cause: impl Display, cure: impl Display) -> Self {
        Self {
            cause: cause.to_string(),
            cure: Some(cure.to_string()),
            errno: None,
        }
    }

    pub fn without_cure(cause: impl Display) -> Self {
        Self {
            cause: cause.to_string(),
            cure: None,
            errno: None,
        }
    }

    /// The error "cannot `action`", with the usual cure for its error number.
    pub fn system(action: impl Display, os: &io::Error) -> Self {
        let cure = match os.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) => Some("run as root, or grant CAP_NET_ADMIN"),
            _ => cure_for_shortage(os),
        };
        Self {
            cause: format!("cannot {action}: {os}"),
            cure: cure.map(str::to_owned),
            errno: os.raw_os_error(),
        }
    }

    pub fn with_cure(self, cure: impl Display) -> Self {
        let cure = Some(cure.to_string());
        Self { cure, ..self }
    }

    /// The error number of the system call that failed.
    pub fn errno(&self) -> Option<i32> {
        self.errno
    }

    pub fn help(&self) -> Option<&str> {
        self.cure.as_deref()
    }

    /// Cause and cure on one line.
    pub fn to_line(&self) -> String {
        match &self.cure {
            Some(cure) => format!("{}; {cure}", self.cause),
            None => self.cause.clone(),
        }
    }
}

/// The cure if the process is out of descriptors or memory, and otherwise `None`.
pub fn cure_for_shortage(os: &io::Error) -> Option<&'static str> {
    match os.raw_os_error()? {
        libc::EMFILE => Some("raise the limit on open files (`ulimit -n`, LimitNOFILE)"),
        libc::ENFILE => Some("raise the host's limit on open files (fs.file-max)"),
        libc::ENOMEM => Some(CURE_FOR_MEMORY),
        _ => None,
    }
}

/// Names the action that a system call was part of.
pub trait Context<T> {
    fn to(self, action: impl Display) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn to(self, action: impl Display) -> Result<T, Error> {
        self.map_err(|os| Error::system(action, &os.into()))
    }
}

/// Turns the negative return value of a libc call into its error.
pub fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
}
