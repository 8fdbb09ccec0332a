//! Two gateways that differ only in their WireGuard implementation.

use std::fs;
use std::io::Write;
use std::thread;
use std::time::Duration;

use ipnet::IpNet;
use tightwire_protocol::PrivateKey;
use tightwire_tests::firewall::wait_for_rules;
use tightwire_tests::network::{Cabling, Family, LAN, Namespace, Nic, Site, Veth, WAN};
use tightwire_tests::operator::new_key;
use tightwire_tests::rig::{run, shell};
use tightwire_tests::traffic::Tap;
use tightwire_tests::{Dataplane, Gateway, Peer, Stock, Tunnel, TunnelName, binary};

use super::addresses::{
    BROADCAST, GATEWAY, HOSTS, LISTEN_PORT, MARKER, Net, Port, ROUTERS, SECOND_ADDRESS, Spoke,
};
use super::probe::Probe;
use super::rules::{self, Change};
use super::setups::Setup;

/// These sysctls keep the output independent of time.
const SETTINGS: [(&str, &str); 8] = [
    ("ipv4/icmp_ratemask", "0"),
    ("ipv6/icmp/ratemask", "\n"),
    ("ipv4/ipfrag_time", "3600"),
    ("ipv6/ip6frag_time", "3600"),
    ("ipv4/route/mtu_expires", "3600"),
    ("ipv6/route/mtu_expires", "3600"),
    ("ipv6/conf/default/mldv2_unsolicited_report_interval", "1"),
    ("ipv6/conf/default/accept_ra", "0"),
];
/// Sysctls after `netfilter/nf_conntrack_`. No entry may expire in one gateway before the other.
const CONNTRACK_TIMEOUTS: &str = "frag6_timeout generic_timeout gre_timeout icmp_timeout \
    icmpv6_timeout udp_timeout udp_timeout_stream tcp_timeout_close tcp_timeout_max_retrans \
    tcp_timeout_syn_recv tcp_timeout_syn_sent tcp_timeout_unacknowledged tcp_timeout_fin_wait \
    tcp_timeout_close_wait tcp_timeout_last_ack tcp_timeout_time_wait";
/// The longest time that a change of rules may take to reach the fast path.
const RULE_CHANGE_TIME: Duration = Duration::from_millis(250);
/// Limits the errors from routes such as `unreachable`, for all of the guest's namespaces at once.
const ERROR_COST: &str = "/proc/sys/net/ipv4/route/error_cost";
/// wg-quick's mark and table.
const FULL_TUNNEL: &str = "51820";

pub struct Gateways {
    pub linux: Probe,
    pub tightwire: Probe,
    pub gateway: Gateway,
    keys: [PrivateKey; 2],
    tunnel: Tunnel,
    _stock: Stock,
    /// Each gateway's namespace, followed by the namespace with the far ends of its cables.
    namespaces: Vec<Namespace>,
    error_cost: String,
}

impl Gateways {
    pub fn start(setup: &Setup) -> Self {
        crate::guest();
        let keys = Spoke::BOTH.map(|_| new_key());
        let tunnel = tunnel(setup, &keys);

        let (namespace, outside, linux) = host(setup);
        let mut namespaces = vec![namespace.clone(), outside];
        let stock = Stock::usual(&namespace, &tunnel).unwrap();
        if setup.is_full_tunnel {
            route_as_wg_quick(&namespace, &tunnel.name);
        }
        route(&namespace, setup, &tunnel.name);

        // Routes need the device, which outlives a first run. The second run starts with all routes
        // in place, so the test need not guess when the gateway has caught up.
        let (namespace, outside, tightwire) = host(setup);
        namespaces.extend([namespace.clone(), outside]);
        let tunnels = std::slice::from_ref(&tunnel);
        let start = |dataplane| Gateway::start(binary(), &namespace, tunnels, dataplane).unwrap();
        start(Dataplane::KERNEL).terminate().unwrap();
        route(&namespace, setup, &tunnel.name);
        // On the kernel path each lane has a socket, so with several lanes a marker could overtake
        // a message from another address, which would then move the peer's endpoint for good.
        let threading = if setup.has_rules() { "single" } else { "auto" };
        let gateway = start(Dataplane {
            threading,
            ..Dataplane::AUTO
        });

        let error_cost = fs::read_to_string(ERROR_COST).unwrap();
        fs::write(ERROR_COST, "0").unwrap();
        let pair = Self {
            linux,
            tightwire,
            gateway,
            keys,
            tunnel,
            _stock: stock,
            namespaces,
            error_cost,
        };
        if setup.has_rules() {
            // The settings appear with the module, which the first rule loads.
            pair.change_rules(&Change::to(&[rules::stateful_firewall], pair.device()));
            pair.gateways().for_each(steady_conntrack);
            pair.change_rules(&Change::to(&[], pair.device()));
        }
        pair
    }

