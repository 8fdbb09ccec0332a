//! Lock files that record which service uses a port or the shared settings.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use tightwire_sys::retry_while;

use crate::text::escape;

/// Longer than any unit's name.
const HOLDER_BYTES: u64 = 64;

/// Locked files that hold this service's name. The kernel unlocks them however the process ends.
pub struct Leases<'a> {
    directory: &'a Path,
    holder: String,
    held: BTreeMap<String, File>,
    /// What the latest settings use. The rest is held until the next restart.
    needed: BTreeSet<String>,
    /// One wait has timed out, so a live service holds a lock, and more waits would only delay the
    /// start.
    has_waited: bool,
}

impl<'a> Leases<'a> {
    pub fn new(directory: &'a Path, holder: String) -> Self {
        Self {
            directory,
            holder,
            held: BTreeMap::new(),
            needed: BTreeSet::new(),
            has_waited: false,
        }
    }

    pub fn holder(&self) -> &str {
        &self.holder
    }

    /// Fails with the name of the service that holds the lease. I/O errors are ignored, because the
    /// daemon needs the same directory and will report them.
    pub fn take(&mut self, what: &str) -> Result<(), String> {
        self.needed.insert(what.into());
        match self.held.contains_key(what) {
            true => Ok(()),
            false => self.lock(what).unwrap_or(Ok(())),
        }
    }

    /// To be called before the leases for new settings are taken.
    pub fn forget_needs(&mut self) {
        self.needed.clear();
    }

    /// The locked files that a restart passes on.
    pub fn needed(&self) -> impl Iterator<Item = (&String, &File)> {
        self.held.iter().filter(|it| self.needed.contains(it.0))
    }

    pub fn inherit(&mut self, what: String, file: File) {
        self.needed.insert(what.clone());
        self.held.insert(what, file);
    }

    fn lock(&mut self, what: &str) -> io::Result<Result<(), String>> {
        let mut directory = DirBuilder::new();
        directory.recursive(true).mode(0o700);
        directory.create(self.directory)?;
        let path = self.directory.join(format!("{what}.lease"));
        let mut options = File::options();
        let mut file = options.read(true).append(true).create(true).open(path)?;
        let try_lock = || Ok(file.try_lock()?);
        // A process that has just been killed keeps its locks until Linux has freed its memory.
        let locked = match self.has_waited {
            true => try_lock(),
            false => retry_while(ErrorKind::WouldBlock, try_lock),
        };
        match locked {
            Ok(()) => {
                file.set_len(0)?;
                file.write_all(self.holder.as_bytes())?;
                self.held.insert(what.into(), file);
                Ok(Ok(()))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.has_waited = true;
                let holder = io::read_to_string(file.take(HOLDER_BYTES))?;
                Ok(Err(match holder.as_str() {
                    // The holder has not written its name yet.
                    "" => "another service".into(),
                    holder => escape(holder),
                }))
            }
            Err(error) => Err(error),
        }
    }
}
