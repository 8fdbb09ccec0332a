//! `peer add`, `remove` and `list` on a running hub.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use rustix::process::Signal;
use tightwire_config::LockedFile;
use tightwire_protocol::PublicKey;
use tightwire_tests::checks::{STREAM, assert_ping};
use tightwire_tests::network::{Family, Host, Namespace, Veth};
use tightwire_tests::operator::new_key;
use tightwire_tests::rig::{Network, Setup, exclusive_cpus, ip, run};
use tightwire_tests::{Finished, Gateway, Peer, TunnelName, binary, slowdown, wait_for_log};

use super::{assert_has_line, json, tightwire};

const COMMENT: &str = "# Ask before you change this file.\n";

struct Hub {
    gateway: Gateway,
    network: Network,
    file: PathBuf,
}

impl Hub {
    fn start(extension: &str) -> Self {
        Self::start_on(Setup::KERNEL.network(), extension)
    }

    fn start_on(mut network: Network, extension: &str) -> Self {
        let pools = ["10.8.0.1/16", "fd00:8::1/64"].map(|it| it.parse::<ipnet::IpNet>().unwrap());
        network.ours.addresses.extend(pools);
        let text = match extension {
            "conf" => network.ours.to_wg_quick(""),
            _ => network.ours.to_toml() + &network.setup.dataplane.to_toml(),
        };
        let file = (network.ours.name.write_file(extension, &(text + COMMENT))).unwrap();
        let gateway = network.launch(vec![binary().into(), "up".into(), file.clone().into()]);
        Self {
            gateway,
            network,
            file,
        }
    }

    fn peer(&self, verb: &str, arguments: &[&str]) -> Finished {
        let start = ["peer", verb, self.network.ours.name.as_str()];
        tightwire(&self.network, &[&start, arguments].concat())
    }

    fn text(&self) -> String {
        fs::read_to_string(&self.file).unwrap()
    }

    /// The running peers' keys and allowed IPs, as `wg` has them.
    fn running(&self) -> String {
        self.network.wg("show", "allowed-ips")
    }
}

/// A tunnel of stock wg-quick, whose daemon would outlive the test.
struct WgQuick<'a>(&'a Namespace, &'a Path);

impl Drop for WgQuick<'_> {
    fn drop(&mut self) {
        let _ = self.0.run("wg-quick", ["down".as_ref(), self.1]);
    }
}

/// Reads the picture as a camera sees a dark terminal.
fn decode_qr(picture: &str) -> String {
    let mut pixels = Vec::new();
    for line in picture.lines() {
        for light in ["█▀", "█▄"] {
            let row = line
                .chars()
                .flat_map(|c| [if light.contains(c) { 255 } else { 0 }; 4]);
            pixels.extend(Vec::<u8>::from_iter(row).repeat(4));
        }
    }
    let height = 8 * picture.lines().count();
    let header = format!("P5 {} {height} 255\n", pixels.len() / height);
    let file = tempfile::NamedTempFile::with_suffix(".pgm").unwrap();
    fs::write(&file, [header.as_bytes(), &pixels].concat()).unwrap();
    let line = format!("zbarimg --quiet --nodbus --raw {}", file.path().display());
    run(&Namespace::new().unwrap(), &line)
}

