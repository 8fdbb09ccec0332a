//! The source address and the next hop of sealed packets, where there is a choice.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use tightwire_tests::checks::assert_streams_on_path;
use tightwire_tests::network::{Cabling, Family, LAN, Link, Veth, WAN};
use tightwire_tests::rig::{DATA, Initiator, Network, RESPONSE, Setup, ip, message_type, run};
use tightwire_tests::traffic::{Tap, UdpFrame};
use tightwire_tests::{Dataplane, wait_up_to};

const SECOND_WAN: &str = "wan1";
/// After ten seconds a keepalive would be due anyway.
const BEFORE_ANY_TIMER: Duration = Duration::from_secs(8);

struct Uplink {
    /// The router's end of the uplink.
    link: Link,
    router: IpAddr,
    source: IpAddr,
}

impl Uplink {
    /// Returns the network's existing uplink, and adds a second.
    fn both(network: &Network) -> [Self; 2] {
        let (router, near, outer) = (&network.router, &network.near, network.setup.outer);
        let first = Self {
            link: router.link(near).unwrap(),
            router: router.host(near, outer).address,
            source: near.outside(outer).address,
        };
        let ends = [(router.namespace(), "spare"), (&near.gateway, SECOND_WAN)];
        let [link, port] = Veth::WIRE.connect(ends).unwrap();
        let addresses = outer.pick(
            ["203.0.113.225/27", "203.0.113.226/27"],
            ["2001:db8:f:7::1/64", "2001:db8:f:7::2/64"],
        );
        let [theirs, ours] = addresses.map(|address| address.parse::<IpNet>().unwrap());
        link.add_address(theirs).unwrap();
        port.add_address(ours).unwrap();
        let second = Self {
            link,
            router: theirs.addr(),
            source: ours.addr(),
        };
        [first, second]
    }

    /// Takes over the default route, and waits until the gateway sends here from this address.
    fn take_over(&self, network: &Network, traffic: impl Fn()) {
        let tap = Tap::open(&self.link).unwrap();
        let route = format!("route replace default via {}", self.router);
        ip(&network.near.gateway, &route);
        self.wait_until_used(&tap, traffic);
    }

    /// Sets the far side's endpoint to this uplink's address, until it roams again.
    fn become_endpoint(&self, network: &Network) {
        let mut theirs = network.theirs.clone();
        theirs.peers[0].endpoint = Some((self.source, network.ours.listen_port).into());
        network.stock.apply(&theirs).unwrap();
    }

    fn wait_until_used(&self, tap: &Tap, traffic: impl Fn()) {
        wait_up_to(BEFORE_ANY_TIMER, "the uplink's source address", || {
            traffic();
            let frames = tap.drain()?;
            let mut frames = frames.iter().filter_map(|frame| UdpFrame::parse(frame));
            Ok(frames.find(|frame| frame.source.ip() == self.source))
        })
        .unwrap();
    }
}

#[test]
fn sealed_packets_follow_the_default_route_to_another_uplink_and_back() {
    let both_uplinks = Dataplane {
        ports: &[LAN, WAN, SECOND_WAN],
        ..Dataplane::AUTO
    };
    for (outer, dataplane) in [
        (Family::V4, both_uplinks),
        (Family::V6, both_uplinks),
        (Family::V4, Dataplane::KERNEL),
    ] {
        let network = Setup::FAST.over(outer).with_dataplane(dataplane).network();
        let [first, second] = Uplink::both(&network);
        let gateway = network.start();
        network.warm_up(&gateway);
        let (outbound, inbound) = (network.outbound(Family::V4), network.inbound(Family::V4));
        let there_and_back = || {
            outbound.carry(b"ping").unwrap();
            inbound.carry(b"pong").unwrap();
        };
        for (uplink, former) in [(&second, &first), (&first, &second)] {
            uplink.take_over(&network, there_and_back);
            // This simulates a packet that was in flight during the change.
            former.become_endpoint(&network);
            inbound.carry(b"straggler").unwrap();
            uplink.wait_until_used(&Tap::open(&uplink.link).unwrap(), there_and_back);
            network.warm_up(&gateway);
            let abandoned = Tap::open(&former.link).unwrap();
            assert_streams_on_path(&network, &gateway, Family::V4);
            let frames = abandoned.drain().unwrap();
            assert_eq!(frames.iter().find_map(|frame| UdpFrame::parse(frame)), None);
        }
        // Only the far side sends, and each of its packets would confirm the old address.
        second.take_over(&network, || inbound.carry(b"still here").unwrap());
        network.establish();
    }
}

