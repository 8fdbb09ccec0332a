//! Times the XDP program for one packet, in a throw-away namespace with real routes. Needs root.
//!
//! `BPF_PROG_TEST_RUN` runs the program repeatedly on one frame, which stays in the CPU's cache. The
//! program caches its verdict on a flow that it takes. A packet that is routed elsewhere shows the
//! cost of the lookups.

use tightwire_io::xdp::timing::{mac_of_tagged_frame, time_empty_program};
use tightwire_io::xdp::{InterfaceSettings, RpFilter};
use tightwire_meter::{Payloads, median};
use tightwire_tests::xdp::frames::{V4, V6};
use tightwire_tests::xdp::gateway::{Gateway, PASSED, PLAIN, PORT, SEALED};

const ROUNDS: usize = 11;
const REPEATS: u32 = 400_000;

fn main() {
    let mut gateway = Gateway::new();
    let mut payloads = Payloads::new(&[48]);
    let empty = time_empty_program().unwrap();
    println!(
        "Measured in memory, less the {empty} ns of an empty program. Medians of {ROUNDS} rounds."
    );
    println!("{:24} {:>4} over bare seal of 48 B", "", "ns");
    let (off, strict) = (RpFilter::Off, RpFilter::Strict);
    let [v4_other, v6_other] = [V4, V6].map(|family| family.plain().to(family.peer));
    for (name, packet, verdict, rp_filter) in [
        ("to encrypt, IPv4", V4.plain(), PLAIN, off),
        ("the same with rp_filter", V4.plain(), PLAIN, strict),
        ("to encrypt, IPv6", V6.plain(), PLAIN, off),
        ("to decrypt, IPv4", V4.sealed(), SEALED, off),
        ("to decrypt, IPv6", V6.sealed(), SEALED, off),
        ("routed elsewhere, IPv4", v4_other, PASSED, off),
        ("routed elsewhere, IPv6", v6_other, PASSED, off),
    ] {
        let mac = verdict.map_or(PORT.mac, mac_of_tagged_frame);
        gateway.set_port(InterfaceSettings {
            mac,
            rp_filter,
            ..PORT
        });
        let frame = packet.frame().write(0, &mac);
        gateway.expect(verdict, name, frame.clone());
        let round = |_| {
            let ns = gateway.time(verdict, &frame, REPEATS).as_nanos() as f64 - empty;
            (ns, ns / payloads.bare_seal())
        };
        let (times, ratios): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
        println!("{name:24} {:4} {:.2}", median(times), median(ratios));
    }
}
