//! `tightwire demo`.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use tightwire_tests::network::Namespace;
use tightwire_tests::rig::{exclusive_cpus, snapshot};
use tightwire_tests::{Process, binary, machine, relative_binary, wait_for, wait_until};

/// Starts the demo without a `PATH`: it needs no other program.
fn start(namespace: &Namespace) -> Process {
    let mut command = Command::new(binary());
    command.arg("demo").env("PATH", "/nonexistent");
    namespace.spawn(command).unwrap()
}

/// The number at the start of the report's row `label`.
fn figure(report: &str, label: &str) -> f64 {
    let row = report
        .lines()
        .find_map(|line| line.trim().strip_prefix(label));
    let number = row.and_then(|row| row.trim().split([' ', '%']).next()?.parse().ok());
    number.unwrap_or_else(|| panic!("no figure for {label} in:\n{report}"))
}

/// The `tightwire up` processes that `parent` has started.
fn gateways_of(parent: u32) -> Vec<String> {
    let is_one = |process: &String| {
        let read = |file| fs::read_to_string(format!("{process}/{file}")).unwrap_or_default();
        read("status").contains(&format!("\nPPid:\t{parent}\n"))
            && read("cmdline").split('\0').nth(1) == Some("up")
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries
        .map(|entry| entry.path().display().to_string())
        .filter(is_one)
        .collect()
}

#[test]
fn demo_reports_real_traffic_and_leaves_its_surroundings_alone() {
    let _exclusive = exclusive_cpus();
    let namespace = Namespace::new().unwrap();
    let before = snapshot(&namespace);
    let report = start(&namespace).finish().unwrap().success().unwrap();
    for label in [
        "Latency",
        "TCP, left to right",
        "TCP, right to left",
        "64-byte packets",
    ] {
        assert!(figure(&report, label) > 0.0, "{report}");
    }
    assert!(figure(&report, "Fast path") > 99.0, "{report}");
    let machine = machine::describe().unwrap();
    for text in [
        "Path on lan0",
        "copy (",
        "Cipher back end",
        "Threading",
        "on veth",
        &machine,
    ] {
        assert!(report.contains(text), "no {text} in:\n{report}");
    }
    assert_eq!(snapshot(&namespace), before);
}

#[test]
fn killing_the_demo_kills_its_gateways() {
    let _exclusive = exclusive_cpus();
    let mut demo = start(&Namespace::new().unwrap());
    let gateways = wait_for("the first measurement", || {
        demo.ensure_running()?;
        Ok(demo
            .log()
            .contains("Latency")
            .then(|| gateways_of(demo.id())))
    });
    let gateways = gateways.unwrap();
    assert_eq!(gateways.len(), 2);

    demo.stop(Signal::KILL).unwrap();
    // A process that has exited has no namespace, even while it is a zombie.
    let has_ended = |process| !Path::new(&format!("{process}/ns/net")).exists();
    wait_until("the gateways to end", || gateways.iter().all(has_ended));
}

#[test]
fn demo_without_root_says_so() {
    let mut command = Command::new("setpriv");
    command.current_dir(binary().parent().unwrap());
    command.args([
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        relative_binary().to_str().unwrap(),
        "demo",
    ]);
    let refusal = Namespace::new()
        .unwrap()
        .spawn(command)
        .unwrap()
        .finish()
        .unwrap();
    assert_eq!(
        (refusal.status.code(), refusal.stdout.as_str()),
        (Some(1), ""),
        "{refusal:?}"
    );
    assert!(refusal.stderr.contains("needs root"), "{refusal:?}");
}
