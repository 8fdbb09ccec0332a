//! Compares realistic `.conf` files with recorded results of wg and wg-quick.

use std::collections::BTreeSet;
use std::fs;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use tightwire_config::{Config, Error, Table, Tunnel};

use crate::support::*;

const FIRST_PEER: &str = "7zi0q9FLCpGcvmg59hhbl9MmB77jWcbFPBLMdZeGfVk=";
const SECOND_PEER: &str = "TIUfxQRqlJPAaY2at9oDdru53rbb/O3E3Ih7X/onmms=";

/// The files with this suffix, of which there must be `count`.
fn samples(suffix: &str, count: usize) -> Vec<PathBuf> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples");
    let files = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let files: Vec<_> = files
        .filter(|file| file.extension() == Some(suffix.as_ref()))
        .collect();
    assert_eq!(files.len(), count, "{suffix}");
    files
}

fn number(sample: &Path) -> u8 {
    sample.file_name().unwrap().to_str().unwrap()[..2]
        .parse()
        .unwrap()
}

fn text(sample: &Path) -> String {
    fs::read_to_string(sample.with_extension("conf")).unwrap()
}

fn load(sample: &Path) -> Result<Config, Error> {
    Site::new().load_conf(text(sample))
}

/// Flattens `wg showconf` output into a set of "peer key value" strings.
fn facts_of_showconf(text: &str) -> BTreeSet<String> {
    let mut facts = BTreeSet::new();
    let mut peer = "";
    for (key, values) in text.lines().filter_map(|line| line.split_once(" = ")) {
        if key == "PublicKey" {
            peer = values;
        }
        for value in values.split(", ") {
            let value = value
                .parse()
                .map_or(value.to_owned(), |endpoint: SocketAddr| {
                    SocketAddr::new(endpoint.ip().to_canonical(), endpoint.port()).to_string()
                });
            facts.insert(format!("{peer} {key} {value}"));
        }
    }
    facts
}

fn facts(tunnel: &Tunnel) -> BTreeSet<String> {
    let mut facts = BTreeSet::new();
    facts.extend(tunnel.listen_port.map(|port| format!(" ListenPort {port}")));
    facts.extend(tunnel.fwmark.map(|mark| format!(" FwMark {mark:#x}")));
    facts
        .extend((tunnel.private_key.iter()).map(|key| format!(" PrivateKey {}", *key.to_base64())));
    for peer in &tunnel.peers {
        let mut own = vec![format!("PublicKey {}", peer.public_key)];
        own.extend(
            (peer.preshared_key.iter()).map(|key| format!("PresharedKey {}", *key.to_base64())),
        );
        own.extend(
            peer.allowed_ips
                .iter()
                .map(|prefix| format!("AllowedIPs {prefix}")),
        );
        own.extend(
            peer.persistent_keepalive
                .map(|seconds| format!("PersistentKeepalive {seconds}")),
        );
        own.extend(peer.endpoint.iter().map(|endpoint| {
            // The only name is localhost.
            let addresses = endpoint.to_string().to_socket_addrs().unwrap();
            format!("Endpoint {}", addresses.min().unwrap())
        }));
        facts.extend(own.iter().map(|fact| format!("{} {fact}", peer.public_key)));
    }
    facts
}

fn wg_quick_variables(tunnel: &Tunnel) -> String {
    let table = Some(tunnel.table).filter(|&table| table != Table::Auto);
    let variables = [
        ("ADDRESSES", strings(&tunnel.addresses)),
        ("MTU", strings(tunnel.mtu.as_slice())),
        ("DNS", strings(&tunnel.dns.servers)),
        ("DNS_SEARCH", tunnel.dns.search.clone()),
        ("TABLE", strings(table.as_slice())),
        ("PRE_UP", tunnel.hooks.pre_up.clone()),
        ("POST_UP", tunnel.hooks.post_up.clone()),
        ("PRE_DOWN", tunnel.hooks.pre_down.clone()),
        ("POST_DOWN", tunnel.hooks.post_down.clone()),
        (
            "SAVE_CONFIG",
            strings(tunnel.save_config.then_some(1).as_slice()),
        ),
    ];
    let lines = variables
        .iter()
        .flat_map(|(name, values)| values.iter().map(move |value| format!("{name}: {value}\n")));
    lines.collect()
}

#[test]
fn what_wg_accepts_gives_the_same_result() {
    for sample in samples("expected", 16) {
        let tunnel = &load(&sample).unwrap().tunnels[0];
        let expected = facts_of_showconf(&fs::read_to_string(&sample).unwrap());
        assert_eq!(facts(tunnel), expected, "{sample:?}");
        let kept = fs::read_to_string(sample.with_extension("quick")).unwrap_or_default();
        assert_eq!(wg_quick_variables(tunnel), kept, "{sample:?}");
    }
}

#[test]
fn only_what_is_lost_brings_a_warning() {
    for sample in samples("expected", 16) {
        let expected: &[&[&str]] = match number(&sample) {
            10 => &[&["198.51.100.77/24 has host bits"], &["2001:db8:a::1/64"]],
            18 => &[&["wg0.conf:13: ", "same public key", "wg0.conf:6", "replaces"]],
            19 => &[&[
                "198.51.100.0/24",
                FIRST_PEER,
                SECOND_PEER,
                "wg0.conf:7, which LOSES",
            ]],
            20 => &[
                &["192.0.2.0/24", FIRST_PEER, SECOND_PEER, "write 192.0.2.3 "],
                &["192.0.2.2/24 has host bits"],
                &["192.0.2.3/24 has host bits"],
            ],
            24 => &[&["wg0.conf:6: ", "own key"]],
            _ => &[],
        };
        assert_warnings(&load(&sample).unwrap(), expected);
    }
}

#[test]
fn what_wg_refuses_is_accepted_if_its_meaning_is_plain() {
    for sample in samples("error", 11) {
        let refused = |line, words: &[&str]| {
            let result = load(&sample);
            assert!(!format!("{result:?}").contains("SEhI"), "{result:?}");
            assert_refused(result, &format!("wg0.conf:{line}"), words);
        };
        let same_as_with = |written: &str, clean: &str| {
            let site = Site::new();
            assert!(text(&sample).contains(written), "{sample:?}");
            let expected = site
                .load_conf(text(&sample).replace(written, clean))
                .unwrap();
            let config = site.load_conf(text(&sample)).unwrap();
            assert_eq!(
                (config.tunnels, config.warnings),
                (expected.tunnels, vec![])
            );
        };
        match number(&sample) {
            5 => same_as_with("\u{feff}", ""),
            7 => same_as_with(";", "#"),
            9 => same_as_with(",\n", "\n"),
            22 => refused(6, &["PublicKey", "has 43"]),
            25 => same_as_with("AllowedIPs =\n", ""),
            26 => same_as_with("PresharedKey =\n", ""),
            27 => refused(8, &["Endpoint", "no port"]),
            28 => refused(7, &["Address belongs in [Interface]"]),
            29 => same_as_with("/24 ", "/24,"),
            32 => same_as_with("yes", "true"),
            34 => refused(2, &["PrivateKey", "has 43"]),
            _ => panic!("{sample:?} has no verdict"),
        }
    }
}

#[test]
fn every_sample_that_loads_survives_import_and_save() {
    let samples = samples("conf", 27);
    let accepted: Vec<_> = samples
        .iter()
        .filter(|sample| load(sample).is_ok())
        .collect();
    assert_eq!(accepted.len(), 23);
    for sample in accepted {
        crate::import::assert_survives(&text(sample));
    }
}
