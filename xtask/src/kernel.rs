//! Fetches Debian's kernels for x86-64, and unpacks them into the cache without installing them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::archive::{self, Archive};
use crate::command::{Run, command};
use crate::packages;

/// Stands for the latest kernel that Debian offers at the time of the first download.
pub const NEWEST: &str = "newest";
const SUITES: [&str; 3] = ["bookworm", "trixie", "trixie-backports"];
/// From Linux 6.19 on, the image package only depends on the other three.
const PARTS: [&str; 4] = ["image", "binary", "modules", "base"];

pub struct Kernel {
    /// The release, as `uname -r` prints it.
    pub release: String,
    /// The directory that holds `lib/modules`, as `modprobe --dirname` expects.
    pub root: PathBuf,
}

impl Kernel {
    /// `series` is a version such as `6.1`, or [`NEWEST`].
    pub fn install(series: &str) -> Result<Self> {
        packages::install(&[&["kmod"]])?;
        let fill = |archive: &Archive, root: &Path| unpack(series, archive, root);
        let root = archive::install_with(&format!("linux-{series}"), "amd64", &SUITES, fill)?;
        let modules = fs::read_dir(root.join("lib/modules"))?.next();
        let modules = modules.with_context(|| format!("delete the damaged {}", root.display()))?;
        let release = modules?.file_name().display().to_string();
        Ok(Self { release, root })
    }

    pub fn image(&self) -> PathBuf {
        self.root.join("vmlinuz")
    }

    pub fn is_newer_than(&self, series: [u32; 2]) -> bool {
        numbers(&self.release)[..2] > series[..]
    }

    /// The files of these modules and of their dependencies, in load order.
    pub fn modules(&self, names: &str) -> Result<Vec<PathBuf>> {
        let plan = command("/sbin/modprobe", &format!("--show-depends --all {names}"))
            .args(["--config", "/dev/null", "--set-version", &self.release])
            .arg("--dirname")
            .arg(&self.root)
            .read()?;
        let mut files = Vec::new();
        for file in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            let file = PathBuf::from(file.trim_end());
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

fn unpack(series: &str, archive: &Archive, root: &Path) -> Result<()> {
    let offered = archive.names_that_start_with("linux-")?;
    let release = choose(series, &offered).with_context(|| {
        format!("Debian has no Linux {series}; 6.1, 6.12 and {NEWEST} are always there")
    })?;
    let parts = PARTS.map(|part| format!("linux-{part}-{release}"));
    let parts = parts.iter().filter(|part| offered.contains(part));
    archive.unpack(&Vec::from_iter(parts.map(String::as_str)), root)?;

    if root.join("usr/lib/modules").exists() {
        fs::rename(root.join("usr/lib"), root.join("lib"))?;
    }
    let images = [
        format!("lib/modules/{release}/vmlinuz"),
        format!("boot/vmlinuz-{release}"),
    ];
    let mut images = images.iter().map(|image| root.join(image));
    let image = images.find(|image| image.is_file());
    fs::rename(
        image.context("the package has no kernel")?,
        root.join("vmlinuz"),
    )?;
    let mut depmod = command("/sbin/depmod", "--basedir");
    depmod.arg(root).arg(release).read().map(drop)
}

/// The latest release of the series. The `cloud` and `rt` flavours lack drivers or are slower.
fn choose<'a>(series: &str, packages: &'a [String]) -> Option<&'a str> {
    let is_plain = |release: &&str| {
        let version = release.strip_suffix("-amd64");
        version.is_some_and(|version| version.ends_with(|last: char| last.is_ascii_digit()))
    };
    (packages.iter())
        .filter_map(|name| name.strip_prefix("linux-image-"))
        .filter(is_plain)
        .filter(|release| series == NEWEST || release.starts_with(&format!("{series}.")))
        .max_by_key(|release| numbers(release))
}

/// The numbers in a version string, for comparing versions.
pub fn numbers(release: &str) -> Vec<u32> {
    let words = release.split(|character: char| !character.is_ascii_digit());
    words.filter_map(|word| word.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_plain_release_of_a_series_is_chosen() {
        let packages = [
            "amd64",
            "6.1.0-9-amd64",
            "6.1.0-50-amd64",
            "6.1.0-51-cloud-amd64",
            "6.9.12+deb13-amd64",
            "6.18.5+deb13-amd64",
            "6.19.1+deb13-amd64-unsigned",
        ]
        .map(|release| format!("linux-image-{release}"));
        assert_eq!(choose("6.1", &packages), Some("6.1.0-50-amd64"));
        assert_eq!(choose(NEWEST, &packages), Some("6.18.5+deb13-amd64"));
        assert_eq!(choose("6.19", &packages), None);
    }
}
