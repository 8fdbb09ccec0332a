//! Finds each `[Peer]` section of a `.conf`, with the comment that names its peer.
//!
//! wg has no names, so tools and people keep them in comments, above the header or below it.

use std::ops::Range;

use tightwire_protocol::PublicKey;

use super::line::{Keyword, Line, Section};
use super::value::without_blanks;
use crate::whitespace::is_blank;
use crate::{limits, redact, secret};

/// The kinds of comment that name a peer. A later kind takes precedence over an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Style {
    /// `# alice`, which counts only next to the header.
    Word,
    /// `# Name: alice` or `# Name = alice`.
    Label,
    /// `### Client alice`, `# Client: alice (ID)`, `# BEGIN_PEER alice` or `### begin alice ###`.
    /// These start a section, so they never name the peer before them.
    Opening,
    /// `# friendly_name = alice`.
    FriendlyName,
}

#[derive(Clone, Copy)]
pub(super) struct NameComment<'a> {
    pub(super) name: &'a str,
    pub(super) style: Style,
    /// The whole line with its line end, and where it starts in the file.
    pub(super) line: &'a str,
    pub(super) offset: usize,
}

pub(super) struct PeerSection<'a> {
    /// The section's lines, with those that name it. Other comments around it are left out.
    pub(super) extent: Range<usize>,
    pub(super) header_offset: usize,
    pub(super) name: Option<NameComment<'a>>,
    /// The line `# END_PEER alice` or `### end alice ###`.
    pub(super) closing: Option<&'a str>,
}

impl<'a> PeerSection<'a> {
    pub(super) fn public_key(&self, text: &str) -> Option<PublicKey> {
        let mut lines = text[self.extent.clone()].lines().rev();
        lines.find_map(|line| match Line::read(line) {
            Line::Setting(it) if it.key == Keyword::PublicKey => {
                secret::key(&without_blanks(it.value)).ok()
            }
            _ => None,
        })
    }

    fn adopt(&mut self, Names { best, extent }: Names<'a>) {
        if self.name.is_none_or(|it| it.style <= best.style) {
            self.name = Some(best);
        }
        self.extent = self.extent.start.min(extent.start)..self.extent.end.max(extent.end);
    }
}

/// The naming comments since the last setting. Only a later line shows whose they are.
struct Names<'a> {
    best: NameComment<'a>,
    extent: Range<usize>,
}

impl<'a> From<NameComment<'a>> for Names<'a> {
    fn from(best: NameComment<'a>) -> Self {
        let extent = best.offset..best.offset + best.line.len();
        Self { best, extent }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Previous {
    #[default]
    Blank,
    Comment,
    PeerHeader,
    Setting,
}

#[derive(Default)]
struct Scan<'a> {
    current: Option<PeerSection<'a>>,
    pending: Option<Names<'a>>,
    previous: Previous,
    /// No blank line or opening comment has come since the last setting or header.
    is_attached: bool,
    /// A `[Peer]` line has been commented out, and the names that follow are that peer's.
    is_in_disabled_peer: bool,
    /// A comment above a header has named a peer.
    has_names_above: bool,
}

/// Yields one section for each `[Peer]` line, in constant memory.
pub(super) fn peer_sections(text: &str) -> impl Iterator<Item = PeerSection<'_>> {
    let (mut lines, mut scan, mut offset) = (text.split_inclusive('\n'), Scan::default(), 0);
    std::iter::from_fn(move || {
        for line in &mut lines {
            let finished = scan.read(line, offset);
            offset += line.len();
            if finished.is_some() {
                return finished;
            }
        }
        scan.name_current_from_below();
        scan.current.take()
    })
}

