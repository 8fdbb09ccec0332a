//! A host whose operator pastes whatever doctor prints.

use std::any::Any;
use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::{env, fs};

use clap::ValueEnum;

use super::{Cure, needs_guest, verdicts};
use crate::checks::assert_streams;
use crate::doctor::Doctor;
use crate::network::Family;
use crate::operator::mock_program;
use crate::rig::{Network, Setup, wait_for_fast_path};
use crate::{Gateway, binary};

/// Mocks for the programs that would change the machine's packages and services. The mock package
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
    /// Resources that a scenario needs until the end of the test.
    pub resources: Vec<Box<dyn Any>>,
    pub doctor: Doctor,
    /// The arguments of `doctor` and `up`. A `set:` line goes into the first.
    pub files: Vec<PathBuf>,
    /// The command prefix with which `doctor` and `up` are started.
    pub wrapper: String,
    /// Whether traffic is accelerated in the end, once the firewall is gone.
    pub becomes_fast: bool,
}

impl Host {
    pub fn new(setup: Setup) -> Self {
        Self::with(setup, |_| {})
    }

    /// Calls `change` before the configuration file is written.
    pub fn with(setup: Setup, change: impl FnOnce(&mut Network)) -> Self {
        let mut doctor = Doctor::new(setup);
        change(&mut doctor.network);
        verdicts::install(&doctor.network);
        let folder = doctor.folder.path();
        for name in ["apt-get", "dnf", "zypper", "pacman", "apk"] {
            mock_program(folder, name, PACKAGE_MANAGER);
        }
        mock_program(folder, "systemctl", SYSTEMCTL);
        mock_program(folder, "sudo", r#"exec "$@""#);
        // The guest's `/modprobe` knows where the modules are.
        mock_program(folder, "modprobe", r#"exec /modprobe "$@""#);
        mock_program(folder, "in-namespace", IN_NAMESPACE);
        symlink(binary(), folder.join("tightwire")).unwrap();
        Self {
            gateway: None,
            resources: Vec::new(),
            files: vec![doctor.file()],
            wrapper: String::new(),
            becomes_fast: true,
            doctor,
        }
    }

    pub fn network(&self) -> &Network {
        &self.doctor.network
    }

    pub fn folder(&self) -> String {
        self.doctor.folder.path().display().to_string()
    }

    /// The command prefix that gives a program the namespace's sysfs, and the mocks first in
    /// `PATH`.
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

    /// Applies one finding's cures and runs doctor again, until it prints no new cure. Of the cures
    /// that need the guest, only `wanted` is applied. Returns the kinds that were applied.
    pub fn follow_doctor(&mut self, wanted: Cure) -> Vec<Cure> {
        let mut followed = Vec::new();
        loop {
            let wrapper = format!("{} env {}", self.prefix(), self.wrapper);
            let report = self.doctor.report_under(&wrapper, &self.files);
            let mut findings = cures_by_finding(&report.text);
            for cures in &mut findings {
                cures.retain(|(cure, _)| *cure == wanted || !needs_guest(*cure));
                // These commands only show details, so their finding stays.
                cures.retain(|it| {
                    !(matches!(it.0, Cure::Show | Cure::Top) && followed.contains(it))
                });
            }
            let Some(cures) = findings.into_iter().find(|cures| !cures.is_empty()) else {
                assert_eq!(report.code, 0, "a problem is left");
                return followed.into_iter().map(|(cure, _)| cure).collect();
            };
            let leaked = verdicts::would_leak(self.network());
            for (cure, line) in &cures {
                let is_new = !followed.contains(&(*cure, line.clone()));
                assert!(is_new, "`{line}` has not helped");
                self.follow(*cure, line);
            }
            // The mock systemctl starts nothing.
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
                self.network().establish();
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
            self.network().establish();
        }
    }

    pub fn assert_works(mut self) {
        if self.gateway.is_none() {
            self.start();
        }
        let (network, gateway) = (self.network(), self.gateway.as_ref().unwrap());
        verdicts::assert_all(network);
        // The rules keep short flows on the kernel path, which would hide harm to the fast path.
        verdicts::remove(network);
        if self.becomes_fast {
            wait_for_fast_path(&network.near, &network.far, || gateway.status().unwrap());
            let (near, far) = network.hosts(Family::V4);
            assert_streams(&near, &far);
        }
        // Only a clean stop restores the affinity of the guest's interrupts.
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
