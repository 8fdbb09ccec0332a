//! Line ends, and the invisible characters that editors and web pages leave in a file.

use zeroize::Zeroizing;

/// Ends every line with LF, whether the text has LF, CRLF or CR. Drops leading byte-order marks.
pub(crate) fn normalize(text: &str) -> Zeroizing<String> {
    let line_end = if text.contains('\n') { '\n' } else { '\r' };
    let text = text.trim_start_matches('\u{feff}');
    let mut normal = Zeroizing::new(String::with_capacity(text.len() + 1));
    for line in text.split_terminator(line_end) {
        normal.push_str(line.trim_end_matches('\r'));
        normal.push('\n');
    }
    normal
}

/// Whether `c` is whitespace or has zero width. Text that is copied from a web page has both.
pub(crate) fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{200b}'..='\u{200f}' | '\u{feff}')
}

/// Whether `c` is blank or a control character, other than a plain space or a tab.
pub(crate) fn is_invisible(c: char) -> bool {
    (is_blank(c) || c.is_control()) && !matches!(c, ' ' | '\t')
}
