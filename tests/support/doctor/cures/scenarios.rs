//! For each cure, a host on which doctor prints it.

use std::fs;
use std::net::{Ipv6Addr, SocketAddrV6, UdpSocket};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use socket2::{Domain, Protocol, Socket, Type};

use super::host::Host;
use super::{Cure, verdicts};
use crate::network::{Family, LAN, Nic, WAN};
use crate::operator::mock_program;
use crate::overload::{burst, while_stopped};
use crate::rig::{Network, Setup, ip, wait_for_status};
use crate::{Dataplane, Guest, Stock, wait_for, wait_until};

const USUAL: Setup = Setup::ON_VETH;

pub fn provoke(cure: Cure) -> Host {
    match cure {
        Cure::BusyPolling => {
            Host::new(USUAL.with_dataplane_options(&["busy_poll = true", "lanes = 1"]))
        }
        Cure::Capability => under("setpriv --bounding-set=-sys_admin,-net_raw,-bpf,-perfmon"),
        Cure::DeleteDevice => other_wireguard(),
        Cure::HashByPorts => Host::new(USUAL.with_options(&["multipath = true"])),
        Cure::HugePages => changing_guest(USUAL, ":", "echo 0 >/proc/sys/vm/nr_hugepages"),
        Cure::Install => full_tunnel_without_programs(),
        Cure::Interrupts => Host::new(USUAL.with_dataplane_options(&["interrupts = \"lanes\""])),
        Cure::Ipv4Forwarding => after("sysctl -w net.ipv4.ip_forward=0"),
        Cure::Ipv6Forwarding => uplink_from_router_advertisement(),
        Cure::Ipv6OnNewDevices => after("sysctl -w net.ipv6.conf.default.disable_ipv6=1"),
        Cure::Keepalive => running(Host::new(USUAL)),
        Cure::LinkUp => {
            let host = Host::new(USUAL);
            host.network().set_lan("down");
            host
        }
        Cure::ListenPort => taken_port(),
        Cure::LoadTun => {
            changing_guest(USUAL, "until rmmod tun; do sleep 1; done", "/modprobe tun")
        }
        Cure::MoveInterrupts => displaced_interrupts(),
        Cure::NicMtu => jumbo_port_without_multi_buffer(),
        Cure::Offload => {
            let mut host = after("ip link add lan0.30 link lan0 up type vlan id 30");
            // A veth with VLANs leaves its untagged plaintext to Linux.
            host.becomes_fast = false;
            host
        }
        Cure::OpenTun => {
            let mut host = changing_guest(USUAL, "chmod 0 /dev/net/tun", "chmod 666 /dev/net/tun");
            host.wrapper = "setpriv --bounding-set=-dac_override".into();
            host
        }
        Cure::Ports => Host::new(USUAL.with_dataplane(Dataplane::KERNEL)),
        Cure::Queues => fewer_queues_than_lanes(),
        Cure::ReceiveRing => Host::new(Setup::FAST),
        Cure::Reload => lost_routes(),
        Cure::RespectFirewall => {
            Host::new(USUAL.with_dataplane_options(&["firewall = \"bypass\""]))
        }
        Cure::Show => many_refused_callers(),
        Cure::StopIrqbalance => irqbalance(),
        Cure::StopWgQuickUnit => wg_quick_unit(false),
        Cure::Sudo => under("setpriv --reuid=65534 --regid=65534 --clear-groups"),
        Cure::SwitchUnits => wg_quick_unit(true),
        Cure::Top => overflowed_ring(),
        Cure::TunnelMtu => Host::new(USUAL.with_options(&["mtu = 1500"])),
        Cure::Up => {
            let mut host = running(Host::new(USUAL));
            host.gateway.take().unwrap().kill().unwrap();
            host
        }
        Cure::WgQuickDown => {
            let mut host = other_wireguard();
            let words = host.network().write_conf("");
            host.files = words[2..].iter().map(PathBuf::from).collect();
            host
        }
        Cure::XdpAuto => Host::new(USUAL.with_dataplane(Dataplane {
            xdp: "zero-copy",
            ..Dataplane::AUTO
        })),
    }
}

