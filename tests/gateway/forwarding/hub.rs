//! Traffic between two spokes of a hub.

use tightwire_tests::checks::{assert_path, counted, exchange};
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Setup, wait_for_fast_path};
use tightwire_tests::traffic::{Pipe, Tap, UdpFrame};

const SECRET: &[u8] = b"between spokes";

#[test]
fn a_hub_relays_between_spokes_with_one_hop_and_no_plaintext_or_redirect() {
    for setup in [
        Setup::FAST,
        Setup::FAST.with_threading("pipeline"),
        Setup::FAST.with_threading("inline"),
        Setup::KERNEL,
    ] {
        let mut network = setup.network();
        let (gateway, other, _stock) = network.start_hub();
        let status = || gateway.status().unwrap();
        if !setup.dataplane.ports.is_empty() {
            wait_for_fast_path(&network.far, &other, status);
        }

        for family in Family::BOTH {
            let (from, to) = (network.far.host(family), other.host(family));
            let hub_links = [network.wan_tap(), network.lan_tap()];
            let arrival = Tap::open(&other.host_link).unwrap();
            Pipe::open(&from, &to).unwrap().carry(SECRET).unwrap();
            let arrived = arrival.find(|frame: &UdpFrame| frame.payload == SECRET);
            assert_eq!(arrived.unwrap().ttl, 64 - 3);
            for frame in hub_links.iter().flat_map(|tap| tap.drain().unwrap()) {
                assert!(!frame.windows(SECRET.len()).any(|it| it == SECRET));
            }
            assert_path(setup, counted(status, || exchange(&from, &to)));
        }
        let counters = network
            .near
            .gateway
            .run("nstat", ["-asz", "IcmpOutRedirects"]);
        let counters = counters.unwrap().success().unwrap();
        assert_eq!(counters.split_whitespace().nth(2), Some("0"), "{counters}");
    }
}