#[test]
fn stock_wg_quick_connects_with_the_printed_file_and_with_the_qr_code() {
    for (extension, flags) in [("toml", &["--preshared-key"]), ("conf", &["--qr"])] {
        let hub = Hub::start(extension);
        let (before, name) = (hub.text(), "Bob's \"phone\" #2 $(id) \x1b[2J");
        let added = hub.peer("add", &[&[name], &flags[..]].concat());
        assert!(!added.stderr.contains('\x1b'));
        let printed = added.success().unwrap();
        let conf = if flags == &["--qr"] {
            decode_qr(&printed)
        } else {
            printed
        };
        assert_has_line(&conf, &["Address = 10.8.0.2/32, fd00:8::2/128"]);
        assert!(hub.text().starts_with(&before));
        for address in ["10.8.0.2", "fd00:8::2"] {
            let routes = ip(&hub.network.near.gateway, "route show table all");
            assert_has_line(&routes, &[&format!("unreachable {address} ")]);
            assert_has_line(
                &routes,
                &[&format!("{address} dev {}", hub.network.ours.name)],
            );
        }

        let (site, client) = (
            hub.network.router.add_site(2, &Veth::WIRE).unwrap(),
            TunnelName::unique(),
        );
        let file = client.write_file("conf", &conf).unwrap();
        let _running = WgQuick(&site.gateway, &file);
        run(&site.gateway, &format!("wg-quick up {}", file.display()));
        let host = |namespace: &Namespace, address: &str| Host {
            namespace: namespace.clone(),
            address: address.parse().unwrap(),
        };
        for (theirs, ours) in [("10.8.0.2", "10.8.0.1"), ("fd00:8::2", "fd00:8::1")] {
            assert_ping(
                &host(&site.gateway, theirs),
                &host(&hub.network.near.gateway, ours),
                &[],
            );
        }
        let private_key = conf
            .lines()
            .find_map(|it| it.strip_prefix("PrivateKey = "))
            .unwrap();
        assert!(!(hub.text() + &hub.gateway.log()).contains(private_key));

        assert_eq!(json(hub.peer("list", &["--json"]))[1]["name"], name);
        let row = [
            r#"Bob's "phone" #2 $(id) \u{1b}[2J"#,
            "10.8.0.2,fd00:8::2",
            " s ago",
            "0.0%",
        ];
        assert_has_line(&hub.peer("list", &[]).stdout, &row);
        let tunnel = hub.network.ours.name.as_str();
        tightwire(&hub.network, &["ping", tunnel, name, "--count", "1"])
            .success()
            .unwrap();

        hub.peer("remove", &[name]).success().unwrap();
        assert_eq!((hub.text(), hub.running().lines().count()), (before, 1));
        let routes = ip(&hub.network.near.gateway, "route show table all");
        assert!(
            !routes.contains("10.8.0.2 ") && !routes.contains("fd00:8::2 "),
            "{routes}"
        );
    }
}

#[test]
fn what_is_taken_or_cannot_be_applied_changes_nothing() {
    for extension in ["toml", "conf"] {
        let hub = Hub::start(extension);
        let key = new_key().public_key().to_base64();
        let conf = hub.peer(
            "add",
            &[
                "a",
                "--public-key",
                &key,
                "--endpoint",
                "hub.example",
                "--dns",
                "10.8.0.1",
            ],
        );
        let conf = conf.success().unwrap();
        assert!(
            !conf.contains("\nPrivateKey") && conf.contains("\nDNS = 10.8.0.1\n"),
            "{conf}"
        );
        assert_has_line(&conf, &["Endpoint = hub.example:51820"]);
        let routes = || ip(&hub.network.near.gateway, "-4 route");
        let before = (hub.text(), hub.running(), routes());
        let lan = hub.network.near.lan_address(Family::V4, 0).to_string();
        let own_key = hub.network.ours.private_key.public_key().to_base64();
        for (verb, arguments, words) in [
            ("add", &["a"][..], "already has a peer named a"),
            (
                "add",
                &["b", "--public-key", &key],
                "already has this public key",
            ),
            ("add", &["b", "--public-key", &own_key], "own key"),
            ("add", &["b", "--address", "10.8.0.2"], "is taken"),
            ("add", &["b", "--allowed-ips", "10.8.0.1"], "own address"),
            ("add", &["b", "--endpoint", "a\nPostUp = b"], "host name"),
            ("add", &["b", "--allowed-ips", &lan], &lan),
            ("remove", &["b"], "no peer"),
            (
                "remove",
                &[&hub.network.far.host(Family::V4).address.to_string()],
                "no peer",
            ),
        ] {
            let refused = hub.peer(verb, arguments);
            assert_eq!(
                (refused.status.code(), &*refused.stdout),
                (Some(1), ""),
                "{arguments:?}"
            );
            assert!(refused.stderr.contains(words), "{refused:?}");
            assert_eq!(
                (hub.text(), hub.running(), routes()),
                before,
                "{arguments:?}"
            );
        }

        // The reader of the pipe is gone, and with it the only copy of the private key.
        let line = format!(
            "exec > >(:); wait $!; {} peer add {} b",
            binary().display(),
            hub.network.ours.name
        );
        let lost = hub.network.near.gateway.run("bash", ["-c", &line]).unwrap();
        assert!(lost.stderr.contains("Broken pipe"), "{lost:?}");
        assert_eq!(lost.status.code(), Some(1));
        assert_eq!((hub.text(), hub.running(), routes()), before);
    }
}