fn after(command: &str) -> Host {
    let host = Host::new(USUAL);
    host.shell(command);
    host
}

fn under(wrapper: &str) -> Host {
    let mut host = Host::new(USUAL);
    host.wrapper = wrapper.into();
    host
}

fn running(mut host: Host) -> Host {
    host.start();
    host
}

/// `undo` runs at the end, since the guest outlives the test.
fn changing_guest(setup: Setup, change: &str, undo: &str) -> Host {
    struct Undo(String);
    impl Drop for Undo {
        fn drop(&mut self) {
            // A panic here would hide the test's own.
            let _ = Command::new("sh").args(["-c", &self.0]).status();
        }
    }
    assert!(Guest::current().is_some());
    let mut host = Host::new(setup);
    host.resources.push(Box::new(Undo(undo.into())));
    host.shell(change);
    host
}

fn other_wireguard() -> Host {
    add_other_wireguard(Host::new(USUAL))
}

fn add_other_wireguard(mut host: Host) -> Host {
    let Network { near, ours, .. } = host.network();
    let stock = Stock::usual(&near.gateway, ours).unwrap();
    host.resources.push(Box::new(stock));
    host
}

fn wg_quick_unit(has_our_unit: bool) -> Host {
    let folders = "/run/systemd/units /etc/systemd/system";
    let (make, remove) = (format!("mkdir -p {folders}"), format!("rm -r {folders}"));
    let host = add_other_wireguard(changing_guest(USUAL, &make, &remove));
    let name = &host.network().ours.name;
    fs::write(
        format!("/run/systemd/units/invocation:wg-quick@{name}.service"),
        "",
    )
    .unwrap();
    if has_our_unit {
        fs::write("/etc/systemd/system/tightwire@.service", "").unwrap();
    }
    host
}

fn taken_port() -> Host {
    let mut host = Host::new(USUAL);
    let Network { near, ours, .. } = host.network();
    let listen = || Ok(UdpSocket::bind(("0.0.0.0", ours.listen_port))?);
    let socket = near.gateway.enter(listen).unwrap();
    host.resources.push(Box::new(socket));
    host
}

