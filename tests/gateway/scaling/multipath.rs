//! One link over three tunnels.

use std::collections::{BTreeMap, BTreeSet};
use std::slice;

use tightwire_tests::cluster::{FLOWS, Flows};
use tightwire_tests::network::{Family, Host, Namespace, Router, Site, Veth};
use tightwire_tests::rig::{DATA, ip, message_type, snapshot, wait_for_snapshot, wait_for_status};
use tightwire_tests::{Dataplane, Gateway, Stock, Tunnel, binary, wait_for, wait_until};

const FIRST_PORT: u16 = 51820;

/// Both gateways hash ports, and have strict reverse-path filters.
struct Sites {
    router: Router,
    near: Site,
    far: Site,
    ours: [Tunnel; 3],
    theirs: [Tunnel; 3],
}

impl Sites {
    fn new() -> Self {
        let router = Router::new().unwrap();
        let [near, far] = [0, 1].map(|number| router.add_site(number, &Veth::WIRE).unwrap());
        let member = |site: &Site, number| {
            site.gateway
                .sysctl("ipv4/fib_multipath_hash_policy", "1")
                .unwrap();
            site.gateway
                .sysctl("ipv6/fib_multipath_hash_policy", "1")
                .unwrap();
            site.gateway.sysctl("ipv4/conf/all/rp_filter", "1").unwrap();
            Tunnel {
                listen_port: FIRST_PORT + number,
                options: vec!["multipath = true".into()],
                ..Tunnel::new(site)
            }
        };
        let [mut ours, mut theirs] = [&near, &far].map(|site| [0, 1, 2].map(|it| member(site, it)));
        for (ours, theirs) in ours.iter_mut().zip(&mut theirs) {
            ours.peers.push(theirs.as_peer(&far, Some(Family::V4)));
            theirs.peers.push(ours.as_peer(&near, None));
        }
        Self {
            router,
            near,
            far,
            ours,
            theirs,
        }
    }

    fn start_stock(&self) -> [Stock; 3] {
        let far = &self.far.gateway;
        let stocks = self
            .theirs
            .each_ref()
            .map(|it| Stock::usual(far, it).unwrap());
        for family in Family::BOTH {
            let via = family.pick("", " via fe80::1");
            let hops = self
                .theirs
                .each_ref()
                .map(|it| format!(" nexthop{via} dev {}", it.name));
            let lan = self.near.lan_address(family, 0);
            ip(far, &format!("route replace {lan}{}", hops.concat()));
        }
        stocks
    }

    fn start(&self) -> Gateway {
        Gateway::start(binary(), &self.near.gateway, &self.ours, Dataplane::COPY).unwrap()
    }

    fn flows(&self, directions: &[(&Site, &Site)]) -> Flows {
        let pair =
            |(from, to): &(&Site, &Site)| Family::BOTH.map(|it| (from.host(it), to.host(it)));
        let pairs: Vec<(Host, Host)> = directions.iter().flat_map(pair).collect();
        let links = [&self.near, &self.far].map(|site| self.router.link(site).unwrap());
        Flows::start(&pairs, &links)
    }

    /// Adds or deletes a rule that drops one member's packets. `verb` is `add` or `del`.
    fn drop_member(&self, verb: &str, member: u16) {
        let rule = format!(
            "rule {verb} ipproto udp dport {} blackhole",
            FIRST_PORT + member
        );
        ip(self.router.namespace(), &rule);
    }

    /// Waits until the near routes of both families have just these members with a carrier.
    #[track_caller]
    fn wait_for_members(&self, members: &[usize]) {
        wait_for_members(&self.near.gateway, &self.far, &self.ours, members);
    }
}

#[track_caller]
fn wait_for_members(gateway: &Namespace, to: &Site, tunnels: &[Tunnel], members: &[usize]) {
    let is_so = |family: Family| {
        let (flag, lan) = (family.pick("-4", "-6"), to.lan_address(family, 0));
        let routes = ip(gateway, &format!("{flag} route show {lan}"));
        let live = String::from_iter(routes.lines().filter(|it| !it.contains("linkdown")));
        let is_live = |&it: &usize| live.contains(&format!("dev {} ", tunnels[it].name));
        (0..tunnels.len())
            .filter(is_live)
            .eq(members.iter().copied())
    };
    wait_until(&format!("the members {members:?}"), || {
        Family::BOTH.into_iter().all(is_so)
    });
}

fn output(gateway: &Gateway, arguments: &[&str]) -> String {
    gateway.command(arguments).unwrap().success().unwrap()
}

