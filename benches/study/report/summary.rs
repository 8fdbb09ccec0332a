//! The text of `report.md`: the machine, the targets, and every table.

use std::fmt;

use anyhow::Result;
use tightwire_benches::{Quartiles, markdown};
use tightwire_crypto::Backend;
use tightwire_tests::machine;

use super::{Basis, Table};

/// What a ratio should be.
#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    /// The ratio differs from 1 by at most this much.
    Within(f64),
}

pub(super) struct Summary {
    pub facts: Vec<(String, String)>,
    /// The rows of the table of targets.
    targets: Vec<Vec<String>>,
    tables: String,
}

impl Summary {
    pub fn new() -> Result<Self> {
        let facts = [
            ("Machine", machine::describe()?),
            ("Mitigations", machine::mitigations()),
            ("Version", env!("CARGO_PKG_VERSION").into()),
            ("Cipher back end", Backend::best().to_string()),
        ];
        Ok(Self {
            facts: facts.map(|(name, value)| (name.into(), value)).into(),
            targets: Vec::new(),
            tables: String::new(),
        })
    }

    pub fn add_table(&mut self, table: &Table) {
        let (Table { name, title, .. }, heading) = (table, table.heading());
        let figures = table.to_markdown();
        self.tables += &format!(
            "\n## {heading}\n\n![{title}]({name}.svg)\n\n{figures}\n[{name}.csv]({name}.csv)\n"
        );
    }

    pub fn to_markdown(&self, failure: Option<&anyhow::Error>) -> String {
        let mut text = String::from("# Performance study\n\n");
        if let Some(failure) = failure {
            text += &format!("**This run is incomplete:** {failure}\n\n");
        }
        text += "Written by `cargo xtask bench`. Figures are medians of rounds in which the \
                 contenders take turns.\nBrackets, whiskers and the CSV files give quartiles.\n\n";
        for (name, value) in &self.facts {
            text += &format!("- **{name}:** {value}\n");
        }
        if !self.targets.is_empty() {
            text += &format!("\n## Targets\n\n{}", self.targets_to_markdown());
        }
        text + &self.tables
    }

    pub fn targets_to_markdown(&self) -> String {
        if self.targets.is_empty() {
            return String::new();
        }
        let header = ["Measure", "Basis", "Target", "Ratio", "Verdict"];
        let mut rows = vec![header.map(String::from).into()];
        rows.extend(self.targets.iter().cloned());
        markdown(&rows)
    }

    pub fn add_target(&mut self, basis: Basis, measure: String, goal: Goal, ratio: Quartiles) {
        let mut measured = format!("{:.2}", ratio.median);
        if ratio.lower < ratio.upper {
            measured += &format!(" ({:.2}–{:.2})", ratio.lower, ratio.upper);
        }
        let is_met = match goal {
            Goal::AtLeast(least) => ratio.median >= least,
            Goal::AtMost(most) => ratio.median <= most,
            Goal::Within(error) => (ratio.median - 1.0).abs() <= error,
        };
        let verdict = if is_met { "met" } else { "**not met**" }.into();
        let (basis, goal) = (basis.to_string(), goal.to_string());
        (self.targets).push(vec![measure, basis, goal, measured, verdict]);
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "≥ {least}"),
            Self::AtMost(most) => write!(f, "≤ {most}"),
            Self::Within(error) => write!(f, "1 ± {error}"),
        }
    }
}
