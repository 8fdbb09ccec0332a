//! Sample statuses for tests, parsed from JSON as a command would parse them.

use serde_json::{from_value, json};

use crate::api::status::{Loss, Peer, RefusedHandshake, Status};

/// The Unix time 42 seconds after the peers' handshakes.
pub const NOW: u64 = 1_700_000_042;

/// No two of its counters are equal, so a test sees a mix-up. It lacks the fields that a 0.1.0
/// gateway omits.
pub fn status(name: &str) -> Status {
    let status = json!({
        "name": name, "listen_port": 51820, "mtu": 1420, "crypto": "avx2",
        "threading": "pipeline", "lanes": 1, "workers": 1, "peer_moves": 1, "busy_poll": false,
        "standby": false, "warnings": [], "interrupts": [], "frame_pools": [],
        "threads": [
            {"name": "lane", "cpus": [], "busy_seconds": 0.5, "packets": 2, "handed_over": 3, "batches_helped": 4},
            {"name": "crypto-1", "cpus": [], "busy_seconds": 1.5, "packets": 5, "handed_over": 6, "batches_helped": 7},
        ],
        "ports": [
            {"name": "lan0", "path": "copy", "kernel_path_chosen": false, "queues": 2, "rx_packets": [8, 9], "rx_overflows": [10, 11], "tx_drops": 12},
            {"name": "wan0", "path": "kernel", "kernel_path_chosen": true, "queues": 1, "rx_packets": [], "rx_overflows": [], "tx_drops": 0},
        ],
        "frames": {"total": 75, "free": 13, "receiving": 14, "with_drivers": 15, "processing": 16, "sending": 17},
        "packets": {"fast": {"encrypted": 18, "decrypted": 19}, "kernel": {"encrypted": 20, "decrypted": 21}},
        "handshakes": {"completed": 22},
        "drops": {"bad_tag": 0, "replay": 23},
        "peers": [peer(0), peer(1)],
    });
    from_value(status).unwrap()
}

pub fn offloading(name: &str) -> Status {
    let offload = json!({
        "active": true, "unavailable": null, "flows": 24, "limit": 262_144,
        "kernel_packets": {"new_flow": 25, "rule": 90, "table_full": 0},
        "rules": [
            {"rule": "`limit` in `nft` chain `inet test between`, handle 7 keeps state", "packets": 60,
             "program": "nft", "family": "inet", "table": "test", "chain": "between", "position": 2, "handle": 7},
            {"rule": "`iptables-legacy -t filter -A FORWARD … -j LOG …` (rule 1) logs", "packets": 26,
             "program": "iptables-legacy", "family": "ip", "table": "filter", "chain": "FORWARD", "position": 1, "handle": null},
        ],
    });
    Status {
        offload: from_value(offload).unwrap(),
        ..status(name)
    }
}

pub fn peer(number: u32) -> Peer {
    let [_, a, b, c] = number.to_be_bytes();
    let peer = json!({
        "name": format!("site-{number}"), "public_key": format!("key{number}="),
        "endpoint": "192.0.2.2:51820", "allowed_ips": [format!("10.{a}.{b}.{c}/32"), "fd00::/64"],
        "latest_handshake": 1_700_000_000, "rx_bytes": 100 + number, "tx_bytes": 200 + number,
    "source_not_allowed": 0,
    });
    from_value(peer).unwrap()
}

pub fn loss(recent_lost: u64, recent_expected: u64) -> Option<Loss> {
    Some(Loss {
        expected: 5000,
        received: 4900,
        recent_expected,
        recent_lost,
        recent_percent: None,
    })
}

/// A refusal just now, of the peer with this number or of a stranger.
pub fn refusal(number: Option<u32>) -> RefusedHandshake {
    let peer = number.map(peer);
    let refusal = json!({
        "cause": "unconfirmed", "reason": "it is wrong", "cure": "mend it", "from": "192.0.2.9:7",
        "public_key": peer.as_ref().map(|it| &it.public_key), "is_peer": peer.is_some(),
        "name": peer.as_ref().map(|it| &it.name), "count": 3, "latest": NOW,
    });
    from_value(refusal).unwrap()
}
