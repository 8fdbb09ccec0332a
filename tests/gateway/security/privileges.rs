//! The gateway with only the documented capabilities, with each one missing, and those it keeps.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use rustix::thread::CapabilitySet as Set;
use tempfile::TempDir;
use tightwire_tests::checks::{
    DATAGRAMS, ONE_AT_A_TIME, assert_fast, assert_streams, counted, exchange_with,
};
use tightwire_tests::network::{Family, LAN, Namespace, WAN};
use tightwire_tests::rig::{
    Network, Setup, link_counts, run, snapshot, threads, wait_for_fast_path,
};
use tightwire_tests::{Dataplane, Process, Status, binary, relative_binary, wait_for};

const DOCUMENTED: [&str; 5] = ["net_admin", "net_raw", "ipc_lock", "perfmon", "bpf"];
/// A user and a group.
type Identity = (u32, u32);
const ROOT: Identity = (0, 0);
const NOBODY: Identity = (65534, 65534);
const NOBODY_IN_ROOTS_GROUP: Identity = (NOBODY.0, ROOT.1);
const BYPASSING: Dataplane = Dataplane {
    options: &["firewall = \"bypass\""],
    ..Dataplane::AUTO
};
/// Gives the command a `/run` and a TUN node that it may use, whatever the machine's are like.
const PRIVATE_MOUNTS: &str = r#"mount --bind "$0" /run && mount -t tmpfs tun /dev/net &&
    mknod -m 666 /dev/net/tun c 10 200 && exec "$@""#;

/// A user with some capabilities, and too low a limit on locked memory for any frames.
struct Account<'a> {
    network: &'a Network,
    user: u32,
    group: u32,
    capabilities: String,
    /// The directory that the user sees as `/run`.
    run_directory: TempDir,
}

impl<'a> Account<'a> {
    fn new(network: &'a Network, (user, group): Identity, missing: Option<&str>) -> Self {
        let held = DOCUMENTED.iter().filter(|name| Some(**name) != missing);
        let run_directory = TempDir::new().unwrap();
        chown(&run_directory, Some(user), None).unwrap();
        Self {
            network,
            user,
            group,
            capabilities: held.fold("-all".into(), |list, name| format!("{list},+{name}")),
            run_directory,
        }
    }

    fn with_only(mut self, capability: &str) -> Self {
        self.capabilities = format!("-all,+{capability}");
        self
    }

    fn spawn(&self, arguments: &[&str]) -> Process {
        let Self {
            user,
            group,
            capabilities,
            ..
        } = self;
        let restrictions = format!(
            "prlimit --memlock=65536 setpriv --reuid={user} --regid={group} --clear-groups \
             --bounding-set={capabilities} --inh-caps={capabilities} \
             --ambient-caps={capabilities} --pdeathsig=keep"
        );
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", PRIVATE_MOUNTS]);
        command
            .arg(self.run_directory.path())
            .args(restrictions.split(' '));
        command.current_dir(binary().parent().unwrap());
        command.arg(relative_binary()).args(arguments);
        self.network.near.gateway.spawn(command).unwrap()
    }

    fn up(&self, dataplane: Dataplane) -> Process {
        let file = self.run_directory.path().join("tunnel.toml");
        fs::write(&file, self.network.ours.to_toml() + &dataplane.to_toml()).unwrap();
        chown(&file, Some(self.user), None).unwrap();
        self.spawn(&["up", "/run/tunnel.toml"])
    }

    /// The message of a start that must fail, and change nothing.
    fn refusal(&self, dataplane: Dataplane) -> String {
        let namespace = &self.network.near.gateway;
        let before = snapshot(namespace);
        let refusal = self.up(dataplane).finish().unwrap();
        assert_eq!(refusal.status.code(), Some(1), "{refusal:?}");
        assert_eq!(snapshot(namespace), before);
        refusal.stderr
    }

    fn status(&self, gateway: &mut Process) -> Status {
        wait_for("`show` to succeed", || {
            gateway.ensure_running()?;
            Ok(self.show())
        })
        .unwrap()
    }

    fn show(&self) -> Option<Status> {
        let mut show = self.spawn(&["show", self.network.ours.name.as_str(), "--json"]);
        let json = show.finish().unwrap().success().ok()?;
        Some(serde_json::from_str(&json).unwrap())
    }

    fn down(&self, mut gateway: Process) {
        let mut down = self.spawn(&["down", self.network.ours.name.as_str()]);
        down.finish().unwrap().success().unwrap();
        gateway.finish().unwrap().success().unwrap();
    }
}

