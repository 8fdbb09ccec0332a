//! The container image under podman. `cargo xtask dist --test image` builds it, and runs these tests.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use tightwire_tests::checks::{assert_fast, assert_kernel, assert_streams, counted, exchange};
use tightwire_tests::network::{Family, Host, LAN, Namespace, Router, Site, Veth};
use tightwire_tests::operator::new_key;
use tightwire_tests::podman::{IMAGE, Podman};
use tightwire_tests::restart::without_loss;
use tightwire_tests::rig::{Network, Setup, ip, run, snapshot, wait_for_snapshot};
use tightwire_tests::traffic::{Pipe, transfer};
use tightwire_tests::{TIMEOUT, in_repository, wait_until};

/// A cluster's gateway node, and a host that stands for its pods.
struct Cluster {
    podman: Podman,
    container: String,
    pod: Host,
    site: Site,
}

impl Cluster {
    /// Plays the example manifest, in which only the peer's public key is replaced.
    fn start(router: &Router, number: u8, key: &str, peer_key: &str) -> Self {
        let site = router.add_site(number, &Veth::WIRE).unwrap();
        let (letter, network) = (["a", "b"][usize::from(number)], number + 1);
        ip(
            &site.gateway,
            &format!("address add 10.{network}.0.1/16 dev {LAN}"),
        );
        ip(
            &site.host,
            &format!("address add 10.{network}.0.10/16 dev eth0"),
        );
        let file = in_repository(&format!("examples/kubernetes/cluster-{letter}.yaml"));
        let manifest = fs::read_to_string(file).unwrap();
        let placeholder = &manifest[manifest.find("Replace+").unwrap()..][..peer_key.len()];
        // Podman 4.3 reads only `data`, and does not decode it. Later releases prefer `stringData`.
        let secret = format!(
            "apiVersion: v1\nkind: Secret\nmetadata: {{name: tightwire-key}}\n\
             data: {{private.key: \"{key}\"}}\nstringData: {{private.key: \"{key}\"}}\n---\n"
        );
        let podman = Podman::on(&site.gateway);
        podman.play(&(secret + &manifest.replace(placeholder, peer_key)));
        let container = podman.run("ps --all --quiet --filter name=-tightwire$");
        Self {
            podman,
            container: container.trim().into(),
            pod: Host {
                namespace: site.host.clone(),
                address: [10, network, 0, 10].into(),
            },
            site,
        }
    }

    fn exec(&self, line: &str) -> String {
        self.podman.run(&format!("exec {} {line}", self.container))
    }

    /// Asks as the kubelet would. Podman's own probes need systemd, and curl in the image.
    fn passes(&self, probe: &str) -> bool {
        let answer = self.site.gateway.enter(|| {
            let (mut stream, mut answer) = (TcpStream::connect("127.0.0.1:9586")?, String::new());
            stream.set_read_timeout(Some(TIMEOUT))?;
            write!(
                stream,
                "GET {probe} HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n"
            )?;
            stream.read_to_string(&mut answer)?;
            Ok(answer)
        });
        answer.is_ok_and(|it| it.starts_with("HTTP/1.1 200"))
    }

    fn assert_fast_exchange(&self, other: &Self) {
        let status = |cluster: &Self| cluster.podman.status(&cluster.container);
        for (from, to) in [(self, other), (other, self)] {
            Pipe::open(&from.pod, &to.pod)
                .unwrap()
                .carry(b"hello")
                .unwrap();
        }
        let before = status(other).packets;
        let here = counted(|| status(self), || exchange(&self.pod, &other.pod));
        let there = status(other).packets.since(before);
        println!("{here:?} {there:?}");
        assert_fast(here);
        assert_fast(there);
    }
}

#[test]
#[ignore = "`cargo xtask dist --test image` runs this"]
fn two_pods_from_the_manifests_are_fast_and_restart_as_first_processes() {
    let (router, keys) = (Router::new().unwrap(), [new_key(), new_key()]);
    let [a, b] = [0, 1].map(|number| {
        let (own, other) = (&keys[number], &keys[1 - number]);
        Cluster::start(
            &router,
            number as u8,
            &own.to_base64(),
            &other.public_key().to_base64(),
        )
    });
    for cluster in [&a, &b] {
        wait_until("the probes", || {
            cluster.passes("/readyz") && cluster.passes("/healthz")
        });
        assert!(
            cluster
                .exec("cat /proc/1/cmdline")
                .starts_with("/usr/bin/tightwire\0up")
        );
        assert!(cluster.exec("cat /proc/mounts").contains(" / overlay ro,"));
        // NET_ADMIN, NET_RAW, IPC_LOCK, PERFMON and BPF.
        assert!(
            cluster
                .exec("cat /proc/1/status")
                .contains("CapBnd:\t000000c000007000")
        );
    }
    a.assert_fast_exchange(&b);
    a.exec("tightwire health --peers");

    let started = || {
        a.podman.run(&format!(
            "inspect --format {{{{.State.StartedAt}}}} {}",
            a.container
        ))
    };
    let handshakes = || a.podman.status(&a.container).handshakes.completed;
    let before = (started(), handshakes());
    without_loss(&(a.pod.clone(), b.pod.clone()), 1000, || {
        drop(a.exec("tightwire restart"))
    });
    assert!(a.podman.log(&a.container).contains("restarted as version"));
    assert_eq!((started(), handshakes()), before);
    assert!(a.passes("/readyz"));
    a.assert_fast_exchange(&b);

    // The pod's end leaves the node guarded, until the guide's `down`.
    a.podman.run("pod rm --all --force");
    assert!(ip(&a.site.gateway, "route").contains("unreachable 10.2.0.0/16"));
    let options = "--rm --network host --cap-drop ALL --cap-add NET_ADMIN";
    a.podman.run(&format!("run {options} {IMAGE} down link0"));
    assert!(!snapshot(&a.site.gateway).contains("10.2.0.0/16"));
}

