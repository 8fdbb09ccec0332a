//! What the benchmarks share: statistics, progress, tables, rules and command-line helpers.

pub mod firewall;
mod progress;
mod quartiles;
mod ratios;

use std::process::ExitCode;

use clap::ValueEnum;

pub use progress::{Progress, interleave};
pub use quartiles::Quartiles;
pub use ratios::{RatioTable, Sample};

/// The bytes of an IPv4 header without options and of a UDP header.
pub const IP_AND_UDP: usize = 20 + 8;

/// Formats rows of cells as a Markdown table whose columns line up. The first row is the header.
pub fn markdown(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths);
        let cells = cells.map(|(cell, &width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    let all = [&rows[0], &rule].into_iter().chain(&rows[1..]);
    all.map(line).collect()
}

/// The values that an option selects, in the order of their declaration. An empty list selects all.
pub fn selected<T: ValueEnum + PartialEq>(wanted: &[T]) -> Vec<T> {
    let mut values = T::value_variants().to_vec();
    values.retain(|value| wanted.is_empty() || wanted.contains(value));
    values
}

/// The name by which the command line knows a value.
pub fn name_of(value: impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no value is skipped");
    value.get_name().into()
}

/// Prints an error with its causes, and without a backtrace.
pub fn exit_code(result: anyhow::Result<()>) -> ExitCode {
    let result = result.inspect_err(|error| eprintln!("error: {error:#}"));
    result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
