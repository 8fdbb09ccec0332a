//! The near gateway's conntrack entries, as the program `conntrack` lists them.

use std::net::SocketAddr;

use super::Protocol;
use crate::rig::{Network, run};
use crate::wait_for;

#[derive(Clone, Debug)]
pub struct Entry {
    pub id: u32,
    pub seconds_left: u32,
    /// TCP's state, such as `ESTABLISHED`.
    pub state: Option<String>,
}

impl Entry {
    pub fn is_established(&self) -> bool {
        self.state.as_deref() == Some("ESTABLISHED")
    }
}

/// The options of `conntrack` that select the entries which were opened from `source`.
pub fn selector(protocol: Protocol, source: SocketAddr) -> String {
    let (protocol, address, port) = (protocol.name(), source.ip(), source.port());
    format!("-p {protocol} -s {address} --sport {port}")
}

pub fn entry(network: &Network, protocol: Protocol, source: SocketAddr) -> Option<Entry> {
    let command = format!("conntrack -L -o id {}", selector(protocol, source));
    let listing = run(&network.near.gateway, &command);
    let words = Vec::from_iter(listing.lines().next()?.split_whitespace());
    let id = words.iter().find_map(|word| word.strip_prefix("id="));
    Some(Entry {
        id: id.unwrap().parse().unwrap(),
        seconds_left: words[2].parse().unwrap(),
        state: (protocol == Protocol::Tcp).then(|| words[3].into()),
    })
}

/// Waits until a TCP entry is gone, or in a final state with no more than that state's time-out.
#[track_caller]
pub fn wait_until_closed(network: &Network, source: SocketAddr) {
    let look = || entry(network, Protocol::Tcp, source);
    let is_closed = |entry: Entry| match entry.state.as_deref() {
        Some("TIME_WAIT") => entry.seconds_left <= 120,
        Some("CLOSE") => entry.seconds_left <= 10,
        _ => false,
    };
    let closed = || Ok(look().is_none_or(is_closed).then_some(()));
    if let Err(error) = wait_for(&format!("the entry from {source} to close"), closed) {
        panic!("{error}: {:?}", look());
    }
}

/// Sets `net.netfilter.nf_conntrack_NAME`.
pub fn set(network: &Network, name: &str, value: u32) {
    let name = format!("netfilter/nf_conntrack_{name}");
    (network.near.gateway.sysctl(&name, &value.to_string())).unwrap();
}
