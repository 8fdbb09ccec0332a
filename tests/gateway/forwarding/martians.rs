//! What Linux would not forward is not forwarded: impossible addresses, sources that fail the
//! reverse-path filter, and anything while forwarding is off.

use std::cell::Cell;
use std::net::IpAddr;

use tightwire_tests::checks::assert_all_on_path;
use tightwire_tests::network::{Family, Host, LAN};
use tightwire_tests::rig::{Network, Setup, ip};
use tightwire_tests::traffic::{IpPacket, Pipe, Tap};
use tightwire_tests::{Gateway, wait_until};

#[derive(Clone, Copy, Debug)]
enum Direction {
    Outbound,
    Inbound,
}

use Direction::{Inbound, Outbound};

/// A tunnel whose ends both allow all addresses, so that only the routing can refuse a packet.
struct Fixture {
    gateway: Gateway,
    network: Network,
    lan: Tap,
    /// A capture on the far side's tunnel device, whose packets have no Ethernet header.
    far_end: Tap,
    serial: Cell<u32>,
}

impl Fixture {
    fn new(setup: Setup) -> Self {
        let mut network = setup.with_options(&["table = \"off\""]).network();
        network.allow_everything();
        network.let_far_side_accept_everything();
        let gateway = network.start();
        network.change_tunnel_routes("add");
        network.warm_up(&gateway);
        let far_end = network.far.gateway.link(network.theirs.name.as_str());
        Self {
            lan: network.lan_tap(),
            far_end: Tap::open(&far_end.unwrap()).unwrap(),
            serial: Cell::new(0),
            gateway,
            network,
        }
    }

    fn sysctl(&self, name: &str, value: &str) {
        self.network.near.gateway.sysctl(name, value).unwrap();
    }

    /// The gateway's device on which packets of this direction arrive.
    fn entry(&self, direction: Direction) -> &str {
        match direction {
            Outbound => LAN,
            Inbound => self.network.ours.name.as_str(),
        }
    }

    /// The sender and the receiver of genuine packets.
    fn ends(&self, direction: Direction, family: Family) -> [IpAddr; 2] {
        let (near, far) = self.network.hosts(family);
        match direction {
            Outbound => [near.address, far.address],
            Inbound => [far.address, near.address],
        }
    }

    fn forwards(&self, direction: Direction, [source, destination]: [IpAddr; 2]) -> bool {
        self.forwards_changed(direction, [source, destination], |_| ())
    }

    fn forwards_changed(
        &self,
        direction: Direction,
        [source, destination]: [IpAddr; 2],
        change: impl FnOnce(&mut IpPacket),
    ) -> bool {
        let payload = format!(
            "probe number {:06}",
            self.serial.replace(self.serial.get() + 1)
        );
        let mut packet = IpPacket::udp(source, destination, payload.as_bytes());
        change(&mut packet);
        let near = &self.network.near;
        let (entry, bytes, exit) = match direction {
            Outbound => {
                let ends = [&near.host_link, &near.gateway.link(LAN).unwrap()];
                let [host, port] = ends.map(|end| end.mac().unwrap());
                (&self.lan, packet.to_frame(host, port), &self.far_end)
            }
            Inbound => (&self.far_end, packet.0, &self.lan),
        };
        entry.inject_bytes(&bytes).unwrap();
        self.flush(direction);
        let frames = exit.drain().unwrap();
        frames
            .iter()
            .any(|frame| frame.ends_with(payload.as_bytes()))
    }

    /// Sends markers behind a packet, link by link. They start or end on the gateway, so they need
    /// no forwarding.
    fn flush(&self, direction: Direction) {
        let (near, far) = self.network.hosts(Family::V4);
        let mut hops: [Host; 3] = [near, self.network.near.inside(Family::V4), far];
        if let Inbound = direction {
            hops.reverse();
        }
        for link in hops.windows(2) {
            Pipe::open(&link[0], &link[1])
                .unwrap()
                .carry(b"marker")
                .unwrap();
        }
    }

    /// Waits until a changed setting has taken effect for three packets in a row.
    fn assert_becomes(&self, direction: Direction, ends: [IpAddr; 2], is_forwarded: bool) {
        let what = format!("{direction:?} {ends:?} to be forwarded: {is_forwarded}");
        let has_settled = || (0..3).all(|_| self.forwards(direction, ends) == is_forwarded);
        wait_until(&what, has_settled);
    }

    fn assert_genuine_packets_keep_their_path(&self) {
        self.network.warm_up(&self.gateway);
        assert_all_on_path(self.network.setup, &self.gateway, 4, || {
            self.network.establish()
        });
    }
}

