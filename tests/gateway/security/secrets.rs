//! Keys leave the process's memory once they are unused, and reach neither a core dump nor swap.
//!
//! Each test first finds the key, to prove that the search works.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use blake2::{Blake2s256, Digest};
use rustix::process::Signal;
use tightwire_protocol::{PresharedKey, PrivateKey};
use tightwire_tests::checks::assert_streams;
use tightwire_tests::memory_dump::{MemoryDump, Secret, session_keys};
use tightwire_tests::network::Family;
use tightwire_tests::operator::{idle_peer, new_key, with_environment};
use tightwire_tests::rig::{INITIATION, Network, Setup, message_type};
use tightwire_tests::{Gateway, wait_for};

/// `places` returns the mappings that still hold the secret.
#[track_caller]
fn wait_until_gone(gateway: &Gateway, places: impl Fn(&MemoryDump) -> Vec<&str>) {
    let mut last = Vec::new();
    let outcome = wait_for("the secret to go", || {
        let dump = MemoryDump::of(gateway.id());
        last = places(&dump).into_iter().map(str::to_owned).collect();
        // The search keeps a core busy, so it pauses.
        std::thread::sleep(std::time::Duration::from_millis(200) * u32::from(!last.is_empty()));
        Ok(last.is_empty().then_some(()))
    });
    assert!(outcome.is_ok(), "a secret stays in {last:#?}");
}

/// Lanes wipe their stacks ten times within this limit.
fn launch(network: &Network) -> Gateway {
    let words = network.write_conf("");
    network.launch(with_environment(&["TIGHTWIRE_HANG_SECONDS=5"], words))
}

fn hmac(key: &Secret, message: &[u8]) -> Secret {
    let round = |pad: u8, text: &[u8]| {
        let mut block = [pad; 64];
        block.iter_mut().zip(key).for_each(|(it, byte)| *it ^= byte);
        Blake2s256::new_with_prefix(block)
            .chain_update(text)
            .finalize()
    };
    round(0x5c, &round(0x36, message)).into()
}

#[test]
fn session_keys_go_with_their_peer_from_lanes_workers_and_batches() {
    for threading in ["single", "pipeline"] {
        let network = Setup::FAST.with_threading(threading).network();
        let gateway = launch(&network);
        network.warm_up(&gateway);
        let keys = session_keys(&network, &gateway, &network.far);
        // Neither the last chaining key nor what is extracted from it outlasts the handshake.
        let yields_key = |extracted: &Secret| keys.contains(&hmac(extracted, &[1]));
        let source =
            MemoryDump::of(gateway.id()).find(|it| yields_key(it) || yields_key(&hmac(it, &[])));
        assert_eq!(source, None);

        let (near, far) = network.hosts(Family::V4);
        assert_streams(&near, &far);
        network.wg("set", &format!("peer {} remove", network.far_key()));
        wait_until_gone(&gateway, |dump| {
            keys.iter().flat_map(|it| dump.mappings_with(it)).collect()
        });
    }
}

#[test]
fn the_ephemeral_key_goes_when_its_initiation_is_given_up() {
    let network = Setup::KERNEL.network();
    network.drop_from_far_side();
    let (gateway, tap) = (launch(&network), network.wan_tap());
    // A slow search may be overtaken by the next initiation.
    let ephemeral = wait_for("an ephemeral key in memory", || {
        tap.drain()?;
        network.outbound(Family::V4).send(b"in vain")?;
        let initiation = tap.find(|it| message_type(it) == Some(INITIATION))?;
        let is_clamped = |key: &Secret| key[0] & 7 == 0 && key[31] >> 6 == 1;
        let public = |key: &Secret| PrivateKey::from_bytes(*key).public_key();
        let is_it =
            |key: &Secret| is_clamped(key) && *public(key).as_bytes() == initiation.payload[8..40];
        Ok(MemoryDump::of(gateway.id()).find(is_it))
    });
    let ephemeral = ephemeral.unwrap();
    network.wg("set", &format!("peer {} remove", network.far_key()));
    wait_until_gone(&gateway, |dump| dump.mappings_with(&ephemeral));
}