#[test]
fn documented_capabilities_suffice_for_root_and_for_another_user() {
    for (identity @ (user, _), dataplane) in [
        (ROOT, Dataplane::AUTO),
        (NOBODY_IN_ROOTS_GROUP, Dataplane::AUTO),
        (NOBODY, BYPASSING),
    ] {
        let network = Setup::FAST.network();
        let account = Account::new(&network, identity, None);
        let mut gateway = account.up(dataplane);
        for port in account.status(&mut gateway).ports {
            assert_eq!(port.path, network.setup.wan.best_path(), "{port:?}");
        }
        let mut restart = account.spawn(&["restart", network.ours.name.as_str()]);
        restart.finish().unwrap().success().unwrap();
        let state = fs::read_to_string(format!("/proc/{}/status", gateway.id())).unwrap();
        assert!(state.contains(&format!("Uid:\t{user}\t{user}")), "{state}");
        let kept = Set::NET_ADMIN | Set::NET_RAW | Set::IPC_LOCK | Set::BPF;
        assert_eq!(capabilities(&state, "CapPrm"), kept);

        let status = || account.show().unwrap();
        wait_for_fast_path(&network.near, &network.far, status);
        let (near, far) = network.hosts(Family::V4);
        assert_fast(counted(status, || assert_streams(&near, &far)));
        account.down(gateway);
    }
}

#[test]
fn user_who_cannot_see_the_legacy_firewall_gets_the_kernel_path_and_the_cure() {
    // This loads the module, which gives every namespace a list of its tables.
    run(&Namespace::new().unwrap(), "iptables-legacy -w -n -L");
    let network = Setup::ON_VETH.network();
    let account = Account::new(&network, NOBODY, None);
    let mut gateway = account.up(Dataplane::AUTO);
    let status = account.status(&mut gateway);
    for port in [LAN, WAN].map(|name| status.port(name).unwrap()) {
        assert_eq!(port.path, "kernel");
        for cure in ["group root", "CAP_DAC_READ_SEARCH"] {
            assert!(port.reason().contains(cure), "{port:?}");
        }
    }
    network.establish();
}

#[test]
fn without_net_admin_the_start_fails_and_names_it() {
    let network = Setup::ON_VETH.network();
    for user in [ROOT, NOBODY] {
        for dataplane in [Dataplane::AUTO, Dataplane::KERNEL] {
            let refusal = Account::new(&network, user, Some("net_admin")).refusal(dataplane);
            assert!(refusal.contains("CAP_NET_ADMIN"), "{refusal}");
        }
    }
}

#[test]
fn capability_that_only_the_fast_path_needs_is_named_when_it_is_missing() {
    let cases = [
        ("net_raw", "CAP_NET_RAW"),
        ("bpf", "CAP_BPF"),
        ("ipc_lock", "locked-memory limit: grant CAP_IPC_LOCK"),
    ];
    for user in [ROOT, NOBODY] {
        for (missing, explanation) in cases {
            let network = Setup::ON_VETH.network();
            let account = Account::new(&network, user, Some(missing));
            let refusal = account.refusal(Dataplane::COPY);
            assert!(refusal.contains(explanation), "{refusal}");

            let mut gateway = account.up(Dataplane::AUTO);
            let status = account.status(&mut gateway);
            for name in [LAN, WAN] {
                let port = status.port(name).unwrap();
                assert_eq!(port.path, "kernel");
                assert!(port.reason().contains(explanation), "{port:?}");
                let link = network.near.gateway.link(name).unwrap();
                assert!(!link.has_xdp_program().unwrap());
            }
            assert!(gateway.log().contains(explanation), "{}", gateway.log());
            network.establish();
        }
    }
}

/// Whether the BPF verifier needs CAP_PERFMON depends on the kernel.
#[test]
fn without_perfmon_the_fast_path_works_or_names_it() {
    let network = Setup::ON_VETH.network();
    let account = Account::new(&network, NOBODY, Some("perfmon"));
    let mut gateway = account.up(BYPASSING);
    let status = account.status(&mut gateway);
    let port = status.port(LAN).unwrap();
    if port.path == "kernel" {
        assert!(port.reason().contains("CAP_PERFMON"), "{port:?}");
        network.establish();
    } else {
        wait_for_fast_path(&network.near, &network.far, || account.show().unwrap());
    }
}

/// This is the situation in a container with a default veth.
#[test]
fn net_admin_alone_carries_gso_packets_on_the_kernel_path() {
    for dataplane in [Dataplane::KERNEL, Dataplane::AUTO] {
        let network = Setup::KERNEL.with_offloads().network();
        let account = Account::new(&network, NOBODY, None).with_only("net_admin");
        let mut gateway = account.up(dataplane);
        let Status {
            ports, warnings, ..
        } = account.status(&mut gateway);
        let [warning] = &warnings[..] else {
            panic!("{warnings:?}");
        };
        assert!(warning.contains("swap") && warning.contains("CAP_IPC_LOCK"));
        assert!(gateway.log().contains(warning));
        assert!(ports.iter().all(|it| it.kernel_path_chosen), "{ports:?}");
        network.establish();
        let (near, far) = network.hosts(Family::V4);
        exchange_with(&ONE_AT_A_TIME, &near, &far);
        let device = network.ours.name.as_str();
        let (bytes, packets) = link_counts(&network.near.gateway, device, "tx");
        assert!(packets - DATAGRAMS < bytes / 1420 / 2, "{bytes} {packets}");
        account.down(gateway);
    }
}

/// `status` is a thread's file in /proc.
fn field<'a>(status: &'a str, name: &str) -> &'a str {
    let value = |line: &'a str| line.strip_prefix(name)?.strip_prefix(":\t");
    status.lines().find_map(value).unwrap()
}

