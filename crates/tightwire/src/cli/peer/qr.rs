//! Draws a QR code in a terminal.

use std::io::{self, IsTerminal};

use qrcodegen::{QrCode, QrCodeEcc};
use zeroize::Zeroizing;

use crate::Failure;

/// The light border that the standard demands, in modules.
const QUIET_ZONE: i32 = 4;
/// Bright white on black, so that the code is not inverted under a light theme.
const COLOURS: (&str, &str) = ("\x1b[97;40m", "\x1b[0m");

/// A character holds two modules, one above the other. The light modules are drawn, as in
/// `qrencode -t utf8`.
pub fn render(text: &str) -> Result<Zeroizing<String>, Failure> {
    let code = QrCode::encode_text(text, QrCodeEcc::Low).map_err(|_| {
        Failure::new(
            "the peer's file is too long for a QR code",
            "leave out --qr, or give fewer routes",
        )
    })?;
    let (start, end) = if io::stdout().is_terminal() {
        COLOURS
    } else {
        ("", "")
    };
    let span = -QUIET_ZONE..code.size() + QUIET_ZONE;
    let mut picture = Zeroizing::new(String::new());
    for y in span.clone().step_by(2) {
        picture.push_str(start);
        picture.extend(span.clone().map(|x| {
            match (code.get_module(x, y), code.get_module(x, y + 1)) {
                (false, false) => '█',
                (false, true) => '▀',
                (true, false) => '▄',
                (true, true) => ' ',
            }
        }));
        picture.extend([end, "\n"]);
    }
    Ok(picture)
}
