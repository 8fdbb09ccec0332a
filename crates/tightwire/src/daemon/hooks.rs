//! Runs a tunnel's hooks and sets its DNS servers, as wg-quick does.
//!
//! A file under /run records which hooks have run, so that each is undone once, even after a crash.

use std::io::{self, Write};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, fs, thread};

use serde::{Deserialize, Serialize};
use tightwire_config::{self as config, Dns};
use tightwire_device::state::State;
use tightwire_host::provision;
use tightwire_sys::{Context, cure_for_shortage};

use crate::daemon::restart;
use crate::daemon::saved::{Record, owner};
use crate::{Failure, log};

/// Passes the command to bash, since any user can read arguments. `SCRIPT` empties it at once.
const VARIABLE: &str = "TIGHTWIRE_HOOK";
const SCRIPT: &str = r#"set -e -o pipefail; hook=$TIGHTWIRE_HOOK; TIGHTWIRE_HOOK=; eval "$hook""#;
/// How often to check a running hook for its exit, and for stop signals.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

static STOP_SIGNALS: AtomicUsize = AtomicUsize::new(0);

/// The value is the number of stop signals that a child process survives in this phase.
#[derive(Clone, Copy)]
enum Phase {
    Starting = 0,
    Stopping = 1,
}

/// Counts a SIGTERM or SIGINT. The first kills a running up hook, and the second a down hook.
pub fn note_stop_signal() {
    STOP_SIGNALS.fetch_add(1, Ordering::Relaxed);
}

pub fn has_stop_signal() -> bool {
    STOP_SIGNALS.load(Ordering::Relaxed) > 0
}

/// Whether a hook has started this process.
pub fn is_inside_hook() -> bool {
    env::var_os(VARIABLE).is_some()
}

/// A tunnel's hooks and their progress. The fields' names are the format of the `.hooks` file.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Hooks {
    tunnel: String,
    /// The cookie of the network namespace in which the hooks ran.
    namespace: u64,
    pre_up: Vec<String>,
    post_up: Vec<String>,
    pre_down: Vec<String>,
    post_down: Vec<String>,
    has_dns: bool,
    /// What the PreUp hooks have set through `wg`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pre_up_settings: Option<State>,
    /// All up hooks have succeeded.
    pub are_complete: bool,
    /// The start has reached the up hooks that the down hooks most likely undo. Any earlier, a down
    /// hook might delete an identical rule that belongs to another tunnel.
    #[serde(skip)]
    have_made_rules: bool,
}

impl Hooks {
    pub fn of(file: &config::Tunnel) -> Result<Self, Failure> {
        let hooks = file.hooks.clone();
        Ok(Self {
            tunnel: file.name.clone(),
            namespace: provision::namespace_cookie()?,
            pre_up: hooks.pre_up,
            post_up: hooks.post_up,
            pre_down: hooks.pre_down,
            post_down: hooks.post_down,
            has_dns: false,
            pre_up_settings: None,
            are_complete: false,
            have_made_rules: false,
        })
    }

    /// The hooks that an earlier run in this namespace has not undone.
    pub fn left_over(tunnel: &str) -> Result<Option<Self>, Failure> {
        let (left, here): (Option<Self>, _) =
            (record(tunnel).read()?, provision::namespace_cookie()?);
        Ok(left.filter(|left| left.namespace == here))
    }

    pub fn match_config(&self, file: &config::Tunnel) -> bool {
        (&self.pre_up, &self.post_up) == (&file.hooks.pre_up, &file.hooks.post_up)
            && self.have_down_hooks_of(file)
    }

    pub fn have_down_hooks_of(&self, file: &config::Tunnel) -> bool {
        (&self.pre_down, &self.post_down) == (&file.hooks.pre_down, &file.hooks.post_down)
    }

    /// Whether there is any hook. Hooks expect a new device, whose deletion removes what they
    /// added.
    pub fn exist(&self) -> bool {
        let lists = [&self.pre_up, &self.post_up, &self.pre_down, &self.post_down];
        lists.iter().any(|list| !list.is_empty())
    }

    pub fn pre_up(&mut self) -> Result<(), Failure> {
        self.write()?;
        self.have_made_rules = self.post_up.is_empty() && !self.pre_up.is_empty();
        self.run("PreUp", &self.pre_up, Phase::Starting).collect()
    }

    pub fn post_up(&mut self) -> Result<(), Failure> {
        self.have_made_rules = true;
        (self.run("PostUp", &self.post_up, Phase::Starting)).collect::<Result<(), _>>()?;
        self.are_complete = true;
        self.write()
    }

