//! Packets that Linux would route into a tunnel.

use tightwire_io::xdp::{InterfaceSettings, Kind, RpFilter};
use tightwire_tests::xdp::frames::{ICMP, IP, SCTP, SOURCE_PORT, TCP, V4, V6};
use tightwire_tests::xdp::gateway::*;

const SECOND: Verdict = taken(Kind::Plain, SECOND_TUNNEL);

/// Sends what matches `selector` to the second tunnel, in both IP versions.
pub fn divert(selector: &str) {
    for version in ["-4", "-6"] {
        ip(&format!("{version} route replace default dev tun1 table 7"));
        ip(&format!("{version} rule add {selector} table 7"));
    }
}

#[test]
fn packets_routed_into_a_tunnel_are_taken() {
    let gateway = Gateway::new();
    for family in [V4, V6] {
        let plain = || family.plain();
        gateway.expect(PLAIN, "UDP", plain());
        gateway.expect(PLAIN, "TCP", plain().protocol(TCP));
        gateway.expect(PLAIN, "no ports", plain().protocol(ICMP));
        gateway.expect(PLAIN, "padded", plain().frame().resize(1514));
        let bare = plain().frame().claim_payload(0).resize(family.transport());
        gateway.expect(PLAIN, "only a header", bare);
        gateway.expect(PLAIN, "first fragment", plain().fragment(0, true));
        gateway.expect(PLAIN, "last fragment", plain().fragment(185, false));
        gateway.expect(SECOND, "second tunnel", plain().to(family.second_remote));
    }
}

