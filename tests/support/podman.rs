//! Podman with the container image, on a host that is one of the test's network namespaces.

use std::process::Command;
use std::{env, fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::network::Namespace;
use crate::{Finished, Process, Status, in_repository, wait_for};

pub const IMAGE: &str = "localhost/tightwire:latest";
/// Podman writes to these places whatever its store is. All that it starts dies with the shell,
/// which is PID 1 of its namespace.
const SCRIPT: &str = "set -e; for it in /run /dev/shm /var/lib; do mount -t tmpfs none $it; done
    echo ready; sleep infinity & wait";

/// Dropping this removes the containers and the store.
pub struct Podman {
    host: Namespace,
    holder: Process,
    folder: TempDir,
}

impl Podman {
    pub fn on(host: &Namespace) -> Self {
        let image = env::var("TIGHTWIRE_IMAGE").expect("run `cargo xtask dist --test image`");
        let mut command = Command::new("unshare");
        command.args("--mount --pid --fork --kill-child --mount-proc sh -c".split(' '));
        command.arg(SCRIPT);
        let mut holder = host.spawn(command).unwrap();
        let is_ready = || {
            holder.ensure_running()?;
            Ok(holder.log().contains("ready").then_some(()))
        };
        wait_for("the private mounts", is_ready).unwrap();
        let podman = Self {
            host: host.clone(),
            holder,
            folder: TempDir::new().unwrap(),
        };
        podman.run(&format!("load --quiet --input {image}"));
        podman
    }

    /// Returns the file's path.
    pub fn write(&self, name: &str, text: &str) -> String {
        let path = self.folder.path().join(name);
        fs::write(&path, text).unwrap();
        path.to_str().unwrap().into()
    }

    /// The output of a podman command that must succeed, and whose words need no quotes.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.attempt(line.split_whitespace()).success().unwrap()
    }

    pub fn attempt<'a>(&self, words: impl IntoIterator<Item = &'a str>) -> Finished {
        let (spaces, folder) = (
            format!("/proc/{}/ns", self.holder.id()),
            self.folder.path().display(),
        );
        let settings = in_repository("xtask/src/dist/containers.conf");
        let mut line = vec![
            format!("--mount={spaces}/mnt"),
            format!("--pid={spaces}/pid_for_children"),
            "env".into(),
            format!("CONTAINERS_CONF={}", settings.display()),
            "podman".into(),
        ];
        let places = ["root", "runroot", "tmpdir", "network-config-dir"];
        line.extend(places.map(|place| format!("--{place}={folder}/{place}")));
        line.extend(words.into_iter().map(String::from));
        self.host.run("nsenter", line).unwrap()
    }

    /// Plays manifests with one Deployment, which gets the [`seccomp_profile`].
    pub fn play(&self, manifests: &str) {
        self.write("seccomp.json", &seccomp_profile().to_string());
        let template = "  template:\n    metadata:\n";
        let annotation = "seccomp.security.alpha.kubernetes.io/pod: localhost/seccomp.json";
        let annotated = format!("{template}      annotations: {{{annotation}}}\n");
        let file = self.write("all.yaml", &manifests.replace(template, &annotated));
        let folder = self.folder.path().display();
        self.run(&format!("kube play --seccomp-profile-root {folder} {file}"));
    }

    pub fn log(&self, container: &str) -> String {
        let printed = self.attempt(["logs", container]);
        printed.stdout + &printed.stderr
    }

    /// Waits until the container's only tunnel is ready.
    pub fn status(&self, container: &str) -> Status {
        wait_for("the container's tunnel", || {
            let shown = self.attempt(["exec", container, "tightwire", "show", "--json"]);
            let all = shown
                .success()
                .map(|json| serde_json::from_str::<Vec<Status>>(&json));
            Ok(all.ok().transpose()?.and_then(|mut all| all.pop()))
        })
        .unwrap()
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        if thread::panicking() {
            let containers = self.attempt(["ps", "--all", "--quiet"]).stdout;
            (containers.lines()).for_each(|it| eprintln!("--- log of {it}\n{}", self.log(it)));
        }
        // The namespaces' end would leave the containers' cgroups behind.
        self.attempt("pod rm --all --force --time 0".split(' '));
        self.attempt("rm --all --force --time 0".split(' '));
    }
}

/// Podman 4.3's default profile allows `bpf` only with `CAP_SYS_ADMIN`. This one allows it with
/// `CAP_BPF`, as the default of containerd does, and is otherwise the same.
fn seccomp_profile() -> Value {
    let text = fs::read_to_string("/usr/share/containers/seccomp.json").unwrap();
    let mut profile: Value = serde_json::from_str(&text).unwrap();
    let rules = profile["syscalls"].as_array_mut().unwrap();
    for rule in &mut *rules {
        (rule["names"].as_array_mut().unwrap()).retain(|name| name != "bpf");
    }
    rules.retain(|rule| rule["names"] != json!([]));
    rules.push(
        json!({"names": ["bpf"], "action": "SCMP_ACT_ALLOW", "includes": {"caps": ["CAP_BPF"]}}),
    );
    profile
}
