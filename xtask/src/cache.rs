//! The cache of the tools that xtask builds. Checkouts share it, and it is safe to delete.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};

/// `${XDG_CACHE_HOME:-~/.cache}/tightwire`, created if need be.
pub fn root() -> Result<PathBuf> {
    let root = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("no place for a cache; set HOME or XDG_CACHE_HOME")?
        .join("tightwire");
    fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
    Ok(root)
}

/// Creates `directory`, or empties it.
pub fn fresh_directory(directory: PathBuf) -> Result<PathBuf> {
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    fs::create_dir_all(&directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    Ok(directory)
}

/// The executables. `cargo install --root` chooses the same place.
pub fn bin() -> Result<PathBuf> {
    let bin = root()?.join("bin");
    fs::create_dir_all(&bin)?;
    Ok(bin)
}
