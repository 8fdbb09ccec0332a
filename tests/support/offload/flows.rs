//! The output of `tightwire flows --json`, and waits for a connection to be offloaded.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use serde::Deserialize;

use super::{Connection, Protocol};
use crate::firewall::moved_by;
use crate::rig::wait_for_status;
use crate::{Gateway, wait_for, wait_until};

/// The packets that each step of a wait sends.
const BURST: u64 = 16;

#[derive(Clone, Debug, Deserialize)]
pub struct Flow {
    pub protocol: Protocol,
    pub outer: bool,
    pub original: Direction,
    pub reply: Direction,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Direction {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub translated_source: SocketAddr,
    pub translated_destination: SocketAddr,
    pub input: Option<String>,
    pub output: Option<String>,
    pub fast: bool,
    pub reason: Option<String>,
    pub packets: u64,
}

impl Flow {
    /// Without conntrack, either end may count as the originator.
    pub fn from(&self, source: SocketAddr) -> Option<[&Direction; 2]> {
        let (original, reply) = (&self.original, &self.reply);
        let orders = [[original, reply], [reply, original]];
        orders.into_iter().find(|[first, _]| first.source == source)
    }

    pub fn has_fast_direction(&self) -> bool {
        self.original.fast || self.reply.fast
    }
}

impl Direction {
    pub fn addresses(&self) -> [SocketAddr; 4] {
        [
            self.source,
            self.destination,
            self.translated_source,
            self.translated_destination,
        ]
    }
}

/// The flows of the gateway's first tunnel.
pub fn flows(gateway: &Gateway) -> Vec<Flow> {
    let json = gateway.command(&["flows", gateway.name().as_str(), "--json"]);
    let json = json.unwrap().success().unwrap();
    serde_json::from_str(&json).unwrap_or_else(|error| panic!("{error}: {json}"))
}

pub fn flow_of(gateway: &Gateway, connection: &Connection) -> Option<Flow> {
    let is_it = |flow: &Flow| {
        let has_ends = |[it, _]: [&Direction; 2]| it.destination == connection.destination;
        flow.protocol == connection.protocol && flow.from(connection.source).is_some_and(has_ends)
    };
    flows(gateway).into_iter().find(is_it)
}

/// Repeats `step`, which sends `packets` through the tunnel, until a whole burst of steps has taken
/// the fast path.
#[track_caller]
pub fn wait_for_only_fast(gateway: &Gateway, what: &str, packets: u64, mut step: impl FnMut()) {
    let is_fast = || {
        let before = gateway.status()?.packets;
        (0..BURST).for_each(|_| step());
        let after = wait_for_status(gateway, "the counters to show the burst", |status| {
            let moved = status.packets.since(before);
            moved.fast.total() + moved.kernel.total() >= BURST * packets
        });
        Ok((after.packets.since(before).kernel.total() == 0).then_some(()))
    };
    if let Err(error) = wait_for(&format!("{what} to be fast"), is_fast) {
        panic!("{error:#}\n{:#?}", flows(gateway));
    }
}

/// Uses the connection until both its directions take the fast path. The gateway must list it with
/// the addresses that its two ends see.
#[track_caller]
pub fn wait_for_offload(gateway: &Gateway, connection: &Connection) -> Flow {
    wait_for_only_fast(gateway, &connection.to_string(), 2, || {
        connection.exchange();
    });
    let is_listed = || {
        connection.exchange();
        let is_fast = |flow: &Flow| flow.original.fast && flow.reply.fast;
        Ok(flow_of(gateway, connection).filter(is_fast))
    };
    let flow = wait_for(&format!("{connection} to be listed as fast"), is_listed).unwrap();
    let mut addresses = [
        connection.source,
        connection.destination,
        connection.translated_source,
        connection.translated_destination,
    ];
    for direction in flow.from(connection.source).unwrap() {
        assert_eq!(direction.addresses(), addresses);
        addresses.reverse();
    }
    flow
}

/// The connection works, but stays on the kernel path for several times as long as an offload takes.
#[track_caller]
pub fn assert_not_offloaded(gateway: &Gateway, connection: &Connection) {
    const ROUNDS: u64 = 100;
    let moved = moved_by(gateway, ROUNDS, || {
        for _ in 0..ROUNDS {
            connection.exchange();
            thread::sleep(Duration::from_millis(1));
        }
    });
    let flow = flow_of(gateway, connection);
    assert!(moved.kernel.total() >= 2 * ROUNDS, "{moved:?} {flow:#?}");
    assert_eq!(flow.filter(Flow::has_fast_direction).map(drop), None);
}

#[track_caller]
pub fn wait_for_no_flow(gateway: &Gateway, source: SocketAddr) {
    wait_until(
        &format!("the flow from {source} to leave the table"),
        || flows(gateway).iter().all(|it| it.from(source).is_none()),
    );
}
