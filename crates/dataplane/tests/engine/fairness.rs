//! A flood takes from others no more than it must.

use std::time::Duration;

use tightwire_dataplane::{BATCH, DropReason, Threads, TunnelId};
use tightwire_engine_rig::*;

const POLLS: usize = 400;
/// The polls that the lane needs to notice the overload.
const WARM_UP: usize = 100;
const LIGHT: TunnelId = TunnelId(1);

/// In the time that a lane needs to seal a batch, `load` batches arrive for one peer, and among
/// them `light` packets for another. Returns the packets sent for each, and the number shed.
fn overload(threads: Threads, load: usize, light: usize) -> ([usize; 2], u64) {
    let setup = Setup {
        tunnels: 2,
        ..Setup::default()
    };
    let mut rig = Rig::connected(setup.with(threads, 1));
    let [heavy, other] = [TUNNEL, LIGHT].map(|it| packet(A, it, Family::V4, 48, 0).bytes());
    let (site, mut sent) = (&mut rig.sites[A], [0; 2]);
    for poll in 0..WARM_UP + POLLS {
        rig.now += Duration::from_micros(50);
        let place = poll * 37 % (load * BATCH);
        (0..place).for_each(|_| site.arrive_on_lan(TUNNEL, &heavy));
        (0..light).for_each(|_| site.arrive_on_lan(LIGHT, &other));
        (place..load * BATCH).for_each(|_| site.arrive_on_lan(TUNNEL, &heavy));
        // Shedding takes next to no time.
        let mut datagrams = Vec::new();
        while datagrams.len() < BATCH / 2 && site.poll(rig.now) {
            site.drain_queue(0);
            datagrams.extend(site.take_wan());
        }
        for datagram in datagrams.iter().filter(|_| poll >= WARM_UP) {
            sent[usize::from(datagram.to.port() - FIRST_PORT)] += 1;
        }
    }
    (sent, site.counters(rig.now).drops(DropReason::Overload))
}

#[test]
fn a_light_peer_loses_nothing_behind_a_flood_on_its_queue() {
    for threads in [Threads::SINGLE, Threads::inline(2)] {
        let ([heavy, light], shed) = overload(threads, 4, 1);
        assert!(light >= POLLS - 5 && shed > 0, "{light} {shed}");
        assert!(heavy >= POLLS * BATCH * 9 / 10, "{heavy}");
    }
}

#[test]
fn the_flooder_is_served_however_much_it_sends() {
    let ([heavy, _], _) = overload(Threads::SINGLE, 12, 1);
    assert!(heavy >= POLLS * BATCH * 9 / 10, "{heavy}");
}

#[test]
fn nothing_is_shed_without_someone_to_protect() {
    assert_eq!(overload(Threads::SINGLE, 4, 0), ([POLLS * BATCH, 0], 0));
}

#[test]
fn a_peer_is_not_shed_to_protect_its_own_replies() {
    let mut rig = Rig::connected(Setup::default());
    let heavy = packet(A, TUNNEL, Family::V4, 48, 0).bytes();
    for _ in 0..WARM_UP + POLLS {
        rig.now += Duration::from_micros(50);
        let reply = rig.seal(B, &[small(B, Family::V4)]).remove(0);
        let site = &mut rig.sites[A];
        (0..4 * BATCH).for_each(|_| site.arrive_on_lan(TUNNEL, &heavy));
        site.arrive_on_wan(rig.now, &reply);
        site.poll(rig.now);
        site.drain_queue(0);
        site.take_wan();
        site.take_lan();
    }
    assert_eq!(rig.counters(A).drops(DropReason::Overload), 0);
}
