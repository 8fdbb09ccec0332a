//! The examples for several machines, with the real keepalived and BIRD.

use tightwire_tests::cluster::{Cluster, FLOWS, Machine, REMOTE_LINK};
use tightwire_tests::network::{Cabling, Host, Namespace, Veth};
use tightwire_tests::operator::new_key;
use tightwire_tests::rig::ip;
use tightwire_tests::wait_until;

fn is_standby(machine: &Machine) -> bool {
    machine.show("tw0").unwrap()["standby"].as_bool().unwrap()
}

#[test]
fn keepalived_moves_traffic_off_a_killed_gateway_and_off_a_dead_machine() {
    let (cluster, key) = (Cluster::new("192.0.2"), new_key());
    let host = cluster.add_host("192.0.2.1");
    let (remote, _stock) = cluster.start_remote_peer(&key);
    let start = |namespace| {
        let mut machine = Machine::new(namespace);
        machine.configure(
            "active-standby/gateway.toml",
            &key,
            remote.private_key.public_key(),
        );
        machine.up("gateway.toml", "tw0");
        let options = "--dont-fork --log-console --no-syslog --use-file";
        machine.start_daemon("keepalived", options, "active-standby/keepalived.conf");
        machine
    };
    let flows = cluster.flows(&host);
    let mut first = start(&cluster.gateways[0]);
    flows.wait_for_all();
    let mut second = start(&cluster.gateways[1]);
    first.wait_for_fast_path(8 * FLOWS as u64);
    assert!(!is_standby(&first) && is_standby(&second));

    flows.assert_survive("SIGKILL", || first.kill_gateway());
    first.up("gateway.toml", "tw0");
    second.wait_for_fast_path(8 * FLOWS as u64);
    assert!(is_standby(&first) && !is_standby(&second));

    flows.assert_survive("a power cut", || {
        cluster.cut_off(1);
        second.kill_gateway();
    });
    first.wait_for_fast_path(FLOWS as u64);
    flows.assert_no_plaintext();
    flows.assert_no_nonce_reused(REMOTE_LINK);
}

/// The LAN's router, and a host behind it.
fn add_router(cluster: &Cluster) -> (Machine, Host) {
    let [router, namespace] = [(); 2].map(|()| Namespace::new().unwrap());
    router.forward().unwrap();
    cluster.plug("lan", "router", &router, "eth1", "100.64.1.1/24");
    Veth::WIRE
        .connect([(&router, "eth0"), (&namespace, "eth0")])
        .unwrap();
    ip(&router, "address add 192.0.2.1/24 dev eth0");
    ip(&namespace, "address add 192.0.2.10/24 dev eth0");
    ip(&namespace, "route add default via 192.0.2.1");
    let address = [192, 0, 2, 10].into();
    (Machine::new(&router), Host { namespace, address })
}

fn start_bird(machine: &mut Machine, name: &str) {
    machine.start_daemon("bird", "-d -c", &format!("active-active/{name}.bird"));
}

#[test]
fn bird_spreads_traffic_and_moves_it_off_a_killed_gateway_and_off_a_dead_machine() {
    let (cluster, remote_key) = (Cluster::new("100.64.1"), new_key());
    let (mut router, host) = add_router(&cluster);
    let mut remote = Machine::new(&cluster.remote.gateway);
    let mut gateways = cluster.gateways.each_ref().map(Machine::new);
    for (gateway, n) in gateways.iter_mut().zip(1..) {
        let key = new_key();
        remote.configure(
            &format!("active-active/remote-{n}.toml"),
            &remote_key,
            key.public_key(),
        );
        gateway.configure(
            &format!("active-active/gateway-{n}.toml"),
            &key,
            remote_key.public_key(),
        );
        gateway.up(&format!("gateway-{n}.toml"), "tw0");
        for host in ["192.0.2.10", "198.51.100.10"] {
            let route = gateway.namespace.ip(&format!("route get {host}"));
            assert!(
                route.is_err(),
                "without BIRD, {host} is not guarded: {route:?}"
            );
        }
    }
    remote.up("remote-1.toml remote-2.toml", "tw2");
    let flows = cluster.flows(&host);
    let [first, second] = &mut gateways;
    start_bird(first, "gateway-1");
    start_bird(second, "gateway-2");
    for (machine, name) in [(&mut router, "router"), (&mut remote, "remote")] {
        machine
            .namespace
            .sysctl("ipv4/fib_multipath_hash_policy", "1")
            .unwrap();
        start_bird(machine, name);
    }
    let wait_until_spread = |gateways: [&Machine; 2]| {
        let next_hops =
            |machine: &Machine| ip(&machine.namespace, "route").matches("nexthop").count();
        wait_until("two next hops in each direction", || {
            [&router, &remote].map(next_hops) == [2, 2]
        });
        flows.wait_for_all();
        gateways
            .iter()
            .for_each(|it| it.wait_for_fast_path(2 * FLOWS as u64));
    };
    wait_until_spread([first, second]);

    flows.assert_survive("SIGKILL", || first.kill_gateway());
    first.up("gateway-1.toml", "tw0");
    wait_until_spread([first, second]);

    flows.assert_survive("a power cut", || {
        cluster.cut_off(1);
        second.kill_gateway();
    });
    flows.assert_no_plaintext();
    flows.assert_no_nonce_reused(REMOTE_LINK);
}