/// The kernel path is tested too, which shows that Linux itself meets these expectations.
#[test]
fn martians_are_not_forwarded() {
    for setup in Setup::BOTH_PATHS {
        let fixture = Fixture::new(setup);
        let near = &fixture.network.near;
        let own = [
            near.lan_address(Family::V4, 1).addr(),
            near.outside(Family::V4).address,
        ];
        let parse = |address: &str| address.parse::<IpAddr>().unwrap();
        let ipv4 = ["0.0.0.0", "127.0.0.1", "224.0.0.1", "255.255.255.255"].map(parse);
        let ipv6 = ["::", "::1", "ff02::1", "fe80::77"].map(parse);
        for direction in [Outbound, Inbound] {
            for (family, martians) in [
                (Family::V4, [&ipv4[..], &own].concat()),
                (Family::V6, ipv6.into()),
            ] {
                let [sender, receiver] = fixture.ends(direction, family);
                fixture.assert_becomes(direction, [sender, receiver], true);
                for source in martians {
                    let is_forwarded = fixture.forwards(direction, [source, receiver]);
                    assert!(!is_forwarded, "{direction:?} from {source}");
                }
            }
            let genuine = fixture.ends(direction, Family::V4);
            let spoil_header_checksum = |packet: &mut IpPacket| packet.0[10] ^= 1;
            assert!(
                !fixture.forwards_changed(direction, genuine, spoil_header_checksum),
                "{direction:?}"
            );
        }
        let [sender, _] = fixture.ends(Inbound, Family::V4);
        assert!(!fixture.forwards(
            Inbound,
            [sender, near.lan_address(Family::V4, 0).broadcast()]
        ));
        fixture.assert_genuine_packets_keep_their_path();
    }
}

#[test]
fn a_source_that_is_local_only_by_a_route_is_not_forwarded() {
    for setup in Setup::BOTH_PATHS {
        let fixture = Fixture::new(setup);
        let namespace = &fixture.network.near.gateway;
        // Without any rule or `local` route, Linux looks only at the devices' own addresses.
        ip(namespace, "rule add fwmark 7 lookup 7");
        for (change, source) in [
            ("route VERB local 198.18.0.0/24 dev lo", [198, 18, 0, 9]),
            ("route VERB local 198.18.1.1 dev lo", [198, 18, 1, 1]),
            ("address VERB 198.18.2.1/24 dev lo", [198, 18, 2, 9]),
            (
                "address VERB 198.18.3.1/24 broadcast 198.18.3.77 dev lan0",
                [198, 18, 3, 77],
            ),
        ] {
            for (verb, is_forwarded) in [("add", false), ("del", true)] {
                ip(namespace, &change.replace("VERB", verb));
                for direction in [Outbound, Inbound] {
                    let [_, receiver] = fixture.ends(direction, Family::V4);
                    fixture.assert_becomes(direction, [source.into(), receiver], is_forwarded);
                }
                fixture.assert_genuine_packets_keep_their_path();
            }
        }
    }
}

#[test]
fn reverse_path_filter_applies_to_the_lan_and_to_the_tunnel() {
    for setup in Setup::BOTH_PATHS {
        let fixture = Fixture::new(setup);
        // The reverse path to `elsewhere` is the WAN, and `nowhere` has none.
        let [elsewhere, nowhere] = [200, 201].map(|host| IpAddr::from([192, 0, 2, host]));
        ip(
            &fixture.network.near.gateway,
            &format!("route add unreachable {nowhere}"),
        );
        for direction in [Outbound, Inbound] {
            let [_, receiver] = fixture.ends(direction, Family::V4);
            let setting = format!("ipv4/conf/{}/rp_filter", fixture.entry(direction));
            for (mode, passing) in [
                ("1", [false, false]),
                ("2", [true, false]),
                ("0", [true, true]),
            ] {
                fixture.sysctl(&setting, mode);
                for (source, passes) in [elsewhere, nowhere].into_iter().zip(passing) {
                    fixture.assert_becomes(direction, [source, receiver], passes);
                }
                fixture.assert_genuine_packets_keep_their_path();
            }
        }
    }
}

#[test]
fn nothing_is_forwarded_while_forwarding_is_off() {
    let fixture = Fixture::new(Setup::FAST);
    let of_device = |direction| format!("ipv4/conf/{}/forwarding", fixture.entry(direction));
    let switches = [
        ("ipv4/ip_forward".into(), Family::V4, [false, false]),
        (
            "ipv6/conf/all/forwarding".into(),
            Family::V6,
            [false, false],
        ),
        (of_device(Outbound), Family::V4, [false, true]),
        (of_device(Inbound), Family::V4, [true, false]),
    ];
    for (setting, family, passing) in switches {
        for (value, passing) in [("0", passing), ("1", [true; 2])] {
            fixture.sysctl(&setting, value);
            for (direction, passes) in [Outbound, Inbound].into_iter().zip(passing) {
                fixture.assert_becomes(direction, fixture.ends(direction, family), passes);
            }
        }
    }
    fixture.assert_genuine_packets_keep_their_path();
}
