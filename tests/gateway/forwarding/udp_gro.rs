//! On the kernel path, decrypted datagrams enter the TUN device merged, unless a rule needs them apart.

use tightwire_tests::firewall::load;
use tightwire_tests::network::{Family, Nic, Veth};
use tightwire_tests::rig::{Network, Setup, link_counts, shell};
use tightwire_tests::traffic::{Pipe, pattern};
use tightwire_tests::{Gateway, Relay, TIMEOUT, kernel_is_at_least, wait_until};

const BURST: u64 = 32;
const LENGTH: usize = 300;

/// A gateway whose ports `xdp = "auto"` has left to Linux, because of their offloads.
struct Rig {
    network: Network,
    relay: Relay,
    _gateway: Gateway,
}

impl Rig {
    fn new() -> Self {
        let network = Setup::FAST.on(Nic::Veth(Veth::DEFAULT)).network();
        let gateway = network.start_established();
        Self {
            relay: Relay::new(&network),
            network,
            _gateway: gateway,
        }
    }

    /// Has a burst reach the lane in one piece, and checks that it arrives whole and in order.
    /// Returns whether it was merged.
    fn burst(&self, pipe: &Pipe) -> bool {
        let (network, near) = (&self.network, &self.network.near);
        let written = || link_counts(&near.gateway, network.ours.name.as_str(), "rx").1;
        (0..BURST).for_each(|number| pipe.send(pattern(number, LENGTH)).unwrap());
        let sealed = self.relay.take(BURST as usize);
        let before = written();
        Relay::pass_as_burst(network, &sealed);
        for number in 0..BURST {
            let arrived = pipe.receive(TIMEOUT).unwrap();
            assert_eq!(arrived.as_deref(), Some(pattern(number, LENGTH)));
        }
        written() - before < BURST
    }

    fn wait_for(&self, pipe: &Pipe, is_merged: bool) {
        let what = format!("a burst to be merged: {is_merged}");
        wait_until(&what, || self.burst(pipe) == is_merged);
    }
}

#[test]
fn bursts_are_merged_while_no_rule_or_hook_needs_them_apart() {
    let rig = Rig::new();
    let pipes = Family::BOTH.map(|family| rig.network.inbound(family));
    // An older TUN device takes no UDP GSO packets, so the datagrams must arrive one by one.
    if !kernel_is_at_least(6, 2, 0) {
        return pipes.iter().for_each(|pipe| assert!(!rig.burst(pipe)));
    }
    pipes.iter().for_each(|pipe| rig.wait_for(pipe, true));

    let masquerade = "table inet test {
        chain routed { type filter hook forward priority 0; ct state invalid drop; }
        chain divert { type nat hook prerouting priority dstnat; iifname != wan0 udp length > 400 redirect to 9; }
        chain hide { type nat hook postrouting priority srcnat; oifname lan0 meta l4proto udp masquerade; }
    }";
    load(&rig.network, masquerade);
    let open = || Family::BOTH.map(|family| rig.network.inbound(family));
    let pipes = open();
    let tunnel = &rig.network.ours.name;
    for (add, remove) in [
        (
            "nft add rule inet test routed limit rate over 99999/second burst 9999 packets drop"
                .into(),
            "nft flush chain inet test routed".into(),
        ),
        (
            "iptables-legacy -w -A FORWARD -m length --length 9 -j DROP".into(),
            "iptables-legacy -w -F".into(),
        ),
        (
            format!(
                "tc qdisc add dev {tunnel} clsact; tc filter add dev {tunnel} ingress u32 match u32 0 0"
            ),
            format!("tc qdisc del dev {tunnel} clsact"),
        ),
    ] {
        shell(&rig.network.near.gateway, &add);
        rig.wait_for(&pipes[0], false);
        assert!(!rig.burst(&pipes[1]), "{add}");
        shell(&rig.network.near.gateway, &remove);
        pipes.iter().for_each(|pipe| rig.wait_for(pipe, true));
    }
    // A new flow's burst arrives, so the NAT rule has not seen the merged length.
    open().iter().for_each(|pipe| assert!(rig.burst(pipe)));
}
