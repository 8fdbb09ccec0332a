//! Collects the results of a run, and writes them as tables, plots and `report.md`.

mod plot;
mod summary;
mod table;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use tightwire_benches::Quartiles;

pub use summary::Goal;
use summary::Summary;
pub use table::{Axis, Basis, Table, X};

/// One run's results.
pub struct Study {
    folder: PathBuf,
    summary: Summary,
    /// The veth part stores these rates, and the memory part checks the cost model against them.
    pub veth_rates: Vec<VethRate>,
}

/// The rates at which one core encrypted, and the floor forwarded, one frame size on veth, in
/// packets a second.
#[derive(Clone, Copy)]
pub struct VethRate {
    /// The length of the plaintext Ethernet frame, without its check sequence.
    pub frame_length: usize,
    pub tightwire: Quartiles,
    pub floor: Quartiles,
}

impl Study {
    pub fn new(folder: Option<&Path>) -> Result<Self> {
        // Cargo starts a benchmark in its package's folder, but `--out` is relative to the shell's.
        let here = PathBuf::from(env::var_os("PWD").unwrap_or_default());
        let default = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("study");
        let folder = folder.map_or(default, |folder| here.join(folder));
        if !folder.is_dir() {
            fs::create_dir_all(&folder).with_context(|| {
                format!("cannot make {}; choose another --out", folder.display())
            })?;
            chown_to_sudo_user(&folder);
        }
        Ok(Self {
            folder,
            summary: Summary::new()?,
            veth_rates: Vec::new(),
        })
    }

    /// Prints the table, writes it as `NAME.csv` and `NAME.svg`, and adds it to the report.
    pub fn publish(&mut self, table: &Table) -> Result<()> {
        if table.points.is_empty() {
            return Ok(());
        }
        println!("\n{}\n{}", table.heading(), table.to_markdown());
        self.write(&format!("{}.csv", table.name), &table.to_csv())?;
        self.write(&format!("{}.svg", table.name), &plot::draw(table)?)?;
        self.summary.add_table(table);
        Ok(())
    }

    /// Reports whether a ratio that was measured in this run meets its goal.
    pub fn add_target(&mut self, basis: Basis, measure: String, goal: Goal, ratio: Quartiles) {
        self.summary.add_target(basis, measure, goal, ratio);
    }

    /// Adds a line to the report's description of the machine and the programs.
    pub fn record(&mut self, name: &str, value: impl ToString) {
        self.summary.facts.push((name.into(), value.to_string()));
    }

    /// Writes `report.md`, and prints the targets.
    pub fn finish(self, failure: Option<&anyhow::Error>) -> Result<()> {
        self.write("report.md", &self.summary.to_markdown(failure))?;
        println!("\n{}", self.summary.targets_to_markdown());
        println!("The report is {}", self.folder.join("report.md").display());
        Ok(())
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.folder.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        chown_to_sudo_user(&path);
        Ok(())
    }
}

/// After a run under sudo, a later run without sudo must be able to write the same files.
fn chown_to_sudo_user(path: &Path) {
    let id = |name| env::var(name).ok()?.parse().ok();
    // This fails on a file system without owners, where it is not needed.
    let _ = std::os::unix::fs::lchown(path, id("SUDO_UID"), id("SUDO_GID"));
}

/// Formats a value with three significant digits, or in full if it is a whole number.
pub fn format_value(value: f64) -> String {
    let decimals = match value.fract() == 0.0 {
        true => 0.0,
        false => (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0),
    };
    format!("{value:.*}", decimals as usize)
}
