//! Adds and removes lines in a file's bytes. All other bytes stay, whatever their encoding.

use std::ops::Range;

use zeroize::Zeroizing;

const UTF_8_BOM: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Lines {
    /// UTF-8, apart from comments in another 8-bit encoding.
    bytes: Zeroizing<Vec<u8>>,
    utf_16: Option<ByteOrder>,
}

#[derive(Clone, Copy)]
enum ByteOrder {
    Little,
    Big,
}

impl Lines {
    pub(super) fn decode(file: &[u8]) -> Self {
        let (utf_16, encoding) = match file {
            [0xff, 0xfe, ..] => (Some(ByteOrder::Little), Some(encoding_rs::UTF_16LE)),
            [0xfe, 0xff, ..] => (Some(ByteOrder::Big), Some(encoding_rs::UTF_16BE)),
            _ => (None, None),
        };
        let text = encoding.map(|it| it.decode_without_bom_handling(file).0.into_owned());
        let bytes = text
            .map_or_else(|| file.to_vec(), String::into_bytes)
            .into();
        Self { bytes, utf_16 }
    }

    pub(super) fn encode(self) -> Zeroizing<Vec<u8>> {
        let to_bytes = match self.utf_16 {
            None => return self.bytes,
            Some(ByteOrder::Little) => u16::to_le_bytes,
            Some(ByteOrder::Big) => u16::to_be_bytes,
        };
        let text = String::from_utf8_lossy(&self.bytes);
        Zeroizing::new(text.encode_utf16().flat_map(to_bytes).collect())
    }

    /// Appends a blank line and `section`, with the line ends that the file has.
    pub(super) fn append(&mut self, section: &str) {
        let line_end: &[u8] = match self.separator() {
            b'\n' if self.bytes.windows(2).any(|it| it == b"\r\n") => b"\r\n",
            b'\n' => b"\n",
            _ => b"\r",
        };
        if self.bytes.last() != line_end.last() {
            self.bytes.extend(line_end);
        }
        for line in [""].into_iter().chain(section.lines()) {
            self.bytes.extend(line.as_bytes());
            self.bytes.extend(line_end);
        }
    }

    /// Removes these lines, counted from zero, and the blank line that only set them apart.
    pub(super) fn remove(&mut self, mut range: Range<usize>) {
        let separator = self.separator();
        let text = self.bytes.strip_prefix(UTF_8_BOM).unwrap_or(&self.bytes);
        let lines = || text.split_inclusive(|&byte| byte == separator);
        let is_blank = |number| {
            lines()
                .nth(number)
                .is_none_or(|it| it.trim_ascii().is_empty())
        };
        if range.start > 0 && is_blank(range.start - 1) && is_blank(range.end) {
            range.start -= 1;
        }
        let first = self.bytes.len() - text.len();
        let offset = |number| first + lines().take(number).map(<[u8]>::len).sum::<usize>();
        let bytes = offset(range.start)..offset(range.end);
        self.bytes.drain(bytes);
    }

    /// The byte that ends a line, by the rule of `whitespace::normalize`.
    fn separator(&self) -> u8 {
        match self.bytes.contains(&b'\n') || !self.bytes.contains(&b'\r') {
            true => b'\n',
            false => b'\r',
        }
    }
}
