//! A table cell: its formatting and its sort order.

use std::cmp::Ordering;

use ratatui::style::Stylize;
use ratatui::text::Span;

use crate::text::{escape, milliseconds};

const BAR_CELLS: usize = 10;
/// The width of `1.23 M`. A fixed width keeps the columns still while their numbers change.
const NUMBER_WIDTH: usize = 6;

pub enum Cell {
    /// Not known yet, or not applicable.
    Blank,
    Text(String),
    Number(f64),
    /// A rate that should be zero.
    Loss(f64),
    /// A fraction from 0 to 1, shown as a percentage.
    Share(f64),
    /// A fraction from 0 to 1, shown as a bar.
    Load(f64),
    /// A fraction from 0 to 1 that should be zero.
    LostShare {
        share: f64,
        is_high: bool,
    },
    Milliseconds(f64),
    /// In seconds. `f64::MAX` stands for never.
    Age(f64),
    /// The peer does not answer. This sorts as older than any age.
    Silent,
}

impl Cell {
    pub fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    pub fn or_blank<T>(value: Option<T>, kind: impl FnOnce(T) -> Self) -> Self {
        value.map_or(Self::Blank, kind)
    }

    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Blank | Self::Text(_) => None,
            Self::Number(it) | Self::Loss(it) | Self::Share(it) | Self::Load(it) => Some(it),
            Self::LostShare { share: it, .. } | Self::Milliseconds(it) | Self::Age(it) => Some(it),
            Self::Silent => Some(f64::INFINITY),
        }
    }

    /// Sorts text alphabetically, numbers in descending order, and blanks last.
    pub fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Text(a), Self::Text(b)) => a.cmp(b),
            (Self::Blank, Self::Blank) => Ordering::Equal,
            (Self::Blank, _) => Ordering::Greater,
            (_, Self::Blank) => Ordering::Less,
            _ => (other.number().unwrap_or(0.0)).total_cmp(&self.number().unwrap_or(0.0)),
        }
    }

    pub fn span(&self) -> Span<'static> {
        let wide = |text: String| Span::raw(format!("{text:>NUMBER_WIDTH$}"));
        match *self {
            Self::Blank => "-".dim(),
            Self::Text(ref text) => escape(text).into(),
            Self::Loss(rate) if rate > 0.0 => wide(scaled(rate)).red(),
            Self::Number(number) | Self::Loss(number) => wide(scaled(number)),
            // Rounded down, so that 100% means all.
            Self::Share(share) => format!("{:3}%", (share * 100.0).floor()).into(),
            Self::Load(load) => bar(load.clamp(0.0, 1.0)),
            Self::LostShare { share, is_high } => {
                let text = format!("{:4.1}%", share * 100.0);
                if is_high { text.red() } else { text.into() }
            }
            Self::Milliseconds(time) => milliseconds(time).into(),
            Self::Age(seconds) => age(seconds).into(),
            Self::Silent => "silent".red(),
        }
    }
}

/// Three digits and an SI prefix.
fn scaled(mut number: f64) -> String {
    if number < 999.5 {
        // A small non-zero rate must not read as 0.
        return (number.round() as u16)
            .max((number > 0.0).into())
            .to_string();
    }
    let mut prefix = ' ';
    for next in "kMGTPEZ".chars() {
        (number, prefix) = (number / 1000.0, next);
        if number < 999.5 {
            break;
        }
    }
    let decimals = usize::from(number < 99.95) + usize::from(number < 9.995);
    format!("{number:.decimals$} {prefix}")
}

fn bar(load: f64) -> Span<'static> {
    let filled = "█".repeat((load * BAR_CELLS as f64).round() as usize);
    let bar = format!("{filled:·<BAR_CELLS$} {:3.0}%", load * 100.0);
    match load {
        ..0.7 => bar.green(),
        0.7..0.9 => bar.yellow(),
        _ => bar.red(),
    }
}

fn age(seconds: f64) -> String {
    if seconds == f64::MAX {
        return "never".into();
    }
    // Show seconds for the whole three minutes that a session lasts.
    let (unit, length) = match seconds as u64 {
        0..300 => ("s", 1),
        300..7200 => ("min", 60),
        7200..172_800 => ("h", 3600),
        _ => ("d", 86_400),
    };
    format!("{} {unit}", seconds as u64 / length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_ages_change_unit_at_their_boundaries() {
        let numbers = [0.0, 0.1, 999.4, 999.5, 9996.0, 99_960.0, 999_500.0, 1.8e19].map(scaled);
        let expected = "0, 1, 999, 1.00 k, 10.0 k, 100 k, 1.00 M, 18.0 E";
        assert_eq!(numbers.join(", "), expected);
        let ages = [299.0, 300.0, 7200.0, 172_800.0, f64::MAX].map(age);
        assert_eq!(ages.join(", "), "299 s, 5 min, 2 h, 2 d, never");
    }
}
