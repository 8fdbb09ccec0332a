//! The network of most tests.
//!
//! ```text
//! host --- Tightwire --- router --- stock WireGuard --- host
//! `------ near -----'               `-------- far --------'
//! ```
//!
//! On a build machine, Tightwire's ports are veths and the far side is wireguard-go. In the guest
//! of `cargo xtask vm`, they are emulated NICs and the kernel's WireGuard.

use std::fs;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::net::sockopt::xdp_options;
use rustix::net::xdp::XdpOptionsFlags;
use tightwire_protocol::PresharedKey;

use crate::network::{Cabling, Family, Host, LAN, Link, Namespace, Nic, Router, Site, Veth};
use crate::traffic::{Pipe, Tap, UdpFrame};
use crate::{Dataplane, Gateway, PortStatus, Status, Stock, Tunnel, binary, wait_for};

pub const INITIATION: u32 = 1;
pub const RESPONSE: u32 = 2;
pub const COOKIE: u32 = 3;
pub const DATA: u32 = 4;

/// Tests that keep every core busy for long hold this lock, so that they run one at a time.
pub fn exclusive_cpus() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The only side that knows the other's endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Initiator {
    Tightwire,
    Stock,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// Without a LAN NIC, the gateway's only NIC is both LAN and WAN.
    pub lan: Option<Nic>,
    pub wan: Nic,
    pub outer: Family,
    pub initiator: Initiator,
    pub preshared_key: bool,
    pub dataplane: Dataplane,
    /// Further lines of `[interface]`.
    pub options: &'static [&'static str],
}

impl Setup {
    pub const FAST: Self = Self {
        lan: Some(Nic::USUAL),
        wan: Nic::USUAL,
        outer: Family::V4,
        initiator: Initiator::Tightwire,
        preshared_key: false,
        dataplane: Dataplane::AUTO,
        options: &[],
    };
    pub const KERNEL: Self = Self {
        dataplane: Dataplane::KERNEL,
        ..Self::FAST
    };
    /// For tests that change a link in ways that an emulated NIC would carry into the next test.
    pub const ON_VETH: Self = Self::FAST.on(Nic::Veth(Veth::WIRE));
    pub const BOTH_PATHS: [Self; 2] = [Self::FAST, Self::KERNEL];
    /// Both paths, and on the fast one both outer families.
    pub const PATHS_AND_FAMILIES: [Self; 3] =
        [Self::FAST, Self::FAST.over(Family::V6), Self::KERNEL];

    pub const fn on(self, nic: Nic) -> Self {
        Self {
            lan: Some(nic),
            wan: nic,
            ..self
        }
    }

    /// Uses veths with their default offloads, and forces any ports into copy mode.
    pub const fn with_offloads(mut self) -> Self {
        if !self.dataplane.ports.is_empty() {
            self.dataplane.xdp = "copy";
        }
        self.on(Nic::Veth(Veth::DEFAULT))
    }

    pub const fn over(self, outer: Family) -> Self {
        Self { outer, ..self }
    }

