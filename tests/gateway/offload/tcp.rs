//! An offloaded connection is as well guarded as conntrack would have it, and closes properly.

use tightwire_tests::checks::assert_fast;
use tightwire_tests::firewall::{moved_by, run};
use tightwire_tests::network::{Family, Nic};
use tightwire_tests::offload::Protocol::Tcp;
use tightwire_tests::offload::flags::*;
use tightwire_tests::offload::*;
use tightwire_tests::rig::{Network, Setup, exclusive_cpus, wait_for_status};
use tightwire_tests::{Gateway, wait_until};

const CLIENT: usize = CraftedConnection::CLIENT;
const SERVER: usize = CraftedConnection::SERVER;
/// The errors of a wrong guess, all far beyond any window of these connections.
const ERRORS: [u32; 3] = [1 << 28, 1 << 31, 15 << 28];
/// The payload of each guessed segment.
const GUESS: &[u8] = b"this segment was only a guess";

/// An offloaded connection from the far host, with a place to send from beside each end.
struct Target<'a> {
    network: &'a Network,
    gateway: &'a Gateway,
    connection: Connection,
    ends: [TcpEnd; 2],
    entry: u32,
}

impl<'a> Target<'a> {
    fn new(network: &'a Network, gateway: &'a Gateway, family: Family) -> Self {
        let (near, far) = network.hosts(family);
        let it = Tcp.connect(&far, &near);
        wait_for_offload(gateway, &it);
        Self {
            network,
            gateway,
            ends: [
                TcpEnd::new(&network.far, it.source, it.destination),
                TcpEnd::new(
                    &network.near,
                    it.translated_destination,
                    it.translated_source,
                ),
            ],
            entry: conntrack::entry(network, Tcp, it.source).unwrap().id,
            connection: it,
        }
    }

    /// A segment with these flags and the right numbers for `side`.
    fn next_segment(&self, side: usize, flags: u8) -> Segment {
        self.connection.exchange();
        let [sent, _] = self.ends[side].traffic();
        let last = sent.last().unwrap();
        Segment {
            sequence: last.end(),
            acknowledged: last.acknowledged,
            flags,
            payload: GUESS.into(),
        }
    }

    fn guesses(&self, side: usize, flags: u8) -> [Segment; 3] {
        let right = self.next_segment(side, flags);
        ERRORS.map(|error| Segment {
            sequence: right.sequence.wrapping_add(error),
            ..right.clone()
        })
    }

    /// The connection keeps its entry and its mapping, on the fast path and through Linux.
    #[track_caller]
    fn assert_unharmed(&self, after: &str) {
        println!("{}: {after}", self.connection);
        wait_for_offload(self.gateway, &self.connection);
        wait_until("the entry to be established", || {
            self.connection.exchange();
            let entry = conntrack::entry(self.network, Tcp, self.connection.source).unwrap();
            assert_eq!(entry.id, self.entry);
            entry.is_established() && entry.seconds_left > 3600
        });
        // A change of the rules hands the connection back to Linux for a moment.
        run(self.network, "nft add rule inet test first counter");
        wait_for_offload(self.gateway, &self.connection);
    }
}

fn assert_guesses_are_dropped(setup: Setup) {
    let (network, gateway) = setup.connect_stateful();
    for family in Family::BOTH {
        let target = Target::new(&network, &gateway, family);
        for side in [CLIENT, SERVER] {
            let kinds = [RST, RST | ACK, FIN | ACK, ACK];
            let mut guesses = kinds.map(|flags| target.guesses(side, flags)).concat();
            let mut ahead = target.next_segment(side, ACK);
            ahead.acknowledged = ahead.acknowledged.wrapping_add(ERRORS[0]);
            guesses.push(ahead);

            let (before, end) = (gateway.status().unwrap(), &target.ends[side]);
            guesses.iter().for_each(|it| end.inject(&end.packet(it)));
            wait_for_status(&gateway, "each guess to be dropped", |status| {
                status.drops_since(&before).get("out_of_window") == Some(&(guesses.len() as u64))
            });
            assert_fast(moved_by(&gateway, 1, || target.connection.exchange()));
            let [_, mut arrived] = target.ends[1 - side].traffic();
            arrived.retain(|it| it.payload == GUESS);
            assert_eq!(arrived, []);
            target.assert_unharmed("guesses on the fast path");
        }
        target.connection.close();
        conntrack::wait_until_closed(&network, target.connection.source);
    }
}

#[test]
fn guessed_resets_fins_and_data_are_dropped() {
    assert_guesses_are_dropped(Setup::FAST);
}

#[test]
fn guesses_are_dropped_where_the_directions_are_on_different_lanes() {
    let setup = Setup::FAST.on(Nic::Usual { queues: 4 });
    let setup = setup.with_dataplane_options(&["lanes = 4"]);
    assert_guesses_are_dropped(setup.with_threading("rss"));
}

