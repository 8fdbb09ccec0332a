//! `import`.

use crate::Failure;

pub fn import(_file: std::path::PathBuf) -> Result<(), Failure> {
    Err(Failure::with_optional_cure("not built yet", None))
}