    pub const fn with_options(self, options: &'static [&'static str]) -> Self {
        Self { options, ..self }
    }

    pub const fn with_dataplane(self, dataplane: Dataplane) -> Self {
        Self { dataplane, ..self }
    }

    /// Sets further lines of `[dataplane]`.
    pub const fn with_dataplane_options(mut self, options: &'static [&'static str]) -> Self {
        self.dataplane.options = options;
        self
    }

    pub const fn initiated_by(self, initiator: Initiator) -> Self {
        Self { initiator, ..self }
    }

    pub const fn with_preshared_key(mut self) -> Self {
        self.preshared_key = true;
        self
    }

    pub fn with_threading(mut self, threading: &'static str) -> Self {
        self.dataplane.threading = threading;
        self
    }

    /// Builds the network and starts the far side, but not Tightwire.
    pub fn network(self) -> Network {
        if let Some(lan) = self.lan {
            return self.network_over(&lan, &self.wan);
        }
        let router = Router::new().unwrap();
        let near = router.add_one_armed_site(0, &self.wan).unwrap();
        self.around(router, near)
    }

    /// Like [`Self::network`], but over these links instead of the setup's NICs.
    pub fn network_over(self, lan: &dyn Cabling, wan: &dyn Cabling) -> Network {
        let (router, near) = (Router::new().unwrap(), Site::new(0, lan).unwrap());
        router.connect(&near, wan).unwrap();
        self.around(router, near)
    }

    fn around(self, router: Router, near: Site) -> Network {
        println!("{self:?}");
        let mut veth = Veth::WIRE;
        if let Nic::Veth(ours) = self.wan {
            veth.offloads = ours.offloads;
        }
        let far = router.add_site(1, &veth).unwrap();
        let (mut ours, mut theirs) = match self.initiator {
            Initiator::Tightwire => Tunnel::pair(&near, &far, self.outer),
            Initiator::Stock => {
                let (theirs, ours) = Tunnel::pair(&far, &near, self.outer);
                (ours, theirs)
            }
        };
        ours.options
            .extend(self.options.iter().map(|&line| line.into()));
        if self.preshared_key {
            let key = PresharedKey::generate(&mut rand::rng());
            ours.peers[0].preshared_key = Some(key.clone());
            theirs.peers[0].preshared_key = Some(key);
        }
        let stock = Stock::usual(&far.gateway, &theirs).unwrap();
        Network {
            setup: self,
            stock,
            ours,
            theirs,
            router,
            near,
            far,
        }
    }

    /// Starts both gateways, and waits until traffic takes the path that it will stay on.
    pub fn connect(self) -> (Network, Gateway) {
        let network = self.network();
        let gateway = network.start();
        self.assert_paths(&gateway);
        network.warm_up(&gateway);
        (network, gateway)
    }

    /// Each queue of each port has a socket in the best mode, as `show` and the kernel both say.
    pub fn assert_paths(self, gateway: &Gateway) {
        let status = gateway.status().unwrap();
        let mut expected = Vec::new();
        for &name in self.dataplane.ports {
            let nic = self.lan.filter(|_| name == LAN).unwrap_or(self.wan);
            let path = match self.dataplane.xdp {
                "auto" => nic.best_path(),
                insisted => insisted,
            };
            let port = status.port(name).unwrap();
            assert_eq!((port.path.as_str(), port.queues), (path, nic.queues()));
            expected.extend((0..port.queues).map(|_| path == "zero-copy"));
        }
        let is_zero_copy = |socket| {
            let options = xdp_options(socket).unwrap();
            options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY)
        };
        let sockets = gateway.xdp_sockets().unwrap();
        let mut confirmed: Vec<_> = sockets.into_iter().map(is_zero_copy).collect();
        confirmed.sort();
        expected.sort();
        assert_eq!(confirmed, expected);
    }
}

pub struct Network {
    pub setup: Setup,
    pub stock: Stock,
    pub ours: Tunnel,
    pub theirs: Tunnel,
    pub router: Router,
    pub near: Site,
    pub far: Site,
}

impl Network {
    pub fn start(&self) -> Gateway {
        self.start_with(std::slice::from_ref(&self.ours))
    }

    pub fn start_with(&self, tunnels: &[Tunnel]) -> Gateway {
        Gateway::start(binary(), &self.near.gateway, tunnels, self.setup.dataplane).unwrap()
    }

    /// Runs a start that must fail and change nothing, and returns its error message.
    pub fn refusal(&self) -> String {
        let (namespace, name) = (&self.near.gateway, &self.ours.name);
        let text = self.ours.to_toml() + &self.setup.dataplane.to_toml();
        let file = name.write_config(&text).unwrap();
        let before = snapshot(namespace);
        let refusal = namespace
            .run(binary(), ["up", file.to_str().unwrap()])
            .unwrap();
        assert_eq!(refusal.status.code(), Some(1), "{refusal:?}");
        // Attaching and detaching cost some NICs their carrier for a moment.
        wait_for_snapshot(namespace, &before);
        assert!(!name.control_socket().exists());
        refusal.stderr
    }

    /// Runs `tightwire down` in the near gateway's namespace.
    pub fn down(&self, tunnel: &Tunnel) {
        let down = self
            .near
            .gateway
            .run(binary(), ["down", tunnel.name.as_str()]);
        down.unwrap().success().unwrap();
    }

    /// Sets the LAN port `"down"` or `"up"`. It keeps its addresses.
    pub fn set_lan(&self, state: &str) {
        let namespace = &self.near.gateway;
        set_link(namespace, LAN, state);
        if state == "up" {
            namespace.link(LAN).unwrap().wait_until_usable().unwrap();
            self.near.host_link.wait_until_usable().unwrap();
        }
    }

    pub fn set_lan_mtu(&self, mtu: u32) {
        let ends = [
            self.near.gateway.link(LAN).unwrap(),
            self.near.host_link.clone(),
        ];
        ends.iter().for_each(|end| end.set_mtu(mtu).unwrap());
        ends.iter().try_for_each(Link::wait_until_usable).unwrap();
    }

    /// Gives the far side all addresses as its allowed IPs, from the next start on.
    pub fn allow_everything(&mut self) {
        self.ours.peers[0].allowed_ips = Family::BOTH.map(Family::everything).into();
    }

    /// Makes the tunnel a full one for IPv4 only, from the next start on.
    pub fn allow_all_ipv4(&mut self) {
        let allowed = &mut self.ours.peers[0].allowed_ips;
        allowed.retain(|prefix| prefix.addr().is_ipv6());
        allowed.push(Family::V4.everything());
    }

