//! `manual`.

use crate::Failure;

#[derive(clap::Args)]
pub struct Options {}

pub fn manual(_options: Options) -> Result<(), Failure> {
    Err(Failure::with_optional_cure("not built yet", None))
}
