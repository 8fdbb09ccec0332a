//! Shows progress: as a bar on a terminal, and elsewhere as a line for each tenth of the work.

use std::fmt::Display;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

/// The bar is drawn only when a step begins, so no thread disturbs a measurement. Dropping it
/// clears the bar.
pub struct Progress {
    bar: ProgressBar,
    steps: usize,
    started: usize,
}

impl Progress {
    pub fn new(title: &str, steps: usize) -> Self {
        let style = ProgressStyle::with_template("{prefix} [{bar:30}] {eta:>3} {wide_msg}");
        let style = style.expect("the template is sound").progress_chars("=> ");
        let bar = ProgressBar::new(steps as u64).with_style(style);
        Self {
            bar: bar.with_prefix(title.to_owned()),
            steps: steps.max(1),
            started: 0,
        }
    }

    /// Call this as each step begins.
    pub fn step(&mut self, what: impl Display) {
        self.bar.set_position(self.started as u64);
        self.bar.set_message(what.to_string());
        let tenth = |step: usize| step * 10 / self.steps;
        let is_new_tenth = self.started == 0 || tenth(self.started) > tenth(self.started - 1);
        if self.bar.is_hidden() && is_new_tenth {
            let percent = self.started * 100 / self.steps;
            eprintln!("{}: {percent}%, {what}", self.bar.prefix());
        }
        self.started += 1;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Measures every case once in each round, so that a noisy spell on the host affects all cases
/// alike. Returns the results by case, and then by round.
pub fn interleave<C: Copy, T>(
    title: &str,
    cases: &[C],
    rounds: usize,
    mut measure: impl FnMut(C) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut progress = Progress::new(title, rounds * cases.len());
    let mut results = Vec::from_iter(cases.iter().map(|_| Vec::new()));
    for round in 1..=rounds {
        let mut order = Vec::from_iter(cases.iter().zip(&mut results));
        // Linux may still be cleaning up after the previous case, so the order alternates.
        if round % 2 == 0 {
            order.reverse();
        }
        for (&case, results) in order {
            progress.step(format_args!("round {round} of {rounds}"));
            results.push(measure(case)?);
        }
    }
    Ok(results)
}