impl<'a> Scan<'a> {
    /// Returns the section that this line ends.
    fn read(&mut self, line: &'a str, offset: usize) -> Option<PeerSection<'a>> {
        let (code, end) = (line.trim_matches(is_blank), offset + line.len());
        let header = match code.starts_with('[').then(|| Line::read(line)) {
            Some(Line::Header(section)) => Some(section),
            _ => None,
        };
        if header != Some(Section::Peer) {
            self.pending.take_if(|it| it.best.style == Style::Word);
        }
        if code.starts_with(['#', ';']) {
            self.read_comment(line, offset);
            self.previous = Previous::Comment;
            return None;
        }
        let mut finished = None;
        self.previous = match header {
            _ if code.is_empty() => {
                self.detach();
                Previous::Blank
            }
            None => {
                self.name_current();
                self.current.iter_mut().for_each(|it| it.extent.end = end);
                Previous::Setting
            }
            Some(Section::Interface) => {
                self.name_current_from_below();
                finished = self.current.take();
                Previous::Setting
            }
            Some(Section::Peer) => {
                if self.may_end_with_its_name() {
                    self.name_current();
                }
                self.has_names_above |= self.pending.is_some();
                let beside = line.find('#').and_then(|at| name_in(&line[at..], offset));
                finished = self.current.replace(PeerSection {
                    extent: offset..end,
                    header_offset: offset,
                    name: beside.filter(|it| it.style != Style::FriendlyName),
                    closing: None,
                });
                self.name_current();
                Previous::PeerHeader
            }
        };
        (self.is_attached, self.is_in_disabled_peer) = (!code.is_empty(), false);
        finished
    }

    fn read_comment(&mut self, line: &'a str, offset: usize) {
        if let Some(section) = &mut self.current
            && section.closing.is_none()
            && section.name.is_some_and(|it| closes(line, it.name))
        {
            (section.closing, section.extent.end) = (Some(line), offset + line.len());
        }
        let Some(comment) = name_in(line, offset) else {
            if is_disabled_header(line) {
                (self.pending, self.is_in_disabled_peer) = (None, true);
            }
            return;
        };
        match comment.style {
            Style::Opening => {
                self.detach();
                self.is_in_disabled_peer = false;
            }
            _ if self.is_in_disabled_peer => return,
            Style::Word if self.previous == Previous::Comment => return,
            _ => {}
        }
        let mut names = Names::from(comment);
        // After a blank line, a name that is as explicit starts afresh, and the comments above stay.
        if let Some(earlier) = self.pending.take()
            && (self.previous != Previous::Blank || earlier.best.style > comment.style)
        {
            names.extent.start = earlier.extent.start;
            if earlier.best.style > comment.style {
                names.best = earlier.best;
            }
        }
        self.pending = Some(names);
        if self.previous == Previous::PeerHeader {
            self.name_current();
        }
    }

    /// Names that touch the section above them, and not the header below, are that section's.
    fn detach(&mut self) {
        if std::mem::take(&mut self.is_attached) {
            self.name_current();
        }
    }

    /// A `friendly_name` that touches two sections could be either's. The exporter gives it to the
    /// one above, and so do we, unless that peer has a name or the file puts names above headers.
    fn may_end_with_its_name(&self) -> bool {
        self.is_attached
            && !self.has_names_above
            && (self.current.as_ref()).is_some_and(|it| it.name.is_none())
            && (self.pending.as_ref()).is_some_and(|it| it.best.style == Style::FriendlyName)
    }

    fn name_current_from_below(&mut self) {
        (self.pending).take_if(|it| matches!(it.best.style, Style::Opening | Style::Word));
        self.name_current();
    }

    fn name_current(&mut self) {
        if let (Some(names), Some(section)) = (self.pending.take(), &mut self.current) {
            section.adopt(names);
        }
    }
}

fn name_in(line: &str, offset: usize) -> Option<NameComment<'_>> {
    let (style, name) = match Line::read(line) {
        Line::FriendlyName(name) => (Style::FriendlyName, name),
        // Any comment is valid, so one that cannot be a name is passed over without a warning.
        _ => informal_name(line.trim_matches(is_blank)).filter(|(_, name)| {
            (1..=limits::PEER_NAME_CHARS).contains(&name.chars().count())
                && !name.contains(char::REPLACEMENT_CHARACTER)
                && !redact::holds_key(name)
        })?,
    };
    Some(NameComment {
        name,
        style,
        line,
        offset,
    })
}

fn informal_name(comment: &str) -> Option<(Style, &str)> {
    let text = comment.strip_prefix('#')?.trim_matches('#').trim();
    let opening = (comment.strip_prefix("### Client "))
        .or_else(|| comment.strip_prefix("### begin ")?.strip_suffix("###"))
        .or_else(|| text.strip_prefix("BEGIN_PEER "));
    if let Some(name) = opening {
        return Some((Style::Opening, name.trim()));
    }
    if let Some(client) = text.strip_prefix("Client:") {
        let without_id = client.strip_suffix(')').and_then(|it| it.rsplit_once(" ("));
        return Some((Style::Opening, without_id.map_or(client, |it| it.0).trim()));
    }
    if let Some((label, name)) = text.split_once([':', '=']) {
        let is_name = label.trim().eq_ignore_ascii_case("name");
        return is_name.then(|| (Style::Label, name.trim()));
    }
    let is_word = text
        .chars()
        .all(|c| c.is_alphanumeric() || "-_.@".contains(c))
        && text.contains(char::is_alphabetic)
        && !redact::may_be_secret(text);
    is_word.then_some((Style::Word, text))
}

/// Like a live header, it may be in any letter case, and may have a comment after it.
fn is_disabled_header(comment: &str) -> bool {
    let header = Section::Peer.header().as_bytes();
    comment.split('#').any(|part| {
        let end = part.trim_end().as_bytes().rchunks(header.len()).next();
        end.is_some_and(|it| it.eq_ignore_ascii_case(header))
    })
}

fn closes(line: &str, name: &str) -> bool {
    let text = line.trim().trim_matches('#').trim();
    let closed = text.strip_prefix("END_PEER ").or(text.strip_prefix("end "));
    closed == Some(name)
}
