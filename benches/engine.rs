//! The whole engine path in memory on one core, ring to ring, against bare seal.
//!
//! Two gateways have shaken hands. A full receive ring of packets goes through the one and then the
//! other, and each packet that comes out is compared with the one that went in. Only the polls of
//! the lane in question are timed, not the copying that stands for a NIC's DMA.
//!
//! The frames cycle through a UMEM of the real size, so the lane finds none of them in its
//! first-level cache. The yardsticks work on payloads that lie close together.

use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use criterion::{Criterion, Throughput};
use ipnet::IpNet;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tightwire_benches::{RatioTable, Sample};
use tightwire_crypto::Backend;
use tightwire_dataplane::geometry::RX_RING;
use tightwire_dataplane::{Ingress, TunnelId};
use tightwire_engine_rig::wire::ethernet;
use tightwire_engine_rig::*;
use tightwire_meter::{Direction, Payloads};
use tightwire_packet::PrefixTable;
use tightwire_protocol::data::Header;

/// The packets in one sample.
const BURST: usize = RX_RING;

/// Seven, four and one of the IP packets of 40, 576 and 1420 bytes.
const IMIX: &[usize] = &[40, 40, 40, 40, 40, 40, 40, 576, 576, 576, 576, 1420];

struct Case {
    name: &'static str,
    /// The lengths of the inner packets, used in random order. Inner and outer family are the same.
    lengths: &'static [usize],
    setup: Setup,
}

fn cases() -> [Case; 6] {
    let case = |name, lengths, edit: fn(&mut Setup)| {
        let mut setup = Setup::default();
        edit(&mut setup);
        Case {
            name,
            lengths,
            setup,
        }
    };
    [
        case("48 B", &[48], |_| {}),
        case("IMIX", IMIX, |_| {}),
        case("1420 B", &[1420], |_| {}),
        case("48 B, IPv6", &[48], |setup| setup.outer = Family::V6),
        case("48 B, 64 tunnels", &[48], |setup| setup.tunnels = 64),
        case("1420 B, two UMEMs", &[1420], |setup| {
            setup.split_umems = true
        }),
    ]
}

impl Case {
    fn packets(&self) -> Vec<(TunnelId, Packet)> {
        let mut random = StdRng::seed_from_u64(1);
        let nth = |number| {
            let tunnel = TunnelId(random.random_range(0..self.setup.tunnels));
            let len = *self.lengths.choose(&mut random).unwrap();
            (tunnel, packet(A, tunnel, self.setup.outer, len, number))
        };
        (0..BURST).map(nth).collect()
    }
}

struct Gateways {
    rig: Rig,
    /// Each packet's tunnel, its frame on A's LAN, and the frame that B's LAN must get.
    burst: Vec<(TunnelId, Vec<u8>, Vec<u8>)>,
}

impl Gateways {
    fn new(case: &Case) -> Gateways {
        let (mut rig, packets) = (Rig::connected(case.setup), case.packets());
        // Once independently, which also checks the outer headers and their checksums.
        for (tunnel, packet) in &packets {
            rig.sites[A].arrive_on_lan(*tunnel, &packet.bytes());
        }
        rig.settle();
        assert_eq!(rig.sites[B].take_lan().len(), BURST);

        let header = ethernet(GATEWAY_MAC, HOST_MAC, case.setup.outer);
        let frame =
            |packet: &Packet, hops| [&header[..], &packet.after_hops(hops).bytes()].concat();
        let frames = |(tunnel, packet)| (tunnel, frame(&packet, 0), frame(&packet, 2));
        let burst = packets.into_iter().map(frames).collect();
        Gateways { rig, burst }
    }

    fn sample(&mut self, direction: Direction) -> Sample {
        let (now, [a, b]) = (self.rig.now, &mut self.rig.sites);
        let poll = |site: &mut Gateway| Sample::of(BURST, || while site.poll(now) {});

        for (tunnel, frame, _) in &self.burst {
            let ingress = Ingress::PortPlain { virtual_nic: false };
            a.ports().arrive(LAN, *tunnel, ingress, frame);
        }
        let encrypting = poll(a);

        let mut tunnels = self.burst.iter().map(|&(tunnel, ..)| tunnel);
        a.ports().drain(WAN, |frame| {
            (b.ports()).arrive(
                WAN,
                tunnels.next().unwrap(),
                Ingress::PortSealed { device: 0 },
                frame,
            );
        });
        let decrypting = poll(b);

        let mut expected = self.burst.iter().map(|(.., frame)| &frame[..]);
        (b.ports()).drain(LAN, |frame| assert_eq!(Some(frame), expected.next()));
        assert_eq!(expected.len(), 0, "packets were lost");
        match direction {
            Direction::Encrypt => encrypting,
            Direction::Decrypt => decrypting,
        }
    }
}

fn yardstick(nanos_a_packet: f64) -> Sample {
    Sample {
        elapsed: Duration::from_secs_f64(nanos_a_packet * BURST as f64 / 1e9),
        packets: BURST,
    }
}