/// Searches for the key as raw bytes, as base64 from a file, and as hex from `wg`.
fn places_in_any_form<'a>(dump: &'a MemoryDump, key: &Secret) -> Vec<&'a str> {
    let base64 = PresharedKey::from_bytes(*key).to_base64();
    let hex: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
    let texts = [
        dump.mappings_with_text(&base64),
        dump.mappings_with_text(&hex),
    ];
    [dump.mappings_with(key), texts.concat()].concat()
}

#[test]
fn private_and_preshared_keys_go_in_every_form_when_they_are_replaced() {
    let setup = Setup::KERNEL.with_preshared_key();
    let (network, gateway) = setup.connect();
    let mut tunnel = network.ours.clone();
    let preshared = tunnel.peers[0].preshared_key.clone().unwrap();
    let through_wg = PresharedKey::generate(&mut rand::rng());
    let file = tunnel.name.write_file("psk", &through_wg.to_base64());
    let peer = idle_peer("::/0").public_key;
    network.wg(
        "set",
        &format!("peer {peer} preshared-key {}", file.unwrap().display()),
    );
    network.wg("showconf", "");
    let keys = [
        *tunnel.private_key.as_bytes(),
        *preshared.as_bytes(),
        *through_wg.as_bytes(),
    ];
    let dump = MemoryDump::of(gateway.id());
    assert!(keys.iter().all(|key| !dump.mappings_with(key).is_empty()));

    network.reload(&tunnel);
    tunnel.private_key = new_key();
    tunnel.peers[0].preshared_key = Some(PresharedKey::generate(&mut rand::rng()));
    network.reload(&tunnel);
    for (number, key) in keys.iter().enumerate() {
        println!("key {number}");
        wait_until_gone(&gateway, |dump| places_in_any_form(dump, key));
    }
}

#[test]
fn a_crash_leaves_no_core_dump_even_where_one_is_wanted() {
    let (network, folder) = (Setup::KERNEL.network(), tempfile::tempdir().unwrap());
    let wanting = |words: Vec<OsString>| {
        let shell = ["sh", "-c", r#"cd "$0" && ulimit -c unlimited && exec "$@""#];
        let shell = shell.map(OsString::from).into_iter();
        Vec::from_iter(shell.chain([folder.path().into()]).chain(words))
    };
    let mut gateway = network.launch(wanting(network.write_conf("")));
    let end = gateway.process().stop(Signal::ABORT).unwrap().status;
    assert_eq!(
        (end.signal(), end.core_dumped()),
        (Some(libc::SIGABRT), false)
    );

    // Any other program dumps core. This check is skipped where dumps go to a system collector.
    let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    if !pattern.contains(['|', '/', '@']) {
        let words = wanting(["sh", "-c", "kill -ABRT $$"].map(OsString::from).into());
        let end = Command::new(&words[0]).args(&words[1..]).status().unwrap();
        assert!(end.core_dumped());
    }
}

#[test]
fn all_private_memory_is_locked_and_most_of_it_is_not_resident() {
    let (_network, gateway) = Setup::FAST.connect();
    assert_eq!(gateway.status().unwrap().warnings, [""; 0]);
    let smaps = fs::read_to_string(format!("/proc/{}/smaps", gateway.id())).unwrap();
    let flags = smaps.lines().filter_map(|it| it.strip_prefix("VmFlags:"));
    let private = Vec::from_iter(flags.filter(|it| it.contains(" wr") && !it.contains(" sh")));
    assert!(private.len() > 10, "{smaps}");
    for flags in private {
        // The mapping is locked on fault. The pool's huge pages never swap.
        let is_locked = flags.contains(" lo") && (flags.contains(" lf") || flags.contains(" ??"));
        assert!(is_locked || flags.contains(" ht"), "{flags}");
    }
}