/// The fast path leaves these packets to Linux, whose conntrack no longer knows the windows.
#[test]
fn guesses_that_reach_conntrack_do_not_end_the_connection() {
    let (network, gateway) = Setup::FAST.connect_stateful();
    for family in Family::BOTH {
        let target = Target::new(&network, &gateway, family);
        // From the far host, a packet passes the far gateway first.
        for (side, last_hop) in [(CLIENT, 2), (SERVER, 1)] {
            let end = &target.ends[side];
            for guess in target.guesses(side, RST) {
                let fragments = end.packet(&guess).fragments(24);
                fragments.iter().for_each(|it| end.inject(it));
            }
            target.assert_unharmed("fragmented resets");

            for guess in target.guesses(side, RST) {
                let mut packet = end.packet(&guess);
                packet.set_ttl(last_hop);
                end.inject(&packet);
            }
            target.assert_unharmed("resets whose TTL ends at the gateway");

            for (flags, what) in [(FIN | ACK | URG, "urgent FINs"), (SYN, "SYNs")] {
                for guess in target.guesses(side, flags) {
                    end.inject(&end.packet(&guess));
                }
                target.assert_unharmed(what);
            }
        }
        target.connection.close();
        conntrack::wait_until_closed(&network, target.connection.source);
    }
}

fn open_and_offload(gateway: &Gateway, connection: &mut CraftedConnection, initial: [u32; 2]) {
    connection.open(initial);
    wait_for_only_fast(gateway, "the crafted connection", 2, || {
        connection.exchange()
    });
}

#[test]
fn a_true_reset_after_3_gib_arrives_and_closes_the_entry() {
    const STEP: u32 = 128 << 20;
    let (network, gateway) = Setup::FAST.connect_stateful();
    for (family, side) in Family::BOTH.into_iter().zip([CLIENT, SERVER]) {
        let mut connection = CraftedConnection::new(&network, family);
        // The numbers wrap around on the way.
        open_and_offload(&gateway, &mut connection, [3 << 30; 2]);
        assert_fast(moved_by(&gateway, 24, || {
            for _ in 0..24 {
                connection.skip(side, STEP);
                connection.send(side, ACK, b"data");
                connection.send(1 - side, ACK, b"");
            }
        }));
        connection.send(side, RST, b"");
        conntrack::wait_until_closed(&network, connection.source());
        wait_for_no_flow(&gateway, connection.source());
    }
}

#[test]
#[ignore = "too long for CI; `cargo xtask soak` runs it"]
fn a_reset_after_a_real_transfer_of_3_gib_arrives_and_closes_the_entry() {
    let _cpus = exclusive_cpus();
    let (network, gateway) = Setup::FAST.connect_stateful();
    let (near, far) = network.hosts(Family::V4);
    let connection = Tcp.connect(&far, &near);
    wait_for_offload(&gateway, &connection);
    assert_fast(moved_by(&gateway, 1000, || connection.upload(3 << 30)));
    let source = connection.source;
    connection.reset();
    conntrack::wait_until_closed(&network, source);
}

#[test]
fn fins_and_resets_close_the_entry_and_a_half_closed_connection_goes_on() {
    let (network, gateway) = Setup::FAST.connect_stateful();
    for (near, far) in Family::BOTH.map(|family| network.hosts(family)) {
        for (from, to) in [(&near, &far), (&far, &near)] {
            let [closed, reset] = [(); 2].map(|()| Tcp.connect(from, to));
            let sources = [closed.source, reset.source];
            for connection in [&closed, &reset] {
                wait_for_offload(&gateway, connection);
                connection.transfer(1 << 20);
            }
            reset.reset();
            closed.half_close(&closed.server, &closed.client);
            closed.upload(1 << 20);
            closed.half_close(&closed.client, &closed.server);
            for source in sources {
                conntrack::wait_until_closed(&network, source);
                wait_for_no_flow(&gateway, source);
            }
        }
    }
}

#[test]
fn a_tuple_can_be_used_again_at_once() {
    let (network, gateway) = Setup::FAST.connect_stateful();
    let endings: [&[_]; _] = [
        &[(CLIENT, FIN | ACK), (SERVER, FIN | ACK), (CLIENT, ACK)],
        &[(CLIENT, RST)],
        &[(SERVER, FIN | ACK), (CLIENT, FIN | ACK), (SERVER, ACK)],
        &[(SERVER, RST | ACK)],
    ];
    for family in Family::BOTH {
        let mut connection = CraftedConnection::new(&network, family);
        open_and_offload(&gateway, &mut connection, [0; 2]);
        for (number, ending) in (1..).zip(endings) {
            println!("{family:?}: {ending:?}");
            for &(side, flags) in ending {
                connection.send(side, flags, b"");
            }
            // Each connection's numbers are outside the windows of the one before.
            let initial = [0x7000_0000u32, 0x9000_0000].map(|it| it.wrapping_mul(number));
            open_and_offload(&gateway, &mut connection, initial);
            let entry = conntrack::entry(&network, Tcp, connection.source()).unwrap();
            assert!(entry.is_established(), "{entry:?}");
        }
    }
}
