//! A host whose operator pastes whatever doctor prints.

use std::any::Any;
use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::{env, fs};

use clap::ValueEnum;

use super::{Cure, needs_guest, verdicts};
use crate::checks::assert_streams;
use crate::doctor::Patient;
use crate::network::Family;
use crate::operator::shadow_program;
use crate::rig::{Network, Setup, wait_for_fast_path};
use crate::{Gateway, binary};

/// Stand-ins for the programs that would change the machine's packages and services. A package
/// manager links the real program into its own folder.
const PACKAGE_MANAGER: &str = r#"program=${2%ables}; ln -s "$(command -v $program)" "${0%/*}""#;
const SYSTEMCTL: &str = r#"
for unit; do :; done
case "$1 $unit" in
"disable irqbalance") kill "$(cat "${0%/*}/irqbalance.pid")" ;;
"disable wg-quick@"*) ip link delete dev "${unit#*@}" ;;
"enable tightwire@"*) ;;
*) exit 1 ;;
esac"#;
/// Only a sysfs that is mounted from within the namespace shows its devices.
const IN_NAMESPACE: &str = r#"mount -t sysfs sysfs /sys && exec "$@""#;

pub struct Host {
    pub gateway: Option<Gateway>,
    /// Whatever a scenario needs to stay until the end.
    pub props: Vec<Box<dyn Any>>,
    pub patient: Patient,
    /// The arguments of `doctor` and `up`. A `set:` line goes into the first.
    pub files: Vec<PathBuf>,
    /// The words of the programs that start `doctor` and `up`.
    pub wrapper: String,
    /// Whether traffic is accelerated in the end, once the firewall is gone.
    pub becomes_fast: bool,
}

impl Host {
    pub fn new(setup: Setup) -> Self {
        Self::with(setup, |_| {})
    }

    /// `change` comes before the file is written.
    pub fn with(setup: Setup, change: impl FnOnce(&mut Network)) -> Self {
        let mut patient = Patient::new(setup);
        change(&mut patient.network);
        verdicts::install(&patient.network);
        let folder = patient.folder.path();
        for name in ["apt-get", "dnf", "zypper", "pacman", "apk"] {
            shadow_program(folder, name, PACKAGE_MANAGER);
        }
        shadow_program(folder, "systemctl", SYSTEMCTL);
        shadow_program(folder, "sudo", r#"exec "$@""#);
        // The guest's own knows where its modules are.
        shadow_program(folder, "modprobe", r#"exec /modprobe "$@""#);
        shadow_program(folder, "in-namespace", IN_NAMESPACE);
        symlink(binary(), folder.join("tightwire")).unwrap();
        Self {
            gateway: None,
            props: Vec::new(),
            files: vec![patient.file()],
            wrapper: String::new(),
            becomes_fast: true,
            patient,
        }
    }

    pub fn network(&self) -> &Network {
        &self.patient.network
    }

    pub fn folder(&self) -> String {
        self.patient.folder.path().display().to_string()
    }

    /// The words that run a program as on the host itself, with the stand-ins first in `PATH`.
    fn prefix(&self) -> String {
        let (folder, path) = (self.folder(), env::var("PATH").unwrap());
        format!("env PATH={folder}:{path} unshare --mount in-namespace")
    }

    pub fn shell(&self, line: &str) {
        let prefix = self.prefix();
        let mut words = prefix.split(' ').chain(["bash", "-ec", line]);
        let gateway = &self.network().near.gateway;
        let finished = gateway.run(words.next().unwrap(), words).unwrap();
        finished.success().unwrap();
    }

    pub fn start(&mut self) {
        let wrapper = self.wrapper.split_whitespace().map(OsString::from);
        let up = [binary().into(), "up".into()];
        let files = self.files.iter().map(OsString::from);
        let words = ["env".into()].into_iter().chain(wrapper).chain(up);
        self.gateway = Some(self.network().launch(words.chain(files).collect()));
    }

    /// Follows one finding's lines and asks again, until there is no new line. Of the cures that
    /// need the guest it follows only `wanted`. Returns the kinds that it has followed.
    pub fn follow_doctor(&mut self, wanted: Cure) -> Vec<Cure> {
        let mut followed = Vec::new();
        loop {
            let wrapper = format!("{} env {}", self.prefix(), self.wrapper);
            let visit = self.patient.visit_under(&wrapper, &self.files);
            let mut findings = cures_by_finding(&visit.text);
            for cures in &mut findings {
                cures.retain(|(cure, _)| *cure == wanted || !needs_guest(*cure));
                // These show more of a finding, and do not end it.
                cures.retain(|it| {
                    !(matches!(it.0, Cure::Show | Cure::Top) && followed.contains(it))
                });
            }
            let Some(cures) = findings.into_iter().find(|cures| !cures.is_empty()) else {
                assert_eq!(visit.code, 0, "a problem is left");
                return followed.into_iter().map(|(cure, _)| cure).collect();
            };
            let leaked = verdicts::would_leak(self.network());
            for (cure, line) in &cures {
                let is_new = !followed.contains(&(*cure, line.clone()));
                assert!(is_new, "`{line}` has not helped");
                self.follow(*cure, line);
            }
            // The stand-in for systemctl starts nothing.
            if wanted == Cure::SwitchUnits && self.gateway.is_none() {
                self.start();
            }
            let leaks = verdicts::would_leak(self.network());
            assert!(leaked || !leaks, "{cures:?} let plaintext out");
            followed.extend(cures);
        }
    }

    fn follow(&mut self, cure: Cure, line: &str) {
        println!("following `{line}`");
        match (cure, line.split_once("  # ")) {
            (Cure::Up, _) => {
                let words = self.prefix() + " bash -c";
                let words = words.split(' ').map(OsString::from);
                let words = words.chain([format!("exec {line}").into()]);
                self.gateway = Some(self.network().launch(words.collect()));
                self.network().greet();
            }
            (Cure::Capability, Some((setting, _))) => {
                let name = setting.split_once("CAP_").unwrap().1.to_lowercase();
                self.wrapper = self.wrapper.replace(&format!(",-{name}"), "");
            }
            (Cure::Sudo, _) => {
                self.shell(line);
                self.wrapper.clear();
            }
            (_, Some((setting, place))) => self.set(setting, place),
            (_, None) => self.shell(line),
        }
    }

    /// Puts `setting` at the top of the section that `place` names, and restarts a running gateway.
    fn set(&mut self, setting: &str, place: &str) {
        let section = match place.strip_prefix("under ") {
            Some(rest) => rest.split_inclusive(']').next().unwrap(),
            None => "[[peer]]",
        };
        let key = setting.split_inclusive('=').next().unwrap();
        let text = fs::read_to_string(&self.files[0]).unwrap();
        let others = text.split_inclusive('\n').filter(|it| !it.starts_with(key));
        let text = String::from_iter(others).replacen(section, &format!("{section}\n{setting}"), 1);
        fs::write(&self.files[0], text).unwrap();
        if let Some(mut gateway) = self.gateway.take() {
            gateway.terminate().unwrap();
            self.start();
            self.network().greet();
        }
    }

    pub fn assert_works(mut self) {
        if self.gateway.is_none() {
            self.start();
        }
        let (network, gateway) = (self.network(), self.gateway.as_ref().unwrap());
        verdicts::assert_all(network);
        // The rules keep traffic on the kernel path, which would hide harm to the fast path.
        verdicts::remove(network);
        if self.becomes_fast {
            wait_for_fast_path(&network.near, &network.far, || gateway.status().unwrap());
            let (near, far) = network.hosts(Family::V4);
            assert_streams(&near, &far);
        }
        // Only then does it give the guest's interrupts their earlier CPUs back.
        let stopped = self.gateway.take().unwrap().terminate();
        stopped.unwrap().success().unwrap();
    }
}

/// Each finding's `run:` and `set:` lines, with their kinds.
fn cures_by_finding(text: &str) -> Vec<Vec<(Cure, String)>> {
    let mut findings = Vec::new();
    for line in text.lines() {
        if !line.starts_with(' ') {
            findings.push(Vec::new());
        } else if let Some(("run" | "set", line)) = line.trim_start().split_once(": ") {
            let kinds = Cure::value_variants().iter().filter(|it| it.matches(line));
            let [&cure] = Vec::from_iter(kinds)[..] else {
                panic!("`{line}` is not of exactly one kind");
            };
            findings.last_mut().unwrap().push((cure, line.to_owned()));
        }
    }
    findings
}
