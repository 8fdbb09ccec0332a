//! The XDP program's per-CPU cache of a flow's route.

use std::thread;
use std::time::Duration;

use tightwire_io::xdp::Kind;
use tightwire_tests::xdp::frames::{Packet, TCP, V4, V6};
use tightwire_tests::xdp::gateway::*;

const SECOND: Verdict = taken(Kind::Plain, SECOND_TUNNEL);
/// The cache may expire during any single attempt.
const ATTEMPTS: usize = 20;

fn on_one_cpu() -> Gateway {
    tightwire_host::topology::set_affinity(&[rustix::thread::sched_getcpu()]).unwrap();
    Gateway::new()
}

/// Makes single test runs, since the kernel sleeps after a run with a repeat count.
fn flood(gateway: &Gateway, packet: &Packet) {
    (0..50).for_each(|_| _ = gateway.receive(gateway.lan, 0, &packet.frame()));
}

#[test]
fn the_cache_never_confuses_similar_flows_or_lengths() {
    let gateway = on_one_cpu();
    for selector in ["ipproto 6", "dport 53", "iif lan tos 0x10"] {
        crate::plain::divert(selector);
    }
    ip("rule add from 192.0.2.9 table 7
        -6 rule add from 2001:db8::9 table 7");
    for family in [V4, V6] {
        let plain = || family.plain();
        for (verdict, case, packet) in [
            (PLAIN, "the same", plain()),
            (SECOND, "protocol", plain().protocol(TCP)),
            (SECOND, "port", plain().port(53)),
            (SECOND, "TOS", plain().tos(0x10)),
            (SECOND, "source", plain().from(family.peer)),
            (SECOND, "destination", plain().to(family.second_remote)),
            (PASSED, "too long", plain().total_len(TUNNEL_MTU + 1)),
        ] {
            for _ in 0..ATTEMPTS {
                flood(&gateway, &plain());
                gateway.expect(verdict, case, packet.frame());
            }
        }
    }
}

#[test]
fn a_route_is_cached_but_not_beyond_a_tick() {
    let (gateway, packet) = (on_one_cpu(), V4.plain());
    let set_forwarding =
        |value| std::fs::write("/proc/sys/net/ipv4/conf/lan/forwarding", value).unwrap();
    let is_remembered = |_| {
        set_forwarding("1");
        flood(&gateway, &packet);
        set_forwarding("0");
        gateway.receive(gateway.lan, 0, &packet.frame()) == PLAIN
    };
    assert!((0..ATTEMPTS).any(is_remembered));
    thread::sleep(Duration::from_millis(25));
    flood(&gateway, &packet);
    gateway.expect(PASSED, "a tick later", packet);
}
