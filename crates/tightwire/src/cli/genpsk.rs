//! `genpsk`: prints a new preshared key.

use tightwire_protocol::PresharedKey;

use crate::Failure;

pub fn run() -> Result<(), Failure> {
    super::genkey::print_secret(&PresharedKey::generate(&mut rand::rng()).to_base64())
}