/// What install scripts and tutorials put into wg-quick files.
const HOOKS: &str = r#"DNS = 192.0.2.53
PreUp = sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
PostUp = iptables -A FORWARD -i %i -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
PostUp = iptables -t nat -A POSTROUTING -o %i -j MASQUERADE; ip6tables -A FORWARD -i %i -j ACCEPT
PostUp = nft add table inet "port-$(wg show %i listen-port)-$(ip route show default | grep -oP 'dev \K\w+' | awk '{print $1}')"
PostDown = iptables -D FORWARD -i %i -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
PostDown = iptables -t nat -D POSTROUTING -o %i -j MASQUERADE; ip6tables -D FORWARD -i %i -j ACCEPT
PostDown = nft delete table inet port-51820-wan0"#;

/// Runs the image's own command on a wg-quick file, with a read-only root, and stops it after `check`.
fn with_wg_quick_file(options: &str, check: impl FnOnce(&Network, &Podman)) {
    let network = Setup::ON_VETH.network();
    let host = &network.near.gateway;
    let (podman, before) = (Podman::on(host), snapshot(host));
    let file = podman.write("wg0.conf", &network.ours.to_wg_quick(HOOKS));
    podman.run(&format!(
        "run --detach --name gateway --network host --read-only --device /dev/net/tun \
         --cap-drop ALL {options} --volume {file}:/etc/wireguard/wg0.conf:ro {IMAGE}"
    ));
    podman.status("gateway");
    assert!(
        podman
            .log("gateway")
            .contains("the DNS setting of wg0 has no effect")
    );
    assert!(run(host, "nft list tables").contains("port-51820-wan0"));
    let pipe = network.outbound(Family::V4);
    pipe.send(b"translated").unwrap();
    let (_, source) = pipe.sink.recv_from(&mut [0; 16]).unwrap();
    assert_eq!(source.ip(), network.near.inside(Family::V4).address);
    check(&network, &podman);

    podman.run("stop gateway");
    assert_eq!(
        podman.run("inspect --format {{.State.ExitCode}} gateway"),
        "0\n"
    );
    let rules = run(host, "nft list ruleset");
    assert!(
        !rules.contains("wg0") && !rules.contains("port-"),
        "{rules}"
    );
    wait_for_snapshot(host, &before);
}

#[test]
#[ignore = "`cargo xtask dist --test image` runs this"]
fn net_admin_alone_runs_a_wg_quick_file_with_its_hooks_on_the_kernel_path() {
    with_wg_quick_file("--cap-add NET_ADMIN", |network, podman| {
        podman.run("exec gateway tightwire restart");
        let status = || podman.status("gateway");
        assert_eq!(
            Vec::from_iter(status().ports.iter().map(|it| &*it.path)),
            ["kernel"; 2]
        );
        let (near, far) = network.hosts(Family::V6);
        Pipe::open(&near, &far).unwrap().carry(b"hello").unwrap();
        assert_kernel(counted(status, || assert_streams(&near, &far)));
    });
}

#[test]
#[ignore = "`cargo xtask dist --test image` runs this"]
fn with_the_capabilities_its_masqueraded_connections_are_fast() {
    let options =
        "--cap-add NET_ADMIN,NET_RAW,BPF,PERFMON,IPC_LOCK --security-opt seccomp=unconfined";
    with_wg_quick_file(options, |network, podman| {
        let (near, far) = network.hosts(Family::V4);
        wait_until("a fast connection", || {
            let before = podman.status("gateway").packets;
            transfer(&near, &far, |sent| sent < 32 << 20).unwrap();
            let moved = podman.status("gateway").packets.since(before);
            moved.fast.encrypted > 9 * moved.kernel.encrypted
        });
    });
}

#[test]
#[ignore = "`cargo xtask dist --test image` runs this"]
fn its_resolvconf_and_sysctl_do_what_a_container_allows() {
    let podman = Podman::on(&Namespace::new().unwrap());
    let bash = |script| {
        let line = format!("run --rm --network host --dns 192.0.2.1 --entrypoint bash {IMAGE} -ec");
        podman.attempt(line.split(' ').chain([script]))
    };
    let script = "servers() { grep ^nameserver /etc/resolv.conf; }
        echo nameserver 192.0.2.53 | resolvconf -a wg0 -m 0 -x; servers
        resolvconf -d wg0 -f; servers";
    let servers = bash(script).success().unwrap();
    assert_eq!(servers, "nameserver 192.0.2.53\nnameserver 192.0.2.1\n");
    let refusal = bash("sysctl -w net.ipv4.ip_forward=1");
    assert!(
        !refusal.status.success() && refusal.stderr.contains("--sysctl"),
        "{refusal:?}"
    );
}
