//! The log's levels and formats.

use std::process::Command;

use rustix::process::Signal;
use tightwire_tests::rig::Setup;
use tightwire_tests::{binary, wait_for};

/// Returns a gateway's whole log under these variables. Forwarding is off, to provoke a warning.
fn log_with(variables: &str) -> String {
    let network = Setup::FAST.network();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    namespace.sysctl("ipv4/ip_forward", "0").unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{variables} exec \"$0\" up \"$1\"")]);
    shell.arg(binary()).env_remove("TIGHTWIRE_LOG");
    let text = network.ours.to_toml() + &network.setup.dataplane.to_toml();
    shell.arg(name.write_config(&text).unwrap());
    let mut gateway = namespace.spawn(shell).unwrap();
    let show = || namespace.run(binary(), ["show", name.as_str()]);
    wait_for("the gateway", || Ok(show()?.success().ok())).unwrap();
    gateway.stop(Signal::TERM).unwrap().stderr
}

#[test]
fn the_level_is_configurable_and_an_invalid_one_is_reported() {
    let log = log_with("TIGHTWIRE_LOG=Warn");
    assert!(log.contains(" WARN ") && !log.contains(" INFO "), "{log}");
    assert_eq!(log_with("TIGHTWIRE_LOG=error"), "");
    let log = log_with("TIGHTWIRE_LOG=loud");
    assert!(log.contains("TIGHTWIRE_LOG is \"loud\""), "{log}");
    assert!(log.contains(" INFO "), "{log}");
}

#[test]
fn only_the_journal_itself_gets_priorities() {
    let log = log_with("JOURNAL_STREAM=$(stat -L -c %d:%i /proc/$$/fd/2)");
    let has = |priority| log.lines().any(|line| line.starts_with(priority));
    assert!(has("<4>") && has("<6>") && !log.contains("INFO"), "{log}");
    let log = log_with("JOURNAL_STREAM=1:1");
    assert!(log.contains(" INFO ") && !log.contains("<6>"), "{log}");
}
