//! Computes tables of rates from two statuses of a tunnel.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::hash::Hash;
use std::time::Duration;

use super::cell::Cell;
use super::table::Column::{Left, Right};
use super::table::Table;
use crate::api::status::{Directions, Peer, Port, RULE_REASON, SlowRule, Status, Thread};
use crate::text::{escape, list};

/// Wide enough for every column.
const PLAIN_WIDTH: usize = 300;

pub struct Report {
    pub name: String,
    pub summary: String,
    /// Traffic, drops, threads, queues and peers, and then the kernel path if flows are offloaded.
    pub tables: Vec<Table>,
}

impl Report {
    /// `before` is an earlier status and its age. Without it, the rates are blank.
    pub fn new(status: &Status, before: Option<(&Status, Duration)>, unix_time: u64) -> Self {
        let delta = Delta {
            status,
            before: before.map(|(status, _)| status),
            seconds: before.map(|(_, elapsed)| elapsed.as_secs_f64()),
        };
        let peers = delta.peer_rates();
        let (port, threading, crypto) = (status.listen_port, &status.threading, &status.crypto);
        let mut summary = format!("port {port}, threading {threading}, cipher {crypto}");
        let mut tables = vec![
            delta.traffic(&peers),
            delta.drops(),
            delta.threads(),
            delta.queues(),
            peer_table(peers, unix_time),
        ];
        if status.offload.active {
            summary += &format!(", offloaded flows: {}", status.offload.flows);
            tables.push(delta.kernel_path());
        }
        if let Some(health) = status.health.as_ref().filter(|it| !it.healthy) {
            summary = format!("{health}; {summary}");
        }
        Self {
            name: escape(&status.name),
            summary: escape(&summary),
            tables,
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.name, self.summary)?;
        for table in &self.tables {
            writeln!(f, "\n{}", table.title)?;
            for line in table.lines(&table.sorted(None), PLAIN_WIDTH) {
                f.write_str("  ")?;
                (line.spans.iter()).try_for_each(|span| f.write_str(&span.content))?;
                f.write_str("\n")?;
            }
        }
        Ok(())
    }
}

struct Delta<'a> {
    status: &'a Status,
    before: Option<&'a Status>,
    seconds: Option<f64>,
}

/// The rates are in bits per second.
struct PeerRates<'a> {
    peer: &'a Peer,
    sent: Option<f64>,
    received: Option<f64>,
}

impl<'a> Delta<'a> {
    /// A counter that is new, or lower than before, has restarted from zero.
    fn rate(&self, now: f64, before: Option<f64>) -> Option<f64> {
        let start = before.filter(|&before| before <= now).unwrap_or(0.0);
        Some((now - start) / self.seconds.filter(|&seconds| seconds > 0.0)?)
    }

    fn rate_of<T>(&self, now: &T, before: Option<&T>, read: impl Fn(&T) -> u64) -> Option<f64> {
        self.rate(read(now) as f64, before.map(|before| read(before) as f64))
    }

