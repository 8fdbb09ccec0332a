//! `doctor`: a finding is provoked, its cure is applied as printed, and the finding goes.
//!
//! These tests also need `bash`, `ethtool` and `tc`.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::symlink;
use std::process::Command;

use tightwire_io::xdp::Program;
use tightwire_tests::checks::assert_kernel_streams;
use tightwire_tests::doctor::{Doctor, Report, cures};
use tightwire_tests::jumbo::has_multi_buffer;
use tightwire_tests::network::{Family, LAN, WAN};
use tightwire_tests::rig::{Network, Setup, ip, run, snapshot, wait_for_port, wait_for_status};
use tightwire_tests::{Dataplane, Stock, kernel_is_at_least, wait_for, wait_until};

#[test]
fn no_cure_breaks_traffic_or_changes_a_verdict_of_the_firewall() {
    cures::follow_each(false);
}

#[test]
fn a_setting_that_may_be_deliberate_gets_only_advice() {
    let mut doctor = Doctor::new(Setup::ON_VETH.with_options(&["multipath = true"]));
    doctor.shell(
        "echo 0 > /proc/sys/net/ipv4/conf/wan0/forwarding
        ip route add 10.9.0.0/16 nexthop dev lan0 nexthop dev wan0",
    );
    let report = doctor.report();
    report.assert_only_helps("forwarding is off on wan0");
    report.assert_only_helps("net.ipv4.fib_multipath_hash_policy is not 1");

    // A host without ports may serve only itself.
    doctor.network.setup.dataplane = Dataplane::KERNEL;
    doctor.shell("echo 0 > /proc/sys/net/ipv4/ip_forward");
    doctor.report().assert_only_helps("IPv4 forwarding is off");
}

#[test]
fn doctor_changes_nothing_not_even_for_a_moment() {
    let doctor = Doctor::new(Setup::ON_VETH);
    let namespace = &doctor.network.near.gateway;
    let state = || {
        let script = "nft list ruleset; tc qdisc; grep -rs . /proc/sys/net/ipv[46]/conf || true
            for nic in lan0 wan0; do ethtool -k $nic; ethtool -l $nic; done";
        snapshot(namespace) + &doctor.shell(script)
    };
    let before = state();
    // Attaching an XDP program would show as a link event too.
    let log = doctor.folder.path().join("events");
    let mut command = Command::new("sh");
    command.args([
        "-c",
        r#"exec ip -oneline monitor link route rule address > "$0""#,
    ]);
    command.arg(&log);
    let _monitor = namespace.spawn(command).unwrap();
    let mark = |table: u32| {
        wait_for("the monitor to see a mark", || {
            ip(namespace, &format!("rule add lookup {table}"));
            ip(namespace, &format!("rule del lookup {table}"));
            let events = fs::read_to_string(&log).unwrap_or_default();
            Ok(events
                .contains(&format!("lookup {table}"))
                .then_some(events))
        })
    };
    mark(7001).unwrap();

    let report = doctor.report();
    report.assert_has("ok", "with TUN, AF_XDP, BPF");
    report.assert_has("ok", "lan0: veth, 1 queue, MTU 1500, XDP in copy mode");
    report.assert_has("ok", "no firewall rule");
    report.assert_has("note", "every user can read it");
    assert_eq!(report.code, 0);
    doctor.report_under("", &[]);

    let events = mark(7002).unwrap();
    assert!(
        events.lines().all(|it| it.contains("lookup 700")),
        "{events}"
    );
    assert_eq!(state(), before);
    assert!(!doctor.network.ours.name.control_socket().exists());
}