    /// Has the far side accept all addresses from Tightwire, and leaves its routes alone.
    pub fn let_far_side_accept_everything(&self) {
        // For a second or two, Linux repeats multicast listener reports on wireguard-go's new
        // device. They would now enter the tunnel, and take our kernel path.
        let silence = "nft add table ip6 quiet; \
             add chain ip6 quiet output { type filter hook output priority 0; }; \
             add rule ip6 quiet output ip6 daddr ff02::16 drop";
        run(&self.far.gateway, silence);
        let (name, key) = (&self.theirs.name, self.ours.private_key.public_key());
        let line = format!("wg set {name} peer {key} allowed-ips 0.0.0.0/0,::/0");
        run(&self.far.gateway, &line);
    }

    /// Does `ip route VERB` for the far LAN and the tunnel's device.
    pub fn change_tunnel_routes(&self, verb: &str) {
        for family in Family::BOTH {
            let (prefix, name) = (self.far.lan_address(family, 0), &self.ours.name);
            ip(
                &self.near.gateway,
                &format!("route {verb} {prefix} dev {name}"),
            );
        }
    }

    /// Has the router drop all that comes from the far side.
    pub fn drop_from_far_side(&self) {
        for flag in ["-4", "-6"] {
            let rule = format!("{flag} rule add iif site1 blackhole");
            ip(self.router.namespace(), &rule);
        }
    }

    /// The near and the far host.
    pub fn hosts(&self, family: Family) -> (Host, Host) {
        (self.near.host(family), self.far.host(family))
    }

    /// From the near host to the far one.
    pub fn outbound(&self, family: Family) -> Pipe {
        Pipe::open(&self.near.host(family), &self.far.host(family)).unwrap()
    }

    /// From the far host to the near one.
    pub fn inbound(&self, family: Family) -> Pipe {
        Pipe::open(&self.far.host(family), &self.near.host(family)).unwrap()
    }

    /// Captures at the near host.
    pub fn lan_tap(&self) -> Tap {
        Tap::open(&self.near.host_link).unwrap()
    }

    /// Captures at the router, on its link to Tightwire.
    pub fn wan_tap(&self) -> Tap {
        Tap::open(&self.router.link(&self.near).unwrap()).unwrap()
    }

    /// Completes a handshake, and resolves the neighbours of both families.
    pub fn establish(&self) {
        for family in Family::BOTH {
            let mut pipes = [self.outbound(family), self.inbound(family)];
            if self.setup.initiator == Initiator::Stock {
                pipes.reverse();
            }
            for pipe in pipes {
                pipe.carry(b"hello").unwrap();
            }
        }
    }

    pub fn warm_up(&self, gateway: &Gateway) {
        self.establish();
        if !self.setup.dataplane.ports.is_empty() {
            wait_for_fast_path(&self.near, &self.far, || gateway.status().unwrap());
        }
    }

    /// Adds a site for stock WireGuard, and makes it and `ours` each other's peers.
    pub fn add_peer_site(&self, number: u8, ours: &mut Tunnel, outer: Family) -> (Site, Tunnel) {
        let site = self.router.add_site(number, &Veth::WIRE).unwrap();
        let mut theirs = Tunnel::new(&site);
        theirs.peers.push(ours.as_peer(&self.near, None));
        ours.peers.push(theirs.as_peer(&site, Some(outer)));
        (site, theirs)
    }

    /// Adds a site as a peer of the near gateway's own tunnel.
    pub fn add_peer(&mut self, number: u8, outer: Family) -> (Site, Tunnel) {
        let mut ours = self.ours.clone();
        let added = self.add_peer_site(number, &mut ours, outer);
        self.ours = ours;
        added
    }

    /// Starts the near gateway as the hub between the far site and a new one, with both sessions.
    pub fn start_hub(&mut self) -> (Gateway, Site, Stock) {
        let (other, mut theirs) = self.add_peer(2, Family::V6);
        theirs.peers[0].allowed_ips.extend(self.far.prefixes());
        let stock = Stock::usual(&other.gateway, &theirs).unwrap();
        self.theirs.peers[0].allowed_ips.extend(other.prefixes());
        self.stock.apply(&self.theirs).unwrap();
        let gateway = self.start();
        // Only the hub knows endpoints.
        for spoke in [&self.far, &other] {
            let pipe = Pipe::open(&self.near.host(Family::V4), &spoke.host(Family::V4));
            pipe.unwrap().carry(b"hello").unwrap();
        }
        (gateway, other, stock)
    }

