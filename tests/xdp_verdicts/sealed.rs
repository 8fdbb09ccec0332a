//! WireGuard data messages for this host.

use tightwire_io::xdp::{InterfaceSettings, Kind, RpFilter};
use tightwire_tests::xdp::frames::{IP, TCP, V4, V6};
use tightwire_tests::xdp::gateway::*;

#[test]
fn data_messages_are_taken() {
    let gateway = Gateway::new();
    for family in [V4, V6] {
        let sealed = || family.sealed();
        gateway.expect(SEALED, "keepalive", sealed());
        gateway.expect(SEALED, "full size", sealed().total_len(1500));
        gateway.expect(SEALED, "last hop", sealed().ttl(1));
        gateway.expect(SEALED, "congestion mark", sealed().tos(0x03));
        gateway.expect(SEALED, "only the type", sealed().data_len(4));
        gateway.expect(SEALED, "padded", sealed().frame().resize(200));
        let second = taken(Kind::Sealed, SECOND_TUNNEL);
        gateway.expect(second, "second tunnel", sealed().port(SECOND_LISTEN_PORT));
    }
}

#[test]
fn other_messages_go_to_linux() {
    let gateway = Gateway::new();
    for family in [V4, V6] {
        let sealed = || family.sealed();
        for (case, start) in [
            ("initiation", [1, 0, 0, 0]),
            ("response", [2, 0, 0, 0]),
            ("cookie", [3, 0, 0, 0]),
            ("unknown type", [5, 0, 0, 0]),
            ("first reserved byte", [4, 1, 0, 0]),
            ("last reserved byte", [4, 0, 0, 1]),
        ] {
            gateway.expect(PASSED, case, sealed().starting_with(start));
        }
        gateway.expect(PASSED, "other port", sealed().port(LISTEN_PORT + 1));
        gateway.expect(PASSED, "other protocol", sealed().protocol(TCP));
        gateway.expect(PASSED, "empty", sealed().data_len(0));
        let short = sealed().data_len(3).frame().resize(80);
        gateway.expect(PASSED, "type completed by padding", short);
    }
}

#[test]
fn messages_for_other_hosts_are_routed_like_any_packet() {
    let gateway = Gateway::new();
    for family in [V4, V6] {
        gateway.expect(PLAIN, "into a tunnel", family.sealed().to(family.remote));
        gateway.expect(PASSED, "onto the LAN", family.sealed().to(family.neighbour));
    }
}

#[test]
fn fragments_options_and_extension_headers_go_to_linux() {
    let gateway = Gateway::new();
    for family in [V4, V6] {
        gateway.expect(PASSED, "first", family.sealed().fragment(0, true));
        gateway.expect(PASSED, "middle", family.sealed().fragment(1, true));
        gateway.expect(PASSED, "last", family.sealed().fragment(0x1000, false));
    }
    gateway.expect(PASSED, "options", V4.sealed().options());
    for next_header in [0, 43, 44, 60] {
        gateway.expect(PASSED, "extension", V6.sealed().extension(next_header));
        let lookalike = V6
            .sealed()
            .protocol(next_header)
            .frame()
            .write(V6.transport(), &[17]);
        gateway.expect(PASSED, "extension that looks like UDP", lookalike);
    }
}

#[test]
fn inconsistent_lengths_go_to_linux() {
    let gateway = Gateway::new();
    for family in [V4, V6] {
        let frame = || family.sealed().frame();
        let udp_len = family.transport() + 4;
        gateway.expect(SEALED, "UDP as long as IP", frame().set(udp_len, 40));
        gateway.expect(PASSED, "UDP shorter than IP", frame().set(udp_len, 39));
        gateway.expect(PASSED, "UDP longer than IP", frame().set(udp_len, 41));
        let overlong = frame().set(udp_len, 41).claim_payload(41);
        gateway.expect(PASSED, "both longer than the frame", overlong);
        for len in IP..frame().0.len() {
            gateway.expect(PASSED, "cut", frame().resize(len));
        }
    }
}

#[test]
fn checksums_are_demanded_where_ip_demands_them() {
    let gateway = Gateway::new();
    let v4 = || V4.sealed().frame();
    gateway.expect(PASSED, "damaged header", v4().set(IP + 4, 0));
    gateway.expect(
        SEALED,
        "IPv4, none for UDP",
        v4().set(V4.transport() + 6, 0),
    );
    let v6 = V6.sealed().frame().set(V6.transport() + 6, 0);
    gateway.expect(PASSED, "IPv6, none for UDP", v6);
}

