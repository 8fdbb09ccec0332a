//! Runs `tightwire doctor` on the near gateway, and parses its report.

pub mod cures;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::rig::{Network, Setup};
use crate::{Dataplane, Gateway, binary, relative_binary};

/// A network whose near gateway has not started, and a folder for its configuration.
pub struct Doctor {
    pub network: Network,
    pub folder: TempDir,
}

/// Doctor's output and exit code.
pub struct Report {
    pub text: String,
    pub code: i32,
}

impl Doctor {
    pub fn new(setup: Setup) -> Self {
        let folder = TempDir::new().unwrap();
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
        let network = setup.network();
        Self { network, folder }
    }

    pub fn with(dataplane: Dataplane) -> Self {
        Self::new(Setup::ON_VETH.with_dataplane(dataplane))
    }

    pub fn file(&self) -> PathBuf {
        let file = self.folder.path().join("it's mine.toml");
        let text = self.network.ours.to_toml() + &self.network.setup.dataplane.to_toml();
        fs::write(&file, text).unwrap();
        file
    }

    pub fn report(&self) -> Report {
        self.report_under("", &[self.file()])
    }

    /// `wrapper` is a command prefix, such as `setpriv` with its options.
    pub fn report_under(&self, wrapper: &str, files: &[PathBuf]) -> Report {
        let mut command = Command::new("env");
        command.current_dir(binary().parent().unwrap());
        command.args(wrapper.split_whitespace());
        command.arg(relative_binary()).arg("doctor").args(files);
        let doctor = self.network.near.gateway.spawn(command);
        let finished = doctor.unwrap().finish().unwrap();
        println!("{}{}", finished.stdout, finished.stderr);
        let (text, code) = (finished.stdout, finished.status.code().unwrap());
        let has_problem = text.lines().any(|line| line.starts_with("problem"));
        assert_eq!(code, i32::from(has_problem));
        Report { text, code }
    }

    pub fn shell(&self, script: &str) -> String {
        let finished = self.network.near.gateway.run("bash", ["-ec", script]);
        finished.unwrap().success().unwrap()
    }

    /// Runs the commands of the finding that contains `words`, and checks that the finding goes.
    #[track_caller]
    pub fn cure_by_command(&self, level: &str, words: &str) {
        let commands = self.report().cures(level, words, "run");
        commands.iter().for_each(|it| drop(self.shell(it)));
        self.report().assert_lacks(words);
    }

    /// Checks that doctor finds no problem, and that the gateway then forwards on its best path.
    pub fn assert_starts(&self) -> Gateway {
        assert_eq!(self.report().code, 0);
        let gateway = self.network.start();
        self.network.warm_up(&gateway);
        gateway
    }
}

impl Report {
    /// The `run`, `set` or `help` lines of the finding that contains `words`.
    #[track_caller]
    pub fn cures(&self, level: &str, words: &str, kind: &str) -> Vec<String> {
        let is_other = |line: &&str| !(line.starts_with(level) && line.contains(words));
        let lines = self.text.lines().skip_while(is_other).skip(1);
        let cures = lines.take_while(|line| line.starts_with(' '));
        let of_kind = |line: &str| Some(line.trim().strip_prefix(kind)?.strip_prefix(": ")?.into());
        let cures: Vec<_> = cures.filter_map(of_kind).collect();
        assert!(!cures.is_empty(), "no {level} with {words:?} and `{kind}`");
        cures
    }

    /// The finding that has `words` gives advice, but nothing to paste.
    #[track_caller]
    pub fn assert_only_helps(&self, words: &str) {
        let lines = self.text.lines().skip_while(|it| !it.contains(words));
        let cures = Vec::from_iter(lines.skip(1).take_while(|it| it.starts_with(' ')));
        let is_help = |line: &&str| line.trim_start().starts_with("help: ");
        assert!(!cures.is_empty() && cures.iter().all(is_help), "{cures:?}");
    }

    #[track_caller]
    pub fn assert_has(&self, level: &str, words: &str) {
        let is_it = |line: &str| line.starts_with(level) && line.contains(words);
        assert!(self.text.lines().any(is_it), "no {level} with {words:?}");
    }

    #[track_caller]
    pub fn assert_lacks(&self, words: &str) {
        assert!(!self.text.contains(words), "it still says {words:?}");
    }
}
