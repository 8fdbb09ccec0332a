//! Packages of other Debian releases and architectures, unpacked into the cache. The system's
//! apt settings and packages stay as they are.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{Run, as_root, command};
use crate::{cache, packages};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Returns the cache's directory `name`, which holds these packages.
pub fn install(name: &str, architecture: &str, suite: &str, packages: &[&str]) -> Result<PathBuf> {
    install_with(name, architecture, &[suite], |archive, root| {
        archive.unpack(packages, root)
    })
}

/// Returns the cache's directory `name`. If it is missing, `fill` makes its contents in a temporary
/// directory, which is then renamed.
pub fn install_with(
    name: &str,
    architecture: &str,
    suites: &[&str],
    fill: impl FnOnce(&Archive, &Path) -> Result<()>,
) -> Result<PathBuf> {
    // Checkouts share the cache.
    let lock = File::create(cache::root()?.join("apt.lock"))?;
    lock.lock()?;
    let directory = cache::root()?.join(name);
    if !directory.exists() {
        let archive = Archive::open(architecture, suites)?;
        let root = cache::fresh_directory(archive.state.join("root"))?;
        fill(&archive, &root)?;
        fs::rename(root, &directory)?;
        fs::remove_dir_all(archive.state)?;
    }
    Ok(directory)
}

/// An apt with a state of its own.
pub struct Archive {
    state: PathBuf,
    architecture: String,
}

impl Archive {
    fn open(architecture: &str, suites: &[&str]) -> Result<Self> {
        packages::install(&[&["debian-archive-keyring"]])?;
        let state = cache::fresh_directory(cache::root()?.join("apt"))?;
        fs::create_dir_all(state.join("lists/partial"))?;
        let mirror = mirror()?;
        let line = |suite| {
            format!("deb [arch={architecture} signed-by={KEYRING}] {mirror} {suite} main\n")
        };
        let sources: String = suites.iter().map(line).collect();
        fs::write(state.join("sources.list"), sources)?;
        let archive = Self {
            state,
            architecture: architecture.into(),
        };
        archive.apt("apt-get", "update --error-on=any").read()?;
        Ok(archive)
    }

    pub fn names_that_start_with(&self, prefix: &str) -> Result<Vec<String>> {
        let names = self.apt("apt-cache", "pkgnames").arg(prefix).read()?;
        Ok(names.lines().map(String::from).collect())
    }

    pub fn unpack(&self, packages: &[&str], root: &Path) -> Result<()> {
        eprintln!("Unpacking {}", packages.join(" "));
        let downloads = cache::fresh_directory(self.state.join("downloads"))?;
        let mut download = self.apt("apt-get", "download");
        download.args(packages).current_dir(&downloads).read()?;
        for package in fs::read_dir(&downloads)? {
            let mut extract = command("dpkg", "--extract");
            extract.arg(package?.path()).arg(root).read()?;
        }
        Ok(())
    }

    /// The libraries that these packages need, directly or not.
    pub fn libraries_of(&self, packages: &[&str]) -> Result<Vec<String>> {
        let mut simulation = self.apt("apt-get", "install --simulate --no-install-recommends");
        let plan = simulation.args(packages).read()?;
        let names = (plan.lines()).filter_map(|it| it.strip_prefix("Inst ")?.split(' ').next());
        let libraries = names.filter(|it| it.starts_with("lib") || it.starts_with("zlib"));
        Ok(libraries.map(String::from).collect())
    }

    fn apt(&self, program: &str, words: &str) -> Command {
        let mut apt = command(program, words);
        let settings = [
            ("Dir::Etc::SourceList=", self.state.join("sources.list")),
            ("Dir::Etc::SourceParts=", "/dev/null".into()),
            ("Dir::State::Lists=", self.state.join("lists")),
            ("Dir::State::status=", "/dev/null".into()),
            ("APT::Architecture=", (&self.architecture).into()),
            ("Dir::Cache=", self.state.clone()),
        ];
        for (name, path) in settings {
            let mut setting = OsString::from(name);
            setting.push(path);
            apt.arg("--option").arg(setting);
        }
        apt
    }
}

/// The Debian mirror that the system uses.
pub fn mirror() -> Result<String> {
    let find = || -> Result<Option<String>> {
        let mut targets = command("apt-get", "indextargets --format $(REPO_URI)");
        let mirrors = targets.args(["Origin: Debian", "Label: Debian"]).read()?;
        Ok(mirrors.lines().next().map(String::from))
    };
    if find()?.is_none() {
        as_root("apt-get update")?.run()?;
    }
    find()?.context("apt knows no Debian mirror; this command needs Debian 12 or later")
}

/// The system's sources of Debian's packages, security updates included, as lines of sources.list.
pub fn sources() -> Result<Vec<String>> {
    // This fetches the lists if apt has none.
    mirror()?;
    let mut targets = command("apt-get", "indextargets --format");
    targets.arg("deb $(REPO_URI) $(RELEASE) main");
    targets.args(["Origin: Debian", "Identifier: Packages", "Component: main"]);
    let lines = BTreeSet::from_iter(targets.read()?.lines().map(String::from));
    Ok(Vec::from_iter(lines))
}