#[test]
fn without_a_file_doctor_checks_the_nics_that_routes_use() {
    let mut doctor = Doctor::with(Dataplane::KERNEL);
    doctor.shell(
        "ip link add idle0 up type veth peer name below0; ip link set below0 up
        ip link add upper0 link below0 up type macvlan; ip address add 192.0.2.1/24 dev upper0
        ip tuntap add tap0 mode tap; ip link set tap0 up; ip route add 10.9.0.0/16 dev tap0",
    );
    let report = doctor.report_under("", &[]);
    for nic in ["below0", LAN, WAN] {
        report.assert_has("ok", &format!("{nic}: veth"));
    }
    for device in ["idle0", "upper0", "tap0"] {
        report.assert_lacks(device);
    }

    let line = &doctor.report().cures("note", "no ports", "set")[0];
    assert!(line.starts_with(r#"ports = ["below0", "lan0", "wan0"]"#));
    doctor.network.setup.dataplane.ports = &[LAN, "eth7"];
    doctor
        .report()
        .assert_has("problem", "no device named eth7");
    assert!(doctor.network.refusal().contains("no device named eth7"));
}

#[test]
fn forwarding_and_ipv6_are_turned_on_by_the_printed_commands() {
    let doctor = Doctor::new(Setup::ON_VETH);
    let sysctl = |name, value| doctor.network.near.gateway.sysctl(name, value).unwrap();
    sysctl("ipv4/ip_forward", "0");
    sysctl("ipv6/conf/all/forwarding", "0");
    doctor.cure_by_command("problem", "IPv4 forwarding is off");
    doctor.cure_by_command("note", "IPv6 forwarding is off");
    sysctl("ipv4/conf/lan0/forwarding", "0");
    let advice = doctor
        .report()
        .cures("note", "forwarding is off on lan0", "help");
    doctor.shell(advice[0].split('`').nth(1).unwrap());
    doctor.report().assert_lacks("forwarding is off");
    sysctl("ipv6/conf/default/disable_ipv6", "1");
    doctor.cure_by_command("problem", "get no IPv6");
    doctor.assert_starts();
}

#[test]
fn printed_commands_quote_a_nic_name_with_shell_syntax() {
    const ODD: &str = "a'$(b);c";
    let doctor = Doctor::with(Dataplane {
        ports: &[ODD],
        options: &["lanes = 2"],
        ..Dataplane::COPY
    });
    let queues = "numrxqueues 2 numtxqueues 2";
    let namespace = &doctor.network.near.gateway;
    ip(
        namespace,
        &format!("link add {ODD} mtu 9000 {queues} type veth peer name end0 {queues}"),
    );
    ip(namespace, "link set end0 up");
    run(namespace, &format!("ethtool -L {ODD} rx 1"));
    doctor.cure_by_command("problem", "is down");
    if !has_multi_buffer() {
        doctor.cure_by_command("problem", "its MTU is 9000");
    }
    // Older kernels do not tell that this veth would refuse XDP.
    if kernel_is_at_least(6, 3, 0) {
        doctor.cure_by_command("problem", "sends on more queues");
    }
    run(namespace, "ethtool -L end0 tx 1");
    run(namespace, &format!("ethtool -L {ODD} rx 1"));
    doctor.cure_by_command("note", "1 queue for 2 lanes");
    let port = wait_for_port(&doctor.network.start(), ODD, |_| true);
    assert_eq!((&*port.path, port.queues), ("copy", 2));
}

#[test]
fn a_jumbo_mtu_is_a_problem_for_a_driver_without_multi_buffer() {
    let doctor = Doctor::with(Dataplane {
        ports: &["tap0"],
        ..Dataplane::COPY
    });
    let namespace = &doctor.network.near.gateway;
    ip(namespace, "tuntap add tap0 mode tap");
    ip(namespace, "link set tap0 mtu 9000 up");
    doctor.report().assert_has("problem", "no multi-buffer");
    doctor.cure_by_command("problem", "its MTU is 9000");
    let port = wait_for_port(&doctor.network.start(), "tap0", |_| true);
    assert_eq!(port.path, "copy");
}

#[test]
fn a_foreign_xdp_program_is_a_problem_only_if_the_file_requires_xdp() {
    let mut doctor = Doctor::new(Setup::ON_VETH);
    let attach = || {
        let device = rustix::net::netdevice::name_to_index(UdpSocket::bind("[::]:0")?, LAN)?;
        Ok(Program::load()?.code.attach(device)?)
    };
    let other = doctor.network.near.gateway.enter(attach).unwrap();
    doctor.report().assert_has("note", "another XDP program");
    doctor.network.setup.dataplane = Dataplane::COPY;
    doctor.report().assert_has("problem", "another XDP program");
    assert!(doctor.network.refusal().contains("another XDP program"));
    drop(other);

    let _gateway = doctor.assert_starts();
    for report in [doctor.report(), doctor.report_under("", &[])] {
        report.assert_lacks("another XDP program");
        report.assert_has("ok", "lan0: veth, 1 queue, MTU 1500, in copy mode");
        report.assert_has("ok", "has shaken hands with 1 of 1 peer");
    }
    doctor.network.setup.dataplane = Dataplane::KERNEL;
    doctor
        .report()
        .assert_has("note", "runs with ports that are not checked");
}

#[test]
fn rules_are_named_and_nothing_proposes_to_skip_them() {
    let mut doctor = Doctor::new(Setup::ON_VETH);
    doctor.shell(
        "nft 'add table inet test
        add chain inet test between { type filter hook forward priority 0; }
        add rule inet test between counter
        add chain inet test early { type filter hook prerouting priority 0; }
        add rule inet test early counter
        add chain inet test clients { type nat hook postrouting priority 0; }
        add rule inet test clients ip saddr 10.9.0.0/16 masquerade'",
    );
    let assert_offloadable = |report: Report| {
        for chain in ["between", "clients"] {
            report.assert_has("ok", chain);
        }
        report.assert_has("ok", "connections can be offloaded");
        report.assert_lacks("kernel path");
        report.assert_lacks("bypass");
    };
    assert_offloadable(doctor.report());
    let gateway = doctor.network.start();
    wait_for_status(&gateway, "offload", |it| it.offload.active);
    assert_offloadable(doctor.report());

    // An IPsec policy concerns every packet, even one that matches none.
    doctor.shell("ip xfrm policy add src 10.9.0.1 dst 10.9.0.2 dir out action block");
    wait_for_port(&gateway, LAN, |it| it.path == "kernel");
    assert_kernel_streams(&doctor.network, &gateway);
    doctor
        .report()
        .assert_has("note", "has lan0 on the kernel path");
    doctor.report().assert_lacks("bypass");
    drop(gateway);
    doctor.network.down(&doctor.network.ours);

    let report = doctor.report();
    report.assert_has("note", "takes the kernel path because of");
    report.assert_has("note", "IPsec");
    report.assert_lacks("offloaded");
    report.assert_lacks("bypass");
    doctor.shell("ip xfrm policy flush");

    doctor.network.setup.dataplane.options = &["bypass_prefixes = [\"10.0.0.0/8\"]"];
    doctor
        .report()
        .assert_has("note", "no rule there can refuse");
    doctor.network.setup.dataplane.options = &["firewall = \"bypass\""];
    doctor.report().assert_has("note", "that need the NAT");
}

#[test]
fn a_shaper_counts_only_on_a_port() {
    let doctor = Doctor::new(Setup::ON_VETH);
    let shaper = "root tbf rate 1mbit burst 10k limit 10k";
    doctor.shell(&format!("tc qdisc add dev lo {shaper}"));
    doctor.report().assert_lacks("tbf");
    doctor.shell(&format!("tc qdisc add dev wan0 {shaper}"));
    doctor.report().assert_has("note", "tbf qdisc on wan0");
}

#[test]
fn printed_settings_fix_a_used_port_and_an_oversized_mtu() {
    let mut doctor = Doctor::new(Setup::ON_VETH.with_options(&["mtu = 1441"]));
    let listen = || Ok(UdpSocket::bind("0.0.0.0:51820")?);
    let _holder = doctor.network.near.gateway.enter(listen).unwrap();
    let report = doctor.report();
    let port = &report.cures("problem", "UDP port 51820", "set")[0];
    let port = port
        .strip_prefix("listen_port = ")
        .unwrap()
        .split(' ')
        .next();
    doctor.network.ours.listen_port = port.unwrap().parse().unwrap();
    doctor.network.ours.options = report.cures("note", "has room for 1440", "set");
    doctor.report().assert_has("ok", "its MTU of 1420 fits");
    doctor.assert_starts();
}

#[test]
fn the_printed_command_removes_another_wireguard_of_that_name() {
    let doctor = Doctor::new(Setup::ON_VETH);
    let Network { near, ours, .. } = &doctor.network;
    let _stock = Stock::usual(&near.gateway, ours).unwrap();
    let commands = doctor
        .report()
        .cures("problem", "another WireGuard runs", "run");
    doctor.shell(&commands[0]);
    wait_until("its port to be free", || doctor.report().code == 0);
}

#[test]
fn doctor_reports_a_running_gateways_peers_and_a_dead_ones_guard() {
    let mut doctor = Doctor::new(Setup::ON_VETH);
    let mut gateway = doctor.network.start();
    let line = doctor.report().cures("note", "never shaken hands", "set");
    assert!(line[0].starts_with("persistent_keepalive = 25"));
    doctor.network.establish();
    doctor.report().assert_lacks("never shaken hands");

    doctor
        .network
        .far
        .gateway
        .ip("address add 10.9.9.9/32 dev lo")
        .unwrap();
    let destination = (doctor.network.near.host(Family::V4).address, 9);
    let send = || Ok(UdpSocket::bind("10.9.9.9:0")?.send_to(b"stray", destination)?);
    doctor.network.far.gateway.enter(send).unwrap();
    wait_for_status(&gateway, "the refusal", |it| {
        it.drops["source_not_allowed"] == 1
    });
    let report = doctor.report();
    report.assert_only_helps("the source 10.9.9.9");
    assert!(report.cures("note", "the source 10.9.9.9", "help")[0].contains("add 10.9.9.9/32"));

    // In another namespace, doctor would see other NICs than the gateway's.
    std::mem::swap(&mut doctor.network.near, &mut doctor.network.far);
    doctor
        .report()
        .assert_has("note", "runs in another network namespace");
    std::mem::swap(&mut doctor.network.near, &mut doctor.network.far);

    gateway.kill().unwrap();
    let report = doctor.report();
    assert!(report.cures("note", "leak guard drops", "run")[0].starts_with("tightwire up "));
    doctor.network.down(&doctor.network.ours);
    doctor.report().assert_lacks("leak guard");
}

#[test]
fn an_ordinary_user_learns_what_can_be_seen_and_what_cannot() {
    const NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    let doctor = Doctor::new(Setup::ON_VETH);
    let report = doctor.report_under(NOBODY, &[doctor.file()]);
    assert_eq!(report.code, 0);
    report.assert_has("ok", "wan0: veth, 1 queue, MTU 1500, XDP in copy mode");
    report.assert_lacks("no firewall rule");
    let command = &report.cures("note", "the firewall's rules", "run")[0];
    let words = doctor.shell(&format!("printf '%s\\n' {command}"));
    assert_eq!(
        words,
        format!("sudo\ntightwire\ndoctor\n{}\n", doctor.file().display())
    );

    let _gateway = doctor.network.start();
    let report = doctor.report_under(NOBODY, &[doctor.file()]);
    assert_eq!(report.code, 0);
    report.assert_has("note", "the status of");
    report.assert_lacks("another XDP program");
}

#[test]
fn each_missing_capability_is_named_and_the_frames_are_those_that_up_takes() {
    let doctor = Doctor::with(Dataplane::COPY);
    let without = |names: &str, memlock: usize| {
        let wrapper =
            format!("prlimit --memlock={memlock} setpriv --bounding-set=-sys_admin,{names}");
        doctor.report_under(&wrapper, &[doctor.file()])
    };
    for (level, name) in [
        ("problem", "net_admin"),
        ("problem", "net_raw"),
        ("problem", "bpf"),
        ("note", "perfmon"),
    ] {
        let capability = format!("CAP_{}", name.to_uppercase());
        let line = &without(&format!("-{name}"), 65536).cures(level, &capability, "set")[0];
        assert!(line.starts_with(&format!("AmbientCapabilities={capability} ")));
    }
    let report = without("-ipc_lock", 65536);
    let pools = doctor.network.start().status().unwrap().frame_pools;
    let mebibytes = pools
        .iter()
        .map(|it| it.bytes)
        .sum::<usize>()
        .div_ceil(1 << 20);
    // Huge pages round the pool's size up.
    let has = |size| {
        report
            .text
            .contains(&format!("problem  the frames need {size} MiB"))
    };
    assert!(has(mebibytes) || pools[0].huge_pages && has(mebibytes - 1));
}

#[test]
fn programs_are_asked_for_only_where_the_file_needs_them() {
    let mut doctor = Doctor::new(Setup::ON_VETH);
    let folder = doctor.folder.path().to_owned();
    let path = format!("PATH={}", folder.display());
    let report = |doctor: &Doctor| doctor.report_under(&path, &[doctor.file()]);
    assert_eq!(report(&doctor).code, 0);

    doctor.network.ours.options = vec![
        r#"post_up = ["true"]"#.into(),
        r#"dns = ["192.0.2.53"]"#.into(),
    ];
    for (program, kind) in [("bash", "run"), ("resolvconf", "help")] {
        report(&doctor).cures("problem", &format!("needs {program}"), kind);
        symlink("/bin/true", folder.join(program)).unwrap();
    }
    assert_eq!(report(&doctor).code, 0);

    doctor.network.allow_everything();
    let namespace = &doctor.network.near.gateway;
    namespace.sysctl("ipv4/conf/wan0/rp_filter", "1").unwrap();
    doctor
        .report()
        .assert_has("ok", "nft gets it past rp_filter");
    assert!(report(&doctor).cures("problem", "strict rp_filter", "run")[0].ends_with("nftables"));
    symlink("/bin/true", folder.join("nft")).unwrap();
    assert_eq!(report(&doctor).code, 0);
}

#[test]
fn a_bad_file_is_a_problem_and_the_host_is_still_looked_at() {
    let doctor = Doctor::new(Setup::ON_VETH.with_options(&["\"mtu\\u001b[2J\" = 1"]));
    let report = doctor.report();
    report.assert_has("problem", "unknown key");
    report.assert_has("ok", "lan0: veth");
    report.assert_lacks("\x1b");
    report.assert_lacks(&doctor.network.ours.private_key.to_base64());
}

#[test]
fn cures_for_a_wg_quick_file_are_spelled_as_it_needs_them() {
    let doctor = Doctor::new(Setup::ON_VETH);
    let (ours, file) = (
        &doctor.network.ours,
        doctor.folder.path().join("doctor0.conf"),
    );
    let report = |line: &str| {
        let (key, peer) = (ours.private_key.to_base64(), &ours.peers[0]);
        let text = format!(
            "[Interface]\nPrivateKey = {}\n{line}\n[Peer]\nPublicKey = {}\nEndpoint = {}\n",
            *key,
            peer.public_key,
            peer.endpoint.unwrap()
        );
        fs::write(&file, text).unwrap();
        doctor.report_under("", std::slice::from_ref(&file))
    };
    let line = &report("MTU = 1500").cures("note", "has room for 1440", "set")[0];
    report(line).assert_has("ok", "its MTU of 1420 fits");
}
