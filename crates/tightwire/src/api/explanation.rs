//! The request and the answer of `explain`.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use tightwire_packet::{Transport, Tuple};

use super::rule::RuleLocation;

#[derive(Args, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// The packet's source address
    #[arg(value_name = "SRC")]
    pub source: IpAddr,
    /// The packet's destination address
    #[arg(value_name = "DST")]
    pub destination: IpAddr,
    /// The packet's protocol, for routing and firewall rules
    #[arg(long, value_enum, default_value = "udp")]
    pub protocol: Protocol,
    /// The packet's destination port [default: any]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    pub port: u16,
    /// The packet's source port; with --port, it finds a connection's NAT and mark [default: any]
    #[arg(
        long,
        value_name = "PORT",
        default_value_t = 0,
        hide_default_value = true
    )]
    #[serde(default)]
    pub source_port: u16,
    /// The packet's length, including the IP header
    #[arg(long, value_name = "BYTES", default_value_t = 64, value_parser = clap::value_parser!(u16).range(48..))]
    pub size: u16,
    /// The client's [`network_namespace`]. Only in the gateway's can it list the gateway's rules.
    #[arg(skip)]
    #[serde(default)]
    pub namespace: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum Protocol {
    Tcp,
    Udp,
    Icmp,
}

impl Protocol {
    pub fn number(self, ipv4: bool) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Icmp if ipv4 => 1,
            Self::Icmp => 58,
        }
    }
}

impl Question {
    /// `None` for a protocol whose flows are not offloaded.
    pub fn tuple(&self) -> Option<Tuple> {
        Some(Tuple {
            transport: Transport::from_number(self.protocol.number(self.source.is_ipv4()))?,
            source: (self.source, self.source_port).into(),
            destination: (self.destination, self.port).into(),
        })
    }
}

pub type Explanation = Vec<Step>;

/// A heading, a text with unescaped names from the configuration, and the rule that the text names.
/// Without a rule it is a pair in JSON, as in 0.1.0.
#[derive(Serialize, Deserialize)]
pub struct Step(
    pub String,
    pub String,
    #[serde(default, skip_serializing_if = "Option::is_none")] pub Option<RuleLocation>,
);

/// The inode of the calling thread's network namespace.
pub fn network_namespace() -> Option<u64> {
    Some(fs::metadata("/proc/thread-self/ns/net").ok()?.ino())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gateway_from_before_offload_is_understood() {
        const ANSWER: &str = r#"[["path","fast"]]"#;
        let steps: Explanation = serde_json::from_str(ANSWER).unwrap();
        assert_eq!(serde_json::to_string(&steps).unwrap(), ANSWER);
    }
}
