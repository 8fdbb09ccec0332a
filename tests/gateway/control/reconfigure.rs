//! Reloads that change the process's settings, its hooks and its set of tunnels.

use std::ffi::OsString;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use tempfile::TempDir;
use tightwire_tests::checks::assert_streams_on_path;
use tightwire_tests::network::Family;
use tightwire_tests::operator::idle_peer;
use tightwire_tests::restart::without_loss;
use tightwire_tests::rig::{Network, Setup, ip};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Dataplane, Tunnel, binary, wait_for_log, wait_until};

const PER_SECOND: u32 = 2000;

#[test]
fn ports_lanes_and_metrics_come_and_go_without_loss() {
    let setup = Setup::ON_VETH.with_dataplane(Dataplane::KERNEL);
    let mut network = setup.with_threading("single").network();
    network.ours.peers.push(idle_peer("10.77.0.0/16"));
    let gateway = network.start_established();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    let scrape = |port: u16| {
        let mut stream = namespace
            .enter(|| Ok(TcpStream::connect(("127.0.0.1", port))?))
            .ok()?;
        stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        let mut page = String::new();
        stream.read_to_string(&mut page).unwrap();
        page.contains(name.as_str()).then_some(())
    };
    let reload = |dataplane: Dataplane, port: Option<u16>| {
        let metrics = port.map(|it| format!("[metrics]\nlisten = '127.0.0.1:{it}'"));
        let text = network.ours.to_toml() + &dataplane.to_toml() + &metrics.unwrap_or_default();
        name.write_config(&text).unwrap();
        without_loss(&network.hosts(Family::V4), PER_SECOND, || {
            network.command("reload", "").success().unwrap();
        });
        network
            .setup
            .with_dataplane(dataplane)
            .assert_paths(&gateway);
        assert_eq!(
            [9586, 9587].map(scrape),
            [9586, 9587].map(|it| (port == Some(it)).then_some(()))
        );
    };
    let fast = Dataplane {
        threading: "inline",
        options: &["lanes = 3"],
        ..Dataplane::AUTO
    };
    reload(fast, Some(9586));
    assert_eq!(gateway.status().unwrap().lanes, 3);
    let device = ip(namespace, &format!("-details link show {name}"));
    assert!(device.contains("numqueues 3"), "{device}");
    reload(Dataplane::AUTO, Some(9586));
    reload(Dataplane::KERNEL, Some(9587));
    assert!(!ip(namespace, "link").contains("xdp"));
    reload(Dataplane::KERNEL, None);
    assert_streams_on_path(&network, &gateway, Family::V6);
    assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
}

#[test]
fn changed_hooks_take_effect_and_stay_paired() {
    let network = Setup::KERNEL.network();
    let notes = network.ours.name.write_file("notes", "").unwrap();
    let hooks = |up: &str, down: &str| {
        let line = |key, word| match word {
            "fail" => format!("{key} = false\n"),
            _ => format!("{key} = echo -n '{word} ' >> {}\n", notes.display()),
        };
        let up = up.split(' ').map(|it| line("PostUp", it));
        network.write_conf(
            &up.chain(down.split(' ').map(|it| line("PostDown", it)))
                .collect::<String>(),
        )
    };
    let mut gateway = network.launch(hooks("+a", "-a"));
    for (up, down, ran, succeeds) in [
        ("+a", "-a", "", true),
        ("+a", "-A", "", true),
        ("+a +b", "-A -b", "+b ", true),
        ("+a +b fail", "-A -b", "", false),
        ("+a +b fail", "-A -b", "", false),
        ("+a +c", "-A -c", "-A -b +a +c ", true),
        ("+a fail", "-A -x", "-A -c +a -A -x +a +c ", false),
    ] {
        fs::write(&notes, "").unwrap();
        hooks(up, down);
        assert_eq!(
            network.command("reload", "").status.success(),
            succeeds,
            "{up}"
        );
        assert_eq!(fs::read_to_string(&notes).unwrap(), ran, "{up}");
    }
    fs::write(&notes, "").unwrap();
    hooks("+d", "-d");
    assert!(network.command("restart", "").stderr.contains("hooks"));
    gateway.terminate().unwrap().success().unwrap();
    assert_eq!(fs::read_to_string(&notes).unwrap(), "-A -c ");
}

#[test]
fn no_packet_slips_through_while_hooks_replace_their_rules() {
    let network = Setup::ON_VETH.network();
    let refused = [network.outbound(Family::V4), network.inbound(Family::V4)];
    let [out, back] = refused
        .each_ref()
        .map(|it| it.sink.local_addr().unwrap().port());
    let hooks = |comment: &str| {
        let rule = format!("FORWARD -p udp -m multiport --dports {out},{back} -j DROP");
        network.write_conf(&format!(
            "PostUp = iptables-nft -I {rule} -m comment --comment {comment}
             PostDown = iptables-nft -F FORWARD; sleep 0.5\n"
        ))
    };
    let _gateway = network.launch(hooks("old"));
    let rules = || tightwire_tests::rig::shell(&network.near.gateway, "iptables-nft -S");
    wait_until("the hook's rule", || rules().contains("old"));
    network.establish();

    hooks("new");
    std::thread::scope(|scope| {
        let reload = scope.spawn(|| network.command("reload", "").success().unwrap());
        while !reload.is_finished() {
            refused.iter().for_each(|it| it.send(b"refused").unwrap());
            std::thread::sleep(Duration::from_millis(2));
        }
    });
    assert!(rules().contains("new"));
    network.establish();
    for pipe in refused {
        assert_eq!(pipe.receive(Duration::from_millis(50)).unwrap(), None);
    }
}

