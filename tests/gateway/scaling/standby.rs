//! Two gateways with one key, and a floating address on a macvlan with a floating MAC.

use std::net::IpAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use tightwire_protocol::PrivateKey;
use tightwire_tests::cluster::{Cluster, FLOWS, REMOTE_LINK};
use tightwire_tests::network::{Family, Host, LAN, Namespace, WAN};
use tightwire_tests::operator::new_key;
use tightwire_tests::rig::{INITIATION, ip, message_type, wait_for_status};
use tightwire_tests::traffic::{Pipe, UdpFrame};
use tightwire_tests::{Dataplane, Gateway, Guest, Peer, Status, Tunnel, binary};

fn start(
    cluster: &Cluster,
    number: usize,
    key: &PrivateKey,
    mut peer: Peer,
    floating: IpAddr,
) -> Gateway {
    let namespace = &cluster.gateways[number];
    // Only the macvlan answers ARP for the floating address.
    namespace.sysctl("ipv4/conf/all/arp_ignore", "1").unwrap();
    namespace.sysctl("ipv4/conf/all/arp_announce", "2").unwrap();
    ip(
        namespace,
        "link add vrrp link wan0 address 00:00:5e:00:01:02 type macvlan",
    );
    peer.allowed_ips = vec![cluster.remote.lan_address(Family::V4, 0)];
    let tunnel = Tunnel {
        private_key: key.clone(),
        addresses: Vec::new(),
        peers: vec![peer],
        options: vec![format!("source_address = [\"{floating}\"]")],
        ..Tunnel::new(&cluster.remote)
    };
    let text = tunnel.to_toml() + "persistent_keepalive = 5\n" + &Dataplane::COPY.to_toml();
    let file = tunnel.name.write_config(&text).unwrap();
    let up = move || {
        let mut command = Command::new(binary());
        command.arg("up").arg(&file);
        command
    };
    Gateway::launch(binary(), namespace, vec![tunnel.name], up).unwrap()
}

fn give(namespace: &Namespace, floating: IpAddr) {
    ip(namespace, "link set vrrp up");
    namespace
        .link("vrrp")
        .unwrap()
        .add_address(floating.into())
        .unwrap();
}

fn sent_by(namespace: &Namespace, mut frames: Vec<UdpFrame>) -> Vec<UdpFrame> {
    let mac = namespace.link(WAN).unwrap().mac().unwrap();
    frames.retain(|frame| frame.source_mac == mac);
    frames
}

fn move_the_address(outer: Family) {
    let floating: IpAddr = outer.pick("203.0.113.9", "2001:db8:f::9").parse().unwrap();
    let (cluster, key) = (Cluster::new("192.0.2"), new_key());
    // Without ageing the bridges flood, so the standby sees every frame for the active gateway.
    for switch in ["lan", "wan"] {
        ip(
            &cluster.switches,
            &format!("link set {switch} type bridge ageing_time 0"),
        );
    }
    let host = cluster.add_host("192.0.2.2");
    let (remote, _stock) = cluster.start_remote_peer(&key);
    let peer = remote.as_peer(&cluster.remote, Some(outer));
    let [first, second] = [0, 1].map(|it| start(&cluster, it, &key, peer.clone(), floating));
    let flows = cluster.flows(&host);
    let [old, new] = &cluster.gateways;

    give(old, floating);
    flows.wait_for_all();
    let own = Host {
        namespace: new.clone(),
        address: [192, 0, 2, 3].into(),
    };
    let pipe = Pipe::open(&own, &cluster.remote.host(Family::V4)).unwrap();
    pipe.send(b"this asks for a handshake").unwrap();
    wait_for_status(&first, "the fast path", |it| {
        it.packets.fast.encrypted > 4 * FLOWS as u64
    });
    assert_eq!(sent_by(new, flows.captured(2)), []);
    assert!(
        sent_by(old, flows.captured(2)).len() > FLOWS,
        "the standby saw no frames"
    );
    let ports = second.status().unwrap().ports;
    assert_eq!(
        ports.iter().flat_map(|port| &port.rx_packets).sum::<u64>(),
        0
    );
    let shown = second.command(&["show", &second.status().unwrap().name]);
    assert!(shown.unwrap().stdout.contains("\n  standby: "));

    // The old gateway still receives traffic, and must send none of it from its own address.
    ip(old, "link del vrrp");
    let moved = Instant::now();
    give(new, floating);
    wait_for_status(&second, "a handshake", |it| it.handshakes.completed > 0);
    assert!(moved.elapsed() < Duration::from_secs(3) || Guest::current().is_some());
    assert_eq!(
        message_type(&sent_by(new, flows.captured(2))[0]),
        Some(INITIATION)
    );
    let taken = |status: &Status| status.port(LAN).unwrap().rx_packets[0];
    let wait_for_traffic = || {
        let goal = taken(&first.status().unwrap()) + 4 * FLOWS as u64;
        wait_for_status(&first, "more traffic", |it| taken(it) > goal);
    };
    wait_for_traffic();
    let sent_before = sent_by(old, flows.captured(1)).len();
    wait_for_traffic();

    ip(&host.namespace, "route replace default via 192.0.2.3");
    flows.wait_for_all();
    wait_for_status(&second, "the fast path", |it| {
        it.packets.fast.encrypted > FLOWS as u64
    });
    assert_eq!(sent_by(old, flows.captured(1)).len(), sent_before);
    for frame in flows.captured(REMOTE_LINK) {
        assert!(
            [frame.source.ip(), frame.destination.ip()].contains(&floating),
            "{frame:?}"
        );
    }
    flows.assert_no_plaintext();
    flows.assert_no_nonce_reused(REMOTE_LINK);
}

#[test]
fn a_standby_is_silent_and_takes_over_from_the_floating_ipv4_address() {
    move_the_address(Family::V4);
}

#[test]
fn a_standby_is_silent_and_takes_over_from_the_floating_ipv6_address() {
    move_the_address(Family::V6);
}
