//! `clamp_mss`, between hosts that drop every ICMP error.

use std::net::{SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};
use tightwire_tests::TIMEOUT;
use tightwire_tests::checks::{assert_path, counted};
use tightwire_tests::network::{Family, Site};
use tightwire_tests::rig::{Setup, run};
use tightwire_tests::traffic::{IpPacket, Tap, transfer};

const BYTES: u64 = 10 << 20;
const SYN: u8 = 0x02;
/// The option's kind and length. Linux puts this option first.
const MSS_OPTION: [u8; 2] = [2, 4];

fn drop_icmp_errors(site: &Site) {
    let commands = [
        "add table inet deaf",
        "add chain inet deaf input { type filter hook input priority 0 ; }",
        "add rule inet deaf input icmp type { destination-unreachable, time-exceeded } drop",
        "add rule inet deaf input icmpv6 type 1-4 drop",
    ];
    run(&site.host, &format!("nft {}", commands.join(" ; ")));
}

/// Connects, and returns the MSS of the SYN and of the SYN-ACK as each arrives.
fn announced_sizes(from: &Site, to: &Site, family: Family, offer: Option<u32>) -> [u16; 2] {
    let taps = [to, from].map(|site| (site, Tap::open(&site.host_link).unwrap()));
    let listen = || Ok(TcpListener::bind((to.host(family).address, 0))?);
    let listener = to.host.enter(listen).unwrap();
    let address: SocketAddr = listener.local_addr().unwrap();
    let open = || {
        Ok(Socket::new(
            Domain::for_address(address),
            Type::STREAM,
            None,
        )?)
    };
    let caller = from.host.enter(open).unwrap();
    if let Some(mss) = offer {
        caller.set_tcp_mss(mss).unwrap();
    }
    caller.connect_timeout(&address.into(), TIMEOUT).unwrap();

    taps.map(|(site, tap)| {
        let syn = tap.first(|packet| {
            let is_syn = packet.protocol() == IpPacket::TCP && packet.payload()[13] & SYN != 0;
            is_syn && packet.destination() == site.host(family).address
        });
        let syn = syn.unwrap();
        assert!(syn.has_valid_checksums(), "{syn:?}");
        let options = &syn.payload()[20..];
        assert_eq!(options[..2], MSS_OPTION);
        u16::from_be_bytes([options[2], options[3]])
    })
}

#[test]
fn clamping_lets_tcp_work_without_path_mtu_discovery() {
    // The last setup has partial checksums, which must be completed before the MSS changes.
    for setup in [Setup::FAST, Setup::KERNEL, Setup::FAST.with_offloads()] {
        let (network, gateway) = setup.with_options(&["clamp_mss = true"]).connect();
        let (near, far) = (&network.near, &network.far);
        [near, far].into_iter().for_each(drop_icmp_errors);
        for (family, mss) in [(Family::V4, 1380), (Family::V6, 1360)] {
            let both_ways = || {
                for (from, to) in [(near, far), (far, near)] {
                    assert_eq!(announced_sizes(from, to, family, None), [mss; 2]);
                    assert_eq!(announced_sizes(from, to, family, Some(1200)), [1200, mss]);
                    let sent = transfer(&from.host(family), &to.host(family), |sent| sent < BYTES);
                    assert_eq!(sent.unwrap(), BYTES);
                }
            };
            assert_path(setup, counted(|| gateway.status().unwrap(), both_ways));
        }
    }
}
