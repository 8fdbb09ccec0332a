//! The findings, and how they are printed.

use std::fmt::{self, Display};

use super::cure::Cure;
use crate::Failure;
use crate::text::escape;

/// The width of the column that has the level.
const MARGIN: usize = 9;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Ok,
    /// The gateway works, but could do better, or may not do what the user means.
    Note,
    /// The gateway cannot work as configured.
    Problem,
}

impl Level {
    pub fn problem_if(is_problem: bool) -> Self {
        match is_problem {
            true => Self::Problem,
            false => Self::Note,
        }
    }
}

pub struct Finding {
    level: Level,
    text: String,
    /// Each line's label (`run`, `set` or `help`) and text.
    cures: Vec<(&'static str, String)>,
}

impl Finding {
    /// A line for a shell. Names in it must have passed [`quote`](super::shell::quote).
    pub fn run(&mut self, cure: Cure, command: impl Display) -> &mut Self {
        debug_assert!(cure.matches(&command.to_string()), "{cure:?}: {command}");
        self.cure("run", command)
    }

    /// A line for a file, with a comment that says where it goes.
    pub fn set(&mut self, cure: Cure, line: impl Display, place: impl Display) -> &mut Self {
        debug_assert!(cure.matches(&line.to_string()), "{cure:?}: {line}");
        self.cure("set", format_args!("{line}  # {place}"))
    }

    pub fn set_in_dataplane(&mut self, cure: Cure, line: impl Display) -> &mut Self {
        self.set(cure, line, "under [dataplane], from the next start on")
    }

    /// Advice that needs the operator's judgement.
    pub fn help(&mut self, advice: impl Display) -> &mut Self {
        self.cure("help", advice)
    }

    fn cure(&mut self, label: &'static str, text: impl Display) -> &mut Self {
        self.cures.push((label, text.to_string()));
        self
    }
}

#[derive(Default)]
pub struct Report {
    findings: Vec<Finding>,
    /// What could not be checked for lack of privileges.
    pub unchecked: Vec<String>,
}

impl Report {
    pub fn add(&mut self, level: Level, text: impl Display) -> &mut Finding {
        self.findings.push_mut(Finding {
            level,
            text: text.to_string(),
            cures: Vec::new(),
        })
    }

    pub fn ok(&mut self, text: impl Display) {
        self.add(Level::Ok, text);
    }

    pub fn note(&mut self, text: impl Display) -> &mut Finding {
        self.add(Level::Note, text)
    }

    pub fn problem(&mut self, text: impl Display) -> &mut Finding {
        self.add(Level::Problem, text)
    }

    pub fn failure(&mut self, level: Level, Failure { cause, cure }: Failure) -> &mut Finding {
        let finding = self.add(level, cause);
        finding.cures.extend(cure.map(|cure| ("help", cure)));
        finding
    }

    pub fn could_not_check(&mut self, what: impl Display) {
        let what = what.to_string();
        if !self.unchecked.contains(&what) {
            self.unchecked.push(what);
        }
    }

    pub fn problems(&self) -> usize {
        let findings = self.findings.iter();
        findings.filter(|it| it.level == Level::Problem).count()
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { level, text, cures } in &self.findings {
            let level = match level {
                Level::Ok => "ok",
                Level::Note => "note",
                Level::Problem => "problem",
            };
            writeln!(f, "{level:MARGIN$}{}", escape(text))?;
            for (label, cure) in cures {
                writeln!(f, "{:MARGIN$}  {label}: {}", "", escape(cure))?;
            }
        }
        Ok(())
    }
}

/// "1 queue", "2 queues".
pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    let ending = if number == "1" { "" } else { "s" };
    format!("{number} {noun}{ending}")
}

/// Formats the items as a TOML array of strings.
pub fn toml_list(items: impl IntoIterator<Item = impl Display>) -> String {
    // TOML's basic strings have JSON's escapes.
    let string = |item: &dyn Display| serde_json::Value::from(item.to_string()).to_string();
    let items: Vec<_> = items.into_iter().map(|item| string(&item)).collect();
    format!("[{}]", items.join(", "))
}
