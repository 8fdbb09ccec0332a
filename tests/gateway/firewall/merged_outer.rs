//! On the kernel path, outer packets pass netfilter merged, unless a rule needs them apart.

use tightwire_tests::firewall::{counters, load, run};
use tightwire_tests::network::{Family, Nic, Veth, WAN};
use tightwire_tests::overload::while_stopped;
use tightwire_tests::rig::{Network, Setup};
use tightwire_tests::traffic::{Pipe, pattern};
use tightwire_tests::{Gateway, Relay, TIMEOUT, wait_until};

const BURST: u64 = 32;
const LENGTH: usize = 300;
const LOG_LINE: &str = "cannot merge outer packets";
/// In the order of the rules with counters.
#[derive(Clone, Copy, Debug)]
enum Hook {
    Output,
    Input,
}

struct Rig {
    network: Network,
    relay: Relay,
    gateway: Gateway,
    /// An arriving burst makes the router the peer's endpoint, so a rig tests only one hook.
    hook: Hook,
    pipe: Pipe,
}

impl Rig {
    fn new(network: Network, hook: Hook, rules: &str) -> Self {
        // The router segments its bursts, so only the gateway's GRO can merge them.
        let router = network.router.link(&network.near).unwrap();
        let segmentation = [
            "tx-udp-segmentation",
            "tx-tcp-segmentation",
            "tx-tcp6-segmentation",
        ];
        (router.set_features(&segmentation.map(|name| (name, false)))).unwrap();
        let port = network.near.gateway.link(WAN).unwrap();
        let gro = ["rx-gro", "rx-udp-gro-forwarding"];
        port.set_features(&gro.map(|name| (name, true))).unwrap();
        load(
            &network,
            &format!(
                "table inet test {{
                    chain output {{ type filter hook output priority 0; udp sport 51820 counter jump rules; }}
                    chain input {{ type filter hook input priority 0; udp dport 51820 counter jump rules; }}
                    chain rules {{ {rules}
                    }}
                }}"
            ),
        );
        Self {
            gateway: network.start_established(),
            relay: Relay::new(&network),
            pipe: match hook {
                Hook::Output => network.outbound(Family::V4),
                Hook::Input => network.inbound(Family::V4),
            },
            hook,
            network,
        }
    }

    /// The gateway is stopped meanwhile, so the burst reaches its lane in one piece.
    fn send_burst(&mut self, length: usize) {
        let (network, pipe) = (&self.network, &self.pipe);
        while_stopped(&mut self.gateway, |_| {
            (0..BURST).for_each(|number| pipe.send(pattern(number, length)).unwrap());
            if matches!(self.hook, Hook::Input) {
                Relay::pass_as_burst(network, &self.relay.take(BURST as usize));
            }
        });
    }

    fn seen(&self) -> u64 {
        counters(&self.network)[self.hook as usize]
    }

    /// Checks that a burst arrives whole and in order. Returns whether netfilter saw it merged.
    fn carry_burst(&mut self) -> bool {
        let before = self.seen();
        self.send_burst(LENGTH);
        for number in 0..BURST {
            let arrived = self.pipe.receive(TIMEOUT).unwrap();
            assert_eq!(
                arrived.as_deref(),
                Some(pattern(number, LENGTH)),
                "{:?}",
                self.hook
            );
        }
        self.seen() - before < BURST
    }

    fn wait_for(&mut self, is_merged: bool) {
        wait_until(
            &format!("{:?} to be merged: {is_merged}", self.hook),
            || self.carry_burst() == is_merged,
        );
    }
}

/// With or without ports, the default offloads of veth leave all traffic to Linux.
fn network(setup: Setup) -> Network {
    setup.on(Nic::Veth(Veth::DEFAULT)).network()
}

fn each_rig(rules: &str) -> impl Iterator<Item = Rig> {
    let hooks = |setup| [Hook::Output, Hook::Input].map(|hook| (setup, hook));
    (Setup::BOTH_PATHS.into_iter().flat_map(hooks))
        .map(|(setup, hook)| Rig::new(network(setup), hook, rules))
}