    /// Here and in `post_down`, a hook that fails does not keep the others from running.
    pub fn pre_down(&self) -> Result<(), Failure> {
        // If we are killed from here on, the next start must not rely on the up hooks' effects.
        let noted = Self {
            are_complete: false,
            ..self.clone()
        }
        .write();
        noted.and(self.run_all("PreDown", &self.pre_down))
    }

    pub fn post_down(&self) -> Result<(), Failure> {
        self.run_all("PostDown", &self.post_down)
    }

    /// Whether the file still has all up hooks that have run.
    pub fn stay_up_in(&self, file: &config::Tunnel) -> bool {
        let stay = |old: &[String], new: &[String]| old.iter().all(|it| new.contains(it));
        stay(&self.pre_up, &file.hooks.pre_up) && stay(&self.post_up, &file.hooks.post_up)
    }

    /// Adopts the hooks of a reloaded file, while the tunnel runs. Up hooks that were only added are
    /// run. If one was changed or removed, the old down hooks run first, and then all up hooks.
    ///
    /// If a new hook fails, the next reload runs it again. Hooks that were undone for it are restored,
    /// so that a typo does not leave the tunnel without its firewall rules. The other hooks' failures
    /// are warnings: on a device that has stayed, their work may be there already.
    pub fn change_to(
        &mut self,
        file: &config::Tunnel,
        warnings: &mut Vec<String>,
    ) -> Result<(), Failure> {
        let new = &file.hooks;
        let only_adds = self.stay_up_in(file);
        if !only_adds {
            let undone = [self.pre_down(), self.post_down()].into_iter();
            warnings.extend(undone.filter_map(|it| Some(it.err()?.to_string())));
        }
        let mut outcome = Ok(());
        let mut run = |kind, old: &[String], new: &[String]| {
            let mut recorded = Vec::new();
            for (command, number) in new.iter().zip(1..) {
                let is_old = old.contains(command);
                if !(is_old && only_adds)
                    && let Err(failure) = self.run_one(kind, number, command, Phase::Starting)
                {
                    if !is_old {
                        outcome = outcome.clone().and(Err(failure));
                        continue;
                    }
                    warnings.push(failure.to_string());
                }
                recorded.push(command.clone());
            }
            recorded
        };
        let pre_up = run("PreUp", &self.pre_up, &new.pre_up);
        let post_up = run("PostUp", &self.post_up, &new.post_up);
        if outcome.is_err() && !only_adds {
            let steps = [
                ("PreDown", &new.pre_down),
                ("PostDown", &new.post_down),
                ("PreUp", &self.pre_up),
                ("PostUp", &self.post_up),
            ];
            for (kind, commands) in steps {
                for (command, number) in commands.iter().zip(1..) {
                    let ran = self.run_one(kind, number, command, Phase::Starting);
                    warnings.extend(ran.err().map(|it| it.to_string()));
                }
            }
            return outcome;
        }
        (self.pre_up, self.post_up) = (pre_up, post_up);
        (self.pre_down, self.post_down) = (new.pre_down.clone(), new.post_down.clone());
        outcome.and(self.write())
    }

    pub fn set_dns(&mut self, dns: &Dns) -> Result<(), Failure> {
        if dns.servers.is_empty() {
            self.unset_dns();
            return self.write();
        }
        let servers = dns.servers.iter().map(|it| format!("nameserver {it}\n"));
        let search = (!dns.search.is_empty()).then(|| format!("search {}\n", dns.search.join(" ")));
        self.has_dns = true;
        self.write()?;
        self.resolvconf(
            "-a",
            &["-m", "0", "-x"],
            &servers.chain(search).collect::<String>(),
        )
    }

    pub fn unset_dns(&mut self) {
        if std::mem::take(&mut self.has_dns) {
            // The error is ignored, because the entry may have gone with the device.
            let _ = self.resolvconf("-d", &["-f"], "");
        }
    }

    /// Runs the down hooks for a gateway that ended without doing so. `remove` deletes its device.
    pub fn undo(mut self, remove: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
        let begun = self.pre_down();
        remove()?;
        self.unset_dns();
        let finished = self.post_down();
        self.forget();
        begun.and(finished)
    }

    /// Deletes the record, once nothing is left to undo.
    pub fn forget(self) {
        record(&self.tunnel).remove();
    }

    /// Leaves a failed start's hooks for the next start or `down` to undo, so that rules do not
    /// pile up.
    pub fn abandon(self) -> Result<(), Failure> {
        if self.have_made_rules {
            return self.write();
        }
        self.forget();
        Ok(())
    }

    fn write(&self) -> Result<(), Failure> {
        if !self.exist() && !self.has_dns {
            record(&self.tunnel).remove();
            return Ok(());
        }
        record(&self.tunnel).write(self)
    }

