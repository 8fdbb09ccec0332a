//! Rounds of traffic, rekeys, reloads and link flaps, after which nothing has grown and every frame
//! is accounted for. `cargo xtask soak` runs the long form.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tightwire_protocol::limits::{ERASE_AFTER_TIME, REKEY_AFTER_TIME};
use tightwire_tests::checks::STREAM;
use tightwire_tests::memory_dump::{MemoryDump, session_keys};
use tightwire_tests::network::{Family, LAN, Site, WAN};
use tightwire_tests::operator::idle_peer;
use tightwire_tests::overload::{assert_recovers, get_through};
use tightwire_tests::rig::{
    Network, Setup, run, set_link, threads, wait_for_fast_path, wait_for_port, wait_for_status,
};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Frames, Gateway, Peer, Stock, Tunnel, wait_for};

const FEWEST_ROUNDS: usize = 4;
/// The shortest round in the long form, which keeps its CPU load low.
const PACE: Duration = Duration::from_secs(8);
/// The datagrams of each round, in each direction and for each of two sites.
const DATAGRAMS: u64 = 500;
/// Peers that each round adds and removes.
const IDLE_PEERS: u8 = 100;
/// The growth allowed for heap fragmentation, and for frames that are touched for the first time.
const SLACK_KIB: u64 = 1024;

/// A further site, whose gateway is stock WireGuard.
struct Spoke {
    site: Site,
    tunnel: Tunnel,
    stock: Stock,
}

struct Soak {
    /// The far site of this network rekeys only by the protocol's timers.
    network: Network,
    /// This spoke forgets its session in each round.
    rekeying: Spoke,
    gateway: Gateway,
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    /// Anonymous memory, which excludes the frames and the executable's pages.
    private_kib: u64,
    frames_kib: u64,
    descriptors: u64,
    threads: u64,
}

impl Spoke {
    fn new(network: &mut Network, number: u8) -> Self {
        let (site, mut tunnel) = network.add_peer(number, Family::V6);
        tunnel.peers[0] = network.ours.as_peer(&network.near, Some(Family::V6));
        let stock = Stock::usual(&site.gateway, &tunnel).unwrap();
        Self {
            site,
            tunnel,
            stock,
        }
    }

    fn forget_peer(&self) {
        let (name, key) = (&self.tunnel.name, self.tunnel.peers[0].public_key);
        run(
            &self.site.gateway,
            &format!("wg set {name} peer {key} remove"),
        );
    }
}

impl Soak {
    fn round(&self) {
        self.rekey();
        self.reload();
        self.flap();
        self.carry_traffic();
    }

    fn rekey(&self) {
        let (spoke, near) = (&self.rekeying, &self.network.near);
        let before = self.gateway.status().unwrap().handshakes.completed;
        spoke.forget_peer();
        spoke.stock.apply(&spoke.tunnel).unwrap();
        get_through(&Pipe::open(&spoke.site.host(Family::V4), &near.host(Family::V4)).unwrap());
        wait_for_status(&self.gateway, "a rekey", |it| {
            it.handshakes.completed > before
        });
    }

    /// Uses new keys each time, so that any memory kept for a removed peer accumulates.
    fn reload(&self) {
        let (network, mut more) = (&self.network, self.network.ours.clone());
        let idle_peers = (0..IDLE_PEERS).map(|number| Peer {
            endpoint: network.ours.peers[0].endpoint,
            ..idle_peer(&format!("10.1.{number}.0/24"))
        });
        more.peers.extend(idle_peers);
        network.reload(&more);
        assert_eq!(self.gateway.status().unwrap().peers.len(), more.peers.len());
        let added = idle_peer("::/0").public_key;
        network.wg("set", &format!("peer {added} allowed-ips 10.2.0.0/16"));
        network.reload(&network.ours);
    }

    /// The WAN loses its carrier. The LAN is down for so long that all NICs are bound anew, twice.
    fn flap(&self) {
        let (network, gateway) = (&self.network, &self.gateway);
        let (router, pipe) = (network.router.namespace(), network.outbound(Family::V4));
        set_link(router, "site0", "down");
        (0..100).for_each(|_| pipe.send(b"in vain").unwrap());
        network.set_lan("down");
        let lan = network.near.gateway.link(LAN).unwrap();
        wait_for("the LAN to be released", || {
            // The release takes seconds, and frequent polling would dominate the CPU load.
            thread::sleep(Duration::from_millis(200));
            Ok((!lan.has_xdp_program()?).then_some(()))
        })
        .unwrap();
        set_link(router, "site0", "up");
        network.set_lan("up");
        let ends = [
            network.router.link(&network.near),
            network.near.gateway.link(WAN),
        ];
        (ends.into_iter()).for_each(|end| end.unwrap().wait_until_usable().unwrap());
        for port in [LAN, WAN] {
            wait_for_port(gateway, port, |it| it.path == "copy");
        }
    }