/// `tightwire service` with an /etc/tightwire and a /run of its own.
struct Service<'a> {
    network: &'a Network,
    root: TempDir,
}

impl Service<'_> {
    fn file(&self, tunnel: &Tunnel) -> PathBuf {
        self.root
            .path()
            .join(format!("etc/tightwire/{}.toml", tunnel.name))
    }

    fn write(&self, tunnel: &Tunnel) {
        fs::write(self.file(tunnel), tunnel.to_toml()).unwrap();
    }

    fn words(&self, arguments: &str) -> Vec<OsString> {
        let script = r#"mount --bind "$0/etc" /etc && mount --bind "$0/run" /run && exec "$@""#;
        let words = ["unshare", "--mount", "sh", "-c", script].map(OsString::from);
        let paths = [self.root.path(), binary()].map(OsString::from);
        let arguments = arguments.split(' ').map(OsString::from);
        words.into_iter().chain(paths).chain(arguments).collect()
    }

    fn command(&self, arguments: &str) -> Result<String, String> {
        let finished = self.network.run_command(&self.words(arguments));
        finished
            .status
            .success()
            .then_some(finished.stdout)
            .ok_or(finished.stderr)
    }
}

#[test]
fn the_shared_service_starts_and_stops_tunnels_while_the_others_lose_nothing() {
    let network = Setup::ON_VETH.network();
    let (mut second, site, _stock) = network.add_second_tunnel();
    let service = Service {
        network: &network,
        root: TempDir::new().unwrap(),
    };
    for folder in ["etc/tightwire", "run"] {
        fs::create_dir_all(service.root.path().join(folder)).unwrap();
    }
    let shared = service.root.path().join("etc/tightwire/dataplane.toml");
    fs::write(shared, network.setup.dataplane.to_toml()).unwrap();
    service.write(&network.ours);
    let words = service.words("service");
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    let (namespace, name) = (&network.near.gateway, second.name.clone());
    let mut process = namespace.spawn(command).unwrap();
    wait_until("the service", || {
        service
            .command(&format!("show {}", network.ours.name))
            .is_ok()
    });
    network.establish();

    let runs = || service.command(&format!("show {name}")).is_ok();
    let traces = || {
        ip(namespace, "link").contains(name.as_str())
            || ip(namespace, "route").contains(&site.lan_address(Family::V4, 0).to_string())
    };
    let to_second = Pipe::open(&network.near.host(Family::V4), &site.host(Family::V4)).unwrap();
    let reload = || service.command("service --reload");
    without_loss(&network.hosts(Family::V4), PER_SECOND, || {
        let broken = ["pre_up = ['false']", "post_up = ['false']"].map(|hook| Tunnel {
            options: vec![hook.into()],
            ..second.clone()
        });
        for tunnel in broken {
            service.write(&tunnel);
            assert!(reload().unwrap_err().contains("hook 1"));
            assert!(!runs() && !traces());
        }
        second.options = vec![
            "post_up = ['wg set %i fwmark 9']".into(),
            "save_config = true".into(),
        ];
        service.write(&second);
        service
            .command(&format!("reload {}", network.ours.name))
            .unwrap();
        assert!(!runs());
        reload().unwrap();
        to_second.carry(b"hello").unwrap();
        assert!(
            service
                .command(&format!("show {name} --json"))
                .unwrap()
                .contains("\"fwmark\": 9")
        );

        service.command(&format!("down {name}")).unwrap();
        service.command("restart").unwrap();
        reload().unwrap();
        assert!(!runs());
        service.write(&second);
        reload().unwrap();
        to_second.carry(b"hello again").unwrap();

        fs::remove_file(service.file(&second)).unwrap();
        service.command("reload").unwrap();
        assert!(!runs() && !traces() && !service.file(&second).exists());
    });
    let log = process.log();
    for words in [
        "is in a new file, and starts",
        "is in no file any more, and stops",
    ] {
        assert!(log.contains(&format!("{name} {words}")), "{log}");
    }
    let status = service
        .command(&format!("show {} --json", network.ours.name))
        .unwrap();
    assert!(status.contains("\"completed\": 1,"), "{status}");

    // One reload may replace the only tunnel, and another end the service.
    fs::remove_file(service.file(&network.ours)).unwrap();
    service.write(&second);
    reload().unwrap();
    to_second.carry(b"alone").unwrap();
    fs::remove_file(service.file(&second)).unwrap();
    process.signal(Signal::HUP).unwrap();
    process.finish().unwrap().success().unwrap();
    assert!(!traces());
}

#[test]
fn the_log_names_the_peers_that_came_and_went() {
    let network = Setup::KERNEL.network();
    let gateway = network.start();
    let mut next = network.ours.clone();
    next.peers = vec![idle_peer("10.77.0.0/16")];
    network.reload(&next);
    wait_for_log(
        &gateway,
        &format!("peers added: {}\n", next.peers[0].public_key),
    );
    wait_for_log(&gateway, &format!("peers removed: {}\n", network.far_key()));
}
