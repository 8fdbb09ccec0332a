//! What an operator does to the near gateway: its files, `wg` and `reload`.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tightwire_protocol::PrivateKey;

use crate::rig::{Network, run};
use crate::{Finished, Gateway, Peer, Tunnel, binary};

pub fn new_key() -> PrivateKey {
    PrivateKey::generate(&mut rand::rng())
}

/// A peer with a fresh key that never connects.
pub fn idle_peer(prefix: &str) -> Peer {
    Peer {
        public_key: new_key().public_key(),
        preshared_key: None,
        endpoint: None,
        allowed_ips: vec![prefix.parse().unwrap()],
    }
}

/// Writes a shell script into `folder`. Returns a `PATH` in which it comes first.
pub fn mock_program(folder: &Path, name: &str, script: &str) -> String {
    fs::write(folder.join(name), format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(folder.join(name), PermissionsExt::from_mode(0o755)).unwrap();
    format!("{}:{}", folder.display(), std::env::var("PATH").unwrap())
}

/// `systemd-networkd`, `wg` or `wg-quick` of the Debian suite `"bookworm"` or `"testing"`.
pub fn from_debian(suite: &str, program: &str) -> PathBuf {
    unpacked(&format!("debian-{suite}/{program}"))
}

/// A file or folder that xtask has put beside the tools in `PATH`.
pub fn unpacked(name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap();
    let mut places = std::env::split_paths(&path).map(|it| it.join(name));
    (places.find(|it| it.exists())).expect("`cargo xtask test` fetches this program")
}

impl Network {
    /// Writes our tunnel as a wg-quick file. Returns the command that runs it on the setup's ports.
    pub fn write_conf(&self, more: &str) -> Vec<OsString> {
        let conf = self.conf(&self.ours.to_wg_quick(more));
        let dataplane = self.ours.name.write_config(&self.setup.dataplane.to_toml());
        vec![
            binary().into(),
            "up".into(),
            conf.into(),
            dataplane.unwrap().into(),
        ]
    }

    /// Runs a command, such as that of [`Self::write_conf`], on the near gateway to its end.
    pub fn run_command(&self, words: &[OsString]) -> Finished {
        self.near.gateway.run(&words[0], &words[1..]).unwrap()
    }

    pub fn conf(&self, text: &str) -> PathBuf {
        self.ours.name.write_file("conf", text).unwrap()
    }

    /// Starts `words`, a command that becomes the gateway.
    pub fn launch(&self, words: Vec<OsString>) -> Gateway {
        let up = move || {
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]);
            command
        };
        Gateway::launch(
            binary(),
            &self.near.gateway,
            vec![self.ours.name.clone()],
            up,
        )
        .unwrap()
    }

    /// Replaces the TOML file that `start` has written.
    pub fn rewrite(&self, tunnel: &Tunnel) {
        let text = tunnel.to_toml() + &self.setup.dataplane.to_toml();
        tunnel.name.write_config(&text).unwrap();
    }

    /// Runs `tightwire VERB NAME ARGUMENTS`.
    pub fn command(&self, verb: &str, arguments: &str) -> Finished {
        let words = [verb, self.ours.name.as_str()].into_iter();
        (self.near.gateway)
            .run(binary(), words.chain(arguments.split_whitespace()))
            .unwrap()
    }

    pub fn reload(&self, tunnel: &Tunnel) {
        self.rewrite(tunnel);
        self.command("reload", "").success().unwrap();
    }

    /// The output of `wg VERB NAME ARGUMENTS`.
    pub fn wg(&self, verb: &str, arguments: &str) -> String {
        run(
            &self.near.gateway,
            format!("wg {verb} {} {arguments}", self.ours.name).trim_end(),
        )
    }

    /// The output of `wg VERB NAME ARGUMENTS` on the far side.
    pub fn far_wg(&self, verb: &str, arguments: &str) -> String {
        run(
            &self.far.gateway,
            &format!("wg {verb} {} {arguments}", self.theirs.name),
        )
    }

    pub fn far_key(&self) -> String {
        self.theirs.private_key.public_key().to_base64()
    }
}

/// Prefixes the command `words` with `env SETTINGS`.
pub fn with_environment(settings: &[&str], words: Vec<OsString>) -> Vec<OsString> {
    ["env"]
        .iter()
        .chain(settings)
        .map(OsString::from)
        .chain(words)
        .collect()
}

/// Returns hooks that record their name and whether the device exists, and a function that takes
/// the records.
pub fn recording_hooks(network: &Network) -> (String, impl Fn() -> String + use<>) {
    let notes = network.ours.name.write_file("notes", "").unwrap();
    let hook = |key| {
        let device = "$(ip link show %i >/dev/null 2>&1 && echo + || echo -)";
        format!(
            "{key} = echo -n \"{key}{device} \" >> {}\n",
            notes.display()
        )
    };
    let hooks = ["PreUp", "PostUp", "PreDown", "PostDown"]
        .map(hook)
        .concat();
    let read = move || {
        let text = fs::read_to_string(&notes).unwrap();
        fs::write(&notes, "").unwrap();
        text
    };
    (hooks, read)
}
