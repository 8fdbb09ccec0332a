//! The request and the answer of `explain`.

use std::net::IpAddr;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

#[derive(Args, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// The packet's source address
    #[arg(value_name = "SRC")]
    pub source: IpAddr,
    /// The packet's destination address
    #[arg(value_name = "DST")]
    pub destination: IpAddr,
    /// The packet's protocol, for routing rules
    #[arg(long, value_enum, default_value = "udp")]
    pub protocol: Protocol,
    /// The packet's destination port, for routing rules
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    pub port: u16,
    /// The packet's length, including the IP header
    #[arg(long, value_name = "BYTES", default_value_t = 64, value_parser = clap::value_parser!(u16).range(48..))]
    pub size: u16,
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

/// Each step's heading and text. The texts contain names from the configuration, unescaped.
pub type Explanation = Vec<(String, String)>;
