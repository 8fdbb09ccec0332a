//! Damaged packets on every ingress. None may panic, and each is counted exactly once.

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use tightwire_dataplane::{Counters, DropReason, Ingress, Target};
use tightwire_engine_rig::*;
use tightwire_packet::Ecn;

const ROUNDS: u64 = 60;
const BURST: u64 = 200;

/// Mostly harms the headers, so that the packet gets past some checks.
fn damage(random: &mut StdRng, mut bytes: Vec<u8>) -> Vec<u8> {
    for _ in 0..random.random_range(0..4) {
        let at = random.random_range(0..bytes.len().min(72));
        bytes[at] = random.random::<u8>() >> random.random_range(0..8);
    }
    match random.random_range(0..10) {
        0 => bytes.truncate(random.random_range(1..=bytes.len().min(90))),
        1 => bytes.resize(random.random_range(1..=1700), 0xff),
        2 => random.fill_bytes(&mut bytes),
        _ => {}
    }
    bytes
}

fn total(counters: &Counters) -> u64 {
    let passed = [counters.fast, counters.kernel].map(|path| path.encrypted + path.decrypted);
    let dropped = DropReason::ALL.iter().map(|&reason| counters.drops(reason));
    dropped.chain(passed).sum()
}

fn feed(rig: &mut Rig, random: &mut StdRng) {
    let (family, len) = (
        Family::BOTH[random.random_range(0..2)],
        random.random_range(48..400),
    );
    let [plain, answer] = [A, B].map(|side| packet(side, TUNNEL, family, len, 0).bytes());
    let authentic = rig.sealed_by_bare_peer(&answer);
    let authentic_garbage = rig.sealed_by_bare_peer(&damage(random, answer));
    let site = &mut rig.sites[A];
    let (from, ecn) = (site.endpoint(), Ecn::from_tos(random.random()));
    match random.random_range(0..6) {
        0 => {
            let virtual_nic = random.random();
            site.arrive(
                LAN,
                TUNNEL,
                Ingress::PortPlain { virtual_nic },
                &damage(random, plain),
            );
        }
        1 => site.arrive_on_tun(&damage(random, plain)),
        2 => site.arrive(
            WAN,
            TUNNEL,
            Ingress::PortSealed { device: 0 },
            &damage(random, authentic.bytes()),
        ),
        3 => (site.ports()).arrive_on_socket(TUNNEL, from, ecn, &damage(random, authentic.payload)),
        4 => site.arrive_on_wan(rig.now, &authentic_garbage),
        _ => (site.ports()).arrive_on_socket(TUNNEL, from, ecn, &authentic_garbage.payload),
    }
}

#[test]
fn garbage_is_counted_and_leaves_the_tunnel_working() {
    for (setup, seed) in Setup::default().all_designs().into_iter().zip(1..) {
        let mut random = StdRng::seed_from_u64(seed);
        let mut rig = Rig::with_bare_peer(Setup {
            outer: Family::BOTH[seed as usize % 2],
            split_umems: seed > 1,
            ..setup
        });
        // A packet for a tunnel would be counted on its way in and on its way out.
        rig.sites[A].route(1500, |routing| {
            routing.forwarding.rp_filter = false;
            (routing.routes).retain(|(_, target)| !matches!(target, Target::Tunnel { .. }));
        });
        let before = total(&rig.counters(A));
        for _ in 0..ROUNDS {
            (0..BURST).for_each(|_| feed(&mut rig, &mut random));
            let site = &mut rig.sites[A];
            site.poll_until_idle(rig.now);
            // A damaged payload is still forwarded, so what leaves cannot be checked independently.
            (0..site.lanes.len()).for_each(|lane| site.queue(lane).drain(LAN, |_| {}));
            site.work(rig.now);
        }
        assert_eq!(total(&rig.counters(A)) - before, ROUNDS * BURST);
        assert!(rig.drops(A).len() >= 6, "the damage reaches few checks");

        // A damaged outer header may have moved the endpoint, and this brings it back.
        let answer = small(B, Family::V4);
        let datagram = rig.sealed_by_bare_peer(&answer.bytes());
        rig.deliver(A, &[datagram]);
        rig.assert_arrived(A, &[answer], 1);
        rig.send(A, &packets(A, 3));
        assert_eq!(rig.bare_peer().opened.len(), 3);
    }
}