#[test]
fn packets_routed_elsewhere_go_to_linux() {
    let gateway = Gateway::new();
    // The tunnel's routes cover all of these addresses.
    ip("address add 10.1.1.1/24 dev tun0
        address add fd01:1::1/64 dev tun0 nodad
        route add 10.1.2.0/24 dev dmz
        route add fd01:2::/64 dev dmz
        route add unreachable 10.1.3.0/24
        route add unreachable fd01:3::/64
        route add blackhole 10.1.4.0/24
        route add blackhole fd01:4::/64");
    for destination in ["10.1.1.1", "10.1.1.255", "10.1.2.9", "10.1.3.9", "10.1.4.9"] {
        gateway.expect(PASSED, destination, V4.plain().to(destination));
    }
    for destination in ["fd01:1::1", "fd01:2::9", "fd01:3::9", "fd01:4::9"] {
        gateway.expect(PASSED, destination, V6.plain().to(destination));
    }
    for family in [V4, V6] {
        for destination in [family.local, family.peer, family.nowhere] {
            gateway.expect(PASSED, destination, family.plain().to(destination));
        }
    }
}

#[test]
fn nothing_is_forwarded_while_forwarding_is_off() {
    let gateway = Gateway::new();
    set_forwarding(false);
    for family in [V4, V6] {
        gateway.expect(PASSED, "forwarding off", family.plain());
    }
}

#[test]
fn packets_that_are_due_an_icmp_error_go_to_linux() {
    let gateway = Gateway::new();
    for family in [V4, V6] {
        let plain = || family.plain();
        gateway.expect(PLAIN, "TTL 2", plain().ttl(2));
        gateway.expect(PASSED, "TTL 1", plain().ttl(1));
        gateway.expect(PASSED, "TTL 0", plain().ttl(0));
        gateway.expect(PLAIN, "at the MTU", plain().total_len(TUNNEL_MTU));
        gateway.expect(PASSED, "above the MTU", plain().total_len(TUNNEL_MTU + 1));
        ip(&format!(
            "route add {} dev tun0 mtu lock 1300",
            family.remote
        ));
        gateway.expect(PLAIN, "at the route's MTU", plain().total_len(1300));
        gateway.expect(PASSED, "above the route's MTU", plain().total_len(1301));
    }
}

#[test]
fn options_and_extension_headers_go_to_linux() {
    let gateway = Gateway::new();
    gateway.expect(PASSED, "options", V4.plain().options());
    gateway.expect(PASSED, "hop-by-hop", V6.plain().extension(0));
    gateway.expect(PASSED, "routing", V6.plain().extension(43));
    gateway.expect(PASSED, "destination options", V6.plain().extension(60));
}

#[test]
fn damaged_headers_go_to_linux() {
    let gateway = Gateway::new();
    let v4 = || V4.plain().frame();
    for bit in 0..20 * 8 {
        let mut frame = v4();
        frame.0[IP + bit / 8] ^= 1 << (bit % 8);
        gateway.expect(PASSED, "flipped bit", frame);
    }
    for (case, frame) in [
        ("version 6", v4().write(IP, &[0x65])),
        ("16-byte header", v4().write(IP, &[0x44])),
        ("shorter than its header", v4().set(IP + 2, 19)),
        ("length 0", v4().set(IP + 2, 0)),
        ("version 4", V6.plain().frame().write(IP, &[0x40])),
        (
            "cut fragment header",
            V6.plain().fragment(0, true).claim_payload(7),
        ),
    ] {
        gateway.expect(PASSED, case, frame.fix_checksum());
    }
    for family in [V4, V6] {
        let frame = family.plain().frame();
        for len in IP..frame.0.len() {
            gateway.expect(PASSED, "cut", frame.clone().resize(len));
        }
    }
    gateway.expect(
        PASSED,
        "length that wraps",
        V6.plain().frame().claim_payload(u16::MAX),
    );
}

#[test]
fn every_valid_ipv4_checksum_is_accepted() {
    let gateway = Gateway::new();
    // Large words make the sum carry, and the ID takes the checksum through all its values.
    let frame = V4.plain().from("223.255.255.255").ttl(255).frame();
    for id in 0..=u16::MAX {
        gateway.expect(
            PLAIN,
            "any ID",
            frame.clone().set(IP + 4, id).fix_checksum(),
        );
    }
}

#[test]
fn martians_go_to_linux_even_under_a_default_route() {
    let gateway = Gateway::new();
    ip("rule add iif lan table 7
        -6 rule add iif lan table 7
        route add default dev tun0 table 7
        -6 route add default dev tun0 table 7");
    let v4 = [
        "0.0.0.0",
        "0.1.2.3",
        "127.0.0.1",
        "224.0.0.1",
        "239.1.1.1",
        "255.255.255.255",
        V4.local,
    ];
    let v6 = [
        "::",
        "::1",
        "::ffff:10.0.0.2",
        "fe80::2",
        "febf::2",
        "ff0e::1",
        V6.local,
    ];
    for (family, martians) in [(V4, v4), (V6, v6)] {
        for martian in martians {
            gateway.expect(PASSED, martian, family.plain().from(martian));
            gateway.expect(PASSED, martian, family.plain().to(martian));
        }
    }
    let v4 = [
        "1.0.0.0",
        "126.255.255.255",
        "128.0.0.1",
        "223.0.0.1",
        "240.0.0.1",
    ];
    let v6 = ["64:ff9b::1", "2000::1", "fc00::1", "fe7f::1", "fec0::1"];
    for (family, next_to_martians) in [(V4, v4), (V6, v6)] {
        for address in next_to_martians {
            gateway.expect(PLAIN, address, family.plain().from(address));
            gateway.expect(PLAIN, address, family.plain().to(address));
        }
    }
}

#[test]
fn rules_see_device_source_and_tos() {
    let gateway = Gateway::new();
    divert("iif dmz");
    divert("iif lan tos 0x10");
    for family in [V4, V6] {
        gateway.expect(PLAIN, "no rule", family.plain());
        gateway.expect(SECOND, "TOS", family.plain().tos(0x10));
        gateway.expect(SECOND, "TOS with ECN", family.plain().tos(0x12));
    }
    ip("rule add from 192.0.2.9 table 7
        -6 rule add from 2001:db8::9 table 7");
    for family in [V4, V6] {
        gateway.expect(SECOND, "source", family.plain().from(family.peer));
    }
}

#[test]
fn rules_see_protocol_and_ports() {
    let gateway = Gateway::new();
    divert("ipproto 1");
    divert(&format!("sport {SOURCE_PORT} dport 53"));
    for family in [V4, V6] {
        let dns = || family.plain().port(53);
        gateway.expect(PLAIN, "no rule", family.plain());
        gateway.expect(SECOND, "UDP ports", dns());
        gateway.expect(SECOND, "TCP ports", dns().protocol(TCP));
        gateway.expect(SECOND, "SCTP ports", dns().protocol(SCTP));
        gateway.expect(PLAIN, "GRE has no ports", dns().protocol(47));
        gateway.expect(PLAIN, "a fragment has no ports", dns().fragment(0, true));
        gateway.expect(
            PLAIN,
            "padding has no ports",
            dns().frame().claim_payload(3),
        );
        let icmp = || family.plain().protocol(ICMP);
        gateway.expect(SECOND, "protocol", icmp());
        gateway.expect(SECOND, "a fragment's protocol", icmp().fragment(9, false));
    }
}

#[test]
fn the_reverse_path_filter_follows_the_ports_mode() {
    let mut gateway = Gateway::new();
    for (rp_filter, through_other_device, without_route) in [
        (RpFilter::Off, PLAIN, PLAIN),
        (RpFilter::Loose, PLAIN, PASSED),
        (RpFilter::Strict, PASSED, PASSED),
    ] {
        gateway.set_port(InterfaceSettings { rp_filter, ..PORT });
        let mode = &format!("{rp_filter:?}");
        gateway.expect(PLAIN, mode, V4.plain());
        gateway.expect(PLAIN, mode, V4.plain().from(V4.peer));
        gateway.expect(through_other_device, mode, V4.plain().from("10.5.0.2"));
        gateway.expect(without_route, mode, V4.plain().from(V4.nowhere));
        gateway.expect(PLAIN, "IPv6 has none", V6.plain().from(V6.nowhere));
    }
}

#[test]
fn the_reverse_path_is_that_of_an_answer_from_the_tunnel() {
    let mut gateway = Gateway::new();
    let rp_filter = RpFilter::Strict;
    gateway.set_port(InterfaceSettings { rp_filter, ..PORT });
    ip("route add default dev lan mtu lock 600 table 7
        rule add iif tun0 sport 53 table 7");
    let unrouted = || V4.plain().from(V4.nowhere).total_len(1000);
    gateway.expect(PLAIN, "the answer matches the rule", unrouted().port(53));
    gateway.expect(PASSED, "it does not", unrouted());
}
