//! The metric families. Users rely on their names and labels, which the manual lists.

use std::collections::BTreeMap;

use super::text::{Family, Labels, Text, label};
use crate::api::status::{Frames, Liveness, Offload, Peer, Port, Status, Thread};

const PATHS: [&str; 3] = ["zero-copy", "copy", "kernel"];

pub fn render(tunnels: &[Status]) -> String {
    let mut text = Text::default();
    write_peers(&mut text, tunnels);
    write_tunnels(&mut text, tunnels);
    write_slow_rules(&mut text, tunnels);
    // Every tunnel's status repeats the process-wide values, so take them from the first.
    if let Some(process) = tunnels.first() {
        write_process(&mut text, process);
        write_flows(&mut text, &process.offload);
        write_ports(&mut text, &process.ports);
        write_threads(&mut text, &process.threads);
    }
    text.0
}

/// The `wireguard_*` families are those of prometheus_wireguard_exporter.
fn write_peers(text: &mut Text, tunnels: &[Status]) {
    let peers: Vec<_> = (tunnels.iter())
        .flat_map(|tunnel| (tunnel.peers.iter()).map(|peer| (peer_labels(tunnel, peer), peer)))
        .collect();
    let fill = |mut family: Family, value: fn(&Peer) -> Option<u64>| {
        for (labels, peer) in &peers {
            if let Some(value) = value(peer) {
                family.add(labels, value);
            }
        }
    };
    let help = "Bytes sent to the peer.";
    let family = text.counter("wireguard_sent_bytes_total", help);
    fill(family, |peer| Some(peer.tx_bytes));

    let help = "Bytes received from the peer.";
    let family = text.counter("wireguard_received_bytes_total", help);
    fill(family, |peer| Some(peer.rx_bytes));

    let help = "Unix time of the latest handshake, or 0 for never.";
    let family = text.gauge("wireguard_latest_handshake_seconds", help);
    fill(family, |peer| Some(peer.latest_handshake));

    // Zeros are omitted, since they would add a third to the number of series on a large hub.
    let help = "Packets from outside the peer's allowed IPs. Absent until the first.";
    let family = text.counter("tightwire_peer_source_not_allowed_total", help);
    fill(family, |peer| {
        Some(peer.source_not_allowed).filter(|&count| count > 0)
    });

    // An idle peer has none of the remaining series.
    let help = "Data messages that the peer has sent, by their counters.";
    let family = text.counter("tightwire_peer_expected_packets_total", help);
    fill(family, |peer| Some(peer.loss?.expected));

    let help = "Data messages from the peer that have arrived.";
    let family = text.counter("tightwire_peer_received_packets_total", help);
    fill(family, |peer| Some(peer.loss?.received));

    let help = "1 while there is traffic for the peer and it does not answer. Otherwise absent.";
    let family = text.gauge("tightwire_peer_silent", help);
    fill(family, |peer| peer.silent_since.map(|_| 1));

    let help = "The round trip of the latest handshake that could be timed.";
    let mut family = text.gauge("tightwire_peer_rtt_seconds", help);
    for (labels, peer) in &peers {
        peer.rtt_ms
            .inspect(|it| family.add(labels, format_args!("{:.6}", it / 1000.0)));
    }
}

fn peer_labels(tunnel: &Status, peer: &Peer) -> Labels {
    // Formatted as in `wg show all dump`, which is what the exporter reads.
    let allowed_ips = match &peer.allowed_ips[..] {
        [] => "(none)".into(),
        prefixes => Vec::from_iter(prefixes.iter().map(ToString::to_string)).join(","),
    };
    let labels = interface(tunnel)
        .and("public_key", &peer.public_key)
        .and("allowed_ips", &allowed_ips);
    match &peer.name {
        Some(name) => labels.and("friendly_name", name),
        None => labels,
    }
}

fn interface(tunnel: &Status) -> Labels {
    label("interface", &tunnel.name)
}

fn write_tunnels(text: &mut Text, tunnels: &[Status]) {
    let peers = |tunnel: &Status| (interface(tunnel), tunnel.peers.len());
    text.gauge("tightwire_peers", "The tunnel's peers.")
        .extend(tunnels.iter().map(peers));

    let help = "For a member of a multipath link: 1 while it is alive, and 0 while it is dead.";
    let is_alive = |it: &Status| Some((interface(it), u8::from(it.multipath? == Liveness::Alive)));
    text.gauge("tightwire_multipath_alive", help)
        .extend(tunnels.iter().filter_map(is_alive));

    let help = "1 while the tunnel waits for its source address, and otherwise 0.";
    text.gauge("tightwire_standby", help)
        .extend((tunnels.iter()).map(|it| (interface(it), u8::from(it.standby))));

    let help = "Packets through the tunnel. Fast ones both arrived and left through AF_XDP.";
    let mut family = text.counter("tightwire_packets_total", help);
    for tunnel in tunnels {
        let packets = &tunnel.packets;
        for (path, counts) in [("fast", &packets.fast), ("kernel", &packets.kernel)] {
            let labels = |to| interface(tunnel).and("path", path).and("direction", to);
            family.add(&labels("encrypted"), counts.encrypted);
            family.add(&labels("decrypted"), counts.decrypted);
        }
    }

    let fill = |mut family: Family, key, counters: fn(&Status) -> &BTreeMap<String, u64>| {
        for tunnel in tunnels {
            for (name, count) in counters(tunnel) {
                family.add(&interface(tunnel).and(key, name), count);
            }
        }
    };
    let help = "Packets and handshake messages that were dropped.";
    let family = text.counter("tightwire_drops_total", help);
    fill(family, "cause", |tunnel| &tunnel.drops);

    let help = "Handshake messages sent and accepted, and how handshakes ended.";
    let family = text.counter("tightwire_handshakes_total", help);
    fill(family, "event", |tunnel| &tunnel.handshakes);

    let help =
        "Packets that took the kernel path in spite of flow offload, estimated from samples.";
    let family = text.counter("tightwire_offload_kernel_packets_total", help);
    fill(family, "reason", |tunnel| &tunnel.offload.kernel_packets);
}

