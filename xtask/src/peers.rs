//! Installs the other gateways that the study compares Tightwire with.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::command::{Run, cargo, command};
use crate::{cache, packages};

/// The crates and their versions.
const RUST_PEERS: [(&str, &str); 2] = [("boringtun-cli", "0.7.1"), ("gotatun-cli", "0.10.2")];
/// From this release on, Go fetches a newer toolchain by itself if a module asks for one.
const OLDEST_GO: (u32, u32) = (1, 21);

pub fn install() -> Result<()> {
    packages::install(&[packages::PEERS])?;
    install_wireguard_go()?;
    let root = cache::root()?;
    let installed = cargo("install --list --root").arg(&root).read()?;
    for (name, version) in RUST_PEERS {
        if !installed.contains(&format!("{name} v{version}:")) {
            eprintln!("Installing {name} {version}");
            cargo(&format!("install --locked {name}@{version} --root"))
                .arg(&root)
                .run()?;
        }
    }
    Ok(())
}

/// Debian 12's package predates wireguard-go's offloads, so a comparison with it would be unfair.
fn install_wireguard_go() -> Result<()> {
    let bin = cache::bin()?;
    if bin.join("wireguard-go").is_file() {
        return Ok(());
    }
    let version = command("go", "version").read().unwrap_or_default();
    ensure!(
        go_release(&version) >= Some(OLDEST_GO),
        "building wireguard-go needs Go {}.{} or later in PATH; get it from https://go.dev/dl/ \
         or, on Debian 12, with `apt-get install -t bookworm-backports golang-go`",
        OLDEST_GO.0,
        OLDEST_GO.1
    );
    eprintln!("Installing wireguard-go");
    command("go", "install golang.zx2c4.com/wireguard@latest")
        .env("GOBIN", &bin)
        .env("GOTOOLCHAIN", "auto")
        .run()?;
    fs::rename(bin.join("wireguard"), bin.join("wireguard-go"))
        .with_context(|| format!("Go left no wireguard in {}", bin.display()))
}

/// The major and minor version in the output of `go version`.
fn go_release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version
        .strip_prefix("go version go")?
        .split(|character: char| !character.is_ascii_digit())
        .map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_releases_are_read_as_numbers() {
        assert_eq!(go_release("go version go1.19.8 linux/amd64"), Some((1, 19)));
        assert_eq!(
            go_release("go version go1.25rc1 linux/arm64"),
            Some((1, 25))
        );
        assert_eq!(go_release(""), None);
    }
}
