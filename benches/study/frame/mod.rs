//! What all parts share: tables, plots, the progress bar and the report.

mod plot;
mod report;
mod table;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

use report::Report;
pub use report::{Goal, Target};
pub use table::{Axis, Basis, Table, X};
use tightwire_benches::markdown;
pub use tightwire_benches::{Progress, Quartiles};

/// One run's results.
pub struct Study {
    folder: PathBuf,
    report: Report,
    /// Left by the veth part, for a later one that checks the cost model against them.
    pub veth_rates: Vec<VethRate>,
}

/// What one core forwarded on veth at one size, in packets a second.
#[derive(Clone, Copy)]
pub struct VethRate {
    /// Of the plain Ethernet frame, without its check sequence.
    pub frame_length: usize,
    /// Encrypting.
    pub tightwire: Quartiles,
    pub floor: Quartiles,
}

impl Study {
    pub fn new(folder: Option<&Path>) -> Result<Self> {
        // Cargo starts a benchmark in its package's folder, and the user means the shell's.
        let here = PathBuf::from(env::var_os("PWD").unwrap_or_default());
        let usual = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("study");
        let folder = folder.map_or(usual, |folder| here.join(folder));
        if !folder.is_dir() {
            fs::create_dir_all(&folder).with_context(|| {
                format!("cannot make {}; choose another --out", folder.display())
            })?;
            give_to_user(&folder);
        }
        Ok(Self {
            folder,
            report: Report::new()?,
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
        self.report.add_table(table);
        Ok(())
    }

    /// Adds a row to the report's targets.
    pub fn judge(&mut self, target: Target) {
        self.report.targets.push(target);
    }

    /// Adds a row to what the report says of the machine and the programs.
    pub fn record(&mut self, name: &str, value: impl ToString) {
        self.report.facts.push((name.into(), value.to_string()));
    }

    /// Writes `report.md`, and prints the targets.
    pub fn finish(self, failure: Option<&anyhow::Error>) -> Result<()> {
        self.write("report.md", &self.report.to_markdown(failure))?;
        println!("\n{}", self.report.targets_to_markdown());
        println!("The report is {}", self.folder.join("report.md").display());
        Ok(())
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.folder.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        give_to_user(&path);
        Ok(())
    }
}

/// Under sudo, so that a later run without it can write there too.
fn give_to_user(path: &Path) {
    let id = |name| env::var(name).ok()?.parse().ok();
    // A file system without owners refuses, and needs none.
    let _ = std::os::unix::fs::lchown(path, id("SUDO_UID"), id("SUDO_GID"));
}

/// To three significant digits, and whole numbers in full.
pub fn figure(value: f64) -> String {
    let decimals = match value.fract() == 0.0 {
        true => 0.0,
        false => (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0),
    };
    format!("{value:.*}", decimals as usize)
}
