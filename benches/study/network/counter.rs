//! The peer's nftables rules, which count and drop data messages and let handshakes pass.

use anyhow::{Context, Result};
use tightwire_testbed::network::{Namespace, WAN};
use tightwire_testbed::wait_for;

/// The UDP header, and WireGuard's header and tag.
const OVERHEAD: usize = 8 + 32;

pub struct Counter {
    namespace: Namespace,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Reading {
    /// Data messages of the right length.
    pub right: u64,
    /// Other data messages, except keepalives.
    pub wrong: u64,
}

impl Counter {
    /// Expects inner packets of `length` bytes. Padding is accepted but not required, since
    /// boringtun adds none.
    pub fn install(namespace: &Namespace, length: usize) -> Result<Self> {
        let (bare, padded) = (OVERHEAD + length, OVERHEAD + length.next_multiple_of(16));
        let data = "meta l4proto udp @th,64,32 0x04000000";
        let rules = format!(
            "table netdev bench {{
                counter right {{}}
                counter wrong {{}}
                chain sink {{
                    type filter hook ingress device {WAN} priority 0;
                    {data} udp length >= {bare} udp length <= {padded} counter name right drop
                    {data} udp length != {OVERHEAD} counter name wrong drop
                }}
            }}"
        );
        namespace
            .run("nft", [rules])?
            .success()
            .context("nft refused the counting rules")?;
        Ok(Self {
            namespace: namespace.clone(),
        })
    }

    /// The counts, once the gateway has emptied its queues.
    pub fn settled(&self) -> Result<Reading> {
        let mut previous = None;
        wait_for("the packets to stop", || {
            let reading = self.read()?;
            Ok((previous.replace(reading) == Some(reading)).then_some(reading))
        })
    }

    fn read(&self) -> Result<Reading> {
        let json = self
            .namespace
            .run("nft", ["--json", "list", "counters"])?
            .success()?;
        let listing: serde_json::Value = serde_json::from_str(&json)?;
        let packets = |name: &str| {
            let items = listing["nftables"].as_array()?;
            let item = items.iter().find(|item| item["counter"]["name"] == name)?;
            item["counter"]["packets"].as_u64()
        };
        let reading = || {
            Some(Reading {
                right: packets("right")?,
                wrong: packets("wrong")?,
            })
        };
        reading().with_context(|| format!("cannot read the counters in {json}"))
    }
}
