//! Plaintext never reaches the WAN, although the gateway has a default route there.

use rustix::process::Signal;
use tightwire_tests::checks::during;
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Network, Setup, ip, snapshot};
use tightwire_tests::traffic::{Pipe, Tap, UdpFrame};
use tightwire_tests::wait_for;

const SECRET: &[u8] = b"for the far site's eyes only";

/// Sends the secret from the host and from the gateway itself, and counts it on the WAN.
pub struct Watch {
    senders: Vec<Pipe>,
    /// Plain traffic from the gateway to the router.
    markers: [Pipe; 2],
    wan: Tap,
}

impl Watch {
    pub fn new(network: &Network) -> Self {
        let open = |from, to| Pipe::open(&from, &to).unwrap();
        let (near, far) = (&network.near, &network.far);
        let senders = Family::BOTH.into_iter().flat_map(|family| {
            [near.host(family), near.outside(family)].map(|from| open(from, far.host(family)))
        });
        let markers = Family::BOTH
            .map(|family| open(near.outside(family), network.router.host(near, family)));
        Self {
            senders: senders.collect(),
            markers,
            wan: network.wan_tap(),
        }
    }

    pub fn send(&self) {
        for pipe in &self.senders {
            // Where the guard holds, the gateway's own sockets are told "unreachable".
            let _ = pipe.send(SECRET);
        }
    }

    /// The frames with the secret that have crossed the WAN since the last call.
    pub fn leaked(&self, network: &Network) -> Vec<Vec<u8>> {
        // Each of these follows the secrets through one link, so none is still on its way.
        for (family, marker) in Family::BOTH.into_iter().zip(&self.markers) {
            let (host, gateway) = (network.near.host(family), network.near.outside(family));
            Pipe::open(&host, &gateway)
                .unwrap()
                .carry(b"marker")
                .unwrap();
            marker.carry(b"marker").unwrap();
        }
        let has_secret = |frame: &Vec<u8>| frame.windows(SECRET.len()).any(|part| part == SECRET);
        let frames = self.wan.drain().unwrap();
        frames.into_iter().filter(has_secret).collect()
    }
}

#[test]
fn no_plaintext_leaks_after_a_crash_or_stop_until_down() {
    // With this setting, the routes of a device that has lost its process no longer count.
    for ignore_dead_links in ["0", "1"] {
        let network = Setup::FAST.network();
        for family in ["ipv4", "ipv6"] {
            let name = format!("{family}/conf/default/ignore_routes_with_linkdown");
            network
                .near
                .gateway
                .sysctl(&name, ignore_dead_links)
                .unwrap();
        }
        let watch = Watch::new(&network);
        let assert_tight = |when: &str| {
            watch.send();
            assert_eq!(watch.leaked(&network).len(), 0, "{when}");
        };

        // Nothing can hold the packets before the first start, but the flow is under way by then.
        let mut gateway = during(|| watch.send(), || network.start());
        watch.leaked(&network);
        during(|| watch.send(), || network.greet());
        assert_tight("during the first handshake");
        network.warm_up(&gateway);
        assert_tight("while running");

        for signal in [Signal::KILL, Signal::TERM] {
            let stop = || {
                gateway.process().stop(signal).unwrap();
                wait_for_no_carrier(&network);
            };
            during(|| watch.send(), stop);
            assert_tight(&format!("during and after {signal:?}"));
            let restart = || {
                gateway.restart().unwrap();
                network.greet();
            };
            during(|| watch.send(), restart);
            assert_tight(&format!("during the start after {signal:?}"));
        }
        gateway.terminate().unwrap();
        assert_tight("after the last stop");

        // Without the guard all of them leak, so the watch is not blind.
        network.down(&network.ours);
        watch.send();
        // The router's ICMP errors quote the secret too.
        let leaked = watch.leaked(&network);
        let datagrams = leaked.iter().filter_map(|frame| UdpFrame::parse(frame));
        assert_eq!(datagrams.count(), watch.senders.len());
    }
}

#[test]
fn guards_and_rules_that_another_program_deletes_return_to_their_places() {
    // Ours go just before this rule of the host's, so the second puts one at priority 0.
    [30_000, 2]
        .into_iter()
        .for_each(assert_guards_and_rules_return);
}

fn assert_guards_and_rules_return(first_priority: u32) {
    let mut network = Setup::FAST.network();
    let everything = Family::BOTH.map(Family::everything);
    network.ours.peers[0].allowed_ips.extend(everything);
    let namespace = &network.near.gateway;
    ip(
        namespace,
        &format!("rule add priority {first_priority} to 192.0.2.98 lookup main"),
    );
    let untouched = snapshot(namespace);
    let mut gateway = network.start();
    // A rule that came back without its priority would go before this one.
    let exception = "priority 100 to 192.0.2.99 lookup main";
    ip(namespace, &format!("rule add {exception}"));
    let whole = snapshot(namespace);

    for family in ["-4", "-6"] {
        for deletion in [
            "route flush table all type unreachable proto kernel",
            "rule delete table 51820",
            "rule delete table main suppress_prefixlength 0",
        ] {
            ip(namespace, &format!("{family} {deletion}"));
            let what = format!("the repair of `ip {family} {deletion}`");
            wait_for(&what, || Ok((snapshot(namespace) == whole).then_some(()))).unwrap();
        }
    }
    assert!(gateway.process().log().contains("was deleted, and is back"));
    network.greet();

    network.down(&network.ours);
    ip(namespace, &format!("rule delete {exception}"));
    assert_eq!(snapshot(namespace), untouched);
}

#[test]
fn a_route_that_is_deleted_stays_so_and_its_guard_holds() {
    let (network, gateway) = Setup::FAST.connect();
    let watch = Watch::new(&network);
    network.change_tunnel_routes("delete");
    // Its answer comes after it has seen the change.
    let before = gateway.status().unwrap();
    watch.send();
    assert_eq!(watch.leaked(&network).len(), 0);
    assert_eq!(gateway.status().unwrap().packets, before.packets);
}

#[test]
fn guard_prefixes_hold_what_others_route_into_the_tunnel() {
    let mut network = Setup {
        options: &["table = \"off\""],
        ..Setup::FAST
    }
    .network();
    let mut unguarded = network.start();
    assert!(unguarded.process().log().contains("`guard_prefixes`"));
    unguarded.terminate().unwrap();
    drop(unguarded);

    let [ipv4, ipv6] = Family::BOTH.map(|family| network.far.lan_address(family, 0));
    let guards = format!("guard_prefixes = [\"{ipv4}\", \"{ipv6}\"]");
    network.ours.options.push(guards);
    let mut gateway = network.start();
    assert!(!gateway.process().log().contains("`guard_prefixes`"));
    let watch = Watch::new(&network);
    let assert_tight = |when: &str| {
        watch.send();
        assert_eq!(watch.leaked(&network).len(), 0, "{when}");
    };

    assert_tight("before there is a route");
    network.change_tunnel_routes("add");
    network.warm_up(&gateway);
    network.change_tunnel_routes("delete");
    assert_tight("after the route is withdrawn");
    gateway.kill().unwrap();
    assert_tight("after SIGKILL");
    network.down(&network.ours);
    watch.send();
    assert_ne!(watch.leaked(&network).len(), 0);
}

/// The kernel marks a device's routes up to a second after its process has gone.
fn wait_for_no_carrier(network: &Network) {
    wait_for("the tunnel's routes to be marked", || {
        Ok(ip(&network.near.gateway, "route")
            .contains("linkdown")
            .then_some(()))
    })
    .unwrap();
}
