//! Classifies one line of a `.conf`, and explains a line that is not understood.

use crate::spelling::{fold, nearest};
use crate::whitespace::is_blank;
use crate::{Error, redact};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    Interface,
    Peer,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Keyword {
    PrivateKey,
    ListenPort,
    FwMark,
    Address,
    Dns,
    Mtu,
    Table,
    PreUp,
    PostUp,
    PreDown,
    PostDown,
    SaveConfig,
    PublicKey,
    PresharedKey,
    AllowedIps,
    Endpoint,
    PersistentKeepalive,
}

const KEYS: [(Keyword, &str, Section); 17] = [
    (Keyword::PrivateKey, "PrivateKey", Section::Interface),
    (Keyword::ListenPort, "ListenPort", Section::Interface),
    (Keyword::FwMark, "FwMark", Section::Interface),
    (Keyword::Address, "Address", Section::Interface),
    (Keyword::Dns, "DNS", Section::Interface),
    (Keyword::Mtu, "MTU", Section::Interface),
    (Keyword::Table, "Table", Section::Interface),
    (Keyword::PreUp, "PreUp", Section::Interface),
    (Keyword::PostUp, "PostUp", Section::Interface),
    (Keyword::PreDown, "PreDown", Section::Interface),
    (Keyword::PostDown, "PostDown", Section::Interface),
    (Keyword::SaveConfig, "SaveConfig", Section::Interface),
    (Keyword::PublicKey, "PublicKey", Section::Peer),
    (Keyword::PresharedKey, "PresharedKey", Section::Peer),
    (Keyword::AllowedIps, "AllowedIPs", Section::Peer),
    (Keyword::Endpoint, "Endpoint", Section::Peer),
    (
        Keyword::PersistentKeepalive,
        "PersistentKeepalive",
        Section::Peer,
    ),
];

pub(super) const IF_TOML: &str = "if this file is TOML, end its name in .toml";

pub(super) enum Line<'a> {
    Blank,
    /// The comment from which prometheus_wireguard_exporter takes a peer's name.
    FriendlyName(&'a str),
    Header(Section),
    Setting(Setting<'a>),
    /// The line without its comment.
    Unknown(&'a str),
}

#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub(super) key: Keyword,
    /// The key as wg's manual spells it.
    pub(super) name: &'static str,
    pub(super) section: Section,
    pub(super) value: &'a str,
}

impl<'a> Line<'a> {
    pub(super) fn read(line: &'a str) -> Self {
        let line = line.trim_matches(is_blank);
        if let Some(comment) = line.strip_prefix('#') {
            return match comment.split_once('=') {
                Some((key, name)) if key.trim() == "friendly_name" => {
                    Self::FriendlyName(name.trim())
                }
                _ => Self::Blank,
            };
        }
        if line.is_empty() || line.starts_with(';') {
            return Self::Blank;
        }
        // For wg and wg-quick, `#` starts a comment even in quotes. Only a hook keeps it, for bash.
        let code = line.split('#').next().unwrap_or(line);
        let Some((written, value)) = code.split_once('=') else {
            let mut sections = [Section::Interface, Section::Peer].into_iter();
            let section = sections.find(|section| is_word(code, section.header()));
            return section.map_or(Self::Unknown(code), Self::Header);
        };
        match KEYS.iter().find(|(_, name, _)| is_word(written, name)) {
            Some(&(key, name, section)) => Self::Setting(Setting {
                key,
                name,
                section,
                value: match key.is_hook() {
                    true => line[written.len() + 1..].trim_matches(is_blank),
                    false => value.trim_matches(is_blank),
                },
            }),
            None => Self::Unknown(code),
        }
    }
}

/// Compares as wg does, ignoring letter case and all whitespace.
fn is_word(written: &str, word: &str) -> bool {
    let letters = written.chars().filter(|&c| !is_blank(c));
    let lower = |c: char| c.to_ascii_lowercase();
    letters.map(lower).eq(word.chars().map(lower))
}

impl Section {
    pub(super) fn header(self) -> &'static str {
        match self {
            Self::Interface => "[Interface]",
            Self::Peer => "[Peer]",
        }
    }
}

impl Keyword {
    pub(super) fn is_hook(self) -> bool {
        matches!(
            self,
            Self::PreUp | Self::PostUp | Self::PreDown | Self::PostDown
        )
    }

    /// Whether a repeated key adds to the earlier value, instead of replacing it.
    pub(super) fn accumulates(self) -> bool {
        self.is_hook() || matches!(self, Self::Address | Self::Dns | Self::AllowedIps)
    }
}

impl Setting<'_> {
    pub(super) fn is_quoted(&self) -> bool {
        let first_item = self.value.trim_start_matches(['[', ' ']);
        !self.key.is_hook() && first_item.starts_with(['"', '\'', '“', '„'])
    }
}

/// The line may be the rest of a wrapped key or hook, so at most the word before `=` is shown.
pub(super) fn explain_unknown(code: &str, section: Option<Section>) -> Error {
    if code.starts_with('[') {
        return explain_header(code);
    }
    let setting = code.split_once('=').filter(|(key, value)| {
        let is_name = |c: char| c.is_ascii_alphanumeric() || "_- \t".contains(c);
        key.chars().all(is_name) && !value.trim().is_empty()
    });
    let Some((key, _)) = setting else {
        return Error::new(
            "this line is neither a setting, a section's header nor a comment",
            "write each setting as Key = value, all on one line, and start a comment with #",
        );
    };
    let known = || {
        let here = KEYS
            .iter()
            .filter(|key| key.2 == section.unwrap_or(Section::Interface));
        here.map(|(_, name, _)| *name)
    };
    let (key, folded) = (key.trim(), fold(key));
    let nearest = nearest(&folded, known());
    // `redact` would hide a near miss such as `PersistentKeepAlve`, because of its capitals.
    let shown = if key.len() <= 24 && strsim::damerau_levenshtein(&fold(nearest), &folded) <= 2 {
        format!("{key:?}")
    } else {
        redact::quoted(key)
    };
    let cure = if key.contains('_') {
        format!("correct it; {IF_TOML}")
    } else {
        let all: Vec<_> = known().collect();
        format!("correct or remove it; known here: {}", all.join(", "))
    };
    Error::new(
        format!("unknown key {shown}; the nearest known one is {nearest}"),
        cure,
    )
}

fn explain_header(code: &str) -> Error {
    let is_toml = ["[dataplane]", "[metrics]"]
        .iter()
        .any(|header| is_word(code, header));
    let cure = if is_toml {
        "put this section in a .toml file of its own, and give `tightwire up` both files".into()
    } else {
        format!("write [Interface] or [Peer], alone on its line; {IF_TOML}")
    };
    Error::new("a wg-quick file has no such section", cure)
}
