//! A namespace with a /run of its own, so that the examples' tunnels can keep their names.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::thread;

use serde_json::Value;
use tempfile::TempDir;
use tightwire_protocol::{PrivateKey, PublicKey};

use crate::network::Namespace;
use crate::{Process, binary, in_repository, wait_for, wait_until};

const PRIVATE_FILES: &str = r#"mkdir -p run/bird lib /var/lib/tightwire && mount -n --bind run /run &&
                               mount -n --bind lib /var/lib/tightwire && exec "$@""#;

/// Its programs are killed on drop. During a panic it first prints their logs.
pub struct Machine {
    pub namespace: Namespace,
    gateway: Option<Process>,
    daemons: Vec<Process>,
    folder: TempDir,
}

impl Machine {
    pub fn new(namespace: &Namespace) -> Self {
        Self {
            namespace: namespace.clone(),
            gateway: None,
            daemons: Vec::new(),
            folder: TempDir::new().unwrap(),
        }
    }

    /// Copies an example and writes its key file. The copy has the peer's key, and `xdp = "copy"`.
    pub fn configure(&self, example: &str, own: &PrivateKey, peer: PublicKey) {
        let mut text = String::new();
        for line in fs::read_to_string(in_repository("examples").join(example))
            .unwrap()
            .lines()
        {
            if let Some(file) = line.strip_prefix("private_key_file = ") {
                self.write(file.trim_matches('"'), &own.to_base64());
            }
            text += &match line {
                "[dataplane]" => format!("{line}\nxdp = \"copy\"\n"),
                _ if line.starts_with("public_key") => format!("public_key = \"{peer}\"\n"),
                _ => format!("{line}\n"),
            };
        }
        self.write(example.split_once('/').unwrap().1, &text);
    }

    /// Runs `tightwire up`, and waits until the last file's tunnel, `name`, is ready.
    pub fn up(&mut self, files: &str, name: &str) {
        let mut gateway = self.spawn(binary(), &format!("up {files}"), None);
        let is_ready = || {
            gateway.ensure_running()?;
            Ok(self.show(name))
        };
        wait_for("the gateway", is_ready).unwrap();
        self.gateway = Some(gateway);
    }

    /// The last of the `options` must be the flag that takes the configuration file.
    pub fn start_daemon(&mut self, program: &str, options: &str, example: &str) {
        let is_there = Command::new(program).arg("--version").output().is_ok();
        assert!(
            is_there,
            "{program} is missing; `cargo xtask test` provides it"
        );
        // keepalived refuses a file that a checkout has made executable.
        self.write(
            program,
            &fs::read_to_string(in_repository("examples").join(example)).unwrap(),
        );
        let file = self.folder.path().join(program);
        let daemon = self.spawn(program.as_ref(), options, Some(&file));
        self.daemons.push(daemon);
    }

    /// Sends SIGKILL.
    pub fn kill_gateway(&mut self) {
        self.gateway.take().unwrap();
    }

    /// What `show --json` prints, if it succeeds.
    pub fn show(&self, name: &str) -> Option<Value> {
        let finished = self
            .spawn(binary(), &format!("show {name} --json"), None)
            .finish();
        serde_json::from_str(&finished.unwrap().success().ok()?).unwrap()
    }

    /// Waits until the fast path has encrypted and decrypted `packets` more packets.
    #[track_caller]
    pub fn wait_for_fast_path(&self, packets: u64) {
        let counts = || {
            let fast = &self.show("tw0").unwrap()["packets"]["fast"];
            ["encrypted", "decrypted"].map(|it| fast[it].as_u64().unwrap())
        };
        let goals = counts().map(|count| count + packets);
        let is_reached = || {
            counts()
                .into_iter()
                .zip(goals)
                .all(|(count, goal)| count >= goal)
        };
        wait_until("the fast path", is_reached);
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, PermissionsExt::from_mode(0o600)).unwrap();
    }

    fn spawn(&self, program: &Path, words: &str, file: Option<&Path>) -> Process {
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", PRIVATE_FILES, "sh"]);
        command.arg(program).args(words.split(' ')).args(file);
        command.current_dir(&self.folder);
        self.namespace.spawn(command).unwrap()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if thread::panicking() {
            for process in self.gateway.iter().chain(&self.daemons) {
                eprintln!("--- log of process {}\n{}", process.id(), process.log());
            }
        }
    }
}
