//! Builds the Debian package or the container image, and checks each way of installing.

mod crates;
mod deb;
mod image;
mod systemd;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::command::{Run, cargo, target_directory};
use crate::{cache, packages};

#[derive(Args)]
pub struct Options {
    /// Build the container image instead, without a registry
    #[arg(long, conflicts_with = "test")]
    image: bool,
    /// Check these ways of installing instead [default: all]
    #[arg(long, value_enum, num_args = 0.., value_name = "METHOD")]
    test: Option<Vec<Method>>,
    /// The cargo profile; `dev` builds sooner
    #[arg(long, default_value = "release")]
    profile: String,
    /// Put this executable into the package or the image, instead of building one
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Method {
    /// The package and its units, under systemd in a QEMU guest
    Deb,
    /// The container image and the Kubernetes manifests, under podman
    Image,
    /// `cargo package`, for the whole workspace
    Crates,
    /// `cargo install --git`, from the last commit
    Git,
}

pub fn run(options: Options) -> Result<()> {
    packages::install(&[packages::BUILD])?;
    let profile = &options.profile;
    let program = || match &options.program {
        Some(path) => Ok(std::path::absolute(path)?),
        None => build_program(profile),
    };
    let Some(mut methods) = options.test else {
        let build = if options.image {
            image::build
        } else {
            deb::build
        };
        println!("{}", build(&program()?)?.display());
        return Ok(());
    };
    if methods.is_empty() {
        methods = Method::value_variants().into();
    }
    methods.into_iter().try_for_each(|method| match method {
        Method::Deb => systemd::check(&deb::build(&program()?)?),
        Method::Image => image::check(&image::build(&program()?)?),
        Method::Crates => crates::check_packages(),
        Method::Git => crates::check_install(profile),
    })
}

fn build_program(profile: &str) -> Result<PathBuf> {
    let mut build = cargo("build --locked --package tightwire --profile");
    build.arg(profile).run()?;
    let built = if profile == "dev" { "debug" } else { profile };
    Ok(target_directory()?.join(built).join("tightwire"))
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
