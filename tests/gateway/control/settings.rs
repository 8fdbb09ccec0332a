//! What settings and flags do to the host and to the process.

use std::net::UdpSocket;
use std::process::Command;

use tightwire_tests::checks::{assert_fast, counted, exchange};
use tightwire_tests::network::{Family, LAN, Namespace, Nic, WAN};
use tightwire_tests::rig::{Setup, ip, run, snapshot, threads, wait_for_status};
use tightwire_tests::{
    Dataplane, Gateway, Tunnel, binary, machine, wait_for, wait_for_log, wait_until,
};

#[test]
fn a_full_tunnel_takes_everything_but_its_own_packets() {
    for outer in Family::BOTH {
        let mut network = Setup::FAST.over(outer).network();
        network.allow_everything();
        let namespace = &network.near.gateway;
        // The reverse path to the peer's endpoint is the tunnel, unless the lookup uses the mark.
        namespace.sysctl("ipv4/conf/all/rp_filter", "1").unwrap();
        let before = snapshot(namespace);
        let mut gateway = network.start();
        network.establish();
        let moved = |inner| {
            let (near, far) = network.hosts(inner);
            counted(|| gateway.status().unwrap(), || exchange(&near, &far))
        };
        for inner in Family::BOTH {
            assert_fast(moved(inner));
        }

        gateway.kill().unwrap();
        gateway.restart().unwrap();
        network.establish();
        let tables = || run(namespace, "nft list tables");
        assert_eq!(tables().matches(" tightwire-").count(), 1, "{}", tables());
        network.down(&network.ours);
        gateway.process().finish().unwrap().success().unwrap();
        assert_eq!(tables(), "");
        assert_eq!(snapshot(namespace), before);
    }
}

#[test]
fn routes_go_where_table_says() {
    let cases: [(&[&str], _); 3] = [
        (&[], Some("")),
        (&["table = 77"], Some(" table 77")),
        (&["table = \"off\""], None),
    ];
    for (options, table) in cases {
        let network = Setup::KERNEL.with_options(options).network();
        let _gateway = network.start();
        for (family, flag) in Family::BOTH.into_iter().zip(["-4", "-6"]) {
            let routes = ip(
                &network.near.gateway,
                &format!("{flag} route show table all"),
            );
            let prefix = network.far.lan_address(family, 0).to_string();
            let Some(table) = table else {
                assert!(!routes.contains(&prefix), "{routes}");
                continue;
            };
            let route = format!("{prefix} dev {}{table} proto", network.ours.name);
            assert!(routes.contains(&route), "{route} in {routes}");
            assert!(
                routes.contains(&format!("unreachable {prefix}")),
                "{routes}"
            );
        }
    }
}

#[test]
fn a_restart_drops_the_routes_that_the_file_no_longer_has() {
    let (mut network, mut gateway) = Setup::KERNEL.connect();
    gateway.kill().unwrap();
    let gone = network.far.lan_address(Family::V6, 0);
    network.ours.peers[0]
        .allowed_ips
        .retain(|&prefix| prefix != gone);
    let _gateway = network.start();
    let routes = ip(&network.near.gateway, "-6 route show table all");
    assert!(!routes.contains(&gone.to_string()), "{routes}");
    network.outbound(Family::V4).carry(b"hello").unwrap();
}

#[test]
fn the_mtu_follows_the_route_unless_it_is_set() {
    let cases: [(&[&str], _); 2] = [(&[], "mtu 1320"), (&["mtu = 1280"], "mtu 1280")];
    for (options, expected) in cases {
        let network = Setup::KERNEL.with_options(options).network();
        ip(&network.near.gateway, &format!("link set {WAN} mtu 1400"));
        let _gateway = network.start();
        let link = ip(
            &network.near.gateway,
            &format!("link show {}", network.ours.name),
        );
        assert!(link.contains(expected), "{link}");
    }
}

/// The namespace has only loopback, so no DNS query can leave it.
#[test]
fn a_host_name_is_resolved_and_one_that_fails_stops_nothing() {
    let network = Setup::KERNEL.network();
    let (second, _site, _stock) = network.add_second_tunnel();
    let namespace = Namespace::new().unwrap();
    let callee = Tunnel {
        peers: vec![network.ours.as_peer(&network.near, None)],
        ..network.theirs.clone()
    };
    let callee = Tunnel {
        name: second.name.clone(),
        listen_port: 4000,
        ..callee
    };
    let _callee = Gateway::start(binary(), &namespace, &[callee], Dataplane::KERNEL).unwrap();

    let peers = [
        (network.theirs.private_key.public_key(), "localhost"),
        (second.private_key.public_key(), "nowhere.invalid"),
    ];
    let peers = peers.map(|(key, host)| {
        format!("[[peer]]\npublic_key = \"{key}\"\nendpoint = \"{host}:4000\"\npersistent_keepalive = 25")
    });
    let caller = Tunnel {
        addresses: Vec::new(),
        peers: Vec::new(),
        options: peers.into(),
        ..network.ours.clone()
    };
    let caller = Gateway::start(binary(), &namespace, &[caller], Dataplane::KERNEL).unwrap();
    let status = wait_for_status(&caller, "a handshake", |status| {
        status.peers[0].latest_handshake > 0
    });
    assert!(status.peers[0].endpoint.unwrap().ip().is_loopback());
    assert_eq!(status.peers[1].endpoint, None);
    wait_for_log(&caller, "nowhere.invalid");
}

