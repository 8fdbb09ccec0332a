//! What the XDP program takes for a packet, in a throw-away namespace with real routes. Needs root.
//!
//! The kernel runs it again and again on one frame, in the cache. It finds no socket, since it would
//! otherwise change the frame; so the redirection is left to the driver's cost. It remembers the
//! route of a frame to encrypt, but not that of one for elsewhere, which so shows a lookup's cost.

use tightwire_io::xdp::{InterfaceSettings, RpFilter};
use tightwire_tests::xdp::frames::{V4, V6};
use tightwire_tests::xdp::gateway::{Gateway, PASSED, PLAIN, PORT, SEALED};

const ROUNDS: usize = 21;
const REPEATS: u32 = 200_000;

fn main() {
    let mut gateway = Gateway::new();
    println!("Measured in memory. Medians of {ROUNDS} rounds, in ns a packet.");
    for (name, packet, verdict, rp_filter) in [
        ("to encrypt, IPv4", V4.plain(), PLAIN, RpFilter::Off),
        (
            "the same with rp_filter",
            V4.plain(),
            PLAIN,
            RpFilter::Strict,
        ),
        ("to encrypt, IPv6", V6.plain(), PLAIN, RpFilter::Off),
        (
            "routed elsewhere, IPv4",
            V4.plain().to(V4.peer),
            PASSED,
            RpFilter::Off,
        ),
        (
            "routed elsewhere, IPv6",
            V6.plain().to(V6.peer),
            PASSED,
            RpFilter::Off,
        ),
        ("to decrypt, IPv4", V4.sealed(), SEALED, RpFilter::Off),
        ("to decrypt, IPv6", V6.sealed(), SEALED, RpFilter::Off),
    ] {
        let port = InterfaceSettings { rp_filter, ..PORT };
        gateway.set_port(port);
        gateway.expect(verdict, name, packet.frame());
        gateway.set_port(InterfaceSettings { slot: 0, ..port });
        let mut times = [(); ROUNDS].map(|()| gateway.time(&packet.frame(), REPEATS));
        times.sort();
        println!("{name:24} {:4}", times[ROUNDS / 2].as_nanos());
    }
}
