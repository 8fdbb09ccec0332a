//! Too few descriptors, too little memory, a full disk, and a log that cannot be written.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::Signal;
use tightwire_protocol::PublicKey;
use tightwire_tests::checks::assert_fast;
use tightwire_tests::firewall::moved_by;
use tightwire_tests::network::Family;
use tightwire_tests::offload::Protocol::Tcp;
use tightwire_tests::offload::{conntrack, wait_for_offload};
use tightwire_tests::operator::idle_peer;
use tightwire_tests::rig::{Network, Setup, ip, run, snapshot, wait_for_status};
use tightwire_tests::{Finished, Gateway, Peer, Process, Status, binary, wait_for};

const FOR_DESCRIPTORS: &str = "raise the limit on open files";
const FOR_MEMORY: &str = "on memory (`ulimit -v`";

fn spawn(network: &Network, first: &[&str], rest: &[OsString]) -> Process {
    let mut command = Command::new(first[0]);
    command.args(&first[1..]).args(rest);
    network.near.gateway.spawn(command).unwrap()
}

/// Raises a limit until everything works. Below that limit, each start either fails with the cure
/// and leaves nothing, or runs without the fast path and gives the cure as its reason.
fn raise_limit(resource: &str, limits: impl Iterator<Item = usize>, cure: &str) {
    let network = Setup::ON_VETH.network();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    let (before, words) = (snapshot(namespace), network.write_conf(""));
    for (refusals, limit) in limits.enumerate() {
        let limit = format!("--{resource}={limit}");
        let mut gateway = spawn(&network, &["prlimit", &limit], &words);
        // The test reads the log, because a `show` client would compete for the scarce resource.
        let has_started = wait_for("the start to succeed or fail", || {
            let has_ended = gateway.ensure_running().is_err();
            Ok((has_ended || gateway.log().contains(" is up")).then_some(!has_ended))
        });
        let mut is_whole = false;
        if has_started.unwrap() {
            let json = wait_for("`show`", || {
                Ok(network.command("show", "--json").success().ok())
            });
            let status: Status = serde_json::from_str(&json.unwrap()).unwrap();
            let slow = Vec::from_iter(status.ports.iter().filter(|it| it.path == "kernel"));
            assert!(
                slow.iter().all(|it| it.reason().contains(cure)),
                "{limit}: {slow:?}"
            );
            assert_eq!(status.warnings, [""; 0], "{limit}");
            is_whole = slow.is_empty();
            network.command("reload", "").success().unwrap();
            if is_whole {
                network.establish();
            }
            gateway.stop(Signal::TERM).unwrap().success().unwrap();
            // A stop keeps the endpoints.
            fs::remove_file(name.control_socket().with_extension("state")).unwrap();
        } else {
            let end = gateway.finish().unwrap();
            let help = end.stderr.lines().last().unwrap_or_default();
            assert_eq!(end.status.code(), Some(1), "{limit}: {end:?}");
            assert!(
                help.starts_with("help: ") && help.contains(cure),
                "{limit}: {end:?}"
            );
            println!("{limit}: {}", end.stderr.lines().nth_back(1).unwrap());
        }
        let after = snapshot(namespace);
        assert!(after == before, "{limit}: {}\n{after}", gateway.log());
        let state = name.control_socket().with_extension("state");
        for file in [name.control_socket(), name.uapi_socket(), state] {
            assert!(!file.exists(), "{limit}: {}", file.display());
        }
        if is_whole {
            return assert!(refusals > 10, "{limit}");
        }
    }
    panic!("no limit was enough");
}

#[test]
fn with_any_number_of_descriptors_a_start_works_or_says_why_and_leaves_nothing() {
    // The dynamic loader needs a fourth descriptor.
    raise_limit("nofile", 4..1024, FOR_DESCRIPTORS);
}

#[test]
fn with_any_amount_of_memory_a_start_works_or_says_why_and_leaves_nothing() {
    raise_limit("data", (1..512).map(|step| step * (2560 << 10)), FOR_MEMORY);
}

/// Sets the soft limit.
fn limit(network: &Network, gateway: &Gateway, setting: &str) {
    let line = format!("prlimit --pid {} --{setting}:", gateway.id());
    run(&network.near.gateway, &line);
}

