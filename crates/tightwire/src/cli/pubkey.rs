//! `pubkey`: reads a private key, and prints its public key.

use std::io;

use tightwire_protocol::PrivateKey;
use tightwire_sys::Context;
use zeroize::Zeroizing;

use crate::Failure;
use crate::cli::terminal;

const CURE: &str = "give it one private key, as in `tightwire pubkey < tw0.key`";

pub fn run() -> Result<(), Failure> {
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
