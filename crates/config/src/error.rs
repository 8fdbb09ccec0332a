//! Errors and warnings: a place, a cause and a cure.

use std::fmt;

use crate::limits;

/// Why a configuration was refused. Displays as `FILE:LINE: cause`, on one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    place: Option<String>,
    cause: String,
    cure: Option<String>,
}

impl Error {
    /// Any of the user's text in `cause` or `cure` must have passed through [`crate::redact`].
    pub(crate) fn new(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self {
            place: None,
            cause: cause.into(),
            cure: Some(cure.into()),
        }
    }

    pub(crate) fn at(mut self, place: impl fmt::Display) -> Self {
        self.place = Some(place.to_string());
        self
    }

    /// Prefixes the cause with the setting or file that it concerns.
    pub(crate) fn about(mut self, subject: impl fmt::Display) -> Self {
        self.cause = format!("{subject}: {}", self.cause);
        self
    }

    pub(crate) fn with_cure_inline(mut self) -> Self {
        if let Some(cure) = self.cure.take() {
            self.cause = format!("{}; {cure}", self.cause);
        }
        self
    }

    /// What the user can do about the error.
    pub fn help(&self) -> Option<&str> {
        self.cure.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = &self.place {
            write!(f, "{place}: ")?;
        }
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Error {}

/// A bounded list of warnings: a generated file can repeat one mistake a million times.
#[derive(Default)]
pub(crate) struct Warnings {
    lines: Vec<String>,
    left_out: usize,
}

impl Warnings {
    pub(crate) fn add(&mut self, warning: impl FnOnce() -> Error) {
        if self.lines.len() < limits::WARNINGS {
            self.lines.push(warning().with_cure_inline().to_string());
        } else {
            self.left_out += 1;
        }
    }

    pub(crate) fn into_lines(mut self) -> Vec<String> {
        if self.left_out > 0 {
            self.lines
                .push(format!("further warnings not shown: {}", self.left_out));
        }
        self.lines
    }
}
