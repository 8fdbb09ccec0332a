//! Explains TOML syntax errors without quoting the file.

use crate::source::Source;
use crate::whitespace::is_invisible;
use crate::{Error, redact, wg_quick};

/// The `toml` crate's memory use can reach this multiple of a file's size.
const TOML_CRATE_GROWTH: usize = 1024;
const MAX_DIAGNOSED_BYTES: usize = 64 << 10;

/// The first syntax error of a small file, in the `toml` crate's words. Unlike our scanner, that
/// crate reads past an unknown key, and says more exactly what it expected.
pub(super) fn diagnose(source: &Source) -> Option<Error> {
    let text = source.text();
    if text.len() > MAX_DIAGNOSED_BYTES
        || source.budget.take(text.len() * TOML_CRATE_GROWTH).is_err()
    {
        return None;
    }
    let error = ::toml::de::DeTable::parse(text).err()?;
    // The error's `Display` would quote the line.
    let offset = error.span().map_or(0, |span| span.start);
    Some(explain(source, offset, error.message()))
}

/// `message` must hold only a parser's own words, and none of the file's text.
pub(super) fn explain(source: &Source, offset: usize, message: &str) -> Error {
    let place = source.place(offset);
    if wg_quick::resembles(source.text()) {
        return Error::new(
            "this is not TOML, but looks like a wg-quick file",
            "end its name in .conf; `tightwire import` can then turn it into TOML",
        )
        .at(place);
    }
    let line = source
        .text()
        .lines()
        .nth(source.line_number(offset) - 1)
        .unwrap_or("");
    Error::new(format!("not valid TOML: {message}"), cure(message, line)).at(place)
}

fn cure(message: &str, line: &str) -> &'static str {
    let line = line.trim_matches([' ', '\t']);
    let (key, value) = line.split_once('=').unwrap_or((line, ""));
    let value = value.trim_start();
    if message.contains("duplicate key") {
        if line.starts_with("[peer]") || line.starts_with("[[peer]]") {
            "start every peer with [[peer]], in double brackets"
        } else if line.starts_with('[') {
            "merge the two sections"
        } else {
            "set each key once in a section; every peer needs a [[peer]] line of its own"
        }
    } else if line.contains(['“', '”', '„', '‘', '’']) {
        "replace the typographic quotes with plain ones (\")"
    } else if line.contains('\r') {
        "save the file with LF or CRLF line ends, not CR alone"
    } else if line.contains(is_invisible) {
        "retype the line: it holds an invisible character, such as a no-break space"
    } else if line.starts_with(';') || line.starts_with("//") && !redact::holds_key(line) {
        "start a comment with #"
    } else if redact::holds_key(&line[..line.len() - value.len()]) && !key.contains('"') {
        r#"this line looks like a bare key: write it as a setting, such as public_key = "...""#
    } else if message.contains("array") || message.contains("`]`") && !line.starts_with('[') {
        r#"write a list as ["one", "two"], and check that the one before this line is closed"#
    } else if line.starts_with('[') {
        "write a header alone on its line: [interface], [dataplane] or [[peer]]"
    } else if line.matches('"').count() % 2 == 1 {
        "close the quotes on the same line"
    } else if message.contains("escape") {
        "double each backslash, or put the text in single quotes"
    } else if message.contains("leading zero") {
        "write a number without leading zeros, and an address in double quotes"
    } else if is_misspelled_boolean(value) {
        "write true or false, in lower case"
    } else if !value.is_empty() && !value.starts_with(['"', '\'']) {
        r#"put keys, addresses and other text in double quotes, as in endpoint = "192.0.2.1:51820""#
    } else {
        r#"write one setting on each line, as key = "text", key = 123 or key = ["one", "two"]"#
    }
}

fn is_misspelled_boolean(value: &str) -> bool {
    let word = value.split([' ', '#']).next().unwrap_or(value);
    let spellings = ["true", "false", "yes", "no"];
    spellings
        .iter()
        .any(|known| known.eq_ignore_ascii_case(word))
}
