//! Endpoints with host names, from a hosts file that only the gateway sees.

use std::fs;
use std::time::Duration;

use tempfile::TempDir;
use tightwire_tests::network::{Family, WAN};
use tightwire_tests::rig::{Network, Setup, ip, wait_for_status};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Gateway, Stock, binary, wait_up_to};

/// Starts the gateway with `far.test` as its first peer's endpoint. Returns its /etc too.
fn start(network: &Network, hosts: &str) -> (Gateway, TempDir) {
    let (name, endpoint) = (&network.ours.name, network.ours.peers[0].endpoint.unwrap());
    let text = network
        .ours
        .to_toml()
        .replace(&endpoint.to_string(), "far.test:51820");
    let file = name
        .write_config(&(text + &network.setup.dataplane.to_toml()))
        .unwrap();
    let etc = tempfile::tempdir().unwrap();
    fs::write(etc.path().join("hosts"), hosts).unwrap();
    fs::write(etc.path().join("nsswitch.conf"), "hosts: files\n").unwrap();
    let script = r#"mount --bind "$1" /etc && exec "$2" up "$3""#;
    let words = ["unshare", "--mount", "sh", "-c", script, "sh"].map(Into::into);
    let paths = [etc.path(), binary(), &file].map(Into::into);
    (network.launch([&words[..], &paths].concat()), etc)
}

#[test]
fn a_missing_name_holds_up_no_other_peer_and_is_found_later() {
    let mut network = Setup::FAST.network();
    let (site, theirs) = network.add_peer(2, Family::V4);
    let _stock = Stock::usual(&site.gateway, &theirs).unwrap();
    let (gateway, etc) = start(&network, "");
    let hosts = etc.path().join("hosts");
    let other = Pipe::open(&network.near.host(Family::V4), &site.host(Family::V4));
    other.unwrap().carry(b"hello").unwrap();
    assert_eq!(gateway.status().unwrap().peers[0].endpoint, None);

    fs::write(
        hosts,
        format!("{} far.test\n", network.far.outside(Family::V4).address),
    )
    .unwrap();
    wait_for_status(&gateway, "an endpoint", |it| it.peers[0].endpoint.is_some());
    network.warm_up(&gateway);
}

#[test]
fn a_peer_that_has_moved_is_found_by_its_name_and_one_that_answers_is_left_alone() {
    let network = Setup::FAST.network();
    let (old, new) = (
        network.far.outside(Family::V4).address,
        network.far.wan_address(Family::V4, 9),
    );
    let (gateway, etc) = start(&network, &format!("{old} far.test\n"));
    let hosts = etc.path().join("hosts");
    network.warm_up(&gateway);

    // Without its session, the far side sends nothing.
    network.far_wg(
        "set",
        &format!("peer {} remove", network.ours.private_key.public_key()),
    );
    ip(&network.far.gateway, &format!("-4 address flush dev {WAN}"));
    network.far.address_wan(Family::V4, 9).unwrap();
    network.stock.apply(&network.theirs).unwrap();
    fs::write(&hosts, format!("{} far.test\n", new.addr())).unwrap();
    let pipe = network.outbound(Family::V4);
    wait_up_to(
        Duration::from_secs(70),
        "the name to be resolved again",
        || {
            pipe.send(b"anyone there")?;
            pipe.receive(Duration::from_millis(500))
        },
    )
    .unwrap();

    fs::write(&hosts, format!("{old} far.test\n")).unwrap();
    network.command("reload", "").success().unwrap();
    network.warm_up(&gateway);
    assert_eq!(
        gateway.status().unwrap().peers[0].endpoint.unwrap().ip(),
        new.addr()
    );
}

#[test]
fn after_a_stop_the_peer_is_found_although_its_name_no_longer_resolves() {
    let network = Setup::KERNEL.network();
    let address = network.far.outside(Family::V4).address;
    let (mut gateway, etc) = start(&network, &format!("{address} far.test\n"));
    network.establish();
    gateway.terminate().unwrap().success().unwrap();
    // Resolving fails like this when the leak guard covers the name server.
    fs::write(etc.path().join("hosts"), "").unwrap();
    gateway.restart().unwrap();
    network.establish();
}
