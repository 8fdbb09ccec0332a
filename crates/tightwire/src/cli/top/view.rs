//! Draws the tables, and handles the keys that sort and scroll them.

use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Block, Paragraph, Wrap};

use super::report::Report;
use super::table::Table;
use crate::Failure;
use crate::text::escape;

/// The most tables in a report, and the places of its last two.
const TABLES: usize = 6;
const PEERS: usize = 4;
const KERNEL_PATH: usize = 5;
/// The lines that the tables above the kernel path's need for their first rows.
const LEAST_HEIGHT: usize = 14;
/// A smaller screen shows only the table in focus.
const ROOM_FOR_ALL: (u16, u16) = (76, 20);
/// The lines of a table's border and heading.
const CHROME: usize = 3;

pub struct View {
    pub report: Result<Report, Failure>,
    /// Shown at the top right.
    pub notice: String,
    pub has_other_tunnels: bool,
    focus: usize,
    panes: [Pane; TABLES],
}

/// A table's sort order and scroll position, which persist from one report to the next.
#[derive(Default)]
struct Pane {
    sort_column: Option<usize>,
    is_reversed: bool,
    first_row: usize,
    page_rows: usize,
}

impl View {
    pub fn new(report: Result<Report, Failure>) -> Self {
        Self {
            report,
            notice: String::new(),
            has_other_tunnels: false,
            focus: PEERS,
            panes: Default::default(),
        }
    }

    pub fn press(&mut self, key: KeyCode) {
        let Ok(report) = &self.report else { return };
        let tables = report.tables.len();
        self.focus = self.focus.min(tables - 1);
        let (table, pane) = (&report.tables[self.focus], &mut self.panes[self.focus]);
        let (row, page) = (pane.first_row, pane.page_rows.max(1));
        // `Pane::draw` clamps the row to the table's length.
        match key {
            KeyCode::Tab => self.focus = (self.focus + 1) % tables,
            KeyCode::BackTab => self.focus = (self.focus + tables - 1) % tables,
            KeyCode::Up | KeyCode::Char('k') => pane.first_row = row.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => pane.first_row = row + 1,
            KeyCode::PageUp => pane.first_row = row.saturating_sub(page),
            KeyCode::PageDown | KeyCode::Char(' ') => pane.first_row = row + page,
            KeyCode::Home | KeyCode::Char('g') => pane.first_row = 0,
            KeyCode::End | KeyCode::Char('G') => pane.first_row = table.rows.len(),
            KeyCode::Char('s') => {
                let next = pane.sort_column.map_or(0, |column| column + 1);
                pane.sort_column = (next < table.columns.len()).then_some(next);
                (pane.first_row, pane.is_reversed) = (0, false);
            }
            KeyCode::Char('r') => (pane.first_row, pane.is_reversed) = (0, !pane.is_reversed),
            _ => {}
        }
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let screen = frame.area();
        let [top, body, bottom] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(screen);
        frame.render_widget(self.keys(), bottom);
        let report = match &self.report {
            Ok(report) => report,
            Err(failure) => return draw_failure(frame, failure, top.union(body)),
        };
        let notice = Line::from(self.notice.as_str().yellow());
        let widths = [Fill(1), Length(notice.width() as u16)];
        let [left, right] = Layout::horizontal(widths).spacing(1).areas(top);
        let (name, summary) = (report.name.as_str(), report.summary.as_str());
        let title = Line::from_iter([name.cyan().bold(), "  ".into(), summary.into()]);
        frame.render_widget(title, left);
        frame.render_widget(notice, right);

        // The last table goes when the host loses its rules.
        self.focus = self.focus.min(report.tables.len() - 1);
        let mut areas = [Rect::ZERO; TABLES];
        if screen.width >= ROOM_FOR_ALL.0 && screen.height >= ROOM_FOR_ALL.1 {
            areas = arrange(&report.tables, body);
        } else {
            areas[self.focus] = body;
        }
        for (index, area) in areas.into_iter().enumerate() {
            if !area.is_empty() {
                self.panes[index].draw(frame, &report.tables[index], area, index == self.focus);
            }
        }
    }

    fn keys(&self) -> Line<'static> {
        let keys = [
            ("q", "quit"),
            ("Tab", "table"),
            ("↑↓", "scroll"),
            ("s", "sort"),
            ("r", "reverse"),
        ];
        let tunnel = self.has_other_tunnels.then_some(("←→", "tunnel"));
        let hint = |(key, does): (&'static str, _)| [key.bold(), format!(" {does}   ").dim()];
        keys.into_iter().chain(tunnel).flat_map(hint).collect()
    }
}

/// Two rows of two tables, with the peers below. Each row gets a third of the height, plus what the
/// others do not need. The kernel path's table first takes up to a third from the bottom.
fn arrange(tables: &[Table], body: Rect) -> [Rect; TABLES] {
    let need = |band: &[Table]| band.iter().fold(1, |most, it| it.rows.len().max(most)) + CHROME;
    let whole = usize::from(body.height);
    let bottom = match &tables[KERNEL_PATH..] {
        [] => 0,
        band => need(band).min(whole / 3).min(whole - LEAST_HEIGHT),
    };
    let total = whole - bottom;
    let (upper, lower) = (need(&tables[..2]), need(&tables[2..PEERS]));
    let room = total - need(&tables[PEERS..=PEERS]).min(total / 3);
    let upper = upper.min(room - lower.min(room / 2));
    let lower = lower.min(room - upper);
    let [upper, lower, bottom] = [upper, lower, bottom].map(|lines| Length(lines as u16));
    let [upper, lower, peers, kernel_path] =
        Layout::vertical([upper, lower, Fill(1), bottom]).areas(body);
    let halves = |band| Layout::horizontal([Fill(1); 2]).areas(band);
    let ([traffic, drops], [threads, queues]) = (halves(upper), halves(lower));
    [traffic, drops, threads, queues, peers, kernel_path]
}

fn draw_failure(frame: &mut Frame, failure: &Failure, area: Rect) {
    let mut text = Text::from(escape(&failure.cause).yellow());
    text.extend(failure.cure.as_deref().map(escape));
    frame.render_widget(Paragraph::new(text).wrap(Wrap { trim: true }), area);
}

impl Pane {
    fn draw(&mut self, frame: &mut Frame, table: &Table, area: Rect, has_focus: bool) {
        let mut rows = table.sorted(self.sort_column);
        let mut title = format!(" {} ", table.title);
        if let Some(column) = self.sort_column {
            title += &format!("by {} ", table.columns[column].name());
        }
        if self.is_reversed {
            rows.reverse();
            title += "reversed ";
        }
        self.page_rows = usize::from(area.height).saturating_sub(CHROME);
        self.first_row = (self.first_row).min(rows.len().saturating_sub(self.page_rows));
        let (first, end) = (self.first_row, self.first_row + self.page_rows);
        let shown = &rows[first..end.min(rows.len())];

        let style = Style::new();
        let style = if has_focus { style.cyan() } else { style.dim() };
        let mut block = (Block::bordered().border_style(style)).title(title.bold().not_dim());
        if shown.len() < rows.len() && !shown.is_empty() {
            let range = format!(" {}-{end} of {} ", first + 1, rows.len());
            block = block.title_bottom(Line::from(range).right_aligned());
        }
        let lines = Vec::from_iter(table.lines(shown, block.inner(area).width.into()));
        frame.render_widget(Paragraph::new(lines).block(block), area);
    }
}
