//! The user's text, made fit for a message: without secrets or control characters.

use std::path::Path;

/// Longer text is cut, so that a message stays readable.
const MAX_CHARS: usize = 120;
/// No longer path names a file.
const PATH_MAX: usize = 4096;

/// Quotes text from a file or a flag, unless it could be a piece of a key.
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
/// Two in five characters of a key are capitals, which words and paths seldom reach. A false alarm
/// costs little, because the message still has the line.
pub(crate) fn may_be_secret(text: &str) -> bool {
    holds_key(text)
        || base64_runs(text).any(|run| {
            let padded = run.len() > 1 && run.ends_with('=');
            let hexadecimal_sized = run.split('/').any(|part| part.len() >= 32);
            padded || hexadecimal_sized || (run.len() >= 12 && capitals(run) >= 3)
        })
}

/// Whether `text` holds all or nearly all of a key. Sure enough to refuse the text.
pub(crate) fn holds_key(text: &str) -> bool {
    base64_runs(text).any(|run| run.len() >= 40 && (run.ends_with('=') || capitals(run) >= 6))
}

fn base64_runs(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '+' | '/' | '='))
}

fn capitals(run: &str) -> usize {
    run.bytes().filter(u8::is_ascii_uppercase).count()
}