/// Routes the gateway's packets that match `selector` through a second router on the WAN link.
/// Returns that router's address and MAC.
fn add_second_router(network: &Network, selector: &str) -> (IpAddr, [u8; 6]) {
    let (router, outer) = (network.router.namespace(), network.setup.outer);
    // The first router would otherwise answer ARP for the second router's address.
    router.sysctl("ipv4/conf/all/arp_ignore", "1").unwrap();
    ip(router, "link add second link site0 up type macvlan");
    let link = router.link("second").unwrap();
    let address = network.near.wan_address(outer, 3).addr();
    link.add_address(address.into()).unwrap();

    let (gateway, flag) = (&network.near.gateway, outer.pick("-4", "-6"));
    ip(
        gateway,
        &format!("route add default via {address} table 100"),
    );
    ip(gateway, &format!("{flag} rule add {selector} lookup 100"));
    (address, link.mac().unwrap())
}

/// The far gateway takes no datagram from the WAN that is not a reply to its own.
fn admit_only_replies(network: &Network) {
    let commands = [
        "add table inet strict",
        "add chain inet strict input { type filter hook input priority 0 ; }",
        &format!(
            "add rule inet strict input iifname {WAN} meta l4proto udp ct state != established drop"
        ),
    ];
    run(
        &network.far.gateway,
        &format!("nft {}", commands.join(" ; ")),
    );
}

fn assert_answers_from_second_address(setup: Setup, mark: Option<u32>) {
    let (initiator, outer) = (Initiator::Stock, setup.outer);
    let mut network = setup.initiated_by(initiator).network();
    let contacted = network.near.wan_address(outer, 9);
    let wan = network.near.gateway.link(WAN).unwrap();
    wan.add_address(contacted).unwrap();
    let (contacted, peer) = (contacted.addr(), network.far.outside(outer).address);
    if outer == Family::V6 {
        // Linux prefers the newest address, so replies would come from it whatever the gateway did.
        let deprecation = format!("address change {contacted}/64 dev {WAN} preferred_lft 0");
        ip(&network.near.gateway, &deprecation);
    }
    let selector = mark.map_or(format!("from {contacted}"), |mark| format!("fwmark {mark}"));
    let (next_hop, next_mac) = add_second_router(&network, &selector);
    let question = format!(
        "route get {peer} from {contacted} mark {}",
        mark.unwrap_or(0)
    );
    let answer = ip(&network.near.gateway, &question);
    assert!(answer.contains(&format!("via {next_hop} ")), "{answer}");

    admit_only_replies(&network);
    network.theirs.peers[0].endpoint = Some((contacted, network.ours.listen_port).into());
    network.stock.apply(&network.theirs).unwrap();
    network
        .ours
        .options
        .extend(mark.map(|mark| format!("fwmark = {mark}")));
    let tap = network.wan_tap();
    let gateway = network.start();
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, outer);

    let frames = tap.drain().unwrap();
    let frames = frames.iter().filter_map(|frame| UdpFrame::parse(frame));
    let sent: BTreeSet<_> = frames
        .filter(|frame| frame.destination.ip() == peer)
        .map(|frame| {
            (
                message_type(&frame),
                frame.source.ip(),
                frame.destination_mac,
            )
        })
        .collect();
    assert_eq!(
        sent,
        [RESPONSE, DATA]
            .map(|kind| (Some(kind), contacted, next_mac))
            .into()
    );
}

#[test]
fn replies_come_from_the_contacted_address_and_obey_a_rule_for_its_source() {
    for setup in Setup::PATHS_AND_FAMILIES {
        assert_answers_from_second_address(setup, None);
    }
}

#[test]
fn replies_come_from_the_contacted_address_and_obey_a_rule_for_the_mark() {
    for setup in Setup::PATHS_AND_FAMILIES {
        assert_answers_from_second_address(setup, Some(81));
    }
}