    fn run_all(&self, kind: &str, commands: &[String]) -> Result<(), Failure> {
        (self.run(kind, commands, Phase::Stopping)).fold(Ok(()), Result::and)
    }

    fn run(
        &self,
        kind: &str,
        commands: &[String],
        phase: Phase,
    ) -> impl Iterator<Item = Result<(), Failure>> {
        let numbered = commands.iter().zip(1..);
        numbered.map(move |(command, number)| self.run_one(kind, number, command, phase))
    }

    /// A command may hold a secret, so messages name it by its number.
    fn run_one(&self, kind: &str, number: u32, command: &str, phase: Phase) -> Result<(), Failure> {
        let which = format!("{kind} hook {number} of {}", self.tunnel);
        tracing::info!("running {which}");
        // Substituting is safe: a tunnel's name has no shell metacharacters.
        let spawned = (program("bash").args(["-c", SCRIPT, kind]))
            .env(VARIABLE, command.replace("%i", &self.tunnel))
            .envs([("INTERFACE", &*self.tunnel), ("LC_ALL", "C")])
            .spawn();
        let child = spawned.map_err(|os| {
            let cure = cure_for_shortage(&os).unwrap_or("install bash");
            Failure::new(format_args!("cannot run {which}: {os}"), cure)
        })?;
        wait_for(child, &which, phase)
    }

    fn resolvconf(&self, verb: &str, options: &[&str], input: &str) -> Result<(), Failure> {
        let entry = interface_prefix() + &self.tunnel;
        let mut command = program("resolvconf");
        let spawned = command
            .args([verb, &entry])
            .args(options)
            .stdin(Stdio::piped())
            .spawn();
        let mut child = spawned.map_err(|os| {
            Failure::new(
                format_args!(
                    "cannot run resolvconf for the DNS servers of {}: {os}",
                    self.tunnel
                ),
                cure_for_shortage(&os)
                    .unwrap_or("install systemd-resolved or openresolv, or remove the DNS setting"),
            )
        })?;
        // If resolvconf does not read its input, its exit status reports the failure.
        if let Some(mut pipe) = child.stdin.take() {
            let _ = pipe.write_all(input.as_bytes());
        }
        wait_for(child, "resolvconf", Phase::Stopping)
    }
}

pub fn record(tunnel: &str) -> Record {
    Record::of_namespace(tunnel, owner::HOOKS)
}

/// A command whose output goes to the log, and which cannot notify systemd on our behalf.
fn program(name: &str) -> Command {
    let mut command = Command::new(name);
    command.stdin(Stdio::null()).stdout(io::stderr());
    // Writing to a broken or stalled log would kill or block the child with its work half done.
    if !log::output::is_open() {
        command.stdout(Stdio::null()).stderr(Stdio::null());
    }
    command
        .env_remove("NOTIFY_SOCKET")
        .env_remove(restart::VARIABLE);
    command
}

fn wait_for(mut child: Child, which: &str, phase: Phase) -> Result<(), Failure> {
    let status = loop {
        if let Some(status) = child.try_wait().to(format_args!("wait for {which}"))? {
            break status;
        }
        if STOP_SIGNALS.load(Ordering::Relaxed) > phase as usize {
            let _ = child.kill();
        }
        thread::sleep(POLL_INTERVAL);
    };
    if status.success() {
        return Ok(());
    }
    Err(Failure::new(
        format_args!("{which} has failed ({status})"),
        "its output is in the gateway's log",
    ))
}

/// Debian's resolvconf ranks entries by name, so ours gets the prefix of its first pattern. If
/// `resolvconf` is a symbolic link, it is systemd's, which wants the plain device name.
fn interface_prefix() -> String {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&path).map(|folder| folder.join("resolvconf"));
    if candidates
        .find(|it| it.is_file())
        .is_some_and(|it| it.is_symlink())
    {
        return String::new();
    }
    let order = fs::read_to_string("/etc/resolvconf/interface-order").unwrap_or_default();
    let is_word =
        |it: &&str| !it.is_empty() && it.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    let mut stems = order
        .lines()
        .filter_map(|line| line.trim().strip_suffix('*'));
    stems
        .find(is_word)
        .map_or(String::new(), |stem| format!("{stem}."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read() {
        let text = r#"{"version":1,"tunnel":"wg0","namespace":3,"pre_up":[],"post_up":["a"],
            "pre_down":[],"post_down":["b"],"has_dns":true,"are_complete":true}"#;
        let hooks: Hooks = tightwire_device::state::json::parse(text.as_bytes()).unwrap();
        assert!(hooks.are_complete && hooks.has_dns && hooks.post_down == ["b"]);
    }
}
