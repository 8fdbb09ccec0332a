//! Upgrades a running gateway of release 0.1.0, which is too long a build for CI.

use anyhow::Result;

use crate::command::{Run, cargo, cargo_as_root, command, target_directory};
use crate::test;

const RELEASE: &str = "9d58223";
/// The test sends little, so the quickest build will do.
const BUILD: &str = "build --locked --package tightwire --target-dir target \
                     --config profile.dev.opt-level=0 --config profile.dev.debug=false";

pub fn run() -> Result<()> {
    test::install_tools()?;
    let directory = target_directory()?.join("released");
    std::fs::create_dir_all(&directory)?;
    let archive = directory.join("source.tar");
    (command("git", "archive --output")
        .arg(&archive)
        .arg(RELEASE))
    .run()?;
    (command("tar", "-xf").arg(&archive).current_dir(&directory)).run()?;
    cargo(BUILD).current_dir(&directory).run()?;
    cargo_as_root("test --workspace --locked --test gateway -- control::released:: --ignored")?
        .env(
            "TIGHTWIRE_RELEASED",
            directory.join("target/debug/tightwire"),
        )
        .run()
}
