//! `demo`: sends traffic between two gateways in temporary network namespaces.

use std::io::{self, ErrorKind};

use tightwire_sys::Context;

use crate::Failure;

pub fn run() -> Result<(), Failure> {
    let binary = std::env::current_exe().to("find this program's file")?;
    let is_closed_pipe = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
    match tightwire_testbed::demo(&binary) {
        Err(error) if !error.downcast_ref().is_some_and(is_closed_pipe) => {
            Err(Failure::with_optional_cure(format!("{error:#}"), None))
        }
        _ => Ok(()),
    }
}
