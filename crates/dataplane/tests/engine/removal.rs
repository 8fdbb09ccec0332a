//! Peers that come and go while the lanes run.

use tightwire_dataplane::{DropReason, PeerRef, Threads, Update};
use tightwire_engine_rig::*;
use tightwire_packet::PrefixTable;

fn remove_peer(site: &mut Gateway) {
    let (tunnel, peer) = (TUNNEL, PEER);
    let indices = site.tunnels[0].remove_peer(peer);
    assert!(!indices.is_empty());
    site.handle.remove_peer(PeerRef { tunnel, peer }, indices);
    site.handle.send(Update::AllowedIps(
        TUNNEL,
        std::sync::Arc::new(PrefixTable::default()),
    ));
}

#[test]
fn a_removed_peer_carries_nothing_and_its_number_is_reused() {
    for setup in Setup::default().all_designs() {
        let mut rig = Rig::connected(setup);
        remove_peer(&mut rig.sites[A]);
        assert_eq!(rig.seal(A, &[small(A, Family::V4)]), []);
        rig.send(B, &[small(B, Family::V4)]);
        rig.assert_arrived(A, &[], 0);
        assert_eq!(
            rig.drops(A),
            [(DropReason::UnknownIndex, 1), (DropReason::NoPeer, 1)]
        );
        rig.settle();
        assert_eq!(rig.sites[A].handle.add_peer(TUNNEL), PEER);
    }
}

#[test]
fn a_number_is_not_reused_while_a_stalled_lane_has_a_packet_for_it() {
    let mut rig = Rig::connected(Setup::default().with(Threads::inline(2), 1));
    let (now, site) = (rig.now, &mut rig.sites[A]);
    site.arrive_on_lan(TUNNEL, &small(A, Family::V4).bytes());
    site.lanes[0].poll(now);
    assert_eq!(site.frames_in_flight(), 1);

    remove_peer(site);
    for _ in 0..20 {
        site.lanes[0].poll(now);
        site.control(now);
    }
    assert_ne!(site.handle.add_peer(TUNNEL), PEER);
    rig.settle();
    assert_eq!(rig.drops(A), [(DropReason::NoEndpoint, 1)]);
    assert_eq!(rig.sites[A].handle.add_peer(TUNNEL), PEER);
}
