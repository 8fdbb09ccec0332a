//! The Debian package.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::command::{Run, cargo, command, workspace};
use crate::initramfs::copy;
use crate::packages;

const PROGRAM: &str = "usr/bin/tightwire";
const CONFFILE: &str = "etc/tightwire/dataplane.toml";
const MAN_PAGE: &str = "usr/share/man/man8/tightwire.8";
const DOC: &str = "usr/share/doc/tightwire";
/// Debian 12's unit directory, which later releases reach through a link.
const UNITS: &str = "lib/systemd/system";
/// These files keep their paths below [`DOC`], so that their links still work.
const DOCUMENTS: &str =
    "README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT docs examples monitoring";
const SCRIPTS: [&str; 2] = ["postinst", "postrm"];
/// What `tightwire manual` prints, and where it goes.
const MANUALS: [(&str, &str); 4] = [
    ("man", MAN_PAGE),
    ("bash", "usr/share/bash-completion/completions/tightwire"),
    ("zsh", "usr/share/zsh/vendor-completions/_tightwire"),
    ("fish", "usr/share/fish/vendor_completions.d/tightwire.fish"),
];

/// Returns the package's path.
pub fn build(program: &Path) -> Result<PathBuf> {
    packages::install(&[&["binutils", "dpkg-dev", "git"]])?;
    let tree = Tree(super::scratch("deb")?.join("debian/tightwire"));
    copy(program, &tree.0.join(PROGRAM))?;
    tree.run("strip", PROGRAM)?;
    for unit in ["tightwire.service", "tightwire@.service"] {
        tree.copy(&format!("dist/{unit}"), &format!("{UNITS}/{unit}"))?;
    }
    tree.copy("dist/dataplane.toml", CONFFILE)?;
    add_documents(&tree)?;
    let architecture = packages::architecture()?;
    add_metadata(&tree, &architecture)?;

    // The modes must not depend on the builder's umask.
    tree.run("chmod", "--recursive u=rwX,go=rX .")?;
    // Keys go here, as into /etc/wireguard.
    tree.run("chmod", "700 etc/tightwire")?;
    let name = format!("tightwire_{}_{architecture}.deb", env!("CARGO_PKG_VERSION"));
    let package = super::directory()?.join(name);
    let mut pack = command("dpkg-deb", "--root-owner-group --build");
    pack.arg(&tree.0).arg(&package).read()?;
    Ok(package)
}

fn add_documents(tree: &Tree) -> Result<()> {
    for (kind, place) in MANUALS {
        let text = command(tree.0.join(PROGRAM), "manual").arg(kind).read()?;
        tree.write(place, &text)?;
    }
    tree.run("gzip", &format!("--best --no-name {MAN_PAGE}"))?;
    // Only what is checked in: a key made beside an example must not be shipped.
    let files = command("git", &format!("ls-files -z -- {DOCUMENTS}")).read()?;
    for file in files.split_terminator('\0') {
        tree.copy(file, &format!("{DOC}/{file}"))?;
    }
    let mut crates = cargo("tree --locked --package tightwire --edges normal,no-proc-macro");
    let crates = crates.args(["--prefix", "none", "--format", "{p}: {l}"]);
    let crates = crates.read()?;
    let crates = crates.lines().filter(|line| !line.starts_with("tightwire"));
    let crates = BTreeSet::from_iter(crates.map(|line| line.trim_end_matches(" (*)")));
    let copyright = format!(
        "Tightwire is under LICENSE-MIT or LICENSE-APACHE in this directory, at your choice.\n\
         The program includes these crates, under their licences:\n\n{}",
        Vec::from_iter(crates).join("\n")
    );
    tree.write(&format!("{DOC}/copyright"), &copyright)
}

fn add_metadata(tree: &Tree, architecture: &str) -> Result<()> {
    let sums = tree.run("find", "lib usr -type f -exec md5sum {} +")?;
    let kibibytes = tree.run("du", "--summarize --apparent-size -k")?;
    let control = format!(
        "{}Version: {}\nArchitecture: {architecture}\nInstalled-Size: {}\nDepends: {}",
        fs::read_to_string(workspace().join("dist/control"))?,
        env!("CARGO_PKG_VERSION"),
        kibibytes.trim_end_matches(['.', '\t']),
        libraries(&tree.0)?,
    );
    tree.write("DEBIAN/control", &control)?;
    tree.write("DEBIAN/md5sums", &sums)?;
    tree.write("DEBIAN/conffiles", &format!("/{CONFFILE}"))?;
    for script in SCRIPTS {
        tree.copy(&format!("dist/{script}"), &format!("DEBIAN/{script}"))?;
        tree.run("chmod", &format!("755 DEBIAN/{script}"))?;
    }
    Ok(())
}

/// The packages that the program links to.
fn libraries(root: &Path) -> Result<String> {
    // dpkg-shlibdeps insists on a source package around it.
    fs::write(root.with_file_name("control"), "")?;
    let mut ask = command("dpkg-shlibdeps", "-O");
    ask.arg(root.join(PROGRAM)).current_dir(root.join("../.."));
    let answer = ask.read()?;
    let packages = answer.strip_prefix("shlibs:Depends=");
    Ok(packages.context("dpkg-shlibdeps names no library")?.into())
}

/// The package's files.
struct Tree(PathBuf);

impl Tree {
    fn copy(&self, from_workspace: &str, to: &str) -> Result<()> {
        copy(workspace().join(from_workspace), &self.0.join(to))
    }

    /// Writes `text` with a final newline.
    fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.0.join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        Ok(fs::write(path, format!("{text}\n"))?)
    }

    fn run(&self, program: &str, words: &str) -> Result<String> {
        command(program, words).current_dir(&self.0).read()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_units_run_the_gateway_alike() {
        let [one, all] = ["dist/tightwire@.service", "dist/tightwire.service"].map(|unit| {
            let text = fs::read_to_string(workspace().join(unit)).unwrap();
            text.split_once("Type=notify").unwrap().1.to_owned()
        });
        assert_eq!(one, all);
    }
}
