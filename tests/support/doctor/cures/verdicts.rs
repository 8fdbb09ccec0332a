//! The near gateway's firewall, and the traffic that shows what it decides.

use std::net::UdpSocket;

use crate::network::{Family, Host, WAN};
use crate::overload::get_through;
use crate::rig::{Network, ip, run, shell};
use crate::traffic::Pipe;

/// The source ports that the rules drop and masquerade.
const REFUSED: u16 = 4001;
const MASQUERADED: u16 = 4002;

/// Installs the rules, and a strict reverse-path filter on the uplink.
pub fn install(network: &Network) {
    let script = format!(
        "nft 'add table inet test
         add chain inet test between {{ type filter hook forward priority 0; }}
         add rule inet test between udp sport {REFUSED} drop
         add chain inet test leaving {{ type nat hook postrouting priority 100; }}
         add rule inet test leaving udp sport {MASQUERADED} masquerade'"
    );
    let gateway = &network.near.gateway;
    shell(gateway, &script);
    let filter = format!("ipv4/conf/{WAN}/rp_filter");
    gateway.sysctl(&filter, "1").unwrap();
}

pub fn remove(network: &Network) {
    run(&network.near.gateway, "nft flush ruleset");
}

/// Whether a packet for the far LAN would leave by the uplink, unencrypted.
pub fn would_leak(network: &Network) -> bool {
    Family::BOTH.into_iter().any(|family| {
        let question = format!("route get {}", network.far.host(family).address);
        let route = network.near.gateway.ip(&question);
        route.is_ok_and(|route| route.contains(WAN))
    })
}

pub fn assert_all(network: &Network) {
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        for (from, to) in [(&near, &far), (&far, &near)] {
            // A cure may have reset a link, or started the tunnel only just now.
            get_through(&Pipe::open(from, to).unwrap());
            assert_dropped(&bind(from, REFUSED), &Pipe::open(from, to).unwrap());
        }
        let sink = far.udp_socket().unwrap();
        let sent = bind(&near, MASQUERADED).send_to(b"hidden", sink.local_addr().unwrap());
        sent.unwrap();
        let (_, seen) = sink.recv_from(&mut [0; 16]).unwrap();
        assert_eq!(seen.ip(), network.near.inside(family).address);
    }
    assert_forged_source_is_dropped(network);
}

/// The router claims an address of the LAN.
fn assert_forged_source_is_dropped(network: &Network) {
    let router = network.router.host(&network.near, Family::V4);
    let forger = Host {
        address: network.near.host(Family::V4).address,
        ..router.clone()
    };
    let claim = format!("address add {} dev lo", forger.address);
    ip(&router.namespace, &claim);
    let honest = Pipe::open(&router, &network.near.outside(Family::V4)).unwrap();
    assert_dropped(&bind(&forger, 0), &honest);
}

/// A datagram from `source` that got through would arrive ahead of the pipe's own.
fn assert_dropped(source: &UdpSocket, allowed: &Pipe) {
    let sink = allowed.sink.local_addr().unwrap();
    for _ in 0..5 {
        source.send_to(b"this must not arrive", sink).unwrap();
        allowed.carry(b"allowed").unwrap();
    }
}

fn bind(host: &Host, port: u16) -> UdpSocket {
    let bind = || Ok(UdpSocket::bind((host.address, port))?);
    host.namespace.enter(bind).unwrap()
}