#[test]
fn a_gateway_that_runs_out_of_descriptors_forwards_and_refuses_a_reload_whole() {
    let (network, gateway) = Setup::ON_VETH.with_threading("single").connect();
    let (before, mut more) = (snapshot(&network.near.gateway), network.ours.clone());
    more.peers.push(idle_peer("10.1.0.0/16"));
    network.rewrite(&more);
    limit(&network, &gateway, "nofile=7");
    // The gateway reads its NICs' settings once a second, and must not take them to have changed.
    thread::sleep(Duration::from_millis(1500));
    let refusal = network.command("reload", "");
    assert!(refusal.stderr.contains(FOR_DESCRIPTORS), "{refusal:?}");
    assert_eq!(snapshot(&network.near.gateway), before);
    network.establish();

    limit(&network, &gateway, "nofile=1024");
    assert_eq!(gateway.status().unwrap().peers.len(), 1);
    network.reload(&more);
    assert_eq!(gateway.status().unwrap().peers.len(), 2);
    network.warm_up(&gateway);
}

/// Without a free descriptor, the gateway cannot read conntrack's time-outs from `/proc/sys`.
#[test]
fn offloaded_connections_keep_their_entries_when_descriptors_run_out() {
    let (network, gateway) = Setup::ON_VETH.connect_stateful();
    let (near, far) = network.hosts(Family::V4);
    let connection = Tcp.connect(&far, &near);
    wait_for_offload(&gateway, &connection);
    let entry = || conntrack::entry(&network, Tcp, connection.source).unwrap();
    let before = entry();

    // The gateway's copy of the time-outs expires during this pause, and the exchange makes it
    // refresh the entry at the flow's next check.
    thread::sleep(Duration::from_millis(1200));
    assert_fast(moved_by(&gateway, 1, || connection.exchange()));
    limit(&network, &gateway, "nofile=7");
    thread::sleep(Duration::from_secs(2));
    let after = entry();
    assert_eq!(after.id, before.id);
    assert!(after.seconds_left > 3600, "{after:?}");
    limit(&network, &gateway, "nofile=1024");
    wait_for_offload(&gateway, &connection);
}

/// Limits the gateway's data segment to its current size plus `mebibytes`.
fn leave_memory(network: &Network, gateway: &Gateway, mebibytes: usize) {
    let status = fs::read_to_string(format!("/proc/{}/status", gateway.id())).unwrap();
    let mut words = status.split_whitespace().skip_while(|&it| it != "VmData:");
    let used: usize = words.nth(1).unwrap().parse().unwrap();
    limit(
        network,
        gateway,
        &format!("data={}", (used << 10) + (mebibytes << 20)),
    );
}

#[test]
fn a_long_file_is_reloaded_or_refused_but_never_ends_the_gateway() {
    let (network, gateway) = Setup::KERNEL.connect();
    let (mut blank, mut crowded) = (network.ours.clone(), network.ours.clone());
    blank.options.push("\n".repeat(4 << 20));
    let new_peer = |number: u32| {
        let mut key = [7; 32];
        key[..4].copy_from_slice(&number.to_le_bytes());
        Peer {
            public_key: PublicKey::from_bytes(key),
            preshared_key: None,
            endpoint: None,
            allowed_ips: Vec::new(),
        }
    };
    crowded.peers.extend((0..10_000).map(new_peer));
    let mut swapped = network.ours.clone();
    swapped.peers.extend((10_000..20_000).map(new_peer));
    for (file, too_little, enough) in [(&blank, 4, 24), (&crowded, 24, 80), (&swapped, 24, 80)] {
        let running = gateway.status().unwrap().peers;
        network.rewrite(file);
        leave_memory(&network, &gateway, too_little);
        let refusal = network.command("reload", "");
        assert!(
            refusal.stderr.contains("raise the limit on memory"),
            "{refusal:?}"
        );
        leave_memory(&network, &gateway, enough);
        let peers = gateway.status().unwrap().peers;
        assert!(
            (peers.iter().map(|it| &it.public_key)).eq(running.iter().map(|it| &it.public_key))
        );
        network.command("reload", "").success().unwrap();
        network.establish();
    }
}