    fn carry_traffic(&self) {
        let (near, status) = (&self.network.near, || self.gateway.status().unwrap());
        for site in [&self.network.far, &self.rekeying.site] {
            for family in Family::BOTH {
                get_through(&Pipe::open(&near.host(family), &site.host(family)).unwrap());
            }
            wait_for_fast_path(near, site, status);
            let (near, far) = (near.host(Family::V4), site.host(Family::V4));
            let before = status().packets;
            for (from, to) in [(&near, &far), (&far, &near)] {
                let tally = STREAM.run(from, to, |sent| sent < DATAGRAMS).unwrap();
                assert_eq!((tally.delivered, tally.lost), (DATAGRAMS, 0));
            }
            wait_for_status(&self.gateway, "the fast path's counts", |it| {
                it.packets.since(before).fast.total() > DATAGRAMS
            });
        }
    }

    /// Waits until no frame is in use, and returns the total number of frames.
    fn frames_at_rest(&self) -> usize {
        let Frames {
            total,
            free,
            receiving,
            ..
        } = wait_for_status(&self.gateway, "rest", |it| {
            (it.frames.processing, it.frames.sending) == (0, 0)
        })
        .frames;
        assert_eq!(free + receiving, total);
        total
    }

    /// Takes the minimum of a few samples, since the gateway opens files briefly.
    fn usage(&self) -> Usage {
        let process = self.gateway.id();
        let least = |look: &dyn Fn() -> u64| {
            let looks = (0..5).inspect(|_| thread::sleep(Duration::from_millis(5)));
            looks.map(|_| look()).min().unwrap()
        };
        let kib = |field: &str| {
            let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
            let rest = status.split_once(field).unwrap().1;
            rest.split_whitespace().next().unwrap().parse().unwrap()
        };
        // The log starts a temporary thread when it suppresses lines.
        let is_lasting = |status: &&String| !status.starts_with("Name:\tlog\n");
        Usage {
            private_kib: least(&|| kib("RssAnon:")),
            frames_kib: least(&|| kib("RssShmem:")),
            descriptors: least(&|| {
                fs::read_dir(format!("/proc/{process}/fd")).unwrap().count() as u64
            }),
            threads: least(&|| threads(process).iter().filter(is_lasting).count() as u64),
        }
    }
}

/// Compares the last quarter with the second, because the first fills caches and tables.
fn assert_no_growth(usages: &[Usage]) {
    let quarter = usages.len() / 4;
    let (early, late) = (
        &usages[quarter..2 * quarter],
        &usages[usages.len() - quarter..],
    );
    let compare = |what: &str, slack: u64, pick: fn(&Usage) -> u64| {
        let [early, late] = [early, late].map(|part| part.iter().map(pick).min().unwrap());
        println!("{what}: {early} in the second quarter, {late} in the last");
        assert!(late <= early + slack, "{what} has grown");
    };
    compare("private KiB", SLACK_KIB, |it| it.private_kib);
    compare("KiB of frames", SLACK_KIB, |it| it.frames_kib);
    compare("descriptors", 0, |it| it.descriptors);
    compare("threads", 0, |it| it.threads);
}

#[test]
fn nothing_grows_and_no_frame_is_lost() {
    let minutes = env::var("TIGHTWIRE_SOAK_MINUTES").map_or(0, |it| it.parse().unwrap());
    let (start, length) = (Instant::now(), Duration::from_mins(minutes));
    let mut network = Setup::ON_VETH.network();
    let [rekeying, silent] = [2, 3].map(|number| Spoke::new(&mut network, number));
    let gateway = network.start();
    network.warm_up(&gateway);
    let expiring = session_keys(&network, &gateway, &silent.site);
    silent.forget_peer();
    let silent_since = Instant::now();
    let soak = Soak {
        network,
        rekeying,
        gateway,
    };

    let (frames, mut usages) = (soak.frames_at_rest(), Vec::new());
    let mut steady_handshakes = Vec::new();
    while usages.len() < FEWEST_ROUNDS || start.elapsed() < length {
        let next = Instant::now() + PACE.min(length);
        soak.round();
        assert_eq!(soak.frames_at_rest(), frames);
        steady_handshakes.push(soak.gateway.status().unwrap().peers[0].latest_handshake);
        let usage = soak.usage();
        println!("{:>5} s: {usage:?}", start.elapsed().as_secs());
        usages.push(usage);
        thread::sleep(next.saturating_duration_since(Instant::now()));
    }
    assert_recovers(&soak.network, &soak.gateway);
    steady_handshakes.dedup();
    let (rekeys, status) = (steady_handshakes.len() - 1, soak.gateway.status().unwrap());
    println!(
        "{} rounds, {} handshakes ({rekeys} by the timers), {frames} frames, {:?}",
        usages.len(),
        status.handshakes.completed,
        status.packets,
    );
    assert!(rekeys as u64 >= length.as_secs() / REKEY_AFTER_TIME.as_secs() / 2);
    assert_eq!(status.warnings, [""; 0]);
    assert_no_growth(&usages);

    if silent_since.elapsed() > ERASE_AFTER_TIME + PACE {
        let dump = MemoryDump::of(soak.gateway.id());
        (expiring.iter()).for_each(|key| assert_eq!(dump.mappings_with(key), [""; 0]));
        println!("the keys of the peer that fell silent are gone from memory");
    }
}
