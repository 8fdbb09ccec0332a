//! Capture filters, in a subset of tcpdump's syntax.

use std::net::IpAddr;

use clap::ValueEnum;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tightwire_packet::IpPacket;

use crate::api::explanation::Protocol;
use crate::text::escape;

/// The lanes evaluate every term for every packet.
const MAX_TERMS: usize = 32;
const SYNTAX: &str = "use `host ADDR`, `net PREFIX` or `port N`, each also after `src` or `dst`; \
    `tcp`, `udp`, `icmp`, `plain` or `encrypted`; and `not`. All must match";

/// The terms that must all match. A term paired with `false` is negated.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Filter(Vec<(bool, Term)>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Term {
    Net(Ends, IpNet),
    Port(Ends, u16),
    Protocol(Protocol),
    #[serde(rename = "Sealed")] // The name that a 0.1.0 gateway knows.
    Encrypted(bool),
}

/// Whether a term applies to the source, and whether to the destination.
type Ends = [bool; 2];

impl Filter {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut words, mut terms) = (text.split_whitespace().peekable(), Vec::new());
        while words.peek().is_some() {
            words.next_if_eq(&"and");
            let must_hold = words.next_if_eq(&"not").is_none();
            let ends = match words.next_if(|word| matches!(*word, "src" | "dst")) {
                Some(end) => [end == "src", end == "dst"],
                None => [true; 2],
            };
            let word = words.next().unwrap_or_default();
            let mut value = || words.next().unwrap_or_default();
            let term = match word {
                "host" | "net" => prefix(value()).map(|net| Term::Net(ends, net)),
                "port" => value().parse().ok().map(|port| Term::Port(ends, port)),
                _ if ends != [true; 2] => prefix(word).map(|net| Term::Net(ends, net)),
                "plain" | "encrypted" => Some(Term::Encrypted(word == "encrypted")),
                _ => Protocol::from_str(word, false).ok().map(Term::Protocol),
            };
            let fault = || format!("the filter is wrong at \"{}\"; {SYNTAX}", escape(word));
            terms.push((must_hold, term.ok_or_else(fault)?));
        }
        if terms.len() > MAX_TERMS {
            return Err(format!(
                "a filter has at most {MAX_TERMS} terms; narrow it down in tshark"
            ));
        }
        Ok(Self(terms))
    }

    pub fn matches(&self, is_encrypted: bool, packet: &[u8]) -> bool {
        let Some(packet) = IpPacket::parse(packet) else {
            return false;
        };
        let either = |ends: &Ends, hits: [bool; 2]| ends[0] && hits[0] || ends[1] && hits[1];
        let holds = |term: &Term| match term {
            Term::Net(ends, net) => either(
                ends,
                [packet.source(), packet.destination()].map(|it| net.contains(&it)),
            ),
            Term::Port(ends, port) => {
                (packet.ports()).is_some_and(|ports| either(ends, ports.map(|it| it == *port)))
            }
            Term::Protocol(protocol) => protocol.number(packet.is_ipv4()) == packet.protocol(),
            Term::Encrypted(wanted) => *wanted == is_encrypted,
        };
        self.0
            .iter()
            .all(|(must_hold, term)| holds(term) == *must_hold)
    }
}

fn prefix(text: &str) -> Option<IpNet> {
    let address = || text.parse::<IpAddr>().ok().map(IpNet::from);
    text.parse().ok().or_else(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// UDP from 10.0.0.1 port 7 to 10.0.1.2 port 53.
    const PACKET: &[u8] =
        b"\x45\0\0\x1c\0\0\0\0\x40\x11\0\0\x0a\0\0\x01\x0a\0\x01\x02\0\x07\0\x35\0\x08\0\0";

    #[test]
    fn all_terms_must_match() {
        let matches = |text| Filter::parse(text).unwrap().matches(false, PACKET);
        for text in [
            "",
            "udp and port 53",
            "src 10.0.0.1 dst net 10.0.1.0/24",
            "not tcp plain",
        ] {
            assert!(matches(text), "{text}");
        }
        for text in [
            "udp port 54",
            "src port 53",
            "dst host 10.0.0.1",
            "encrypted",
            "net ::/0",
        ] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn a_wrong_word_is_named() {
        for (text, word) in [("tcp or udp", "or"), ("port x", "port"), ("src udp", "udp")] {
            let error = Filter::parse(text).unwrap_err();
            assert!(error.contains(&format!("at \"{word}\"")), "{error}");
        }
        assert!(
            Filter::parse(&"tcp ".repeat(33))
                .unwrap_err()
                .contains("32")
        );
    }
}
