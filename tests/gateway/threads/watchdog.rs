//! A thread that panics or hangs ends the process, but a thread that is only delayed does not.
//!
//! The faults are injected by a mechanism that only debug builds have.
#![cfg(debug_assertions)]

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use tightwire_tests::network::{Family, LAN};
use tightwire_tests::operator::with_environment;
use tightwire_tests::overload::{get_through, while_stopped};
use tightwire_tests::rig::{Network, Setup, run, threads};
use tightwire_tests::{Gateway, Guest, wait_for};

/// The hang limit of lanes and workers. The other threads get four times as long.
const LIMIT: Duration = Duration::from_secs(1);

fn start() -> (Network, Gateway) {
    let network = Setup::ON_VETH.with_threading("pipeline").network();
    let script = network.ours.name.write_file("script", "").unwrap();
    let settings = [
        format!("TIGHTWIRE_INJECT_FAULT={}", script.display()),
        format!("TIGHTWIRE_HANG_SECONDS={}", LIMIT.as_secs()),
    ];
    let settings = settings.each_ref().map(String::as_str);
    let gateway = network.launch(with_environment(&settings, network.write_conf("")));
    network.warm_up(&gateway);
    (network, gateway)
}

fn inject_fault(network: &Network, script: &str) {
    network.ours.name.write_file("script", script).unwrap();
}

#[track_caller]
fn assert_ends_closed(network: &Network, gateway: &mut Gateway, message: &str) {
    let end = gateway.process().finish().unwrap();
    assert_eq!(end.status.signal(), Some(libc::SIGABRT), "{end:?}");
    assert!(end.stderr.contains(message), "{end:?}");
    let lan = network.near.gateway.link(LAN).unwrap();
    wait_for("XDP to go", || Ok((!lan.has_xdp_program()?).then_some(()))).unwrap();

    let (tap, secret) = (network.wan_tap(), b"not in the clear");
    network.outbound(Family::V4).send(secret).unwrap();
    inject_fault(network, "");
    gateway.restart().unwrap();
    get_through(&network.outbound(Family::V4));
    let frames = tap.drain().unwrap();
    assert!(!frames.is_empty() && !frames.iter().any(|it| it.ends_with(secret)));
}

/// Runs the cases in parallel, since each mostly waits. A guest is too slow for that.
fn assert_each_ends(fault: &str, names: &[&str], verdict: &str) {
    let at_once = Guest::current().map_or(names.len(), |_| 1);
    let assert_ends = &|name| {
        let (network, mut gateway) = start();
        inject_fault(&network, &format!("{fault} {name}"));
        let message = format!("the thread {name} {verdict}");
        assert_ends_closed(&network, &mut gateway, &message);
    };
    for names in names.chunks(at_once) {
        thread::scope(|scope| {
            for name in names {
                scope.spawn(move || assert_ends(name));
            }
        });
    }
}

const WATCHED: [&str; 6] = [
    "lane", "crypto-1", "control", "routes", "firewall", "merging",
];

#[test]
fn a_panic_in_any_thread_ends_the_process() {
    assert_each_ends("panic", &WATCHED, "has panicked; this is a bug");
}

#[test]
fn a_thread_that_blocks_for_good_ends_the_process() {
    assert_each_ends("block", &WATCHED, "has hung for");
}

#[test]
fn a_lane_that_spins_is_spared_only_while_it_gets_no_cpu() {
    let (network, mut gateway) = start();
    let all = threads(gateway.id());
    let lane = all.iter().find(|it| it.starts_with("Name:\tlane\n"));
    let mut lines = lane.unwrap().lines();
    let lane = lines.find_map(|line| line.strip_prefix("Pid:\t")).unwrap();
    let (namespace, cpu) = (&network.near.gateway, rustix::thread::sched_getcpu());
    let mut hog = Command::new("sh");
    hog.args(["-c", "while :; do :; done"]);
    let hog = namespace.confined_to(cpu).spawn(hog).unwrap();
    run(namespace, &format!("taskset -pc {cpu} {lane}"));
    run(namespace, &format!("chrt --idle -p 0 {lane}"));
    inject_fault(&network, "spin lane");
    thread::sleep(3 * LIMIT);
    gateway.process().ensure_running().unwrap();

    run(namespace, &format!("chrt --other -p 0 {lane}"));
    drop(hog);
    assert_ends_closed(&network, &mut gateway, "the thread lane has hung for 1 s");
}

/// A system suspend looks the same to the process.
#[test]
fn sigstop_for_longer_than_every_limit_is_no_hang() {
    let (network, mut gateway) = start();
    while_stopped(&mut gateway, |_| thread::sleep(5 * LIMIT));
    thread::sleep(2 * LIMIT);
    network.warm_up(&gateway);
    gateway.terminate().unwrap().success().unwrap();
}

#[test]
fn a_limit_that_is_no_number_is_refused() {
    let network = Setup::KERNEL.network();
    for limit in ["0", "3601", "soon"] {
        let setting = format!("TIGHTWIRE_HANG_SECONDS={limit}");
        let words = with_environment(&[&setting], network.write_conf(""));
        let end = network.run_command(&words);
        assert!(end.stderr.contains("no number from 1 to 3600"), "{end:?}");
    }
}