#[test]
fn a_gateway_that_runs_out_of_memory_says_so_and_ends_guarded() {
    let (network, mut gateway) = Setup::KERNEL.connect();
    limit(&network, &gateway, "data=1048576");
    // The gateway keeps a copy of the host's routes.
    let route = |number: u32| {
        format!(
            "route add blackhole {}\n",
            Ipv4Addr::from_bits(0x0b00_0000 + number)
        )
    };
    let routes = String::from_iter((0..50_000).map(route));
    let batch = network.ours.name.write_file("batch", &routes).unwrap();
    ip(
        &network.near.gateway,
        &format!("-batch {}", batch.display()),
    );
    let end = gateway.process().finish().unwrap();
    assert_eq!(end.status.code(), Some(1), "{end:?}");
    assert!(
        end.stderr.contains("error: cannot allocate memory\nhelp: "),
        "{end:?}"
    );
    assert!(ip(&network.near.gateway, "route show type unreachable").contains("unreachable"));
    gateway.restart().unwrap();
}

/// A mount namespace in which the gateway's directories are one small tmpfs.
struct SmallDisk<'a> {
    network: &'a Network,
    holder: Process,
}

impl<'a> SmallDisk<'a> {
    const DIRECTORY: &'static str = "/run/tightwire";

    fn new(network: &'a Network) -> Self {
        let script = r#"mkdir -p -m 700 $0 /var/lib/tightwire && mount -t tmpfs -o size=64k small $0 &&
            mount --bind $0 /var/lib/tightwire && echo mounted && exec sleep 300"#;
        let words = ["unshare", "--mount", "sh", "-c", script, Self::DIRECTORY];
        let mut holder = spawn(network, &words, &[]);
        wait_for("the mounts", || {
            holder.ensure_running()?;
            Ok(holder.log().contains("mounted").then_some(()))
        })
        .unwrap();
        Self { network, holder }
    }

    /// The path of a file on the tmpfs, as seen from outside the mount namespace.
    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{}/{name}", self.holder.id(), Self::DIRECTORY).into()
    }

    fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("")).unwrap().flatten();
        let tunnel = self.network.ours.name.as_str();
        let name = |entry: fs::DirEntry| entry.file_name().to_str().unwrap().replace(tunnel, "*");
        let mut names: Vec<_> = entries.map(name).collect();
        names.sort();
        names
    }

    fn fill(&self) {
        let refusal = fs::write(self.path("filler"), vec![1; 1 << 20]).unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::StorageFull);
    }

    fn spawn(&self, arguments: &[&str]) -> Process {
        let holder = self.holder.id().to_string();
        let enter = ["nsenter", "-m", "-t", &holder, binary().to_str().unwrap()];
        spawn(self.network, &[&enter, arguments].concat(), &[])
    }

    fn up(&self, more: &str) -> Process {
        let name = format!("{}.conf", self.network.ours.name);
        fs::write(self.path(&name), self.network.ours.to_wg_quick(more)).unwrap();
        self.spawn(&["up", &format!("{}/{name}", Self::DIRECTORY)])
    }

    fn wait_for_warnings(&self, is_ready: impl Fn(&str) -> bool) {
        wait_for("other warnings", || {
            let mut show = self.spawn(&["show", self.network.ours.name.as_str()]);
            Ok(show.finish()?.success().ok().filter(|text| is_ready(text)))
        })
        .unwrap();
    }
}

#[track_caller]
fn assert_asks_for_room(end: &Finished) {
    assert_eq!(end.status.code(), Some(1), "{end:?}");
    assert!(end.stderr.contains("No space left"), "{end:?}");
    assert!(end.stderr.contains("help: make room on "), "{end:?}");
}

#[test]
fn hooks_that_cannot_be_recorded_on_a_full_disk_do_not_run() {
    let network = Setup::KERNEL.network();
    let (before, disk) = (snapshot(&network.near.gateway), SmallDisk::new(&network));
    let conf = network.conf(&network.ours.to_wg_quick("PreUp = ip rule add priority 7"));
    disk.fill();
    assert_asks_for_room(
        &disk
            .spawn(&["up", conf.to_str().unwrap()])
            .finish()
            .unwrap(),
    );
    assert_eq!(snapshot(&network.near.gateway), before);
    assert_eq!(disk.files(), ["filler"]);
}

