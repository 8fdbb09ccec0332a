//! Prepares the user's text for a message: hides secrets and escapes control characters.

use std::path::Path;

/// Longer text is truncated, so that a message stays readable.
const MAX_CHARS: usize = 120;
/// Linux accepts no longer path.
const PATH_MAX: usize = 4096;

/// Quotes text from a file or a flag, unless it could be part of a key.
pub(crate) fn quoted(text: &str) -> String {
    if may_be_secret(text) {
        return "<hidden: may be a key>".to_owned();
    }
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// A path without quotes, as editors expect in front of a line number.
pub(crate) fn path(path: &Path) -> String {
    let mut escaped = String::new();
    for character in path.to_string_lossy().chars().take(PATH_MAX) {
        match character {
            '\'' | '"' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

/// Whether `text` could hold a key, even a truncated one.
///
/// Two in five characters of a key are capitals, far more than in words or paths. A false positive
/// costs little, because the message still gives the line number.
pub(crate) fn may_be_secret(text: &str) -> bool {
    holds_key(text)
        || base64_runs(text).any(|run| {
            let padded = run.len() > 1 && run.ends_with('=');
            let hexadecimal_sized = run.split('/').any(|part| part.len() >= 32);
            padded || hexadecimal_sized || (run.len() >= 12 && capitals(run) >= 3)
        })
}

/// Whether `text` holds all or nearly all of a key. This test is strict enough to refuse input.
pub(crate) fn holds_key(text: &str) -> bool {
    base64_runs(text).any(|run| run.len() >= 40 && (run.ends_with('=') || capitals(run) >= 6))
}

fn base64_runs(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '+' | '/' | '='))
}

fn capitals(run: &str) -> usize {
    run.bytes().filter(u8::is_ascii_uppercase).count()
}
