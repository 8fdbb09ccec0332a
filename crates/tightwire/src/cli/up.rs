//! `up`: runs the gateway in the foreground.

use std::path::PathBuf;

use tightwire_config::{Cpus, Overrides, Threading};

use crate::Failure;
use crate::daemon::{self, Sources};

#[derive(clap::Args)]
pub struct Options {
    /// TOML, or a wg-quick .conf file
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    pub dataplane: DataplaneFlags,
}

// Each flag overrides the `[dataplane]` key of the same name.
#[derive(clap::Args)]
pub struct DataplaneFlags {
    /// NICs to accelerate, as in lan0,wan0; or auto
    #[arg(long, value_delimiter = ',', value_name = "NIC")]
    ports: Option<Vec<String>>,
    /// auto, single, pipeline, inline or rss
    #[arg(long)]
    threading: Option<Threading>,
    /// CPUs for the lanes and then their workers, as in 2,3,4; or auto
    #[arg(long, value_name = "CPU")]
    cpus: Vec<Cpus>,
}

impl DataplaneFlags {
    pub fn overrides(&self) -> Overrides {
        Overrides {
            ports: self.ports.clone(),
            threading: self.threading,
            cpus: self.cpus.iter().cloned().reduce(join_cpus),
        }
    }
}

pub fn run(options: Options) -> Result<(), Failure> {
    let overrides = options.dataplane.overrides();
    daemon::run(Sources::of_files(options.files, overrides))
}

/// A repeated `--cpus` extends the list. If either value is `auto`, the later one wins.
fn join_cpus(earlier: Cpus, later: Cpus) -> Cpus {
    match (earlier, later) {
        (Cpus::Listed(earlier), Cpus::Listed(later)) => Cpus::Listed([earlier, later].concat()),
        (_, later) => later,
    }
}