/// The labels leave out a rule's handle and text, so that reloading the firewall makes no new series.
fn write_slow_rules(text: &mut Text, tunnels: &[Status]) {
    let mut series = BTreeMap::<Labels, u64>::new();
    for tunnel in tunnels {
        for rule in &tunnel.offload.rules {
            let at = &rule.location;
            let position = at.position.map_or("policy".into(), |it| it.to_string());
            let labels = interface(tunnel)
                .and("program", &at.program)
                .and("family", &at.family)
                .and("table", &at.table)
                .and("chain", &at.chain)
                .and("position", &position);
            *series.entry(labels).or_default() += rule.packets;
        }
    }
    let help = "Packets that a rule kept on the kernel path, estimated, for up to 16 rules.";
    text.counter("tightwire_offload_rule_packets_total", help)
        .extend(series);
}

fn write_flows(text: &mut Text, offload: &Offload) {
    let none = Labels::default();
    let help = "Offloaded flows, of all tunnels.";
    text.gauge("tightwire_offload_flows", help)
        .add(&none, offload.flows);

    let help = "The most flows that can be offloaded.";
    text.gauge("tightwire_offload_flow_limit", help)
        .add(&none, offload.limit);

    let help = "1 while the host has rules, but lacks something that flow offload needs.";
    text.gauge("tightwire_offload_unavailable", help)
        .add(&none, u8::from(offload.unavailable.is_some()));
}

fn write_process(text: &mut Text, process: &Status) {
    let labels = label("version", env!("CARGO_PKG_VERSION"))
        .and("threading", &process.threading)
        .and("crypto", &process.crypto);
    let help = "The gateway's version, threading and cipher back end. Always 1.";
    text.gauge("tightwire_info", help).add(&labels, 1);

    let help = "Moves of a peer to another lane.";
    text.counter("tightwire_peer_moves_total", help)
        .add(&Labels::default(), process.peer_moves);

    let states = |frames: &Frames| {
        [
            ("free", frames.free),
            ("receiving", frames.receiving),
            ("with_drivers", frames.with_drivers),
            ("processing", frames.processing),
            ("sending", frames.sending),
        ]
    };
    let states = states(&process.frames);
    text.gauge("tightwire_frames", "Packet buffers, by where they are.")
        .extend(states.map(|(state, count)| (label("state", state), count)));
}

fn write_ports(text: &mut Text, ports: &[Port]) {
    let labels = |port: &Port| label("port", &port.name);

    let help = "1 for the path that the port is on, and 0 for the others.";
    let paths = |port: &Port| {
        PATHS.map(|path| (labels(port).and("path", path), u8::from(port.path == path)))
    };
    text.gauge("tightwire_port_path", help)
        .extend(ports.iter().flat_map(paths));

    let help = "1 while the port takes the kernel path because that path is faster.";
    let is_chosen = |port: &Port| (labels(port), u8::from(port.kernel_path_chosen));
    text.gauge("tightwire_port_kernel_path_chosen", help)
        .extend(ports.iter().map(is_chosen));

    let help = "Packets that the link dropped after the gateway had sent them.";
    text.counter("tightwire_port_tx_drops_total", help)
        .extend(ports.iter().map(|port| (labels(port), port.tx_drops)));

    let fill = |mut family: Family, counts: fn(&Port) -> &[u64]| {
        for port in ports {
            for (queue, count) in counts(port).iter().enumerate() {
                family.add(&labels(port).and("queue", &queue.to_string()), count);
            }
        }
    };
    let help = "Packets received through AF_XDP.";
    let family = text.counter("tightwire_queue_rx_packets_total", help);
    fill(family, |port| &port.rx_packets);

    let help = "Packets lost because the gateway did not keep up.";
    let family = text.counter("tightwire_queue_rx_overflows_total", help);
    fill(family, |port| &port.rx_overflows);
}

fn write_threads(text: &mut Text, threads: &[Thread]) {
    let each = || threads.iter().map(|it| (label("thread", &it.name), it));

    let help = "Time spent on packets. Its rate is the thread's load.";
    text.counter("tightwire_thread_busy_seconds_total", help)
        .extend(each().map(|(labels, thread)| (labels, thread.busy_seconds)));

    let help = "Packets of the lane's own peers.";
    text.counter("tightwire_thread_packets_total", help)
        .extend(each().map(|(labels, thread)| (labels, thread.packets)));

    let help = "Packets handed to the lane that owns their peer.";
    text.counter("tightwire_thread_handed_over_total", help)
        .extend(each().map(|(labels, thread)| (labels, thread.handed_over)));

    let help = "Batches encrypted or decrypted for another thread.";
    text.counter("tightwire_thread_batches_helped_total", help)
        .extend(each().map(|(labels, thread)| (labels, thread.batches_helped)));
}
