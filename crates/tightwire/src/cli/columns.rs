//! Prints a list in aligned columns.

use std::io::{self, Write};

/// The columns whose headings are in `numeric` are aligned to the right.
///
/// The rows are formatted twice, which spares a full table of flows 200 MB of cells.
pub fn write<const N: usize, Rows: Iterator<Item = [String; N]>>(
    out: &mut dyn Write,
    headings: [&str; N],
    numeric: &[&str],
    rows: impl Fn() -> Rows,
) -> io::Result<()> {
    let rows = || [headings.map(String::from)].into_iter().chain(rows());
    let mut widths = [0; N];
    for row in rows() {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    let mut line = String::new();
    for row in rows() {
        line.clear();
        for ((cell, width), heading) in row.iter().zip(widths).zip(headings) {
            let padding = " ".repeat(width - cell.chars().count());
            line.extend(match numeric.contains(&heading) {
                true => [&padding, cell, "  "],
                false => [cell, &*padding, "  "],
            });
        }
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}