    /// A second tunnel for the near gateway, to a new site.
    pub fn add_second_tunnel(&self) -> (Tunnel, Site, Stock) {
        let mut ours = Tunnel::new(&self.near);
        ours.listen_port += 1;
        ours.addresses.clear();
        let (site, theirs) = self.add_peer_site(2, &mut ours, self.setup.outer);
        let stock = Stock::usual(&site.gateway, &theirs).unwrap();
        (ours, site, stock)
    }
}

/// Sends until both directions of both families take the fast path. Order is kept only within one
/// path, and the first packets take the kernel path while the gateway learns its next hops.
pub fn wait_for_fast_path(near: &Site, far: &Site, status: impl Fn() -> Status) {
    wait_for("the fast path", || {
        let before = status().packets;
        for family in Family::BOTH {
            let (near, far) = (near.host(family), far.host(family));
            Pipe::open(&near, &far)?.carry(b"there")?;
            Pipe::open(&far, &near)?.carry(b"back")?;
        }
        let moved = wait_for("the counters to show four packets", || {
            let moved = status().packets.since(before);
            Ok((moved.fast.total() + moved.kernel.total() >= 4).then_some(moved))
        })?;
        Ok((moved.kernel.total() == 0).then_some(()))
    })
    .unwrap();
}

/// The first status that satisfies `is_ready`. A packet may arrive just before it is counted.
pub fn wait_for_status(
    gateway: &Gateway,
    what: &str,
    is_ready: impl Fn(&Status) -> bool,
) -> Status {
    wait_for(what, || Ok(Some(gateway.status()?).filter(&is_ready))).unwrap()
}

/// The first status of a port that satisfies `is_ready`.
#[track_caller]
pub fn wait_for_port(
    gateway: &Gateway,
    name: &str,
    is_ready: impl Fn(&PortStatus) -> bool,
) -> PortStatus {
    let port = || Ok(Some(gateway.status()?.port(name)?.clone()).filter(&is_ready));
    wait_for(&format!("the port {name}"), port).unwrap()
}

/// The `status` file of each of a process's threads.
pub fn threads(process: u32) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let status = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status")).ok();
    threads.flatten().filter_map(status).collect()
}

/// The type of the WireGuard message in `frame`.
pub fn message_type(frame: &UdpFrame) -> Option<u32> {
    frame.payload.first_chunk().copied().map(u32::from_le_bytes)
}

/// The output of `ip ARGUMENTS`.
pub fn ip(namespace: &Namespace, arguments: &str) -> String {
    run(namespace, &format!("ip {arguments}"))
}

/// The bytes and packets of a device, in the direction `"rx"` or `"tx"`.
pub fn link_counts(namespace: &Namespace, device: &str, direction: &str) -> (u64, u64) {
    let text = ip(namespace, &format!("-json -stats link show {device}"));
    let json: serde_json::Value = serde_json::from_str(&text).unwrap();
    let count = |what: &str| json[0]["stats64"][direction][what].as_u64().unwrap();
    (count("bytes"), count("packets"))
}

/// The output of a command that must succeed, and whose words need no quotes.
pub fn run(namespace: &Namespace, line: &str) -> String {
    let mut words = line.split(' ');
    let finished = namespace.run(words.next().unwrap(), words).unwrap();
    finished
        .success()
        .unwrap_or_else(|error| panic!("`{line}`: {error}"))
}

/// The output of a shell script that must succeed.
pub fn shell(namespace: &Namespace, script: &str) -> String {
    let finished = namespace.run("sh", ["-ec", script]).unwrap();
    finished.success().unwrap()
}

/// Sets a device `"down"` or `"up"`. It keeps its addresses.
pub fn set_link(namespace: &Namespace, name: &str, state: &str) {
    let keep_addresses = format!("ipv6/conf/{name}/keep_addr_on_down");
    namespace.sysctl(&keep_addresses, "1").unwrap();
    ip(namespace, &format!("link set {name} {state}"));
}

/// All that a gateway could leave in a namespace: devices with their XDP programs, addresses,
/// routes and rules.
pub fn snapshot(namespace: &Namespace) -> String {
    [
        "address",
        "-4 route show table all",
        "-6 route show table all",
        "-4 rule",
        "-6 rule",
    ]
    .map(|arguments| ip(namespace, arguments))
    .concat()
}

/// Waits until the namespace's [`snapshot`] is `expected`.
#[track_caller]
pub fn wait_for_snapshot(namespace: &Namespace, expected: &str) {
    let is_expected = || Ok((snapshot(namespace) == expected).then_some(()));
    if wait_for("the host to be as it was", is_expected).is_err() {
        assert_eq!(snapshot(namespace), expected);
    }
}

/// A device's MAC, as `ip` writes it.
pub fn mac_text(link: &Link) -> String {
    let octets = link.mac().unwrap().map(|octet| format!("{octet:02x}"));
    octets.join(":")
}
