//! A WAN that loses, delays, duplicates and reorders.

use tightwire_tests::checks::assert_fast;
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Setup, run};
use tightwire_tests::traffic::transfer;

use crate::guest;

const NETEM: &str = "netem delay 4ms 2ms loss 2% duplicate 2% reorder 10%";
const BYTES: u64 = 1 << 20;

#[test]
fn tcp_survives_loss_delay_duplication_and_reordering() {
    guest();
    for (family, threading) in [(Family::V4, "single"), (Family::V6, "pipeline")] {
        let setup = Setup::FAST.over(family);
        let (network, gateway) = setup.with_threading(threading).connect();
        let router = network.router.host(&network.near, family).namespace;
        let tc = |words: &str| run(&router, &format!("tc {words}"));
        for link in ["site0", "site1"] {
            tc(&format!("qdisc add dev {link} root {NETEM}"));
        }

        let before = gateway.status().unwrap();
        let (near, far) = network.hosts(family);
        for (from, to) in [(&near, &far), (&far, &near)] {
            assert_eq!(transfer(from, to, |sent| sent < BYTES).unwrap(), BYTES);
        }

        let after = gateway.status().unwrap();
        assert_fast(after.packets.since(before.packets));
        let drops = after.drops_since(&before);
        assert_eq!(Vec::from_iter(drops.keys()), [&"replay"], "{drops:?}");
        // Only the 2% of duplicates may count as replays, and not the 10% of late packets.
        let received = after.packets.since(before.packets).fast.decrypted;
        assert!(drops["replay"] < received / 20, "{drops:?} of {received}");
        assert!(!tc("-s qdisc show dev site0").contains("dropped 0,"));
        assert_eq!(after.handshakes.completed, 1);
    }
}