/// Looks up random addresses, each of which lies in one of `prefixes` random prefixes.
fn lookups(family: Family, prefixes: usize) -> impl FnMut() -> Sample {
    let mut random = StdRng::seed_from_u64(2);
    let mut prefix = || {
        let address: IpAddr = match family {
            Family::V4 => Ipv4Addr::from_bits(random.random()).into(),
            Family::V6 => Ipv6Addr::from_bits(random.random()).into(),
        };
        IpNet::new(address, [24, 64][family as usize]).unwrap()
    };
    let nets: Vec<_> = (0..prefixes).map(|_| prefix()).collect();
    let table: PrefixTable<_> = nets.iter().copied().zip(0u32..).collect();
    let mut address = || nets.choose(&mut random).unwrap().addr();
    let addresses: Vec<_> = (0..64 * BURST).map(|_| address()).collect();
    let mut starts = (0..addresses.len()).step_by(BURST).cycle();
    move || {
        let burst = &addresses[starts.next().unwrap()..][..BURST];
        Sample::of(BURST, || {
            for &address in burst {
                black_box(table.lookup(address).unwrap());
            }
        })
    }
}

/// All that a transport does for an authentic message: finding its keypair, the replay window, the
/// check for roaming and the timers' notes. `scramble` reorders counters within a burst.
fn replay_checks(scramble: u64) -> impl FnMut() -> Sample {
    let mut rig = Rig::with_bare_peer(Setup::default());
    let message = rig.seal(A, &packets(A, 1)).remove(0).payload;
    let receiver = Header::parse(&message).unwrap().receiver;
    let mut transport = std::mem::take(&mut rig.bare_peer().transport);
    let (now, from) = (rig.now, *transport.endpoint().unwrap());
    let mut counters = (BURST as u64..).map(move |counter| counter ^ scramble);
    move || {
        Sample::of(BURST, || {
            for counter in counters.by_ref().take(BURST) {
                let header = black_box(Header { receiver, counter });
                transport.accept(now, header, 48, black_box(&from)).unwrap();
            }
        })
    }
}

/// Returns the workload unless a filter on the command line leaves it out.
fn measure<W>(
    criterion: &mut Criterion,
    (group, name): (&str, &str),
    mut prepare: impl FnMut() -> W,
    sample: impl Fn(&mut W) -> Sample,
) -> Option<W> {
    let mut workload = None;
    let mut group = criterion.benchmark_group(group);
    group.throughput(Throughput::Elements(1));
    group.bench_function(name, |bencher| {
        let workload = workload.get_or_insert_with(&mut prepare);
        // One iteration is one packet, so that criterion prints the cost of that.
        bencher.iter_custom(|packets| {
            let bursts = packets.div_ceil(BURST as u64);
            let elapsed: Duration = (0..bursts).map(|_| sample(workload).elapsed).sum();
            elapsed.mul_f64(packets as f64 / (bursts * BURST as u64) as f64)
        });
    });
    workload
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .sample_size(20)
        .nresamples(10_000)
        .configure_from_args();

    for (family, name) in [(Family::V4, "IPv4"), (Family::V6, "IPv6")] {
        for prefixes in [2, 1000, 100_000] {
            let name = format!("{name}, {prefixes} prefixes");
            measure(
                &mut criterion,
                ("lookup", &name),
                || lookups(family, prefixes),
                |run| run(),
            );
        }
    }
    for (name, scramble) in [("in order", 0), ("reordered", 0x2a5)] {
        measure(
            &mut criterion,
            ("replay", name),
            || replay_checks(scramble),
            |run| run(),
        );
    }

    let mut against_bare_seal = RatioTable::new("bare seal");
    let mut against_cipher = RatioTable::new("cipher alone");
    for (verb, direction) in [
        ("encrypt", Direction::Encrypt),
        ("decrypt", Direction::Decrypt),
    ] {
        for case in cases() {
            let (prepare, sample) = (
                || Gateways::new(&case),
                |pair: &mut Gateways| pair.sample(direction),
            );
            let Some(mut gateways) = measure(&mut criterion, (verb, case.name), prepare, sample)
            else {
                continue;
            };
            let (label, mut payloads) =
                (format!("{verb} {}", case.name), Payloads::new(case.lengths));
            against_cipher.compare(
                &label,
                || yardstick(payloads.batch_cipher(direction)),
                || sample(&mut gateways),
            );
            against_bare_seal.compare(
                label,
                || yardstick(payloads.bare_seal()),
                || sample(&mut gateways),
            );
        }
    }
    criterion.final_summary();

    let backend = Backend::best();
    println!("\nThe engine path against its {backend} cipher: the difference is its own cost.");
    println!("{against_cipher}");
    println!("The engine path against aws-lc-rs sealing the same payloads one by one.");
    println!("{against_bare_seal}");
}
