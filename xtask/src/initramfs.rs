//! Builds the initramfs from which an emulated machine boots.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::command::{Run, command};
use crate::{archive, cache, packages};

/// A new initramfs holds `/busybox`, and the mount points `/dev`, `/proc` and `/sys`.
pub struct Initramfs {
    root: PathBuf,
}

impl Initramfs {
    /// The files are gathered in `directory`.
    pub fn new(directory: PathBuf) -> Result<Self> {
        packages::install(&[&["cpio"]])?;
        // Installing the package would replace the host's busybox, and rebuild the host's
        // initramfs.
        let busybox = archive::install("busybox", "amd64", "bookworm", &["busybox-static"])?;
        let root = cache::fresh_directory(directory)?;
        for mount_point in ["dev", "proc", "sys"] {
            fs::create_dir(root.join(mount_point))?;
        }
        copy(busybox.join("bin/busybox"), &root.join("busybox"))?;
        Ok(Self { root })
    }

    pub fn copy(&self, from: impl AsRef<Path>, name: &str) -> Result<()> {
        copy(from, &self.root.join(name))
    }

    pub fn link(&self, name: &str, target: &str) -> Result<()> {
        Ok(symlink(target, self.root.join(name))?)
    }

    /// Writes an executable file.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.root.join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(&path, text)?;
        Ok(fs::set_permissions(path, PermissionsExt::from_mode(0o755))?)
    }

    pub fn pack(self, archive: &Path) -> Result<()> {
        let listing = self.root.with_extension("list");
        fs::write(
            &listing,
            command("find", ".").current_dir(&self.root).read()?,
        )?;
        let status = command("cpio", "--create --quiet --format=newc --owner=0:0")
            .stdin(File::open(listing)?)
            .stdout(File::create(archive)?)
            .current_dir(&self.root)
            .status()?;
        ensure!(status.success(), "cpio failed ({status})");
        Ok(())
    }
}

pub fn copy(from: impl AsRef<Path>, to: &Path) -> Result<()> {
    let from = from.as_ref();
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    Ok(())
}
