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
    pub fn lines(&self, rows: &[&[Cell]], width: usize) -> Vec<Line<'static>> {
        if self.rows.is_empty() {
            return vec!["none".dim().into()];
        }
        let heading = Vec::from_iter(self.columns.iter().map(|column| column.name().bold()));
        let spans = (rows.iter()).map(|row| row.iter().map(Cell::span).collect());
        let rows = Vec::from_iter([heading].into_iter().chain(spans));
        let widths = self.widths(&rows, width);
        let line = |row: Vec<Span<'static>>| {
            let (mut line, mut spaces) = (Line::default(), 0);
            for ((span, column), &width) in row.into_iter().zip(self.columns).zip(&widths) {
                let span = cut(span, width);
                let padding = width.saturating_sub(span.width());
                let (before, after) = match column {
                    Column::Left(_) => (0, padding),
                    Column::Right(_) => (padding, 0),
                };
                line.extend([" ".repeat(spaces + before).into(), span]);
                spaces = after + GAP;
            }
            line
        };
        rows.into_iter().map(line).collect()
    }

    /// The widths of the columns that fit.
    fn widths(&self, rows: &[Vec<Span>], width: usize) -> Vec<usize> {
        let limit = (width / 3).max(TEXT_WIDTH.min(width / 2 + 1));
        let mut room = width + GAP;
        let fit = |column: usize| {
            let widest = rows.iter().map(|row| row[column].width()).max()?;
            // The last column may take all the room that is left.
            let is_last = column + 1 == self.columns.len();
            let spare = if is_last { room.saturating_sub(GAP) } else { 0 };
            let fitted = widest.min(limit.max(spare));
            room = room.checked_sub(fitted + GAP)?;
            Some(fitted)
        };
        (0..self.columns.len()).map_while(fit).collect()
    }
}

fn cut(span: Span<'static>, width: usize) -> Span<'static> {
    if span.width() <= width {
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