#[test]
fn martians_go_to_linux() {
    let mut gateway = Gateway::new();
    gateway.set_local_addresses(&[V4.local, V6.local, "127.0.0.1", "::1", "fe80::1"]);
    for source in [
        "0.0.0.0",
        "127.0.0.2",
        "224.0.0.1",
        "255.255.255.255",
        V4.local,
    ] {
        gateway.expect(PASSED, source, V4.sealed().from(source));
    }
    for source in [
        "::",
        "::1",
        "::ffff:192.0.2.9",
        "fe80::2",
        "ff02::1",
        V6.local,
    ] {
        gateway.expect(PASSED, source, V6.sealed().from(source));
    }
    gateway.expect(PASSED, "to loopback", V4.sealed().to("127.0.0.1"));
    gateway.expect(PASSED, "to loopback", V6.sealed().to("::1"));
    gateway.expect(PASSED, "to link-local", V6.sealed().to("fe80::1"));
}

#[test]
fn without_a_reverse_path_filter_routes_do_not_matter() {
    let gateway = Gateway::new();
    gateway.expect(SEALED, "no reverse path", V4.sealed().from(V4.nowhere));
    set_forwarding(false);
    for family in [V4, V6] {
        gateway.expect(SEALED, "no forwarding", family.sealed());
    }
}

#[test]
fn a_message_that_fails_the_reverse_path_filter_goes_to_linux() {
    let mut gateway = Gateway::new();
    for (rp_filter, from_elsewhere) in [(RpFilter::Strict, PASSED), (RpFilter::Loose, SEALED)] {
        gateway.set_port(InterfaceSettings { rp_filter, ..PORT });
        // This is often enough for the program to cache the flows' routes.
        for _ in 0..100 {
            gateway.expect(SEALED, "a reverse path", V4.sealed());
            gateway.expect(PASSED, "no reverse path", V4.sealed().from(V4.nowhere));
            gateway.expect(from_elsewhere, "another port", V4.sealed().from("10.5.0.9"));
            gateway.expect(from_elsewhere, "the tunnel", V4.sealed().from(V4.remote));
            gateway.expect(SEALED, "IPv6", V6.sealed().from(V6.nowhere));
            gateway.expect(
                PASSED,
                "a handshake",
                V4.sealed().starting_with([1, 0, 0, 0]),
            );
        }
    }
}

#[test]
fn a_full_tunnels_own_messages_pass_a_strict_reverse_path_filter() {
    let mut gateway = Gateway::new();
    ip("route add default via 10.0.0.2
        route add default dev tun0 table 77
        rule add not fwmark 77 lookup 77
        rule add lookup main suppress_prefixlength 0");
    let rp_filter = RpFilter::Strict;
    gateway.set_port(InterfaceSettings { rp_filter, ..PORT });
    let sealed = || V4.sealed().from(V4.nowhere);
    gateway.expect(SEALED, "full tunnel", sealed());
    gateway.expect(PASSED, "another tunnel", sealed().port(SECOND_LISTEN_PORT));
}

#[test]
fn local_addresses_can_come_and_go() {
    let mut gateway = Gateway::new();
    for (family, added) in [(V4, "10.0.0.7"), (V6, "fd00::7")] {
        gateway.expect(PASSED, "before", family.sealed().to(added));
        gateway.set_local_addresses(&[family.local, added]);
        gateway.expect(SEALED, "added", family.sealed().to(added));
        gateway.expect(SEALED, "kept", family.sealed());
        gateway.set_local_addresses(&[added]);
        gateway.expect(PASSED, "removed", family.sealed());
        gateway.expect(SEALED, "kept", family.sealed().to(added));
    }
}

#[test]
fn messages_for_a_tunnels_own_address_are_left_to_linux() {
    let mut gateway = Gateway::new();
    for family in [V4, V6] {
        for (takes_sealed, verdict) in [(false, PASSED), (true, SEALED)] {
            let addresses = [(family.local.parse().unwrap(), takes_sealed)].into();
            gateway.program.set_local_addresses(&addresses).unwrap();
            gateway.expect(verdict, "its own", family.sealed());
        }
    }
}
