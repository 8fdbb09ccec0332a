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
    #[arg(long, value_enum, num_args = 0.., value_name = "METHOD")]
    test: Option<Vec<Method>>,
    /// The cargo profile; `dev` builds sooner
    #[arg(long, default_value = "release")]
    profile: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum Method {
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
    let Some(mut methods) = options.test else {
        println!("{}", deb::build(profile)?.display());
        return Ok(());
    };
    if methods.is_empty() {
        methods = Method::value_variants().into();
    }
    methods.into_iter().try_for_each(|method| match method {
        Method::Deb => systemd::check(&deb::build(profile)?),
        Method::Crates => crates::check_packages(),
        Method::Git => crates::check_install(profile),
    })
}

/// The directory for the package and all intermediate files.
fn directory() -> Result<PathBuf> {
    let directory = target_directory()?.join("dist");
    std::fs::create_dir_all(&directory)?;
    Ok(directory)
}

fn scratch(name: &str) -> Result<PathBuf> {
    cache::fresh_directory(directory()?.join(name))
}
