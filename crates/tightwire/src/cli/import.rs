//! `import`: converts a wg-quick file to TOML.

use std::path::PathBuf;

use crate::Failure;
use crate::cli::terminal;

pub fn run(file: PathBuf) -> Result<(), Failure> {
    let import = tightwire_config::import(&file)?;
    import.warnings.iter().for_each(terminal::warn);
    terminal::print(&*import.toml)
}
