//! Reads and decodes files, and maps byte offsets to line numbers.

use std::cell::OnceCell;
use std::char::REPLACEMENT_CHARACTER;
use std::fmt;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::memory::{self, Budget};
use crate::{Error, Format, Snapshot, limits, redact, wg_quick, whitespace};

/// Bytes of text that one entry of the line index covers.
const BLOCK: usize = 4096;

/// A configuration file.
pub(crate) struct Source {
    path: PathBuf,
    format: Format,
    text: Zeroizing<String>,
    pub(crate) access: Access,
    pub(crate) budget: Budget,
    snapshot: Option<Snapshot>,
    /// How many line ends precede each block. It is built only when a message needs a line number.
    line_ends: OnceCell<Vec<usize>>,
}

impl Source {
    pub(crate) fn read(path: &Path, budget: &Budget) -> Result<Self, Error> {
        Self::read_through(path, budget, None)
    }

    /// Takes this file and its key files from the snapshot, or else adds them to it.
    pub(crate) fn read_through(
        path: &Path,
        budget: &Budget,
        snapshot: Option<&Snapshot>,
    ) -> Result<Self, Error> {
        let explain = |unreadable: Unreadable| {
            let name = path.to_string_lossy();
            let file = match unreadable {
                Unreadable::Io(_) if redact::holds_key(&name) => redact::quoted(&name),
                _ => redact::path(path),
            };
            match unreadable {
                Unreadable::Encoding { line } => unreadable.explain().at(format!("{file}:{line}")),
                _ => unreadable.explain().at(file),
            }
        };
        let charge = |bytes| budget.take(bytes).map_err(|it| it.at(redact::path(path)));
        let contents = Contents::kept_or(snapshot, path, || {
            // A missing or oversized file is refused below, before it takes any memory.
            let size = match path.metadata() {
                Ok(it) if it.is_file() && it.len() <= limits::FILE_BYTES as u64 => {
                    it.len() as usize
                }
                Ok(it) if !it.is_file() && !it.is_dir() => limits::FILE_BYTES,
                _ => 0,
            };
            charge(size * (memory::PER_FILE_BYTE + usize::from(snapshot.is_some())))?;
            let (bytes, access) = read_bytes(path, limits::FILE_BYTES).map_err(explain)?;
            if str::from_utf8(&bytes).is_err() {
                charge(bytes.len() * memory::PER_NON_UTF8_BYTE)?;
            }
            Ok::<_, Error>(Contents::decode(bytes, access))
        })?;
        let format = format_of(path, &contents.text);
        contents.check_encoding(Some(format)).map_err(explain)?;
        Ok(Self {
            access: contents.access,
            budget: budget.clone(),
            snapshot: snapshot.cloned(),
            ..Self::in_memory(path, format, contents.text)?
        })
    }

    /// Decodes bytes that have been read from `path`, or are about to be written there.
    pub(crate) fn of_bytes(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let contents = Contents::decode(bytes.to_vec().into(), Access::default());
        let format = format_of(path, &contents.text);
        (contents.check_encoding(Some(format)))
            .map_err(|it| it.explain().at(redact::path(path)))?;
        Self::in_memory(path, format, contents.text)
    }

    /// Wraps text that is already decoded, or that is about to be written to `path`.
    pub(crate) fn in_memory(
        path: &Path,
        format: Format,
        text: Zeroizing<String>,
    ) -> Result<Self, Error> {
        // Decoding may lengthen a file, and so may saving.
        if text.len() > limits::FILE_BYTES {
            let limit = limits::FILE_BYTES;
            return Err(Unreadable::TooLarge { limit }
                .explain()
                .at(redact::path(path)));
        }
        Ok(Self {
            path: path.to_owned(),
            format,
            text,
            access: Access::default(),
            budget: Budget::unlimited(),
            snapshot: None,
            line_ends: OnceCell::new(),
        })
    }

    pub(crate) fn format(&self) -> Format {
        self.format
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn read_key_file(&self, path: &Path) -> Result<Contents, Unreadable> {
        Contents::kept_or(self.snapshot.as_ref(), path, || {
            let (bytes, access) = read_bytes(path, limits::KEY_FILE_BYTES)?;
            let contents = Contents::decode(bytes, access);
            contents.check_encoding(None).map(|()| contents)
        })
    }

    /// The place of a byte of [`Self::text`].
    pub(crate) fn place(&self, offset: usize) -> Place<'_> {
        Place::File(self, offset)
    }

    /// Charges the budget for one peer.
    pub(crate) fn count_peer(&self, place: Place<'_>) -> Result<(), Error> {
        (self.budget.take(memory::PER_PEER)).map_err(|error| error.at(place))
    }

    /// The line that holds a byte, counted from one.
    pub(crate) fn line_number(&self, offset: usize) -> usize {
        let bytes = self.text().as_bytes();
        let count = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count();
        let line_ends = self.line_ends.get_or_init(|| {
            let add_up = |sum: &mut usize, block| {
                *sum += count(block);
                Some(*sum)
            };
            std::iter::once(0)
                .chain(bytes.chunks(BLOCK).scan(0, add_up))
                .collect()
        });
        // An error at the very end belongs to the last line, not to one after it.
        let offset = offset.min(bytes.len().saturating_sub(1));
        1 + line_ends[offset / BLOCK] + count(&bytes[offset - offset % BLOCK..offset])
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
                write!(f, "{}:{line}", redact::path(&source.path))
            }
            Self::Flag(flag) => f.write_str(flag),
        }
    }
}

