//! A client that opens flows without end takes nothing from the others.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fs, thread};

use tightwire_tests::firewall::{counters, run};
use tightwire_tests::network::{Family, LAN, Site};
use tightwire_tests::offload::Protocol::Tcp;
use tightwire_tests::offload::*;
use tightwire_tests::rig::{Network, Setup, exclusive_cpus, shell};
use tightwire_tests::traffic::{Tap, UdpFrame};
use tightwire_tests::{Gateway, Stock, Tunnel, slowdown, wait_until, wait_up_to};

/// The greedy client opens this many flows at a time, each to another port.
const BLOCK: usize = 256;
/// A flow that is idle for 10 s leaves the table.
const REFRESH: Duration = Duration::from_secs(4);
/// The other client's server port, whose packets a rule counts while they cross Linux.
const OTHERS: u16 = 5001;

/// A hub whose near host sends one-way UDP to the far site, while another spoke does ordinary work.
struct Hub {
    network: Network,
    gateway: Gateway,
    spoke: Site,
    spokes_tunnel: Tunnel,
    stock: Stock,
}

impl Hub {
    fn start() -> Self {
        let mut network = Setup::ON_VETH.stateful_network();
        let (spoke, mut spokes_tunnel) = network.add_peer(2, Family::V4);
        spokes_tunnel.peers[0] = network.ours.as_peer(&network.near, Some(Family::V4));
        let stock = Stock::usual(&spoke.gateway, &spokes_tunnel).unwrap();
        run(
            &network,
            &format!("nft add rule inet test first tcp dport {OTHERS} counter"),
        );
        let gateway = network.start_established();
        // The router drops the data messages for the far side, which then needs no CPU.
        let far = network.far.outside(Family::V4).address;
        shell(
            network.router.namespace(),
            &format!(
                "nft 'table ip sink {{ chain early {{ type filter hook prerouting priority 0
                     ip daddr {far} udp dport 51820 @th,64,8 4 drop; }}; }}'"
            ),
        );
        Self {
            network,
            gateway,
            spoke,
            spokes_tunnel,
            stock,
        }
    }

    /// The number of flows in the table, and its limit.
    fn table(&self) -> (usize, usize) {
        let offload = self.gateway.status().unwrap().offload;
        (offload.flows, offload.limit)
    }

    fn resident_mib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.gateway.id())).unwrap();
        let line = status.lines().find_map(|it| it.strip_prefix("RssAnon:"));
        line.unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse::<u64>()
            .unwrap()
            >> 10
    }

    /// Opens a connection from the other spoke, and uses it until Linux no longer sees it.
    fn offloaded_connection(&self) -> Connection {
        let [from, to] = [&self.spoke, &self.network.near].map(|it| it.host(Family::V4));
        let connection = Tcp.dial(&from, &to).port(OTHERS).open();
        wait_until("the other client's flow to be offloaded", || {
            self.seen_by_linux(|| (0..20).for_each(|_| connection.exchange())) == 0
        });
        connection
    }

    fn seen_by_linux(&self, traffic: impl FnOnce()) -> u64 {
        let before = counters(&self.network)[0];
        traffic();
        counters(&self.network)[0] - before
    }

    /// The spoke forgets its session. Its first initiation must be answered.
    fn assert_handshake(&self, connection: &Connection) {
        let before = self.gateway.status().unwrap().handshakes;
        let (name, key) = (
            &self.spokes_tunnel.name,
            self.network.ours.private_key.public_key(),
        );
        shell(
            &self.spoke.gateway,
            &format!("wg set {name} peer {key} remove"),
        );
        self.stock.apply(&self.spokes_tunnel).unwrap();
        connection.exchange();
        let after = self.gateway.status().unwrap().handshakes;
        assert_eq!(after.initiations_received, before.initiations_received + 1);
    }

    /// Runs `work` while the near host opens up to `flows` flows, and keeps them all in use.
    fn beside_greedy_client(&self, flows: usize, work: impl FnOnce() + Send) {
        let (near, far) = self.network.hosts(Family::V4);
        let host = &self.network.near.host_link;
        let tap = Tap::open(host).unwrap();
        let mut frame = UdpFrame {
            destination_mac: self.network.near.gateway.link(LAN).unwrap().mac().unwrap(),
            source_mac: host.mac().unwrap(),
            source: SocketAddr::new(near.address, 0),
            destination: SocketAddr::new(far.address, 0),
            ttl: 64,
            payload: Vec::new(),
        };
        let mut send = |block: usize| {
            frame.source.set_port(10_000 + block as u16);
            for port in 0..BLOCK {
                frame.destination.set_port(10_000 + port as u16);
                tap.inject(&frame).unwrap();
            }
        };
        thread::scope(|scope| {
            let work = scope.spawn(work);
            let (blocks, mut refreshed) = (flows.div_ceil(BLOCK), Instant::now());
            // Later passes give the flows that the gateway has missed another chance.
            for number in (0..).take_while(|_| !work.is_finished()) {
                for _ in 0..6 {
                    send(number % blocks);
                    thread::sleep(Duration::from_millis(2));
                }
                if refreshed.elapsed() > REFRESH {
                    refreshed = Instant::now();
                    for block in 0..blocks.min(number) {
                        send(block);
                        thread::sleep(Duration::from_micros(500));
                    }
                }
            }
        });
    }

    /// While the greedy client offers `offered` flows, the table grows to `wanted`, and the other
    /// spoke's flows and handshakes go on as before.
    fn assert_fair(&self, offered: usize, wanted: usize, limit: Duration) {
        let older = self.offloaded_connection();
        let (start, memory) = (Instant::now(), self.resident_mib());
        self.beside_greedy_client(offered, || {
            let is_full = || {
                older.exchange();
                Ok((self.table().0 >= wanted).then_some(()))
            };
            let seen = self.seen_by_linux(|| {
                let outcome = wait_up_to(limit, &format!("{wanted} flows"), is_full);
                outcome.unwrap_or_else(|error| panic!("{error}: {:?}", self.table()));
            });
            let (took, grown) = (start.elapsed(), self.resident_mib() - memory);
            println!("{wanted} flows took {took:.1?}, and {grown} MiB more than {memory} MiB");
            assert_eq!(seen, 0, "the older flow was pushed out");
            self.assert_handshake(&self.offloaded_connection());
        });
    }
}

#[test]
fn a_client_that_keeps_opening_flows_disturbs_no_other_flow_and_no_handshake() {
    let _cpus = exclusive_cpus();
    let wanted = 5000 / slowdown() as usize;
    Hub::start().assert_fair(100_000, wanted, Duration::from_secs(60));
}

#[test]
#[ignore = "too long for CI; `cargo xtask soak` runs it"]
fn a_quarter_of_a_million_flows_fit_and_one_client_cannot_take_the_last_places() {
    let _cpus = exclusive_cpus();
    let hub = Hub::start();
    // Conntrack's usual limit is 262,144 entries.
    hub.assert_fair(260_000, 250_000, Duration::from_secs(600));
    let (flows, limit) = hub.table();
    assert!(flows < limit - 4096, "{flows} of {limit}");
}
