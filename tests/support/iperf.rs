//! The share of iperf3's packets that take the fast path.

use std::process::Command;

use crate::firewall::moved_by;
use crate::network::{Family, Host};
use crate::operator::unpacked;
use crate::rig::{Network, exclusive_cpus};
use crate::{Gateway, Guest, Packets, wait_until};

pub const IPERF: u16 = 5201;

/// Runs [`assert_iperf_is_fast`] from the near host to the far one, in each family.
pub fn assert_iperf_is_fast_between_hosts(network: &Network, gateway: &Gateway) {
    for (near, far) in Family::BOTH.map(|family| network.hosts(family)) {
        assert_iperf_is_fast(gateway, &near, &far, (&far, IPERF));
    }
}

/// At least 95% of the packets in each direction are fast, while iperf3 sends both ways.
/// The client calls `called`, which leads to `server`.
pub fn assert_iperf_is_fast(gateway: &Gateway, client: &Host, server: &Host, called: (&Host, u16)) {
    let iperf = |host: &Host, words: String| {
        let mut command = Command::new(unpacked("debian-firewalls/usr/bin/iperf3"));
        command.args(words.split(' '));
        host.namespace.spawn(command).unwrap()
    };
    let _cpus = exclusive_cpus();
    // Each connection begins on the kernel path, and an emulated CPU carries few packets after that.
    let seconds = Guest::current().map_or(3, |_| 15);
    let measure = || {
        let listener = iperf(server, format!("-s -1 --forceflush -B {}", server.address));
        wait_until("iperf3 to listen", || listener.log().contains("listening"));
        moved_by(gateway, 1000, || {
            let (address, port) = (called.0.address, called.1);
            let words = format!("-c {address} -p {port} -t {seconds} --bidir");
            iperf(client, words).finish().unwrap().success().unwrap();
        })
    };
    let is_fast = |Packets { fast, kernel }| {
        fast.encrypted >= 19 * kernel.encrypted && fast.decrypted >= 19 * kernel.decrypted
    };
    // A busy machine may deschedule the offload thread just as a run begins. Each run has new
    // connections.
    let mut runs = (0..3).map(|_| measure()).inspect(|it| println!("{it:?}"));
    assert!(runs.any(is_fast), "no run was fast enough");
}
