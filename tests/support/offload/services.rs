//! The real ufw, firewalld and fail2ban, on the near gateway.

use std::process::Command;

use crate::network::Namespace;
use crate::operator::unpacked;
use crate::rig::Network;
use crate::{Process, wait_for};

/// Lays the unpacked packages over /usr and /etc. All that the programs write goes to memory, and
/// they die with the shell, which is PID 1 of its namespace.
const SCRIPT: &str = r#"set -e
    mount -t tmpfs none /run; mount -t tmpfs none /var; mount -t tmpfs none /tmp
    mkdir -p /run/etc /run/work /run/dbus /run/fail2ban /var/log /var/lib/fail2ban
    ln -s /run /var/run
    mount -t overlay -o lowerdir=etc:/etc,upperdir=/run/etc,workdir=/run/work none /etc
    mount -t overlay -o lowerdir=usr:/usr none /usr
    echo ready; sleep infinity & wait"#;

/// Private mounts and processes in the gateway's network namespace, where the programs look
/// installed. Dropping this ends them.
pub struct Services {
    namespace: Namespace,
    holder: Process,
}

impl Services {
    pub fn new(network: &Network) -> Self {
        let namespace = network.near.gateway.clone();
        let mut command = Command::new("unshare");
        command.args("--mount --pid --fork --kill-child --mount-proc sh -c".split(' '));
        (command.arg(SCRIPT)).current_dir(unpacked("debian-firewalls"));
        let mut holder = namespace.spawn(command).unwrap();
        let is_ready = || {
            holder.ensure_running()?;
            Ok(holder.log().contains("ready").then_some(()))
        };
        wait_for("the private mounts", is_ready).unwrap();
        Self { namespace, holder }
    }

    /// The output of a shell script that must succeed. What it leaves in the background lives on.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let spaces = format!("/proc/{}/ns", self.holder.id());
        let words = [
            &format!("--mount={spaces}/mnt"),
            &format!("--pid={spaces}/pid_for_children"),
            "env",
            "--ignore-environment",
            "PATH=/usr/sbin:/usr/bin",
            "sh",
            "-ec",
            script,
        ];
        let finished = self.namespace.run("nsenter", words).unwrap();
        finished.success().unwrap()
    }
}
