//! Names a part of a rule in the words of the tool that owns it.

use std::sync::Arc;

use tightwire_packet::{Transport, Tuple};

use crate::rule::Header;
use crate::{Tool, printable};

#[derive(Clone, Debug)]
pub(crate) enum Label {
    Word(&'static str),
    /// May contain a user's text.
    Text(Arc<str>),
    /// An offset into a header, whose meaning depends on the packet's protocols.
    Payload(Header, u16),
}

impl From<&'static str> for Label {
    fn from(word: &'static str) -> Self {
        Self::Word(word)
    }
}

impl From<String> for Label {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl Label {
    pub fn render(&self, tool: Tool, tuple: &Tuple) -> Arc<str> {
        let word = match *self {
            Self::Text(ref text) => return printable(text).into(),
            Self::Word(word) => word,
            Self::Payload(header, offset) => field_at(header, offset, tuple),
        };
        // iptables-nft makes native expressions of some matches and targets.
        let translated = match word {
            _ if tool == Tool::Nft => word,
            "limit" => "-m limit",
            "log" => "-j NFLOG",
            "meta nftrace set" => "-j TRACE",
            "tcp flags" => "--tcp-flags",
            "tcp option" => "--tcp-option",
            _ => word,
        };
        translated.into()
    }
}

fn field_at(header: Header, offset: u16, tuple: &Tuple) -> &'static str {
    match (header, tuple.source.is_ipv4(), tuple.transport, offset) {
        (Header::Network, true, _, 0 | 1) => "ip dscp",
        (Header::Network, true, _, 2) => "ip length",
        (Header::Network, true, _, 4) => "ip id",
        (Header::Network, true, _, 6) => "ip frag-off",
        (Header::Network, true, _, 8) => "ip ttl",
        (Header::Network, true, _, 12) => "ip saddr",
        (Header::Network, true, _, 16) => "ip daddr",
        (Header::Network, false, _, 0) => "ip6 dscp",
        (Header::Network, false, _, 4) => "ip6 length",
        (Header::Network, false, _, 7) => "ip6 hoplimit",
        (Header::Network, false, _, 8) => "ip6 saddr",
        (Header::Network, false, _, 24) => "ip6 daddr",
        (Header::Network, ..) => "@nh",
        (Header::Transport, _, _, 0) => "th sport",
        (Header::Transport, _, _, 2) => "th dport",
        (Header::Transport, _, Transport::Tcp, 13) => "tcp flags",
        (Header::Transport, _, Transport::Udp, 4) => "udp length",
        (Header::Transport, ..) => "@th",
    }
}