/// The text of a file that may hold secrets, with Unix line ends and no byte-order mark.
pub(crate) struct Contents {
    pub(crate) text: Zeroizing<String>,
    pub(crate) access: Access,
    /// Decoding has put U+FFFD in place of invalid bytes.
    pub(crate) has_replacements: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Access {
    pub(crate) others_can_read: bool,
    /// A user other than root and this process's user can write the file.
    pub(crate) others_can_write: bool,
}

impl From<&Metadata> for Access {
    fn from(metadata: &Metadata) -> Self {
        let is_file = metadata.is_file();
        let is_ours = [0, rustix::process::geteuid().as_raw()].contains(&metadata.uid());
        Self {
            others_can_read: is_file && metadata.mode() & 0o004 != 0,
            others_can_write: is_file && (metadata.mode() & 0o022 != 0 || !is_ours),
        }
    }
}

/// Reads at most one byte more than `limit`, so an endless device or pipe is refused too.
pub(crate) fn read_bytes(
    path: &Path,
    limit: usize,
) -> Result<(Zeroizing<Vec<u8>>, Access), Unreadable> {
    let file = File::open(path).map_err(Unreadable::Io)?;
    let metadata = file.metadata().map_err(Unreadable::Io)?;
    if metadata.is_file() && metadata.len() > limit as u64 {
        return Err(Unreadable::TooLarge { limit });
    }
    // The buffer is sized up front, because growing it would leave unwiped copies behind.
    let expected = (metadata.len() as usize).clamp(limits::KEY_FILE_BYTES, limit);
    let mut bytes = Zeroizing::new(Vec::with_capacity(expected + 1));
    file.take(limit as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(Unreadable::Io)?;
    if bytes.len() > limit {
        return Err(Unreadable::TooLarge { limit });
    }
    Ok((bytes, Access::from(&metadata)))
}

impl Contents {
    fn kept_or<E>(
        snapshot: Option<&Snapshot>,
        path: &Path,
        read: impl FnOnce() -> Result<Self, E>,
    ) -> Result<Self, E> {
        let Some(snapshot) = snapshot else {
            return read();
        };
        let read_and_keep = || read().inspect(|contents| snapshot.insert(path, contents));
        snapshot.get(path).map_or_else(read_and_keep, Ok)
    }

    /// Decodes UTF-8, or UTF-16 if a byte-order mark says so.
    pub(crate) fn decode(bytes: Zeroizing<Vec<u8>>, access: Access) -> Self {
        let (text, _, has_replacements) = encoding_rs::UTF_8.decode(&bytes);
        let text = Zeroizing::new(text.into_owned());
        // Freed before the next copy is made, to stay within the memory budget.
        drop(bytes);
        Self {
            text: whitespace::normalize(&text),
            access,
            has_replacements,
        }
    }

    /// Refuses a zero byte or an invalid byte. `format` is `None` for a key file.
    ///
    /// As in wg, a `.conf` may have invalid bytes in its comments, which are neither used nor
    /// saved. TOML may not, because saving keeps its comments and would damage them.
    pub(crate) fn check_encoding(&self, format: Option<Format>) -> Result<(), Unreadable> {
        let position = self.text.lines().position(|line| {
            let used = match format {
                Some(Format::WgQuick) if self.has_replacements => wg_quick::used_text(line),
                _ => line,
            };
            line.contains('\0') || self.has_replacements && used.contains(REPLACEMENT_CHARACTER)
        });
        position.map_or(Ok(()), |it| Err(Unreadable::Encoding { line: it + 1 }))
    }
}

pub(crate) enum Unreadable {
    Io(io::Error),
    TooLarge { limit: usize },
    Encoding { line: usize },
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
                    _ if Errno::from_io_error(error) == Some(Errno::MFILE) => {
                        "raise the limit on open files (`ulimit -n`, LimitNOFILE)"
                    }
                    io::ErrorKind::OutOfMemory => "free some memory, or raise the limit on memory",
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
            Self::Encoding { .. } => Error::new(
                "the file is neither UTF-8, nor UTF-16 with a byte-order mark",
                "save it as UTF-8, or convert it with `iconv -f ENCODING -t UTF-8`, \
                 where ENCODING is the file's, such as LATIN1 or UTF-16LE",
            ),
        }
    }
}

/// Tells the format by the file's suffix or, if the suffix is unknown, by the text.
fn format_of(path: &Path, text: &str) -> Format {
    match path.extension().unwrap_or_default() {
        suffix if suffix.eq_ignore_ascii_case("conf") => Format::WgQuick,
        suffix if suffix.eq_ignore_ascii_case("toml") => Format::Toml,
        _ if wg_quick::resembles(text) => Format::WgQuick,
        _ => Format::Toml,
    }
}