#[test]
fn a_length_match_drops_each_message_of_every_burst() {
    // A GSO packet of the long messages would not match.
    for mut rig in each_rig("udp length 900-1100 drop") {
        // The gateway has judged the rules only in the second round.
        for _ in 0..2 {
            let before = rig.seen();
            rig.send_burst(900);
            wait_until("the rule to see each message", || {
                rig.seen() - before >= BURST
            });
            // A long message that had passed would arrive before these.
            assert!(!rig.carry_burst());
            wait_until("the log to name the rule", || {
                (rig.gateway.log()).contains(&format!("{LOG_LINE}: `udp length` in `nft`"))
            });
        }
    }
}

#[test]
fn a_message_that_a_rule_has_dropped_is_not_sent_again() {
    let every_other = "udp length > 300 numgen inc mod 2 1 drop";
    let mut rig = Rig::new(network(Setup::KERNEL), Hook::Output, every_other);
    for _ in 0..3 {
        rig.send_burst(LENGTH);
        for number in (0..BURST).step_by(2) {
            let arrived = rig.pipe.receive(TIMEOUT).unwrap();
            assert_eq!(arrived.as_deref(), Some(pattern(number, LENGTH)));
        }
    }
}

/// Linux would damage the checksum of each segment.
#[test]
fn translated_packets_are_merged_only_on_a_link_with_checksum_offload() {
    let network = network(Setup::KERNEL);
    let wan = network.near.gateway.link(WAN).unwrap();
    let offload_checksums = |on| wan.set_features(&[("tx-checksum-ip-generic", on)]).unwrap();
    offload_checksums(false);
    let nat = "-t nat -A POSTROUTING -p udp --sport 51820 -j MASQUERADE --to-ports 4500";
    run(&network, &format!("iptables-legacy -w {nat}"));
    let mut rig = Rig::new(network, Hook::Output, "");
    // This rule leaves GSO on, and its line in the log shows that the rules have been judged.
    let limit = "iptables-legacy -w -A INPUT -p udp --dport 51820 -m limit";
    run(&rig.network, limit);
    wait_until("the gateway to judge the rules", || {
        let is_judged = rig.gateway.log().contains(LOG_LINE);
        assert!(!rig.carry_burst());
        is_judged
    });

    offload_checksums(true);
    rig.wait_for(true);
}

#[test]
fn merging_follows_the_rules_and_loses_nothing() {
    for mut rig in each_rig("udp sport 53 udp dport 53 limit rate over 9/second drop") {
        rig.wait_for(true);
        for (add, remove, is_merged) in [
            (
                "nft add rule inet test rules udp length 9 drop",
                "nft flush chain inet test rules",
                [false, false],
            ),
            (
                "iptables-legacy -w -A OUTPUT -m length --length 9 -j DROP",
                "iptables-legacy -w -F",
                [false, true],
            ),
            (
                "iptables-legacy -w -A INPUT -p udp --dport 51820 -m limit",
                "iptables-legacy -w -F",
                [true, false],
            ),
            (
                "tc qdisc add dev wan0 clsact; tc filter add dev wan0 egress u32 match u32 0 0",
                "tc qdisc del dev wan0 clsact",
                [false, false],
            ),
        ] {
            let logged = rig.gateway.log().matches(LOG_LINE).count();
            run(&rig.network, add);
            // The gateway follows the rules only while it has bursts.
            wait_until("the gateway to judge the new rule", || {
                rig.carry_burst();
                rig.gateway.log().matches(LOG_LINE).count() > logged
            });
            match is_merged[rig.hook as usize] {
                true => rig.wait_for(true),
                false => assert!(!rig.carry_burst() && !rig.carry_burst(), "{add}"),
            }
            run(&rig.network, remove);
            rig.wait_for(true);
        }
    }
}
