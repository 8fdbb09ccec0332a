//! A file in memory, for what is too large for the environment. It may hold keys.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

/// Dropping it overwrites the contents, also for every other process that has it open.
pub struct Memfd(File);

impl Memfd {
    pub fn new(name: &str) -> io::Result<Self> {
        Ok(memfd_create(name, MemfdFlags::CLOEXEC)?.into())
    }

    pub fn fill(
        &self,
        write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut out = BufWriter::new(&self.0);
        write(&mut out).and_then(|()| out.flush())
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (&self.0, Vec::new());
        file.rewind()?;
        file.read_to_end(&mut bytes).map(|_| bytes)
    }
}

impl From<OwnedFd> for Memfd {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor.into())
    }
}

impl AsFd for Memfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Memfd {
    fn drop(&mut self) {
        const ZEROS: [u8; 4096] = [0; _];
        let length = self.0.metadata().map_or(0, |it| it.len());
        for offset in (0..length).step_by(ZEROS.len()) {
            let _ = self.0.write_all_at(&ZEROS, offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_holder_finds_only_zeros_after_the_drop() {
        let memfd = Memfd::new("test").unwrap();
        let other = Memfd::from(memfd.as_fd().try_clone_to_owned().unwrap());
        memfd.fill(|out| out.write_all(&[7; 5000])).unwrap();
        assert_eq!(other.read().unwrap(), [7; 5000]);
        drop(memfd);
        assert!(!other.read().unwrap().contains(&7));
    }
}
