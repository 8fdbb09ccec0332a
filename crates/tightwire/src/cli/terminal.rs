//! Prints results to standard output, and messages to standard error. A closed pipe causes no
//! panic.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use serde::Serialize;
use tightwire_sys::Context;

use crate::Failure;

pub fn print(text: impl Display) -> Result<(), Failure> {
    // Text that ends in a newline bypasses the line buffer, so no copy of a key stays there.
    let mut out = io::stdout().lock();
    match write!(out, "{text}").and_then(|()| out.flush()) {
        // The reader has closed the pipe because it has read enough, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result.to("write to standard output")?),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<(), Failure> {
    print(serde_json::to_string_pretty(value).to("write JSON")? + "\n")
}

pub fn warn(text: impl Display) {
    remark(format_args!("warning: {text}"));
}

pub fn remark(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn complain(failure: &Failure) {
    let _ = io::stderr().write_all(complaint(failure).as_bytes());
}

pub fn complaint(Failure { cause, cure }: &Failure) -> String {
    match cure {
        Some(cure) => format!("error: {cause}\nhelp: {cure}\n"),
        None => format!("error: {cause}\n"),
    }
}

/// Spells out the characters in untrusted text that could control a terminal or reverse a line.
pub fn escape(text: &str) -> String {
    let is_bidi_control = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut escaped = String::new();
    for c in text.chars() {
        if c.is_control() || is_bidi_control(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Joins the items with commas, or returns "(none)".
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() {
        return "(none)".into();
    }
    items.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_steers_a_terminal_is_escaped() {
        assert_eq!(escape("Zürich \"B\" 東京"), "Zürich \"B\" 東京");
        assert_eq!(
            escape("a\x1b[2J\n\u{9b}\u{202e}"),
            r"a\u{1b}[2J\n\u{9b}\u{202e}"
        );
    }
}
