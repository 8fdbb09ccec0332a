//! Rules that the real tools have loaded, as `RuleReader` reads them and `RuleSet` judges them.

mod expressions;
mod merged_udp;
mod reading;
mod router;
mod walks;

use tightwire_host::firewall::RuleReader;
use tightwire_packet::{Transport, Tuple};
use tightwire_ruleset::{Conntrack, Device, Flow, Objection, RuleSet};
use tightwire_tests::firewall::survey::Host;

const IPS_SEEN_REPLY: u32 = 1 << 1;
const IPS_ASSURED: u32 = 1 << 2;
const IPS_DST_NAT: u32 = 1 << 5;
const ESTABLISHED: Conntrack = Conntrack {
    is_reply: false,
    status: IPS_SEEN_REPLY | IPS_ASSURED,
    mark: 0,
};

const IPTABLES: [&str; 2] = ["iptables-nft", "iptables-legacy"];

fn read(host: &Host) -> RuleSet {
    let rules = host.namespace.enter(|| Ok(RuleReader::new().read()?));
    rules.unwrap()
}

fn tuple(transport: Transport, source: &str, destination: &str) -> Tuple {
    Tuple {
        transport,
        source: source.parse().unwrap(),
        destination: destination.parse().unwrap(),
    }
}

/// An established connection from `wg0` to `wan0`, without NAT.
fn forwarded(tuple: Tuple) -> Flow<'static> {
    let device = |index, name| {
        Some(Device {
            index,
            name,
            is_bridged: false,
        })
    };
    Flow {
        input: device(10, "wg0"),
        output: device(11, "wan0"),
        before: tuple,
        after: tuple,
        conntrack: Some(ESTABLISHED),
        mark: 0,
    }
}

/// A judgement in a word, or else the expression that is to blame.
fn outcome(judgement: Result<(), Objection>) -> String {
    match judgement {
        Ok(()) => "fast".into(),
        Err(Objection::Dropped { .. }) => "dropped".into(),
        Err(Objection::NoConntrackEntry) => "no entry".into(),
        Err(Objection::PerPacket {
            expression,
            reads_both_directions: true,
            ..
        }) => format!("{expression}, both ways"),
        Err(Objection::PerPacket { expression, .. }) => expression.to_string(),
    }
}