    /// Sorted with the busiest peer first.
    fn peer_rates(&self) -> Vec<PeerRates<'a>> {
        let before = self.before.iter().flat_map(|status| &status.peers);
        let before: HashMap<_, _> = before.map(|peer| (&peer.public_key, peer)).collect();
        let rates = |peer: &'a Peer| {
            let before = before.get(&peer.public_key).copied();
            let bits = |bytes: fn(&Peer) -> u64| Some(8.0 * self.rate_of(peer, before, bytes)?);
            PeerRates {
                peer,
                sent: bits(|peer| peer.tx_bytes),
                received: bits(|peer| peer.rx_bytes),
            }
        };
        let mut peers = Vec::from_iter(self.status.peers.iter().map(rates));
        let both = |it: &PeerRates| it.sent.unwrap_or(0.0) + it.received.unwrap_or(0.0);
        peers.sort_by(|a, b| both(b).total_cmp(&both(a)));
        peers
    }

    fn traffic(&self, peers: &[PeerRates]) -> Table {
        let row = |name, bits: fn(&PeerRates) -> Option<f64>, count: fn(&Directions) -> u64| {
            let bits = self.seconds.map(|_| peers.iter().filter_map(bits).sum());
            let fast = self.rate_of(self.status, self.before, |it| count(&it.packets.fast));
            let kernel = self.rate_of(self.status, self.before, |it| count(&it.packets.kernel));
            let share = fast.zip(kernel).map(|(it, other)| it / (it + other));
            vec![
                Cell::text(name),
                Cell::or_blank(bits, Cell::Number),
                Cell::or_blank(fast, Cell::Number),
                Cell::or_blank(kernel, Cell::Number),
                Cell::or_blank(share.filter(|share| share.is_finite()), Cell::Share),
            ]
        };
        Table {
            title: "Traffic",
            columns: &[
                Left("action"),
                Right("bit/s"),
                Right("fast p/s"),
                Right("kernel p/s"),
                Right("fast"),
            ],
            rows: vec![
                row("encrypt", |peer| peer.sent, |packets| packets.encrypted),
                row("decrypt", |peer| peer.received, |packets| packets.decrypted),
            ],
        }
    }

    /// The counters that are not zero, each with its rate and total, and the fastest first.
    fn growing<K: Hash + Eq>(
        &self,
        counters: impl Fn(&Status) -> Vec<(K, u64)>,
        rate_cell: fn(f64) -> Cell,
    ) -> impl Iterator<Item = (K, Cell, Cell)> {
        let before: HashMap<_, _> = self.before.into_iter().flat_map(&counters).collect();
        let row = |(key, count): (K, u64)| {
            let rate = self.rate_of(&count, before.get(&key), |&count| count);
            let rate = Cell::or_blank(rate, rate_cell);
            (key, rate, Cell::Number(count as f64))
        };
        let seen = counters(self.status).into_iter().filter(|it| it.1 > 0);
        let mut rows = Vec::from_iter(seen.map(row));
        rows.sort_by(|a, b| a.1.compare(&b.1).then(a.2.compare(&b.2)));
        rows.into_iter()
    }

    fn drops(&self) -> Table {
        let row = |(cause, rate, total)| vec![Cell::Text(cause), rate, total];
        Table {
            title: "Drops",
            columns: &[Left("cause"), Right("p/s"), Right("total")],
            rows: self.growing(losses, Cell::Loss).map(row).collect(),
        }
    }

    fn kernel_path(&self) -> Table {
        let row = |((reason, rule), rate, total)| {
            let rule = Cell::or_blank(rule, Cell::Text);
            vec![Cell::Text(reason), rate, total, rule]
        };
        Table {
            title: "Kernel path, estimated",
            columns: &[Left("reason"), Right("p/s"), Right("total"), Left("rule")],
            rows: self.growing(slow_packets, Cell::Number).map(row).collect(),
        }
    }

    fn threads(&self) -> Table {
        let row = |thread: &Thread| {
            let mut before = self.before.iter().flat_map(|status| &status.threads);
            let before = before.find(|it| it.name == thread.name);
            let load = self.rate(thread.busy_seconds, before.map(|it| it.busy_seconds));
            let rate = |count: fn(&Thread) -> u64| {
                Cell::or_blank(self.rate_of(thread, before, count), Cell::Number)
            };
            let cpus = (!thread.cpus.is_empty()).then(|| list(&thread.cpus));
            vec![
                Cell::text(&thread.name),
                Cell::or_blank(load, Cell::Load),
                rate(|thread| thread.packets),
                rate(|thread| thread.handed_over),
                rate(|thread| thread.batches_helped),
                Cell::or_blank(cpus, Cell::Text),
            ]
        };
        Table {
            title: "Threads",
            columns: &[
                Left("thread"),
                Left("load"),
                Right("p/s"),
                Right("handed/s"),
                Right("helped/s"),
                Left("cpus"),
            ],
            rows: self.status.threads.iter().map(row).collect(),
        }
    }

    fn queues(&self) -> Table {
        let row = |port: &Port, queue: usize| {
            let mut before = self.before.iter().flat_map(|status| &status.ports);
            let before = before.find(|it| it.name == port.name);
            let rate = |counts: fn(&Port) -> &[u64]| {
                let before = before.and_then(|port| counts(port).get(queue));
                self.rate_of(counts(port).get(queue)?, before, |&count| count)
            };
            vec![
                match port.rx_packets.len() {
                    0 => Cell::text(&port.name),
                    _ => Cell::Text(format!("{}/{queue}", port.name)),
                },
                Cell::text(&port.path),
                Cell::or_blank(rate(|port| &port.rx_packets), Cell::Number),
                Cell::or_blank(rate(|port| &port.rx_overflows), Cell::Loss),
                Cell::or_blank(port.reason.as_ref(), Cell::text),
            ]
        };
        // A port on the kernel path has no AF_XDP queue, but still gets a row.
        let rows = (self.status.ports.iter())
            .flat_map(|port| (0..port.rx_packets.len().max(1)).map(move |queue| row(port, queue)));
        Table {
            title: "Queues",
            columns: &[
                Left("queue"),
                Left("path"),
                Right("p/s"),
                Right("lost/s"),
                Left("reason"),
            ],
            rows: rows.collect(),
        }
    }
}

