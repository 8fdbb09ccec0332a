//! Offloaded flows behind a firewall at site B: their permits and their NAT.

use std::net::SocketAddr;
use std::task::Waker;

use tightwire_dataplane::{
    Direction, DropReason, Egress, FlowId, FlowWriter, Ingress, Multipath, NextHop, Sender, Target,
    TunnelId,
};
use tightwire_engine_rig::*;
use tightwire_packet::{Transport, Tuple};

fn behind_firewall(setup: Setup) -> (Rig, FlowWriter) {
    let mut rig = Rig::connected(setup);
    rig.sites[B].route(1500, |routing| routing.forwarding.is_filtered = true);
    let writer = (rig.sites[B].handle).take_flow_writer([3, 5, 7, 11], Waker::noop().clone(), drop);
    (rig, writer.unwrap())
}

fn tuple(packet: &Packet) -> Tuple {
    Tuple {
        transport: Transport::Udp,
        source: packet.from,
        destination: packet.to,
    }
}

/// A packet from A, and the same with both of its ends translated.
fn translated_pair(family: Family) -> (Packet, Packet) {
    let sent = small(A, family);
    let translated = Packet {
        from: SocketAddr::new(host(B, TUNNEL, family, 1), 61000),
        to: SocketAddr::new(host(B, TUNNEL, family, 20), 8080),
        ..sent.clone()
    };
    (sent, translated)
}

fn insert(writer: &mut FlowWriter, (sent, translated): &(Packet, Packet)) -> FlowId {
    (writer.insert([tuple(sent), tuple(translated).inverse()], None)).unwrap()
}

fn permit(writer: &mut FlowWriter, id: FlowId, tunnel: TunnelId, device: u32) {
    let egress = Egress::neighbour(device, HOST_MAC);
    writer.permit(id, Direction::Original, Sender::Peer(tunnel), egress);
}

fn answer(packet: &Packet) -> Packet {
    Packet::new(packet.to, packet.from, b"an answer".into())
}

#[test]
fn a_permitted_flow_is_translated_both_ways_in_every_design() {
    for setup in Setup::default().all_designs() {
        let (mut rig, mut writer) = behind_firewall(setup);
        for family in Family::BOTH {
            let pair = translated_pair(family);
            let id = insert(&mut writer, &pair);
            permit(&mut writer, id, TUNNEL, LAN_DEVICE);
            let (before, (sent, translated)) = (rig.counters(B), pair);
            rig.send(A, &vec![sent.clone(); 200]);
            rig.assert_arrived(B, &vec![translated.clone(); 200], 2);

            let ingress = Ingress::PortOffloaded { virtual_nic: true };
            let unfinished = answer(&translated).bytes_with_unfinished_checksum();
            rig.sites[B].arrive(LAN, TUNNEL, ingress, &unfinished);
            rig.settle();
            rig.assert_arrived(A, &[answer(&sent)], 2);

            let after = rig.counters(B);
            assert_eq!(after.fast.decrypted, before.fast.decrypted + 200);
            assert_eq!(after.fast.encrypted, before.fast.encrypted + 1);
            let traffic = Direction::BOTH.map(|it| writer.traffic(id, it));
            assert_eq!(traffic.map(|it| it.packets), [200, 1]);
            assert_eq!(traffic[0].bytes, 200 * sent.bytes().len() as u64);
        }
    }
}

#[test]
fn without_the_very_permit_linux_gets_the_packet_untranslated() {
    let (mut rig, mut writer) = behind_firewall(Setup::default());
    let pair = translated_pair(Family::V4);
    let id = insert(&mut writer, &pair);
    let withdrawals: [fn(&mut FlowWriter, FlowId); 5] = [
        |writer, id| permit(writer, id, TunnelId(1), LAN_DEVICE),
        |writer, id| permit(writer, id, TUNNEL, WAN_DEVICE),
        |writer, id| writer.revoke(id, Direction::Original),
        |writer, _| writer.revoke_all(),
        |writer, id| writer.retire(id),
    ];
    rig.assert_handed_to_linux(&pair.0);
    for withdraw in withdrawals {
        permit(&mut writer, id, TUNNEL, LAN_DEVICE);
        rig.send(A, std::slice::from_ref(&pair.0));
        rig.assert_arrived(B, std::slice::from_ref(&pair.1), 2);
        withdraw(&mut writer, id);
        rig.assert_handed_to_linux(&pair.0);
    }
}

