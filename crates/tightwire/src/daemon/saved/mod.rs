//! Reads and writes the files that outlive the process. Only their owner can read them.

pub mod clock_mark;
pub mod moved_device;
pub mod owner;

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tightwire_device::state::json;
use tightwire_sys::{Error, cure_for_shortage};
use zeroize::Zeroizing;

use crate::Failure;
use crate::api::control_socket;

/// One of a tunnel's JSON files.
pub struct Record(PathBuf);

impl Record {
    /// A file under /run, which lasts until the next boot.
    fn in_run(tunnel: &str, extension: &str) -> Self {
        Self::within(Path::new(control_socket::DIRECTORY), tunnel, extension)
    }

    /// A file under /run about what this network namespace has.
    pub fn of_namespace(tunnel: &str, extension: &str) -> Self {
        Self(owner::path(tunnel, extension))
    }

    fn within(directory: &Path, tunnel: &str, extension: &str) -> Self {
        Self(directory.join(format!("{tunnel}.{extension}")))
    }

    /// A damaged file must not keep a tunnel from starting, so it is set aside with a warning. This
    /// fails only for lack of memory or descriptors, where the file is not at fault.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Option<T>, Failure> {
        let cause = match fs::read(&self.0).map(Zeroizing::new) {
            Err(os) if os.kind() == ErrorKind::NotFound => return Ok(None),
            Err(os) if cure_for_shortage(&os).is_some() => return Err(self.explain("read", &os)),
            Err(os) => os.to_string(),
            Ok(bytes) => match json::parse(&bytes) {
                Ok(content) => return Ok(Some(content)),
                Err(cause) => cause,
            },
        };
        let aside = self.sibling("unread");
        let _ = fs::rename(&self.0, &aside);
        tracing::warn!(
            "cannot use {}: {cause}; going on without it, and keeping it as {}",
            self.0.display(),
            aside.display()
        );
        Ok(None)
    }

    /// Replaces the file atomically.
    pub fn write(&self, content: &impl Serialize) -> Result<(), Failure> {
        let new = self.sibling("new");
        self.write_and_rename(&new, content).map_err(|os| {
            let _ = fs::remove_file(new);
            self.explain("write", &os)
        })
    }

    fn write_and_rename(&self, new: &Path, content: &impl Serialize) -> io::Result<()> {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let mut out = BufWriter::new(options.open(new)?);
        json::write(&mut out, content)?;
        out.flush()?;
        // This costs nothing under /run. Elsewhere the file must survive a power cut.
        out.get_ref().sync_all()?;
        fs::rename(new, &self.0)?;
        File::open(self.directory())?.sync_all()
    }

    fn directory(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    fn explain(&self, verb: &str, os: &io::Error) -> Failure {
        let error = Error::system(format_args!("{verb} {}", self.0.display()), os);
        Failure::in_directory(error, self.directory(), os)
    }

    pub fn remove(&self) {
        let _ = fs::remove_file(&self.0);
    }

    /// Removes a copy that was set aside or only half written. Either may hold secrets.
    fn remove_copies(&self) {
        for suffix in ["unread", "new"] {
            let _ = fs::remove_file(self.sibling(suffix));
        }
    }

    fn sibling(&self, suffix: &str) -> PathBuf {
        let mut path = self.0.clone().into_os_string();
        path.extend(["-".as_ref(), suffix.as_ref()] as [&std::ffi::OsStr; 2]);
        path.into()
    }
}

pub fn state_record(tunnel: &str) -> Record {
    Record::of_namespace(tunnel, owner::STATE)
}

/// To be called when a tunnel is taken down.
pub fn remove_copies(tunnel: &str) {
    state_record(tunnel).remove_copies();
    crate::daemon::hooks::record(tunnel).remove_copies();
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Sample {
        number: u64,
    }

    #[test]
    fn a_record_is_versioned_and_for_its_owner_alone() {
        let directory = tempfile::tempdir().unwrap();
        let record = Record::within(directory.path(), "wg0", "sample");
        assert_eq!(record.read::<Sample>().unwrap(), None);
        record.write(&Sample { number: 7 }).unwrap();
        assert_eq!(fs::read(&record.0).unwrap(), br#"{"version":1,"number":7}"#);
        assert_eq!(
            fs::metadata(&record.0).unwrap().permissions().mode() & 0o777,
            0o600
        );
        assert_eq!(record.read().unwrap(), Some(Sample { number: 7 }));
    }

    #[test]
    fn a_damaged_or_later_record_is_set_aside() {
        let directory = tempfile::tempdir().unwrap();
        let record = Record::within(directory.path(), "wg0", "sample");
        for text in [
            r#"{"version":2,"number":7}"#,
            r#"{"version":1,"number":"secret"}"#,
            "{",
        ] {
            fs::write(&record.0, text).unwrap();
            assert_eq!(record.read::<Sample>().unwrap(), None);
            assert_eq!(fs::read_to_string(record.sibling("unread")).unwrap(), text);
            assert!(
                !json::parse::<Sample>(text.as_bytes())
                    .unwrap_err()
                    .contains("secret")
            );
        }
    }
}
