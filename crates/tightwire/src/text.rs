//! Formats text for people, in the commands' output and in the log.

use std::fmt::Display;

/// Spells out the characters in untrusted text that could control a terminal or reverse a line.
pub fn escape(text: &str) -> String {
    let is_bidi_control = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut escaped = String::with_capacity(text.len());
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

/// A length of time, in its two largest units.
pub fn duration(seconds: u64) -> String {
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match seconds {
        0..60 => format!("{seconds} s"),
        60..3600 => format!("{minutes} min {} s", seconds % 60),
        3600..86_400 => format!("{hours} h {} min", minutes % 60),
        _ => format!("{} d {} h", hours / 24, hours % 24),
    }
}

/// How long before `now` the Unix time `then` was. Zero stands for never.
pub fn ago(then: u64, now: u64) -> String {
    match then {
        0 => "never".into(),
        _ => duration(now.saturating_sub(then)) + " ago",
    }
}

/// A round trip, with decimals only where they matter.
pub fn milliseconds(time: f64) -> String {
    let decimals = usize::from(time < 99.95) + usize::from(time < 0.995);
    format!("{time:.decimals$} ms")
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
    fn sizes_and_times_change_unit_at_their_boundaries() {
        let sizes = [0, 1023, 1024, 3 << 29, u64::MAX].map(size);
        assert_eq!(
            sizes,
            ["0 B", "1023 B", "1.00 KiB", "1.50 GiB", "16.00 EiB"]
        );
        let ages = [59, 60, 3660, 90_000].map(|seconds| ago(1, 1 + seconds));
        assert_eq!(
            ages,
            ["59 s ago", "1 min 0 s ago", "1 h 1 min ago", "1 d 1 h ago"]
        );
        assert_eq!(
            [0.126, 0.996, 99.96].map(milliseconds),
            ["0.13 ms", "1.0 ms", "100 ms"]
        );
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