/// Waits until each member seals and opens a run of packets on the fast path alone.
#[track_caller]
fn assert_all_are_fast(gateway: &Gateway, members: &[Tunnel]) {
    for member in members {
        let mut before = gateway.status_of(&member.name).unwrap().packets;
        let is_fast = || {
            let now = gateway.status_of(&member.name)?.packets;
            if now.kernel != before.kernel {
                before = now;
            }
            let fast = now.since(before).fast;
            Ok((fast.encrypted.min(fast.decrypted) >= FLOWS as u64).then_some(()))
        };
        wait_for("the fast path", is_fast).unwrap();
    }
}

#[test]
fn flows_to_stock_wireguard_keep_to_one_tunnel_leave_a_dead_one_and_return() {
    let sites = Sites::new();
    let (near, far) = (&sites.near, &sites.far);
    let (_stocks, gateway) = (sites.start_stock(), sites.start());
    sites.wait_for_members(&[0, 1, 2]);
    let inbound = sites.flows(&[(far, near)]);
    for family in Family::BOTH {
        let (from, to) = (near.host(family), far.host(family));
        let flows = Flows::start(&[(from, to)], &[sites.router.link(near).unwrap()]);
        (0..3).for_each(|_| flows.wait_for_all());
        let mut ports_by_flow = BTreeMap::<_, BTreeSet<_>>::new();
        for frame in flows.captured(0) {
            let is_outbound = frame.source.ip() == near.outside(Family::V4).address;
            // Messages of 32 bytes are keepalives.
            if is_outbound && message_type(&frame) == Some(DATA) && frame.payload.len() > 32 {
                let ports = ports_by_flow.entry(frame.payload.len()).or_default();
                ports.insert(frame.source.port());
            }
        }
        assert_eq!(
            ports_by_flow.values().map(BTreeSet::len).sum::<usize>(),
            FLOWS
        );
        assert_eq!(BTreeSet::from_iter(ports_by_flow.values()).len(), 3);
    }
    let outbound = sites.flows(&[(near, far)]);
    inbound.wait_for_all();
    assert_all_are_fast(&gateway, &sites.ours);

    sites.drop_member("add", 1);
    outbound.wait_for_all();
    sites.wait_for_members(&[0, 2]);
    let [alive, dead] = [0, 1].map(|it| sites.ours[it].name.as_str());
    assert!(output(&gateway, &["show", dead]).contains("multipath: dead"));
    assert!(output(&gateway, &["show", alive, "--json"]).contains(r#""multipath": "alive""#));
    assert!(output(&gateway, &["doctor"]).contains(&format!("{dead} is dead")));
    let ends = [near, far].map(|site| site.host(Family::V4).address.to_string());
    assert!(output(&gateway, &["explain", dead, &ends[0], &ends[1]]).contains("fast"));

    sites.drop_member("del", 1);
    sites.wait_for_members(&[0, 1, 2]);
    inbound.wait_for_all();
    assert_all_are_fast(&gateway, &sites.ours);
    outbound.assert_no_plaintext();
}

#[test]
fn processes_share_a_link_on_the_kernel_path_and_both_ends_leave_one_that_is_killed() {
    let sites = Sites::new();
    let (near, far) = (&sites.near, &sites.far);
    let start = |site: &Site, tunnels: &[Tunnel]| {
        Gateway::start(binary(), &site.gateway, tunnels, Dataplane::KERNEL).unwrap()
    };
    let mut theirs = std::thread::scope(|scope| {
        let each = sites.theirs.each_ref();
        let threads = each.map(|it| scope.spawn(move || start(far, slice::from_ref(it))));
        threads.map(|thread| thread.join().unwrap())
    });
    let _ours = start(near, &sites.ours);
    let wait_for_both = |members: &[usize]| {
        sites.wait_for_members(members);
        wait_for_members(&far.gateway, near, &sites.theirs, members);
    };
    wait_for_both(&[0, 1, 2]);
    let flows = sites.flows(&[(near, far), (far, near)]);
    flows.wait_for_all();

    theirs[0].kill().unwrap();
    flows.wait_for_all();
    wait_for_both(&[1, 2]);

    theirs[0].restart().unwrap();
    wait_for_both(&[0, 1, 2]);
    wait_for_status(&theirs[0], "its share", |status| {
        status
            .packets
            .kernel
            .encrypted
            .min(status.packets.kernel.decrypted)
            > FLOWS as u64
    });
    flows.assert_no_plaintext();
}

#[test]
fn nothing_leaks_while_all_members_are_dead_also_from_a_full_tunnel() {
    for is_full in [false, true] {
        let mut sites = Sites::new();
        for tunnel in sites.ours.iter_mut().filter(|_| is_full) {
            tunnel.peers[0].allowed_ips = Family::BOTH.map(Family::everything).into();
        }
        let (near, far) = (&sites.near, &sites.far);
        let assert_is_unreachable = || {
            for family in Family::BOTH {
                let words = format!("route get {}", far.host(family).address);
                let is_refused = || Ok(near.gateway.ip(&words).err());
                let refusal = format!("{:#}", wait_for("the guard", is_refused).unwrap());
                assert!(refusal.contains("No route to host"), "{refusal}");
            }
        };
        let mut gateway = sites.start();
        let flows = sites.flows(&[(near, far)]);
        assert_is_unreachable();
        let _stocks = sites.start_stock();
        flows.wait_for_all();
        gateway.kill().unwrap();
        assert_is_unreachable();
        gateway.restart().unwrap();
        flows.wait_for_all();
        flows.assert_no_plaintext();
    }
}

#[test]
fn the_subnets_of_a_dead_members_addresses_are_guarded() {
    let mut sites = Sites::new();
    for (tunnel, number) in sites.ours.iter_mut().zip(0..) {
        let addresses = [
            format!("100.64.{number}.1/30"),
            format!("fd99:{number}::1/64"),
            "fe80::1/64".into(),
        ];
        tunnel.addresses = addresses.map(|it| it.parse().unwrap()).into();
    }
    let gateway = &sites.near.gateway;
    let assert_is_guarded = || {
        for neighbour in ["100.64.1.2", "fd99:1::2"] {
            let is_refused = || Ok(gateway.ip(&format!("route get {neighbour}")).err());
            let refusal = format!("{:#}", wait_for("the guard", is_refused).unwrap());
            assert!(refusal.contains("No route to host"), "{refusal}");
        }
    };
    let mut running = sites.start();
    assert_is_guarded();
    running.kill().unwrap();
    assert_is_guarded();
}

#[test]
fn members_come_and_go_and_the_last_leaves_nothing() {
    let mut sites = Sites::new();
    let before = snapshot(&sites.near.gateway);
    let (_stocks, gateway) = (sites.start_stock(), sites.start());
    sites.wait_for_members(&[0, 1, 2]);
    let names = sites.ours.each_ref().map(|it| it.name.to_string());
    let reload = |tunnel: &Tunnel| {
        tunnel.name.write_config(&tunnel.to_toml()).unwrap();
        gateway.command(&["reload", tunnel.name.as_str()]).unwrap()
    };

    let prefixes = std::mem::take(&mut sites.ours[1].peers[0].allowed_ips);
    reload(&sites.ours[1]).success().unwrap();
    sites.wait_for_members(&[0, 2]);
    sites.ours[1].peers[0].allowed_ips = prefixes;
    reload(&sites.ours[1]).success().unwrap();
    sites.wait_for_members(&[0, 1, 2]);
    // Linux marks a next hop dead when its device loses its last address.
    sites.ours[1].addresses.clear();
    reload(&sites.ours[1]).success().unwrap();
    assert!(!ip(&sites.near.gateway, "route").contains("dead"));

    for (state, members) in [("down", &[0, 1][..]), ("up", &[0, 1, 2])] {
        ip(
            &sites.near.gateway,
            &format!("link set {} {state}", names[2]),
        );
        sites.wait_for_members(members);
    }
    ip(&sites.near.gateway, &format!("link del {}", names[2]));
    sites.wait_for_members(&[0, 1]);
    output(&gateway, &["down", &names[0]]);
    sites.wait_for_members(&[1]);
    sites.flows(&[(&sites.near, &sites.far)]).wait_for_all();

    for name in [&names[2], &names[1]] {
        output(&gateway, &["down", name]);
    }
    wait_for_snapshot(&sites.near.gateway, &before);
}

#[test]
fn doctor_recommends_a_number_of_tunnels_and_hashing_by_ports() {
    let mut sites = Sites::new();
    let queues = Veth {
        queues: 4,
        ..Veth::WIRE
    };
    sites.near = sites.router.add_site(2, &queues).unwrap();
    let dataplane = Dataplane {
        options: &["lanes = 2"],
        ..Dataplane::COPY
    };
    let mut shared = Some(dataplane.to_toml());
    let mut write = |it: &Tunnel| {
        it.name
            .write_config(&(it.to_toml() + &shared.take().unwrap_or_default()))
    };
    let files = sites.ours.each_ref().map(|it| write(it).unwrap());
    let arguments = [&["doctor".into()], &files[..]].concat();
    let said = sites.near.gateway.run(binary(), arguments).unwrap().stdout;
    for words in [
        "has 3 tunnels; with 4 receive queues and 2 lanes, the recommended number is 4",
        "run: sysctl -w net.ipv4.fib_multipath_hash_policy=1",
    ] {
        assert_eq!(said.matches(words).count(), 1, "{said}");
    }
}