/// The tunnel's drops, and those of the ports.
fn losses(status: &Status) -> Vec<(String, u64)> {
    let of_port = |port: &Port| {
        let overflows = port.rx_overflows.iter().sum();
        [("rx_overflows", overflows), ("tx_drops", port.tx_drops)]
            .map(|(cause, count)| (format!("{} {cause}", port.name), count))
    };
    let of_ports = status.ports.iter().flat_map(of_port);
    status.drops.clone().into_iter().chain(of_ports).collect()
}

/// The kernel path's packets for each reason, and for each rule that the status names.
fn slow_packets(status: &Status) -> Vec<((String, Option<String>), u64)> {
    let of_reason = |(reason, &packets): (&String, &u64)| {
        let rule = (reason == RULE_REASON).then(|| "all rules together".into());
        ((reason.clone(), rule), packets)
    };
    let of_rule = |it: &SlowRule| ((RULE_REASON.into(), Some(it.rule.clone())), it.packets);
    let of_reasons = status.offload.kernel_packets.iter().map(of_reason);
    let of_rules = status.offload.rules.iter().map(of_rule);
    of_reasons.chain(of_rules).collect()
}

fn peer_table(peers: Vec<PeerRates>, unix_time: u64) -> Table {
    let row = |rates: PeerRates| {
        let peer = rates.peer;
        vec![
            Cell::text(peer.title()),
            Cell::or_blank(peer.addresses().next(), Cell::Text),
            Cell::or_blank(rates.sent, Cell::Number),
            Cell::or_blank(rates.received, Cell::Number),
            match (peer.silent_since, peer.latest_handshake) {
                (Some(_), _) => Cell::Silent,
                (None, 0) => Cell::Age(f64::MAX),
                (None, at) => Cell::Age(unix_time.saturating_sub(at) as f64),
            },
            Cell::or_blank(peer.recent_loss(), |share| Cell::LostShare {
                share,
                is_high: peer.is_lossy(),
            }),
            Cell::or_blank(peer.rtt_ms, Cell::Milliseconds),
            Cell::or_blank(peer.endpoint, Cell::text),
            Cell::Number(peer.source_not_allowed as f64),
            Cell::Number(peer.tx_bytes as f64),
            Cell::Number(peer.rx_bytes as f64),
            Cell::or_blank(peer.lane, Cell::text),
        ]
    };
    Table {
        title: "Peers",
        columns: &[
            Left("peer"),
            Left("address"),
            Right("tx bit/s"),
            Right("rx bit/s"),
            Right("handshake"),
            Right("loss"),
            Right("rtt"),
            Left("endpoint"),
            Right("refused"),
            Right("tx bytes"),
            Right("rx bytes"),
            Right("lane"),
        ],
        rows: peers.into_iter().map(row).collect(),
    }
}
