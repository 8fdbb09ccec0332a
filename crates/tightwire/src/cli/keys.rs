//! `genkey`, `pubkey` and `genpsk`, as `wg` has them.

use std::io;

use rustix::fs::{FileType, Mode};
use tightwire_protocol::{PresharedKey, PrivateKey};
use tightwire_sys::Context;
use zeroize::Zeroizing;

use crate::Failure;
use crate::cli::terminal;

const CURE: &str = "give it one private key, as in `tightwire pubkey < tw0.key`";

pub fn genkey() -> Result<(), Failure> {
    print_secret(&PrivateKey::generate(&mut rand::rng()).to_base64())
}

pub fn genpsk() -> Result<(), Failure> {
    print_secret(&PresharedKey::generate(&mut rand::rng()).to_base64())
}

pub fn pubkey() -> Result<(), Failure> {
    let failure = |cause: &str| Failure::new(cause, CURE);
    // Read the descriptor directly, because nothing would wipe the buffer of `Stdin`.
    let mut bytes = Zeroizing::new([0; tightwire_config::limits::KEY_FILE_BYTES + 1]);
    let mut len = 0;
    loop {
        match rustix::io::read(io::stdin(), &mut bytes[len..]).to("read standard input")? {
            0 => break,
            more if len + more < bytes.len() => len += more,
            _ => return Err(failure("standard input is far too long for a key")),
        }
    }
    let text =
        str::from_utf8(&bytes[..len]).map_err(|_| failure("standard input is not UTF-8 text"))?;
    let key: PrivateKey = (text.trim_start_matches('\u{feff}').trim().parse())
        .map_err(|error| failure(&format!("standard input: {error}")))?;
    terminal::print(format_args!("{}\n", key.public_key()))
}

fn print_secret(key: &str) -> Result<(), Failure> {
    if let Ok(file) = rustix::fs::fstat(io::stdout())
        && FileType::from_raw_mode(file.st_mode).is_file()
        && Mode::from_raw_mode(file.st_mode).contains(Mode::ROTH)
    {
        terminal::warn("every user can read this file; use `chmod 600`, or `umask 077` beforehand");
    }
    let mut line = Zeroizing::new(String::with_capacity(key.len() + 1));
    line.extend([key, "\n"]);
    terminal::print(&*line)
}
