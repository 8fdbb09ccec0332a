//! Parts of the kernel that may be missing.

use std::io;
use std::path::Path;

/// Each question to a missing module makes the kernel run modprobe, so it is asked again only once
/// its directory in sysfs has appeared.
pub(super) struct Module {
    directory: &'static str,
    was_missing: bool,
}

impl Module {
    pub(super) fn new(directory: &'static str) -> Self {
        Self {
            directory,
            was_missing: false,
        }
    }

    /// `None` if the module is missing, which `question` shows with one of `signs`.
    pub(super) fn ask<T>(
        &mut self,
        signs: &[i32],
        question: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        if self.was_missing && !Path::new(self.directory).exists() {
            return Ok(None);
        }
        let answer = question();
        let code = answer.as_ref().err().and_then(io::Error::raw_os_error);
        self.was_missing = code.is_some_and(|code| signs.contains(&code));
        if self.was_missing {
            Ok(None)
        } else {
            answer.map(Some)
        }
    }
}
