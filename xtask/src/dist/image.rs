//! Builds the container image without a registry, and runs its tests.
//!
//! The base is made from the Debian release and the mirrors of this machine, so its C library suits
//! the program. Podman gets a store of its own, which is deleted afterwards.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{Run, as_root, cargo_as_root, command, workspace};
use crate::test_binary::run_matching;
use crate::{archive, packages, test};

const NAME: &str = "localhost/tightwire:latest";
const BASE: &str = "localhost/tightwire-base";
/// Whatever the command mounts or starts ends with these namespaces.
const CONTAINED: &str = "unshare --mount --uts --pid --fork --kill-child --mount-proc";

/// Returns the path of an archive for `podman load` or `docker load`.
pub fn build(program: &Path) -> Result<PathBuf> {
    packages::install(&[packages::IMAGE])?;
    let scratch = super::directory()?.join("image");
    let remove_scratch = || as_root("rm -rf --one-file-system")?.arg(&scratch).read();
    remove_scratch()?;
    fs::create_dir_all(scratch.join("program"))?;
    let built = build_in(&scratch, program);
    remove_scratch()?;
    built
}

fn build_in(scratch: &Path, program: &Path) -> Result<PathBuf> {
    let (base, context) = (scratch.join("base.tar"), scratch.join("program"));
    let mut strip = command("strip", "-o");
    strip.arg(context.join("tightwire")).arg(program).run()?;
    let release = fs::read_to_string("/etc/os-release")?;
    let suite = (release.lines()).find_map(|it| it.strip_prefix("VERSION_CODENAME="));
    as_root(&format!("{CONTAINED} mmdebstrap --quiet --variant=apt"))?
        .arg(suite.context("/etc/os-release names no Debian release")?)
        .arg(&base)
        .args(archive::sources()?)
        .run()?;

    podman(scratch, "import --quiet")?
        .arg(base)
        .arg(BASE)
        .read()?;
    let build = format!("build --pull-never --network host --layers=false --tag {NAME}");
    podman(scratch, &format!("{build} --build-arg BASE={BASE}"))?
        .arg(format!("--build-context=program={}", context.display()))
        .arg(workspace())
        .run()?;
    let (version, architecture) = (env!("CARGO_PKG_VERSION"), packages::architecture()?);
    let image = super::directory()?.join(format!("tightwire_{version}_{architecture}.image.tar"));
    let mut save = podman(scratch, &format!("save --quiet {NAME}"))?;
    save.stdout(File::create(&image)?).run()?;
    Ok(image)
}

fn podman(scratch: &Path, words: &str) -> Result<Command> {
    let mut podman = as_root(&format!("{CONTAINED} env"))?;
    let settings = workspace().join("xtask/src/dist/containers.conf");
    podman.arg(format!("CONTAINERS_CONF={}", settings.display()));
    podman.arg("podman");
    for place in ["root", "runroot", "tmpdir", "network-config-dir"] {
        podman.arg(format!("--{place}")).arg(scratch.join(place));
    }
    podman.args(words.split(' '));
    Ok(podman)
}

pub fn check(image: &Path) -> Result<()> {
    test::install_tools()?;
    let tests = "test --workspace --locked --test gateway -- containers::image:: --ignored";
    run_matching(cargo_as_root(tests)?.env("TIGHTWIRE_IMAGE", image))
}
