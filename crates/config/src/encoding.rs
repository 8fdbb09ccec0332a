//! From the bytes that editors save to text with Unix line ends and no byte-order mark.

use zeroize::Zeroizing;

pub(crate) struct Decoded {
    pub(crate) text: Zeroizing<String>,
    /// The first comment that was not UTF-8, and has been read as Latin-1.
    pub(crate) legacy_comment: Option<NotText>,
}

#[derive(Clone, Copy)]
pub(crate) struct NotText {
    pub(crate) line: usize,
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Decoded, NotText> {
    let mut legacy_comment = None;
    let converted = match bytes {
        // Without its mark, UTF-16 shows in the zero byte of its first character.
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => from_utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => from_utf16(bytes, u16::from_be_bytes)?,
        _ => match str::from_utf8(bytes) {
            Ok(text) => {
                return Ok(Decoded {
                    text: normalize(text)?,
                    legacy_comment,
                });
            }
            Err(error) => {
                legacy_comment = Some(not_text_after(&bytes[..error.valid_up_to()]));
                with_latin1_comments(bytes)?
            }
        },
    };
    Ok(Decoded {
        text: normalize(&converted)?,
        legacy_comment,
    })
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Zeroizing<String>, NotText> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let mut text = Zeroizing::new(String::with_capacity(pairs.len() * 3));
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        let character = character.map_err(|_| not_text_after(text.as_bytes()))?;
        text.push(character);
    }
    if !odd_byte.is_empty() {
        return Err(not_text_after(text.as_bytes()));
    }
    Ok(text)
}

fn with_latin1_comments(bytes: &[u8]) -> Result<Zeroizing<String>, NotText> {
    let mut text = Zeroizing::new(String::with_capacity(bytes.len() * 2));
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        let mut in_comment = false;
        for chunk in line.utf8_chunks() {
            text.push_str(chunk.valid());
            in_comment |= chunk.valid().contains('#') || chunk.valid().starts_with(';');
            if !in_comment && !chunk.invalid().is_empty() {
                return Err(not_text_after(text.as_bytes()));
            }
            text.extend(chunk.invalid().iter().map(|&byte| char::from(byte)));
        }
    }
    Ok(text)
}

fn normalize(text: &str) -> Result<Zeroizing<String>, NotText> {
    if let Some((before, _)) = text.split_once('\0') {
        return Err(not_text_after(before.as_bytes()));
    }
    let line_end = if text.contains('\n') { '\n' } else { '\r' };
    let mut normal = Zeroizing::new(String::with_capacity(text.len() + 1));
    for line in text
        .trim_start_matches('\u{feff}')
        .split_terminator(line_end)
    {
        normal.push_str(line.trim_end_matches('\r'));
        normal.push('\n');
    }
    Ok(normal)
}

fn not_text_after(good: &[u8]) -> NotText {
    NotText {
        line: 1 + good.iter().filter(|&&byte| byte == b'\n').count(),
    }
}

/// Whitespace, and what takes no room at all. Text from a web page brings both.
pub(crate) fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{200b}'..='\u{200f}' | '\u{feff}')
}

/// What looks like a space or like nothing, but is neither.
pub(crate) fn is_invisible(c: char) -> bool {
    (is_blank(c) || c.is_control()) && !matches!(c, ' ' | '\t')
}
