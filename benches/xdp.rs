//! Times the XDP program for one packet, in a throw-away namespace with real routes. Needs root.
//!
//! BPF_PROG_TEST_RUN runs the program repeatedly on one frame, which stays in the cache. The
//! program is given no socket, because a redirection would change the frame; so that cost is not
//! included. The program caches the route of a packet to encrypt, but not of a packet that is
//! routed elsewhere, so those rows show the cost of a route lookup.

use tightwire_io::xdp::{InterfaceSettings, RpFilter};
use tightwire_tests::xdp::frames::{V4, V6};
use tightwire_tests::xdp::gateway::{Gateway, PASSED, PLAIN, PORT, SEALED};

const ROUNDS: usize = 21;
const REPEATS: u32 = 200_000;

fn main() {
    let mut gateway = Gateway::new();
    println!("Measured in memory. Medians of {ROUNDS} rounds, in ns a packet.");
    let (off, strict) = (RpFilter::Off, RpFilter::Strict);
    let [v4_other, v6_other] = [V4, V6].map(|family| family.plain().to(family.peer));
    for (name, packet, verdict, rp_filter) in [
        ("to encrypt, IPv4", V4.plain(), PLAIN, off),
        ("the same with rp_filter", V4.plain(), PLAIN, strict),
        ("to encrypt, IPv6", V6.plain(), PLAIN, off),
        ("routed elsewhere, IPv4", v4_other, PASSED, off),
        ("routed elsewhere, IPv6", v6_other, PASSED, off),
        ("to decrypt, IPv4", V4.sealed(), SEALED, off),
        ("to decrypt, IPv6", V6.sealed(), SEALED, off),
    ] {
        let port = InterfaceSettings { rp_filter, ..PORT };
        gateway.set_port(port);
        gateway.expect(verdict, name, packet.frame());
        gateway.set_port(InterfaceSettings {
            nic_index: 0,
            ..port
        });
        let mut times = [(); ROUNDS].map(|()| gateway.time(&packet.frame(), REPEATS));
        times.sort();
        println!("{name:24} {:4}", times[ROUNDS / 2].as_nanos());
    }
}
