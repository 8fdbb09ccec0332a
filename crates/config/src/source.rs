//! Reading and decoding files, and places within them.

use std::cell::OnceCell;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::{Error, echo, limits};

/// A configuration file.
pub(crate) struct Source {
    path: PathBuf,
    contents: Contents,
    /// Built for the first message, so a clean file never pays for it.
    line_starts: OnceCell<Vec<usize>>,
}

impl Source {
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let contents = Contents::read(path, limits::FILE_BYTES).map_err(|unreadable| {
            let name = path.to_string_lossy();
            let file = match unreadable {
                Unreadable::Io(_) if echo::holds_key(&name) => echo::quoted(&name),
                _ => echo::path(path),
            };
            match unreadable {
                Unreadable::NotText { line } => unreadable.explain().at(format!("{file}:{line}")),
                _ => unreadable.explain().at(file),
            }
        })?;
        Ok(Self {
            path: path.to_owned(),
            contents,
            line_starts: OnceCell::new(),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn text(&self) -> &str {
        &self.contents.text
    }

    pub(crate) fn others_can_read(&self) -> bool {
        self.contents.others_can_read
    }

    /// The place of a byte of [`Self::text`].
    pub(crate) fn place(&self, offset: usize) -> Place<'_> {
        Place::File(self, offset)
    }

    /// The line that holds a byte, counted from one.
    pub(crate) fn line_number(&self, offset: usize) -> usize {
        let starts = self.line_starts.get_or_init(|| {
            let after_newlines = self.text().match_indices('\n').map(|(at, _)| at + 1);
            std::iter::once(0).chain(after_newlines).collect()
        });
        // An error at the very end belongs to the last line, not to one after it.
        let offset = offset.min(self.text().len().saturating_sub(1));
        starts.partition_point(|&start| start <= offset)
    }
}

/// Where something was written. Displays as `FILE:LINE`, or as the flag.
#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    File(&'a Source, usize),
    Flag(&'static str),
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::File(source, offset) => {
                let line = source.line_number(offset);
                write!(f, "{}:{line}", echo::path(&source.path))
            }
            Self::Flag(flag) => f.write_str(flag),
        }
    }
}

/// The text of a file that may hold secrets, with Unix line ends and no byte-order mark.
pub(crate) struct Contents {
    pub(crate) text: Zeroizing<String>,
    pub(crate) others_can_read: bool,
}

impl Contents {
    /// Reads at most one byte more than `limit`, so an endless device or pipe is refused too.
    pub(crate) fn read(path: &Path, limit: usize) -> Result<Self, Unreadable> {
        let file = File::open(path).map_err(Unreadable::Io)?;
        let metadata = file.metadata().map_err(Unreadable::Io)?;
        if metadata.is_file() && metadata.len() > limit as u64 {
            return Err(Unreadable::TooLarge { limit });
        }
        // Sized up front: a buffer that grows leaves copies behind that nothing wipes.
        let expected = (metadata.len() as usize).clamp(limits::KEY_FILE_BYTES, limit);
        let mut bytes = Zeroizing::new(Vec::with_capacity(expected + 1));
        file.take(limit as u64 + 1)
            .read_to_end(&mut bytes)
            .map_err(Unreadable::Io)?;
        if bytes.len() > limit {
            return Err(Unreadable::TooLarge { limit });
        }
        Ok(Self {
            text: decode(&bytes)?,
            others_can_read: metadata.is_file() && metadata.permissions().mode() & 0o004 != 0,
        })
    }
}

pub(crate) enum Unreadable {
    Io(io::Error),
    TooLarge { limit: usize },
    NotText { line: usize },
}

impl Unreadable {
    pub(crate) fn is_missing(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == io::ErrorKind::NotFound)
    }

    pub(crate) fn explain(&self) -> Error {
        match self {
            Self::Io(error) => {
                let cure = match error.kind() {
                    io::ErrorKind::PermissionDenied => "run as the file's owner, or as root",
                    io::ErrorKind::IsADirectory => "name a file in that directory",
                    _ => "check the path",
                };
                Error::new(format!("cannot read the file: {error}"), cure)
            }
            Self::TooLarge { limit } => {
                let size = match limit >> 20 {
                    0 => format!("{} KiB", limit >> 10),
                    mebibytes => format!("{mebibytes} MiB"),
                };
                Error::new(
                    format!("the file is larger than the limit of {size}"),
                    "check that the path names the right file",
                )
            }
            Self::NotText { .. } => Error::new(
                "the file is neither UTF-8 text nor UTF-16 with a byte-order mark",
                "save it as UTF-8",
            ),
        }
    }
}

fn decode(bytes: &[u8]) -> Result<Zeroizing<String>, Unreadable> {
    match bytes {
        [0xff, 0xfe, rest @ ..] => normalize(&from_utf16(rest, u16::from_le_bytes)?),
        [0xfe, 0xff, rest @ ..] => normalize(&from_utf16(rest, u16::from_be_bytes)?),
        _ => match str::from_utf8(bytes) {
            Ok(text) => normalize(text),
            Err(error) => Err(not_text_after(&bytes[..error.valid_up_to()])),
        },
    }
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Zeroizing<String>, Unreadable> {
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

fn normalize(text: &str) -> Result<Zeroizing<String>, Unreadable> {
    // UTF-16 without its mark passes for UTF-8, but for the zero bytes.
    if let Some((before, _)) = text.split_once('\0') {
        return Err(not_text_after(before.as_bytes()));
    }
    let mut normal = Zeroizing::new(String::with_capacity(text.len() + 1));
    for line in text.trim_start_matches('\u{feff}').lines() {
        normal.push_str(line);
        normal.push('\n');
    }
    Ok(normal)
}

fn not_text_after(good: &[u8]) -> Unreadable {
    Unreadable::NotText {
        line: 1 + good.iter().filter(|&&byte| byte == b'\n').count(),
    }
}
