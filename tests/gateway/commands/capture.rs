//! `capture`, read by tshark.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use tightwire_tests::checks::{assert_all_on_path, assert_streams_on_path};
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Network, Setup, wait_for_status};
use tightwire_tests::{Process, binary, wait_for};

fn start(network: &Network, file: &Path, more: &str) -> Process {
    let mut command = Command::new(binary());
    command
        .args(["capture", network.ours.name.as_str(), "--write"])
        .arg(file);
    command.args(more.split_whitespace());
    let mut process = network.near.gateway.spawn(command).unwrap();
    let has_begun = || {
        process
            .ensure_running()
            .map(|()| process.log().contains("capturing").then_some(()))
    };
    wait_for("the capture to begin", has_begun).unwrap();
    process
}

/// Returns tshark's output: a line of `fields` for each packet.
fn dissect(network: &Network, file: &Path, fields: &str) -> String {
    let fields = fields.split(' ').flat_map(|field| ["-e", field]);
    // tshark would take some of the hosts' random ports for other protocols.
    let as_data = "-d udp.port==1-51819,data -d udp.port==51821-65535,data".split(' ');
    let words = ["-n", "-T", "fields", "-r", file.to_str().unwrap()]
        .into_iter()
        .chain(as_data)
        .chain(fields);
    let lines = network
        .near
        .gateway
        .run("tshark", words)
        .unwrap()
        .success()
        .unwrap();
    lines.replace(network.ours.name.as_str(), "NAME")
}

#[test]
fn tshark_reads_both_sides_of_the_fast_path_and_a_filter_picks_among_them() {
    let (mut network, gateway) = Setup::FAST.connect();
    let folder = tempfile::tempdir().unwrap();
    let [all, some] = ["all", "some"].map(|name| folder.path().join(name));
    let mut captures = [
        start(&network, &all, "--count 4"),
        start(&network, &some, "plain udp src net ::/0"),
    ];
    assert_all_on_path(network.setup, &gateway, 2, || {
        network.outbound(Family::V4).carry(b"there").unwrap();
        network.inbound(Family::V6).carry(b"back").unwrap();
    });
    assert!(
        captures[0]
            .finish()
            .unwrap()
            .stderr
            .contains("4 packets captured, 0 missed")
    );
    let lines = dissect(
        &network,
        &all,
        "frame.interface_name frame.packet_flags_direction frame.len wg.type data.data",
    );
    let mut lines: Vec<_> = lines.lines().collect();
    // Two lanes may each have seen one side of a packet.
    lines.sort();
    let expected = [
        "NAME encrypted\t0x00000001\t140\t4\t",
        "NAME encrypted\t0x00000002\t124\t4\t",
        "NAME plain\t0x00000001\t68\t\t6261636b",
        "NAME plain\t0x00000002\t49\t\t7468657265",
    ];
    assert_eq!(lines, expected);
    // tcpdump reads standard input, since it drops its privileges before it opens a file.
    let script = ["-c", "tcpdump -nr - < \"$0\"", all.to_str().unwrap()];
    let dump = network
        .near
        .gateway
        .run("sh", script)
        .unwrap()
        .success()
        .unwrap();
    assert_eq!(dump.matches("UDP, length").count(), 4, "{dump}");

    network.ours.peers[0]
        .allowed_ips
        .retain(|it| it.addr().is_ipv4());
    network.reload(&network.ours);
    network.inbound(Family::V6).send(b"stray").unwrap();
    wait_for_status(&gateway, "a refusal", |it| {
        it.drops["source_not_allowed"] == 1
    });
    network.down(&network.ours);
    captures[1].finish().unwrap().success().unwrap();
    let lines = dissect(&network, &some, "data.data frame.comment");
    assert_eq!(
        lines,
        "6261636b\t\n7374726179\tdropped: source_not_allowed\n"
    );
}

#[test]
fn a_stalled_capture_costs_only_its_own_packets_and_captures_are_limited() {
    let (network, gateway) = Setup::FAST.connect();
    let folder = tempfile::tempdir().unwrap();
    let file = |number: usize| folder.path().join(number.to_string());
    let mut stalled = start(&network, &file(0), "");
    stalled.signal(Signal::STOP).unwrap();
    assert_streams_on_path(&network, &gateway, Family::V4);

    let _others = [1, 2, 3].map(|number| start(&network, &file(number), "icmp"));
    assert!(
        network
            .command("capture", "")
            .stderr
            .contains("4 captures run already")
    );
    assert_eq!(
        network.command("capture", "tcp or udp").status.code(),
        Some(2)
    );
    stalled.signal(Signal::CONT).unwrap();
    let summary = stalled.stop(Signal::INT).unwrap();
    assert!(summary.status.success(), "{summary:?}");
    let captured = dissect(&network, &file(0), "frame.len").lines().count();
    assert!(
        summary
            .stderr
            .contains(&format!("\n{captured} packets captured")),
        "{summary:?}"
    );
}
