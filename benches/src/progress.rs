//! A progress bar on a terminal, and a line for each tenth elsewhere.

use std::fmt::Display;

use indicatif::{ProgressBar, ProgressStyle};

/// It draws only when a step begins, so no thread disturbs a measurement. Dropping it clears it.
pub struct Progress {
    bar: ProgressBar,
    steps: usize,
    begun: usize,
}

impl Progress {
    pub fn new(title: &str, steps: usize) -> Self {
        let style = ProgressStyle::with_template("{prefix} [{bar:30}] {eta:>3} {wide_msg}");
        let style = style.expect("the template is sound").progress_chars("=> ");
        let bar = ProgressBar::new(steps as u64).with_style(style);
        Self {
            bar: bar.with_prefix(title.to_owned()),
            steps: steps.max(1),
            begun: 0,
        }
    }

    /// To be called as each step begins.
    pub fn step(&mut self, what: impl Display) {
        self.bar.set_position(self.begun as u64);
        self.bar.set_message(what.to_string());
        let tenth = |step: usize| step * 10 / self.steps;
        let is_new_tenth = self.begun == 0 || tenth(self.begun) > tenth(self.begun - 1);
        if self.bar.is_hidden() && is_new_tenth {
            let percent = self.begun * 100 / self.steps;
            eprintln!("{}: {percent}%, {what}", self.bar.prefix());
        }
        self.begun += 1;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
