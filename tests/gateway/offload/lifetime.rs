//! A conntrack entry lives while its flow does, and the flow no longer than the entry.

use std::thread;
use std::time::{Duration, Instant};

use tightwire_tests::checks::assert_fast;
use tightwire_tests::firewall::{moved_by, run};
use tightwire_tests::network::Family;
use tightwire_tests::offload::Protocol::{Tcp, Udp};
use tightwire_tests::offload::*;
use tightwire_tests::rig::Setup;
use tightwire_tests::{Gateway, wait_until};

#[test]
fn entries_outlive_tiny_timeouts_while_their_flows_are_used_and_no_longer() {
    const SECONDS: u32 = 3;
    let network = Setup::FAST.stateful_network();
    for name in [
        "udp_timeout",
        "udp_timeout_stream",
        "tcp_timeout_established",
    ] {
        conntrack::set(&network, name, SECONDS);
    }
    conntrack::set(&network, "tcp_timeout_unacknowledged", SECONDS);
    let gateway = network.start_established();
    let [(near, far), (near6, far6)] = Family::BOTH.map(|family| network.hosts(family));
    let (tcp, udp) = (Tcp.connect(&far, &near), Udp.connect(&near6, &far6));
    let one_way = Udp.connect(&far, &near);
    let step = || {
        tcp.exchange();
        udp.exchange();
        one_way.request();
    };
    wait_for_only_fast(&gateway, "three flows", 5, step);

    let outer = (
        network.near.outside(Family::V4).address,
        network.ours.listen_port,
    );
    let sources = [
        (Tcp, tcp.source),
        (Udp, udp.source),
        (Udp, one_way.source),
        (Udp, outer.into()),
    ];
    let entries = || sources.map(|(protocol, from)| conntrack::entry(&network, protocol, from));
    let (before, start) = (entries(), Instant::now());
    assert_fast(moved_by(&gateway, 1, || {
        while start.elapsed().as_secs() < 2 * u64::from(SECONDS) {
            step();
            thread::sleep(Duration::from_millis(10));
        }
    }));
    for (before, after) in before.into_iter().zip(entries()) {
        let (before, after) = (before.unwrap(), after.unwrap());
        assert_eq!(before.id, after.id);
        assert!(after.seconds_left <= SECONDS, "{after:?}");
    }

    wait_until("the idle entries to expire", || {
        entries().iter().all(Option::is_none)
    });
    // The expired entry no longer admits the server's packets.
    for _ in 0..10 {
        udp.server.send(b"too late").unwrap();
    }
    for (_, source) in &sources[..3] {
        wait_for_no_flow(&gateway, *source);
    }
    udp.client.set_nonblocking(true).unwrap();
    assert!(udp.client.peek_sender().is_err());
}

/// The flow leaves the table although its packets keep coming, and then none of them arrives.
fn assert_cut_off(gateway: &Gateway, connection: &Connection) {
    wait_until(&format!("{connection} to leave the table"), || {
        connection.client.send(b"perhaps").unwrap();
        flow_of(gateway, connection).is_none()
    });
    connection.arrivals();
    for _ in 0..30 {
        connection.client.send(b"this must not arrive").unwrap();
        thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(connection.arrivals().len(), 0, "{connection}");
}

#[test]
fn deleting_or_flushing_entries_ends_their_offload() {
    let (network, gateway) = Setup::FAST.connect_stateful();
    let [(near, far), (near6, far6)] = Family::BOTH.map(|family| network.hosts(family));
    // Linux sends no events for an entry that was made while they were off.
    conntrack::set(&network, "events", 0);
    let silent = Udp.connect(&far, &near);
    conntrack::set(&network, "events", 1);
    let deleted = [Tcp.connect(&near, &far), Udp.connect(&far6, &near6), silent];
    let flushed = [Tcp.connect(&far6, &near6), Udp.connect(&near, &far)];
    (deleted.iter().chain(&flushed)).for_each(Connection::exchange);
    run(&network, "nft add rule inet test first ct state new drop");
    for connection in deleted.iter().chain(&flushed) {
        wait_for_offload(&gateway, connection);
    }

    for connection in &deleted {
        let selector = conntrack::selector(connection.protocol, connection.source);
        run(&network, &format!("conntrack -D {selector}"));
        assert_cut_off(&gateway, connection);
    }
    for connection in &flushed {
        wait_for_offload(&gateway, connection);
    }
    run(&network, "conntrack -F");
    flushed.iter().for_each(|it| assert_cut_off(&gateway, it));

    // The peer's outer packets have lost their entry too, and get a new one.
    run(&network, "nft flush chain inet test first");
    wait_for_offload(&gateway, &Tcp.connect(&far, &near));
}

#[test]
fn connections_survive_a_crash_and_a_restart_and_then_close_properly() {
    let (network, mut gateway) = Setup::FAST.connect_stateful();
    let [(near, far), (near6, far6)] = Family::BOTH.map(|family| network.hosts(family));
    // Conntrack then misses many windows of each transfer.
    for host in [&near, &far] {
        (host.namespace.sysctl("ipv4/tcp_rmem", "4096 65536 65536")).unwrap();
    }
    let lasting = [Tcp.connect(&far, &near), Udp.connect(&far6, &near6)];
    let stops: [fn(&mut Gateway); 2] = [
        |gateway| gateway.kill().unwrap(),
        |gateway| drop(gateway.terminate().unwrap().success().unwrap()),
    ];
    for stop in stops {
        let [closed, reset] = [Tcp.connect(&far6, &near6), Tcp.connect(&far, &near)];
        wait_for_offload(&gateway, &lasting[1]);
        for connection in [&lasting[0], &closed, &reset] {
            wait_for_offload(&gateway, connection);
            assert_fast(moved_by(&gateway, 100, || connection.transfer(2 << 20)));
        }
        stop(&mut gateway);
        gateway.restart().unwrap();
        network.establish();

        // These two end before they can be offloaded again, so conntrack must accept their ends.
        let sources = [closed.source, reset.source];
        closed.close();
        reset.reset();
        for source in sources {
            conntrack::wait_until_closed(&network, source);
        }
    }
    for connection in &lasting {
        wait_for_offload(&gateway, connection);
    }
    lasting[0].close();
    conntrack::wait_until_closed(&network, lasting[0].source);
}
