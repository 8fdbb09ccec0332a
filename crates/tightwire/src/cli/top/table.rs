//! Lays out a table's rows for a given width.

use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

use super::cell::Cell;

const GAP: usize = 2;
/// Text is cut to a third of the table's width, but a drop counter's name should still fit.
const TEXT_WIDTH: usize = 20;

pub struct Table {
    pub title: &'static str,
    /// The most important first: columns that do not fit are dropped from the end.
    pub columns: &'static [Column],
    pub rows: Vec<Vec<Cell>>,
}

#[derive(Clone, Copy)]
pub enum Column {
    Left(&'static str),
    Right(&'static str),
}

impl Column {
    pub fn name(self) -> &'static str {
        let (Self::Left(name) | Self::Right(name)) = self;
        name
    }
}

impl Table {
    /// The rows, sorted by `column` if there is one.
    pub fn sorted(&self, column: Option<usize>) -> Vec<&[Cell]> {
        let mut rows = Vec::from_iter(self.rows.iter().map(Vec::as_slice));
        if let Some(column) = column {
            rows.sort_by(|a, b| a[column].compare(&b[column]));
        }
        rows
    }

    /// The heading, and then a line for each of `rows`.
    ///
    /// Each row is formatted twice, so that the text of a long table is never all in memory.
    pub fn lines(&self, rows: &[&[Cell]], width: usize) -> impl Iterator<Item = Line<'static>> {
        let widths = self.widths(rows, width);
        let heading = self.line(self.columns.iter().map(|it| it.name().bold()), &widths);
        let first = if self.rows.is_empty() {
            "none".dim().into()
        } else {
            heading
        };
        let line = move |row: &&[Cell]| self.line(row.iter().map(Cell::span), &widths);
        [first].into_iter().chain(rows.iter().map(line))
    }

    fn line(&self, spans: impl Iterator<Item = Span<'static>>, widths: &[usize]) -> Line<'static> {
        let (mut parts, mut spaces) = (Vec::with_capacity(2 * widths.len()), 0);
        for ((span, column), &width) in spans.zip(self.columns).zip(widths) {
            let span = cut(span, width);
            let padding = width.saturating_sub(width_of(&span));
            let (before, after) = match column {
                Column::Left(_) => (0, padding),
                Column::Right(_) => (padding, 0),
            };
            parts.extend([blank(spaces + before), span]);
            spaces = after + GAP;
        }
        parts.into()
    }

    /// The widths of the columns that fit.
    fn widths(&self, rows: &[&[Cell]], width: usize) -> Vec<usize> {
        let limit = (width / 3).max(TEXT_WIDTH.min(width / 2 + 1));
        let mut room = width + GAP;
        let mut widest = Vec::from_iter(self.columns.iter().map(|it| it.name().len()));
        for row in rows {
            for (widest, cell) in widest.iter_mut().zip(*row) {
                *widest = width_of(&cell.span()).max(*widest);
            }
        }
        let fit = |column: usize| {
            // The last column may take all the room that is left.
            let is_last = column + 1 == self.columns.len();
            let spare = if is_last { room.saturating_sub(GAP) } else { 0 };
            let fitted = widest[column].min(limit.max(spare));
            room = room.checked_sub(fitted + GAP)?;
            Some(fitted)
        };
        (0..self.columns.len()).map_while(fit).collect()
    }
}

/// Looking up each character's width takes longer than all else in a long table. Cells have no
/// control characters, so an ASCII character is one column wide.
fn width_of(span: &Span) -> usize {
    match span.content.is_ascii() {
        true => span.content.len(),
        false => span.width(),
    }
}

fn blank(width: usize) -> Span<'static> {
    const SPACES: &str = "                                                                ";
    (SPACES.get(..width)).map_or_else(|| " ".repeat(width).into(), Span::raw)
}

fn cut(span: Span<'static>, width: usize) -> Span<'static> {
    if width_of(&span) <= width {
        return span;
    }
    let mut used = 0;
    let graphemes = span.styled_graphemes(Style::new()).map(|it| it.symbol);
    let kept = graphemes.take_while(|&symbol| {
        used += Span::raw(symbol).width();
        used < width
    });
    Span::styled(String::from_iter(kept) + "…", span.style)
}