#[test]
fn a_frame_that_xdp_has_taken_goes_on_until_its_flow_is_removed() {
    let (mut rig, mut writer) = behind_firewall(Setup::default());
    let pair = translated_pair(Family::V6);
    let (id, ingress) = (
        insert(&mut writer, &pair),
        Ingress::PortOffloaded { virtual_nic: false },
    );
    writer.retire(id);
    rig.sites[B].arrive(LAN, TUNNEL, ingress, &answer(&pair.1).bytes());
    rig.settle();
    rig.assert_arrived(A, &[answer(&pair.0)], 2);

    writer.remove(id);
    rig.sites[B].arrive(LAN, TUNNEL, ingress, &answer(&pair.1).bytes());
    rig.settle();
    rig.assert_arrived(A, &[], 2);
    assert_eq!(rig.drops(B), [(DropReason::FlowEnded, 1)]);
}

#[test]
fn a_permit_does_not_stand_in_for_the_allowed_ips() {
    let (mut rig, mut writer) = behind_firewall(Setup::default());
    let mut pair = translated_pair(Family::V4);
    pair.0.from.set_ip(host(A, TUNNEL, Family::V4, 200));
    let id = insert(&mut writer, &pair);
    permit(&mut writer, id, TUNNEL, LAN_DEVICE);
    rig.send(A, &[pair.0]);
    rig.assert_arrived(B, &[], 2);
    assert_eq!(rig.drops(B), [(DropReason::SourceNotAllowed, 1)]);
}

#[test]
fn a_flow_keeps_to_the_multipath_member_that_linux_has_chosen() {
    let (mut rig, mut writer) = behind_firewall(Setup::default());
    let (sent, translated) = translated_pair(Family::V4);
    let chosen = rig.sites[B].hop(Family::V4, 1500);
    let other = NextHop {
        port: WAN,
        device: WAN_DEVICE,
        ..chosen.clone()
    };
    let members = [(9, other), (1, chosen)].map(|(weight, it)| (weight, Target::NextHop(it)));
    let route = (translated.to.ip().into(), Multipath::over(members, true));
    rig.sites[B].route(1500, |routing| {
        routing.forwarding.is_filtered = true;
        routing.routes.push(route);
    });
    for port in 1..50 {
        let mut pair = (sent.clone(), translated.clone());
        pair.0.from.set_port(port);
        pair.1.from.set_port(port);
        let id = insert(&mut writer, &pair);
        permit(&mut writer, id, TUNNEL, LAN_DEVICE);
        rig.send(A, &[pair.0]);
        rig.assert_arrived(B, &[pair.1], 2);
    }
}

#[test]
fn a_redirected_listen_port_is_translated_in_the_outer_headers() {
    for outer in Family::BOTH {
        let setup = Setup {
            outer,
            wan_is_filtered: true,
            ..Setup::default()
        };
        for setup in setup.all_worker_counts() {
            let mut rig = Rig::connected(setup);
            let writer =
                (rig.sites[B].handle).take_flow_writer([1; 4], Waker::noop().clone(), drop);
            let (mut writer, endpoint) = (writer.unwrap(), rig.sites[B].endpoint());
            // B's packets leave from another address and port than its socket has.
            let (theirs, ours) = (rig.sites[A].socket(TUNNEL), rig.sites[B].socket(TUNNEL));
            let public = SocketAddr::new(wan_address(7, outer), 53);
            let tuples = [(theirs, public), (ours, theirs)];
            let tuples = tuples.map(|(from, to)| tuple(&Packet::new(from, to, Vec::new())));
            let id = writer.insert(tuples, None).unwrap();

            let sent = [small(B, Family::V4)];
            assert_eq!(rig.seal(B, &sent)[0].from, ours);
            assert_eq!(rig.counters(B).fast.encrypted, 0);
            let egress = Egress::neighbour(WAN_DEVICE, ROUTER_MAC);
            writer.permit(id, Direction::Reply, Sender::Lanes, egress);
            assert_eq!(rig.seal(B, &sent)[0].from, public);
            assert_eq!(rig.counters(B).fast.encrypted, 1);

            let mut message = rig.seal(A, &[small(A, Family::V4)]).remove(0);
            message.to = public;
            let ingress = Ingress::PortSealed { device: 0 };
            rig.sites[B].arrive(WAN, TUNNEL, ingress, &message.bytes());
            rig.wait(std::time::Duration::from_secs(1));
            rig.assert_arrived(B, &[small(A, Family::V4)], 2);
            assert_eq!(rig.sites[B].endpoint(), endpoint);
            let traffic = writer.traffic(id, Direction::Original);
            assert_eq!(
                (traffic.packets, traffic.bytes),
                (1, message.bytes().len() as u64)
            );
        }
    }
}