#[test]
fn flags_replace_the_files_dataplane() {
    let network = Setup::KERNEL.network();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    let file = name.write_config(&network.ours.to_toml()).unwrap();
    let cpu = *machine::cpus().unwrap().last().unwrap();
    let mut up = Command::new(binary());
    up.arg("up").arg(file).args(["--threading", "single"]);
    up.args([
        "--ports",
        &format!("{LAN},{WAN}"),
        "--cpus",
        &cpu.to_string(),
    ]);
    let process = namespace.spawn(up).unwrap();

    let shown = wait_for("`show` to succeed", || {
        Ok(namespace
            .run(binary(), ["show", name.as_str()])?
            .success()
            .ok())
    })
    .unwrap();
    let ports = [LAN, WAN].map(|name| format!("port {name}: {}", Nic::USUAL.best_path()));
    for line in ["threading: single", &ports[0], &ports[1]] {
        assert!(shown.contains(line), "{shown}");
    }
    let lane = threads(process.id())
        .into_iter()
        .find(|state| state.starts_with("Name:\tlane\n"))
        .unwrap();
    assert!(
        lane.contains(&format!("Cpus_allowed_list:\t{cpu}\n")),
        "{lane}"
    );
}

#[test]
fn a_start_that_the_host_refuses_says_why_and_changes_nothing() {
    let network = Setup::FAST.network();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    let before = snapshot(namespace);
    let assert_refused = |text: &str, flags: &[&str], cause: &str| {
        let file = name.write_config(text).unwrap();
        let arguments = [&["up", file.to_str().unwrap()], flags].concat();
        let refusal = namespace.run(binary(), arguments).unwrap();
        assert_eq!(refusal.status.code(), Some(1), "{refusal:?}");
        assert!(refusal.stderr.contains(cause), "{refusal:?}");
        assert!(refusal.stderr.contains("\nhelp: "), "{refusal:?}");
        assert_eq!(snapshot(namespace), before);
    };

    let text = network.ours.to_toml();
    assert_refused(&text, &["--ports", "lan0,wan7"], "wan7");
    assert_refused(&text, &["--cpus", "1023"], "CPU 1023");
    let mut clash = network.ours.clone();
    clash.peers[0]
        .allowed_ips
        .push(network.near.lan_address(Family::V4, 0));
    assert_refused(&clash.to_toml(), &[], "198.51.100.0/27");
    let _holder = namespace
        .enter(|| Ok(UdpSocket::bind("0.0.0.0:51820")?))
        .unwrap();
    assert_refused(&text, &[], "51820");
}

#[test]
fn a_refused_restart_leaves_the_earlier_guard_and_no_other() {
    let (network, mut gateway) = Setup::KERNEL.connect();
    let namespace = &network.near.gateway;
    gateway.terminate().unwrap();
    let guards = || ip(namespace, "route show type unreachable");
    let before = guards();
    assert_ne!(before, "");

    let mut clash = network.ours.clone();
    let own_lan = network.near.lan_address(Family::V4, 0);
    clash.peers[0].allowed_ips.push(own_lan);
    let file = clash.name.write_config(&clash.to_toml()).unwrap();
    let refusal = namespace.run(binary(), ["up", file.to_str().unwrap()]);
    assert!(refusal.unwrap().stderr.contains("this site's own network"));
    assert_eq!(guards(), before);
}

#[test]
fn a_device_that_is_set_down_and_up_gets_its_routes_and_addresses_back() {
    let (network, gateway) = Setup::FAST.connect();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    let routes = || {
        let of = |flag| {
            ip(
                namespace,
                &format!("{flag} route show table all dev {name}"),
            )
        };
        let mut lines: Vec<_> = (of("-4") + &of("-6")).lines().map(String::from).collect();
        lines.sort();
        lines
    };
    let before = routes();
    ip(namespace, &format!("link set {name} down"));
    assert_ne!(routes(), before);
    ip(namespace, &format!("link set {name} up"));
    wait_until("the routes", || routes() == before);
    network.warm_up(&gateway);
}

#[test]
fn deleting_the_device_stops_the_gateway_and_keeps_the_guard() {
    let (network, mut gateway) = Setup::FAST.connect();
    let namespace = &network.near.gateway;
    ip(namespace, &format!("link delete {}", network.ours.name));
    let end = gateway.process().finish().unwrap();
    assert!(end.stderr.contains("has been deleted"), "{end:?}");
    let guard = format!("unreachable {}", network.far.lan_address(Family::V4, 0));
    assert!(ip(namespace, "route").contains(&guard));
    network.down(&network.ours);
    assert!(!ip(namespace, "route").contains(&guard));
}