#[test]
fn commands_at_once_lose_no_peer_and_spare_those_of_wg_set() {
    let mut hub = Hub::start("toml");
    let key = new_key().public_key().to_base64();
    hub.network
        .wg("set", &format!("peer {key} allowed-ips 10.8.0.3/32"));
    thread::scope(|scope| {
        for name in ["a", "b", "c", "d", "e", "f"] {
            let hub = &hub;
            scope.spawn(move || hub.peer("add", &[name]).success().unwrap());
        }
    });
    let (text, running) = (hub.text(), hub.running());
    assert_has_line(&running, &[&key, "10.8.0.3/32"]);
    for host in [2, 4, 5, 6, 7, 8] {
        let address = format!("10.8.0.{host}/32");
        assert!(
            text.contains(&address) && running.contains(&address),
            "{text}"
        );
    }
    hub.peer("remove", &["10.8.0.3"]).success().unwrap();
    assert!(!hub.running().contains(&key) && hub.text() == text);

    hub.gateway.terminate().unwrap();
    let file = ["--file", hub.file.to_str().unwrap()];
    hub.peer("add", &[&["g"], &file[..]].concat())
        .success()
        .unwrap();
    assert_has_line(
        &hub.peer("list", &file).stdout,
        &["g ", "10.8.0.3,", "never"],
    );
    assert!(hub.peer("add", &["h"]).stderr.contains("--file"));
}

#[test]
fn the_address_of_a_peer_that_is_commented_out_is_not_given_away() {
    for (extension, line) in [
        ("conf", "#AllowedIPs = 10.8.0.2/32, fd00:8::3/128"),
        ("toml", "# allowed_ips = ['10.8.0.2', 'fd00:8::3']"),
    ] {
        let hub = Hub::start(extension);
        fs::write(&hub.file, hub.text() + line).unwrap();
        let conf = hub.peer("add", &["a"]).success().unwrap();
        assert_has_line(&conf, &["Address = 10.8.0.3/32, fd00:8::2/128"]);
    }
}

/// The test takes the steps of `peer add` itself, so that the stop comes between them.
#[test]
fn save_config_loses_no_peer_that_is_being_added() {
    let network = Setup::KERNEL.network();
    let words = network.write_conf("SaveConfig = true");
    let path = PathBuf::from(&words[2]);
    let mut gateway = network.launch(words);
    let [set, added] = [(); 2].map(|()| new_key().public_key());
    network.wg("set", &format!("peer {set}"));

    let mut file = LockedFile::open(&path).unwrap();
    let peer = tightwire_config::Peer {
        name: Some("new".into()),
        public_key: added,
        preshared_key: None,
        endpoint: None,
        allowed_ips: vec!["10.77.0.2/32".parse().unwrap()],
        persistent_keepalive: None,
    };
    file.add_peer(&peer).unwrap();
    gateway.process().signal(Signal::TERM).unwrap();
    wait_for_log(&gateway, "saving waits");
    let mut socket = UnixStream::connect(network.ours.name.control_socket()).unwrap();
    writeln!(socket, r#"{{"reloadpeer":"{added}"}}"#).unwrap();
    let answer = BufReader::new(socket).lines().next().unwrap().unwrap();
    assert_eq!(answer, r#"{"Ok":null}"#);
    drop(file);

    gateway.process().finish().unwrap().success().unwrap();
    let text = fs::read_to_string(path).unwrap();
    assert!(
        [set, added].iter().all(|it| text.contains(&it.to_base64())),
        "{text}"
    );
}

#[test]
fn among_ten_thousand_peers_a_change_loses_no_packet() {
    let _exclusive = exclusive_cpus();
    let mut network = Setup::FAST.network();
    let count = 10_000 / slowdown() as u16;
    let address = |number: u16| format!("10.8.{}.{}/32", number / 256, number % 256);
    network.ours.peers.extend((2..2 + count).map(|number| Peer {
        public_key: PublicKey::from_bytes(rand::random()),
        preshared_key: None,
        endpoint: None,
        allowed_ips: vec![address(number).parse().unwrap()],
    }));
    let hub = Hub::start_on(network, "toml");
    hub.network.warm_up(&hub.gateway);
    let ((near, far), before) = (hub.network.hosts(Family::V4), hub.gateway.status().unwrap());
    thread::scope(|scope| {
        let add = scope.spawn(|| hub.peer("add", &["new"]).success().unwrap());
        let tally = STREAM.run(&near, &far, |_| !add.is_finished()).unwrap();
        assert!(tally.delivered > 0 && tally.lost == 0, "{tally:?}");
        assert_has_line(&add.join().unwrap(), &["Address = ", &address(2 + count)]);
    });
    let moved = hub.gateway.status().unwrap().packets.since(before.packets);
    assert!(
        moved.fast.encrypted > 9 * moved.kernel.encrypted,
        "{moved:?}"
    );
}