    fn gateways(&self) -> impl Iterator<Item = &Namespace> {
        self.namespaces.iter().step_by(2)
    }

    /// The name of the tunnel's device on both gateways.
    pub fn device(&self) -> &str {
        self.tunnel.name.as_str()
    }

    /// Changes both gateways' rules, and waits until the change holds for Tightwire's fast path.
    pub fn change_rules(&self, change: &Change) {
        for namespace in self.gateways() {
            shell(namespace, &change.script);
        }
        thread::sleep(RULE_CHANGE_TIME);
        // The gateway acts as if the host had rules for two seconds after the last is removed.
        if !change.leaves_rules {
            wait_for_rules(&self.gateway, false);
        }
    }

    pub fn handshake(&mut self) {
        let gateway = self.tunnel.private_key.public_key();
        for probe in [&mut self.linux, &mut self.tightwire] {
            probe.handshake(&self.keys, gateway);
        }
    }
}

impl Drop for Gateways {
    fn drop(&mut self) {
        // A panic here would hide the test's own.
        let _ = fs::write(ERROR_COST, &self.error_cost);
        for namespace in &self.namespaces {
            for name in [LAN, WAN] {
                let _ = namespace.run("ip", ["link", "set", name, "promisc", "off"]);
            }
        }
    }
}

fn steady_conntrack(namespace: &Namespace) {
    let set = |name, value| {
        let name = format!("netfilter/nf_conntrack_{name}");
        namespace.sysctl(&name, value).unwrap();
    };
    (CONNTRACK_TIMEOUTS.split(' ')).for_each(|name| set(name, "3600"));
    // Conntrack verifies what comes from a TUN device, but not what kernel WireGuard has opened.
    set("checksum", "0");
}

fn tunnel(setup: &Setup, [a, b]: &[PrivateKey; 2]) -> Tunnel {
    let peer = |key: &PrivateKey, site: Net| Peer {
        public_key: key.public_key(),
        preshared_key: None,
        endpoint: None,
        allowed_ips: Family::BOTH.map(|family| site.prefix(family)).into(),
    };
    let mut peers = vec![
        peer(a, Net::SiteA),
        peer(b, Net::SiteB),
        peer(&new_key(), Net::NoEndpoint),
    ];
    if setup.is_full_tunnel {
        peers[0].allowed_ips = vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())];
    }
    let address = |family| Net::Tunnel.interface(family, GATEWAY);
    Tunnel {
        listen_port: LISTEN_PORT,
        addresses: Family::BOTH.map(address).into(),
        peers,
        options: vec![format!("mtu = {}", Tunnel::MTU)],
        // The site is only there to get a fresh name and key.
        ..Tunnel::new(&Site::new(0, &Veth::WIRE).unwrap())
    }
}

/// Returns a router without a tunnel, the namespace of its cables' far ends, and a probe on them.
fn host(setup: &Setup) -> (Namespace, Namespace, Probe) {
    let (gateway, outside) = (Namespace::new().unwrap(), Namespace::new().unwrap());
    outside
        .sysctl("ipv6/conf/default/disable_ipv6", "1")
        .unwrap();
    gateway.forward().unwrap();
    for (name, value) in SETTINGS {
        gateway.sysctl(name, value).unwrap();
    }
    for port in Port::BOTH {
        let ends = [(&outside, port.name()), (&gateway, port.name())];
        let [far, _] = Nic::USUAL.connect(ends).unwrap();
        far.set_mtu(1600).unwrap();
    }
    let layout = setup.layout;
    ip_batch(&outside, "", &layout.far_links());
    ip_batch(&gateway, "", &layout.links());
    batch(&gateway, "bridge ", &layout.bridging());
    let taps = Port::BOTH.map(|port| {
        let device = layout.device(port);
        let redirects = format!("ipv4/conf/{device}/send_redirects");
        gateway.sysctl(&redirects, "0").unwrap();
        let far = outside.link(&layout.far_device(port)).unwrap();
        let near = gateway.link(&device).unwrap();
        far.wait_until_usable().unwrap();
        near.wait_until_usable().unwrap();
        (Tap::open(&far).unwrap(), near.mac().unwrap())
    });
    for (name, value) in setup.settings {
        if name.starts_with("bridge/") {
            run(&gateway, "/modprobe br_netfilter");
        }
        gateway.sysctl(name, value).unwrap();
    }
    ip_for_both(&gateway, |family| addresses(setup, family));
    (gateway, outside, Probe::new(taps, setup.endpoint_port))
}

