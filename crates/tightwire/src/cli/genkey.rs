//! `genkey`: prints a new private key.

use std::io;

use rustix::fs::{FileType, Mode};
use tightwire_protocol::PrivateKey;
use zeroize::Zeroizing;

use crate::Failure;
use crate::cli::terminal;

pub fn run() -> Result<(), Failure> {
    print_secret(&PrivateKey::generate(&mut rand::rng()).to_base64())
}

pub fn print_secret(key: &str) -> Result<(), Failure> {
    warn_if_output_is_public();
    let mut line = Zeroizing::new(String::with_capacity(key.len() + 1));
    line.extend([key, "\n"]);
    terminal::print(&*line)
}

pub fn warn_if_output_is_public() {
    if let Ok(file) = rustix::fs::fstat(io::stdout())
        && FileType::from_raw_mode(file.st_mode).is_file()
        && Mode::from_raw_mode(file.st_mode).contains(Mode::ROTH)
    {
        terminal::warn("every user can read this file; use `chmod 600`, or `umask 077` beforehand");
    }
}