#[test]
fn a_full_disk_leaves_the_old_files_whole_and_the_state_is_saved_once_there_is_room() {
    let network = Setup::KERNEL.network();
    let (before, disk) = (snapshot(&network.near.gateway), SmallDisk::new(&network));
    let mut gateway = disk.up("SaveConfig = true");
    let read = |kind| fs::read_to_string(disk.path(&format!("{}.{kind}", network.ours.name)));
    disk.wait_for_warnings(|text| !text.contains("warning"));
    let state = wait_for("a state", || Ok(read("state").ok())).unwrap();
    let conf = read("conf").unwrap();

    disk.fill();
    let added = idle_peer("::/0").public_key.to_base64();
    network.wg("set", &format!("peer {added}"));
    disk.wait_for_warnings(|text| text.contains("make room on the file system of /run/tightwire"));
    assert_eq!(read("state").unwrap(), state);

    fs::remove_file(disk.path("filler")).unwrap();
    disk.wait_for_warnings(|text| !text.contains("warning"));
    assert!(read("state").unwrap().contains(&added));

    disk.fill();
    network.establish();
    assert_asks_for_room(&gateway.stop(Signal::TERM).unwrap());
    assert_eq!(snapshot(&network.near.gateway), before);
    assert_eq!(read("conf").unwrap(), conf);
    assert!(read("state").unwrap().contains(&added));
    assert_eq!(disk.files(), ["*.conf", "*.namespace", "*.state", "filler"]);
}

/// The down hook prints a line before it removes its rule.
fn launch_with_log(network: &Network, log: &Path) -> Gateway {
    let hooks = "PostUp = ip rule add priority 7\nPostDown = echo bye; ip rule del priority 7";
    let shell = ["sh", "-c", r#"exec "$@" 2>"$0""#].map(OsString::from);
    let words = shell.into_iter().chain([log.into()]);
    network.launch(words.chain(network.write_conf(hooks)).collect())
}

/// Makes a FIFO, and opens it for non-blocking reads and writes.
fn fifo(network: &Network) -> (PathBuf, File) {
    let path = network.conf("").with_extension("fifo");
    mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).unwrap();
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let file = options.open(&path).unwrap();
    (path, file)
}

/// Reloads, which logs a line, until `show` warns of `cause`. Traffic must still flow.
fn assert_works_and_warns(network: &Network, gateway: &Gateway, cause: &str) {
    wait_for("`show` to warn", || {
        network.command("reload", "").success()?;
        Ok(gateway
            .status()?
            .warnings
            .iter()
            .any(|it| it.contains(cause))
            .then_some(()))
    })
    .unwrap();
    network.outbound(Family::V4).carry(b"all the same").unwrap();
}

#[test]
fn a_closed_log_is_shown_and_holds_up_neither_the_gateway_nor_its_hooks() {
    let network = Setup::KERNEL.network();
    let (before, (path, reader)) = (snapshot(&network.near.gateway), fifo(&network));
    let mut gateway = launch_with_log(&network, &path);
    drop(reader);
    assert_works_and_warns(&network, &gateway, "its reader has gone; stop and start");
    gateway.terminate().unwrap().success().unwrap();
    assert_eq!(snapshot(&network.near.gateway), before);
}

#[test]
fn a_log_on_a_full_disk_is_shown_and_holds_up_neither_the_gateway_nor_its_hooks() {
    let network = Setup::KERNEL.network();
    let before = snapshot(&network.near.gateway);
    let mut gateway = launch_with_log(&network, Path::new("/dev/full"));
    assert_works_and_warns(&network, &gateway, "No space left");
    gateway.terminate().unwrap().success().unwrap();
    assert_eq!(snapshot(&network.near.gateway), before);
}

#[test]
fn a_stalled_log_holds_up_nothing_and_later_says_what_it_has_lost() {
    let network = Setup::KERNEL.network();
    let (path, mut pipe) = fifo(&network);
    let gateway = launch_with_log(&network, &path);
    while pipe.write(b".").is_ok() {}
    assert_works_and_warns(&network, &gateway, "its reader does not keep up");

    let mut text = String::new();
    pipe.read_to_string(&mut text).unwrap_err();
    network.command("reload", "").success().unwrap();
    wait_for_status(&gateway, "no warning", |it| it.warnings.is_empty());
    pipe.read_to_string(&mut text).unwrap_err();
    assert!(
        text.contains("WARN the log has lost "),
        "{}",
        text.replace('.', "")
    );
}
