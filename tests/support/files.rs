//! Finds the executable under test, and the repository's files.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Names another executable to run. A program outside this package must set it, because cargo
/// rebuilds `tightwire-test` only for this package's tests.
pub const BINARY_VARIABLE: &str = "TIGHTWIRE_BINARY";

/// The executable under test.
pub fn binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os(BINARY_VARIABLE) {
        Some(path) => std::path::absolute(path).unwrap(),
        // Cargo puts a test into `deps`, below the directory of the executables.
        None => (env::current_exe().unwrap().parent().unwrap()).with_file_name("tightwire-test"),
    });
    &BINARY
}

/// The executable's path from its own directory, for users who may not search the ones above it.
pub fn relative_binary() -> PathBuf {
    Path::new(".").join(binary().file_name().unwrap())
}

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}
