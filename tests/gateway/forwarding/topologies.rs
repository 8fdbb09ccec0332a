//! More than one peer or tunnel, and fewer than two NICs.

use std::thread;

use tightwire_tests::checks::{
    STREAM, assert_fast, assert_fast_exchange, assert_stream, counted, exchange,
};
use tightwire_tests::network::{Family, Nic, Site, WAN};
use tightwire_tests::rig::{Setup, wait_for_fast_path, wait_for_status};
use tightwire_tests::{Dataplane, Stock};

#[test]
fn one_nic_is_both_lan_and_wan() {
    for (queues, threading) in [(1, "single"), (4, "pipeline")] {
        let dataplane = Dataplane {
            ports: &[WAN],
            threading,
            ..Dataplane::AUTO
        };
        let (network, gateway) = Setup {
            lan: None,
            wan: Nic::Usual { queues },
            dataplane,
            ..Setup::FAST
        }
        .connect();
        for family in Family::BOTH {
            assert_fast_exchange(&network, &gateway, family);
        }
    }
}

#[test]
fn two_tunnels_share_their_nics_and_keep_their_own_counters() {
    let network = Setup::FAST.network();
    let (second, second_site, _stock) = network.add_second_tunnel();
    let gateway = network.start_with(&[network.ours.clone(), second.clone()]);
    let tunnels = [
        (&network.ours.name, &network.far),
        (&second.name, &second_site),
    ];
    for (name, far) in tunnels {
        wait_for_fast_path(&network.near, far, || gateway.status_of(name).unwrap());
    }

    for ((name, far), family) in tunnels.into_iter().zip(Family::BOTH) {
        // The second tunnel is idle while the first one is measured.
        let moved = counted(
            || gateway.status_of(name).unwrap(),
            || exchange(&network.near.host(family), &far.host(family)),
        );
        assert_fast(moved);
        if family == Family::V4 {
            let idle = gateway.status_of(&second.name).unwrap().packets;
            assert!(idle.fast.total() < moved.fast.total() / 10, "{idle:?}");
        }
    }

    // The command fails while another test's tunnel is starting, but still prints the rest.
    let all = gateway.command(&["show", "--json"]).unwrap().stdout;
    let all: Vec<serde_json::Value> = serde_json::from_str(&all).unwrap();
    for (name, _) in tunnels {
        assert_eq!(
            all.iter()
                .filter(|status| status["name"] == name.as_str())
                .count(),
            1
        );
    }
}

#[test]
fn several_peers_each_get_their_own_traffic() {
    let mut network = Setup::FAST.network();
    let others = [(2, Family::V6), (3, Family::V4)].map(|(number, outer)| {
        let (site, theirs) = network.add_peer(number, outer);
        (Stock::usual(&site.gateway, &theirs).unwrap(), site)
    });
    let gateway = network.start();
    let status = || gateway.status().unwrap();
    let sites = [&network.far, &others[0].1, &others[1].1];
    for far in sites {
        wait_for_fast_path(&network.near, far, status);
    }

    // The peers send at once, so that batches mix them. TCP would crowd out the datagrams.
    let stream_with = |far: &Site| {
        for family in Family::BOTH {
            let (near, far) = (network.near.host(family), far.host(family));
            assert_stream(&STREAM, &near, &far);
            assert_stream(&STREAM, &far, &near);
        }
    };
    assert_fast(counted(status, || {
        thread::scope(|scope| {
            for far in sites {
                scope.spawn(move || stream_with(far));
            }
        });
    }));

    // Each peer had 6000 datagrams of about 770 bytes in each direction.
    let expected = 4_000_000..5_500_000;
    let status = wait_for_status(&gateway, "each peer's byte counts", |status| {
        let mut counts = status
            .peers
            .iter()
            .flat_map(|peer| [peer.rx_bytes, peer.tx_bytes]);
        counts.all(|bytes| expected.contains(&bytes))
    });
    assert_eq!(status.peers.len(), 3);
    assert_eq!(status.handshakes.completed, 3);
}
