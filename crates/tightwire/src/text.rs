//! Formats text for people, in the commands' output and in the log.

use std::fmt::Display;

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

/// A number of bytes, with a binary prefix.
pub fn size(bytes: u64) -> String {
    const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog(1024) {
        None | Some(0) => format!("{bytes} B"),
        Some(power) => {
            let scaled = bytes as f64 / 1024f64.powi(power as i32);
            format!("{scaled:.2} {}", UNITS[power as usize - 1])
        }
    }
}

/// Rounded down, so that 100% means all. An estimate that exceeds `whole` counts as all.
pub fn percentage(part: u64, whole: u64) -> String {
    let tenths = 1000 * u128::from(part.min(whole)) / u128::from(whole.max(1));
    format!("{}.{}%", tenths / 10, tenths % 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_all_is_a_hundred_percent() {
        let shares = [(0, 0), (1, 3), (u64::MAX - 1, u64::MAX), (7, 7), (8, 7)];
        let shares = shares.map(|(part, whole)| percentage(part, whole));
        assert_eq!(shares, ["0.0%", "33.3%", "99.9%", "100.0%", "100.0%"]);
    }

    #[test]
    fn only_what_steers_a_terminal_is_escaped() {
        assert_eq!(escape("Zürich \"B\" 東京"), "Zürich \"B\" 東京");
        assert_eq!(
            escape("a\x1b[2J\n\u{9b}\u{202e}"),
            r"a\u{1b}[2J\n\u{9b}\u{202e}"
        );
    }
}