fn capabilities(status: &str, name: &str) -> Set {
    Set::from_bits_retain(u64::from_str_radix(field(status, name), 16).unwrap())
}

fn own_status() -> String {
    fs::read_to_string("/proc/thread-self/status").unwrap()
}

#[test]
fn each_thread_keeps_only_what_it_needs_and_all_but_the_supervisor_have_seccomp() {
    let for_ports = Set::NET_RAW | Set::BPF;
    let filters = |status: &str| field(status, "Seccomp_filters").parse::<u32>().unwrap();
    for mut setup in Setup::BOTH_PATHS {
        setup.dataplane.options = &["[metrics]", "listen = \"127.0.0.1:9586\""];
        let (_network, gateway) = setup.with_threading("pipeline").connect();
        let (all, ours) = (threads(gateway.id()), own_status());
        for status in &all {
            let name = field(status, "Name");
            let needed = match name {
                "tightwire-test" if setup.dataplane.ports.is_empty() => {
                    Set::NET_ADMIN | Set::NET_BIND_SERVICE
                }
                "tightwire-test" => Set::NET_ADMIN | Set::NET_BIND_SERVICE | for_ports,
                "firewall" | "offload" | "bind" => Set::NET_ADMIN | for_ports,
                "merging" => Set::NET_ADMIN | Set::NET_RAW,
                // It starts the next program, and hooks that a reload may add.
                "keeper" => capabilities(&ours, "CapPrm"),
                _ => Set::empty(),
            };
            for set in ["CapPrm", "CapEff"] {
                assert_eq!(capabilities(status, set), needed | Set::IPC_LOCK, "{name}");
            }
            if name != "keeper" {
                assert_eq!(field(status, "NoNewPrivs"), "1", "{name}");
                assert!(filters(status) > filters(&ours), "{name}");
            }
        }
        for name in ["lane", "crypto-1", "routes", "merging", "metrics", "keeper"] {
            assert!(all.iter().any(|it| field(it, "Name") == name), "{name}");
        }
    }
}

#[test]
fn hooks_get_all_that_the_gateway_was_started_with_and_no_filter() {
    let network = Setup::FAST.network();
    let notes = network.ours.name.write_file("notes", "").unwrap();
    let note = |key| format!("{key} = cat /proc/self/status >> {}\n", notes.display());
    let hooks = ["PreUp", "PostUp", "PreDown", "PostDown"]
        .map(note)
        .concat();
    // The systemd units set this flag too, so no program regains what its parent has dropped.
    let mut words = vec!["setpriv".into(), "--no-new-privs".into()];
    words.extend(network.write_conf(&hooks));
    network
        .launch(words)
        .terminate()
        .unwrap()
        .success()
        .unwrap();

    let (notes, ours) = (fs::read_to_string(notes).unwrap(), own_status());
    let statuses = Vec::from_iter(notes.split("Name:").skip(1));
    assert_eq!(statuses.len(), 4);
    for status in statuses {
        for name in ["CapEff", "CapBnd", "Seccomp_filters"] {
            assert_eq!(field(status, name), field(&ours, name), "{name}");
        }
    }
}

#[test]
fn root_saves_its_state_in_a_directory_of_another_user() {
    let network = Setup::KERNEL.network();
    let account = Account::new(&network, ROOT, None).with_only("net_admin,+dac_override");
    let directory = account.run_directory.path().join("tightwire");
    fs::create_dir(&directory).unwrap();
    chown(&directory, Some(NOBODY.0), None).unwrap();
    let mut gateway = account.up(Dataplane::KERNEL);
    account.status(&mut gateway);
    network.establish();
    let state = directory.join(format!("{}.state", network.ours.name));
    let is_saved = |text: &String| text.contains("is_active");
    wait_for("a state", || {
        Ok(fs::read_to_string(&state).ok().filter(is_saved))
    })
    .unwrap();
}

#[test]
fn only_the_owner_reaches_the_sockets_even_in_directories_that_are_open_to_all() {
    let network = Setup::KERNEL.network();
    let mut account = Account::new(&network, ROOT, None);
    let directories =
        ["", "tightwire", "wireguard"].map(|it| account.run_directory.path().join(it));
    for directory in &directories {
        fs::create_dir_all(directory).unwrap();
        fs::set_permissions(directory, PermissionsExt::from_mode(0o777)).unwrap();
    }
    let mut gateway = account.up(Dataplane::KERNEL);
    account.status(&mut gateway);
    let name = network.ours.name.as_str();
    for directory in &directories[1..] {
        let socket = fs::metadata(directory.join(format!("{name}.sock"))).unwrap();
        assert_eq!(socket.permissions().mode() & 0o777, 0o600);
    }
    (account.user, account.group) = NOBODY_IN_ROOTS_GROUP;
    for verb in ["show", "reload"] {
        let refusal = account.spawn(&[verb, name]).finish().unwrap();
        assert!(refusal.stderr.contains("Permission denied"), "{refusal:?}");
    }
}