/// The gateway needs bash for its hook, and nft to get past the uplink's strict reverse-path
/// filter.
fn full_tunnel_without_programs() -> Host {
    let mut host = Host::with(
        USUAL.with_options(&[r#"post_up = ["true"]"#]),
        Network::allow_all_ipv4,
    );
    host.wrapper = format!("PATH={}", host.folder());
    // The full tunnel's own rules are in the rule set that the test flushes.
    host.becomes_fast = false;
    host
}

/// The tunnel runs over IPv6, and the only default route is the advertised one.
fn uplink_from_router_advertisement() -> Host {
    const ROUTER_ADVERTISEMENT: u8 = 134;
    const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    let host = Host::new(USUAL.over(Family::V6));
    host.shell(
        "sysctl -w net.ipv6.conf.all.forwarding=0 net.ipv6.conf.wan0.accept_ra=1
         ip -6 route del default",
    );
    let Network { near, router, .. } = host.network();
    let link = router.link(near).unwrap();
    let advertise = || {
        let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
        socket.set_multicast_hops_v6(255)?;
        let device = rustix::net::netdevice::name_to_index(&socket, link.name())?;
        let mut message = [0; 16];
        message[0] = ROUTER_ADVERTISEMENT;
        message[6..8].copy_from_slice(&1800u16.to_be_bytes());
        Ok(socket.send_to(&message, &SocketAddrV6::new(ALL_NODES, 0, 0, device).into())?)
    };
    router.namespace().enter(advertise).unwrap();
    let route = || Ok(ip(&near.gateway, "-6 route show default").find("proto ra"));
    wait_for("the advertised route", route).unwrap();
    host
}

fn jumbo_port_without_multi_buffer() -> Host {
    let host = Host::new(USUAL.with_dataplane(Dataplane {
        ports: &[LAN, WAN, "tap0"],
        ..Dataplane::COPY
    }));
    host.shell("ip tuntap add tap0 mode tap; ip link set tap0 mtu 9000 up");
    host
}

/// The veth peers send on one queue too, so they never use a queue that the cure adds.
fn fewer_queues_than_lanes() -> Host {
    let two_queues = Nic::veth(2);
    let host = Host::new(USUAL.with_dataplane_options(&["lanes = 2"]).on(two_queues));
    let Network { near, router, .. } = host.network();
    let ends = [LAN, WAN].map(|name| near.gateway.link(name).unwrap());
    let others = [near.host_link.clone(), router.link(near).unwrap()];
    for link in ends.iter().chain(&others) {
        let words = ["-L", link.name(), "rx", "1", "tx", "1"];
        let changed = link.namespace().run("ethtool", words).unwrap();
        changed.success().unwrap();
    }
    host
}

/// Linux deletes a device's IPv6 routes when its MTU goes below 1280.
fn lost_routes() -> Host {
    let host = running(Host::new(USUAL));
    host.network().establish();
    host.shell(&format!(
        "ip link set {} mtu 1200",
        host.network().ours.name
    ));
    host
}

fn many_refused_callers() -> Host {
    let host = running(Host::new(USUAL));
    let network = host.network();
    network.establish();
    let ours = (
        network.near.outside(Family::V4).address,
        network.ours.listen_port,
    );
    let mut initiation = [0; 148];
    initiation[0] = 1;
    let callers = [(); 10].map(|()| network.far.outside(Family::V4).udp_socket().unwrap());
    (callers.iter()).for_each(|it| _ = it.send_to(&initiation, ours).unwrap());
    wait_for_status(host.gateway.as_ref().unwrap(), "the refusals", |it| {
        it.drops["bad_mac1"] == 10
    });
    host
}

fn overflowed_ring() -> Host {
    let mut host = Host::new(USUAL);
    verdicts::remove(host.network());
    host.start();
    let (network, gateway) = (&host.doctor.network, host.gateway.as_mut().unwrap());
    network.warm_up(gateway);
    while_stopped(gateway, |_| drop(burst(network, b"one of many")));
    verdicts::install(network);
    wait_for_status(gateway, "the rules to be noticed", |status| {
        status.offload.active
    });
    host
}

fn placing_interrupts() -> Setup {
    USUAL
        .with_dataplane_options(&["interrupts = \"lanes\""])
        .on(Nic::Usual { queues: 4 })
}

/// Moves the interrupts away, as a driver reset does.
fn displaced_interrupts() -> Host {
    let host = running(Host::new(placing_interrupts()));
    host.network().establish();
    for interrupt in host.gateway.as_ref().unwrap().status().unwrap().interrupts {
        let file = format!("/proc/irq/{}/smp_affinity_list", interrupt.irq);
        fs::write(file, "0").unwrap();
    }
    host
}

fn irqbalance() -> Host {
    let mut host = Host::new(placing_interrupts());
    let folder = host.doctor.folder.path();
    symlink("/bin/sleep", folder.join("irqbalance")).unwrap();
    // A shell reaps the process, whose name would otherwise stay in /proc.
    let script = r#"cd "${0%/*}"; ./irqbalance 120 & echo $! >irqbalance.pid; wait"#;
    mock_program(folder, "service", script);
    let gateway = &host.network().near.gateway;
    let service = gateway.spawn(Command::new(folder.join("service"))).unwrap();
    wait_until("irqbalance", || folder.join("irqbalance.pid").exists());
    host.resources.push(Box::new(service));
    host
}
