//! Builds the Debian package, and checks each way of installing.

mod crates;
mod deb;
mod systemd;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::command::target_directory;
use crate::{cache, packages};

#[derive(Args)]
pub struct Options {
    /// Check these ways of installing instead [default: all]
    #[arg(long, value_enum, num_args = 0.., value_name = "WAY")]
    test: Option<Vec<Way>>,
    /// The cargo profile; `dev` builds sooner
    #[arg(long, default_value = "release")]
    profile: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum Way {
    /// The package and its units, under systemd in a QEMU guest
    Deb,
    /// `cargo package`, for the whole workspace
    Crates,
    /// `cargo install --git`, from the last commit
    Git,
}

pub fn run(options: Options) -> Result<()> {
    packages::install(&[packages::BUILD])?;
    let profile = &options.profile;
    let Some(mut ways) = options.test else {
        println!("{}", deb::build(profile)?.display());
        return Ok(());
    };
    if ways.is_empty() {
        ways = Way::value_variants().into();
    }
    ways.into_iter().try_for_each(|way| match way {
        Way::Deb => systemd::check(&deb::build(profile)?),
        Way::Crates => crates::check_packages(),
        Way::Git => crates::check_install(profile),
    })
}

/// Where the package goes, and all that is made on the way.
fn directory() -> Result<PathBuf> {
    let directory = target_directory()?.join("dist");
    std::fs::create_dir_all(&directory)?;
    Ok(directory)
}

fn scratch(name: &str) -> Result<PathBuf> {
    cache::fresh_directory(directory()?.join(name))
}
