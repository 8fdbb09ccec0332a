//! Stock `wg` and Go's wgctrl against the gateway.

use std::fs;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde_json::Value;
use tightwire_tests::TIMEOUT;
use tightwire_tests::checks::assert_streams_on_path;
use tightwire_tests::network::Family;
use tightwire_tests::operator::{idle_peer, new_key};
use tightwire_tests::rig::{Network, Setup, ip, run};

fn connect(network: &Network) -> UnixStream {
    let stream = UnixStream::connect(network.ours.name.uapi_socket()).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

fn request(network: &Network, text: &str) -> String {
    let (mut stream, mut answer) = (connect(network), String::new());
    stream.write_all(text.as_bytes()).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn wg_shows_what_the_gateway_shows() {
    let setup = Setup::FAST.with_preshared_key();
    let (network, gateway) = setup.connect();
    let (status, ours) = (gateway.status().unwrap(), &network.ours);
    let (peer, preshared) = (
        &status.peers[0],
        ours.peers[0].preshared_key.as_ref().unwrap(),
    );
    let expected = format!(
        "{}\t{}\t51820\toff\n{}\t{}\t{}\t{}\t{}\t{}\t{}\toff\n",
        *ours.private_key.to_base64(),
        status.public_key,
        peer.public_key,
        *preshared.to_base64(),
        peer.endpoint.unwrap(),
        peer.allowed_ips.join(","),
        peer.latest_handshake,
        peer.rx_bytes,
        peer.tx_bytes
    );
    assert_eq!(network.wg("show", "dump"), expected);
    assert!(run(&network.near.gateway, "wg show interfaces").contains(ours.name.as_str()));
    let mode = fs::metadata(ours.name.uapi_socket())
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o600);
}

#[test]
fn syncconf_keeps_the_session_and_setconf_starts_anew() {
    let (network, gateway) = Setup::FAST.connect();
    let mut next = network.ours.clone();
    next.peers.push(idle_peer("10.77.0.0/16"));
    let file = network.conf(&next.to_wg_conf());
    network.wg("syncconf", file.to_str().unwrap());
    assert_streams_on_path(&network, &gateway, Family::V4);
    let status = gateway.status().unwrap();
    assert_eq!((status.peers.len(), status.handshakes.completed), (2, 1));

    let shown = network.wg("showconf", "");
    network.wg("setconf", network.conf(&shown).to_str().unwrap());
    assert_eq!(network.wg("showconf", ""), shown);
    assert_eq!(gateway.status().unwrap().peers[0].latest_handshake, 0);
    network.warm_up(&gateway);
    assert_eq!(gateway.status().unwrap().handshakes.completed, 2);
}

#[test]
fn wg_set_changes_key_port_mark_and_prefixes() {
    let (mut network, gateway) = Setup::FAST.connect();
    let old = network.ours.private_key.public_key();
    network.ours.private_key = new_key();
    network.far_wg("set", &format!("peer {old} remove"));
    network.theirs.peers[0].public_key = network.ours.private_key.public_key();
    network.stock.apply(&network.theirs).unwrap();
    let key = network
        .ours
        .name
        .write_file("key", &network.ours.private_key.to_base64())
        .unwrap();
    network.wg(
        "set",
        &format!("private-key {} listen-port 40000", key.display()),
    );
    network.warm_up(&gateway);
    assert!(
        network
            .far_wg("show", "endpoints")
            .trim_end()
            .ends_with(":40000")
    );

    // Only marked packets still find the far side.
    let (namespace, far) = (
        &network.near.gateway,
        network.far.outside(Family::V4).address,
    );
    ip(
        namespace,
        &format!("rule add to {far} blackhole priority 20"),
    );
    ip(namespace, "rule add fwmark 9 table main priority 10");
    network.wg("set", "fwmark 9");
    network.outbound(Family::V4).carry(b"marked").unwrap();

    let (thief, prefix) = (
        idle_peer("::/0").public_key,
        network.far.lan_address(Family::V4, 0),
    );
    network.wg(
        "set",
        &format!("peer {thief} allowed-ips {prefix} persistent-keepalive 25"),
    );
    let peers = gateway.status().unwrap().peers;
    assert!(!peers[0].allowed_ips.contains(&prefix.to_string()));
    assert_eq!(peers[1].allowed_ips, [prefix.to_string()]);
    let own = network.ours.private_key.public_key();
    network.wg(
        "set",
        &format!("peer {thief} remove peer {own} allowed-ips 10.0.0.0/8"),
    );
    assert_eq!(network.wg("show", "peers"), network.far_key() + "\n");
}

#[test]
fn wgctrl_reads_and_changes_the_device() {
    let (network, gateway) = Setup::KERNEL.connect();
    let (name, key) = (&network.ours.name, idle_peer("::/0").public_key);
    let probe = |words: String| run(&network.near.gateway, &format!("wgctrl-probe {words}"));
    probe(format!("add {name} {key} 10.77.0.0/16"));
    let device: Value = serde_json::from_str(&probe(format!("get {name}"))).unwrap();
    let status = gateway.status().unwrap();
    assert_eq!(device["public_key"], status.public_key);
    assert_eq!(
        device["peers"][0]["latest_handshake"],
        status.peers[0].latest_handshake
    );
    assert_eq!(device["peers"][0]["rx_bytes"], status.peers[0].rx_bytes);
    assert_eq!(device["peers"][1]["allowed_ips"][0], "10.77.0.0/16");
    probe(format!("remove {name} {key}"));
    assert_eq!(gateway.status().unwrap().peers.len(), 1);
}

#[test]
fn a_bad_request_changes_nothing() {
    let (network, gateway) = Setup::FAST.connect();
    let _taken = network
        .near
        .gateway
        .enter(|| Ok(std::net::UdpSocket::bind("0.0.0.0:7777")?));
    let before = network.wg("showconf", "");
    for (end, answer) in [
        ("listen_port=7777\n\n", "errno=-98\n\n"),
        ("colour=red\n\n", "errno=-22\n\n"),
        ("no pair\n\n", "errno=-71\n\n"),
        ("", ""),
    ] {
        assert_eq!(
            request(
                &network,
                &format!("set=1\nfwmark=3\nreplace_peers=true\n{end}")
            ),
            answer
        );
        assert_eq!(network.wg("showconf", ""), before);
    }
    assert_eq!(
        request(&network, "get=1\n\nget=1\n\n")
            .matches("errno=0\n\n")
            .count(),
        2
    );
    network.warm_up(&gateway);
    assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
}

#[test]
fn stalled_clients_block_no_one() {
    let (network, gateway) = Setup::FAST.connect();
    // With this many peers, the answer to `get` overflows the socket's buffer.
    let peers = (0..5000).map(|it| {
        format!(
            "public_key={:064x}\nallowed_ip=10.0.{}.{}/32\n",
            it + 99,
            it >> 8,
            it & 255
        )
    });
    assert_eq!(
        request(&network, &format!("set=1\n{}\n", peers.collect::<String>())),
        "errno=0\n\n"
    );
    let stall = |text: &[u8]| {
        let mut stream = connect(&network);
        stream.write_all(text).unwrap();
        stream
    };
    let _not_reading: Vec<_> = (0..4).map(|_| stall(b"get=1\n\n")).collect();
    let _not_finishing: Vec<_> = (0..100)
        .map(|_| stall(b"set=1\nreplace_peers=true\n"))
        .collect();
    let silent = || UnixStream::connect(network.ours.name.control_socket()).unwrap();
    let _silent: Vec<_> = (0..100).map(|_| silent()).collect();

    assert_eq!(network.wg("show", "peers").lines().count(), 5001);
    assert_eq!(gateway.status().unwrap().peers.len(), 5001);
    let pipe = network.outbound(Family::V4);
    pipe.send(b"still there").unwrap();
    assert!(pipe.receive(Duration::from_secs(20)).unwrap().is_some());
}

#[test]
fn wg_gets_the_errno_of_a_port_that_cannot_be_bound() {
    let network = Setup::KERNEL.network();
    let limited = ["setpriv", "--bounding-set", "-net_bind_service"].map(Into::into);
    let _gateway = network.launch([&limited[..], &network.write_conf("")].concat());
    assert_eq!(
        request(&network, "set=1\nlisten_port=53\n\n"),
        "errno=-13\n\n"
    );
}