/// Every neighbour that a packet can lead to is permanent, since resolving one involves timers.
fn addresses(setup: &Setup, family: Family) -> Vec<String> {
    let mut lines = Vec::new();
    for port in Port::BOTH {
        let (name, net) = (setup.layout.device(port), port.net());
        lines.push(format!(
            "address add {} dev {name}",
            net.interface(family, GATEWAY)
        ));
        let mut hosts = [&ROUTERS[..], &HOSTS, &[0, MARKER]].concat();
        hosts.extend((family == Family::V6).then_some(BROADCAST));
        let mut neighbours: Vec<_> = hosts
            .iter()
            .map(|&host| (net.host(family, host), host))
            .collect();
        if family == Family::V6 {
            neighbours.push(("fe80::a".parse().unwrap(), HOSTS[0]));
        }
        for (address, host) in neighbours {
            let mac = port.mac_text(host);
            lines.push(format!(
                "neighbour replace {address} lladdr {mac} dev {name}"
            ));
        }
    }
    let second = Net::Wan.interface(family, SECOND_ADDRESS);
    lines.push(format!(
        "address add {second} dev {}",
        setup.layout.device(Port::Wan)
    ));
    lines.push(default_route(family));
    lines
}

fn default_route(family: Family) -> String {
    format!(
        "route replace default via {}",
        Net::Wan.host(family, ROUTERS[0])
    )
}

/// Leaves out wg-quick's firewall rules, whose connection tracking would reassemble fragments.
fn route_as_wg_quick(namespace: &Namespace, device: &TunnelName) {
    let mark = namespace.run("wg", ["set", device.as_str(), "fwmark", FULL_TUNNEL]);
    mark.unwrap().success().unwrap();
    ip_for_both(namespace, |family| {
        vec![
            format!("route delete default dev {device}"),
            default_route(family),
            format!("route add default dev {device} table {FULL_TUNNEL}"),
            format!("rule add not fwmark {FULL_TUNNEL} table {FULL_TUNNEL}"),
            "rule add table main suppress_prefixlength 0".into(),
        ]
    });
}

/// The routes that every set-up has, and then its own.
fn route(namespace: &Namespace, setup: &Setup, device: &TunnelName) {
    ip_for_both(namespace, |family| {
        let net = |net: Net| net.prefix(family);
        let [first, second] = ROUTERS.map(|router| Net::Lan.host(family, router));
        let members = format!("nexthop via {first} nexthop via {second}");
        let mut lines = vec![
            format!("route add {} via {first}", net(Net::BehindLan)),
            format!("route add {} {members}", net(Net::BehindBoth)),
            format!("route add {} dev {device}", net(Net::NoPeer)),
            format!("route add unreachable {}", net(Net::Unreachable)),
            format!("route add prohibit {}", net(Net::Prohibited)),
            format!("route add blackhole {}", net(Net::Blackhole)),
            format!("route add throw {}", net(Net::Thrown)),
        ];
        lines.extend((setup.routing)(family, device.as_str()));
        lines
    });
}

fn ip_for_both(namespace: &Namespace, lines: impl Fn(Family) -> Vec<String>) {
    ip_batch(namespace, "-4 ", &lines(Family::V4));
    ip_batch(namespace, "-6 ", &lines(Family::V6));
}

fn ip_batch(namespace: &Namespace, options: &str, lines: &[String]) {
    batch(namespace, &format!("ip {options}"), lines);
}

/// Runs all lines in one process, because the guest is slow to start one.
fn batch(namespace: &Namespace, program: &str, lines: &[String]) {
    if !lines.is_empty() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        writeln!(file, "{}", lines.join("\n")).unwrap();
        run(
            namespace,
            &format!("{program}-batch {}", file.path().display()),
        );
    }
}
