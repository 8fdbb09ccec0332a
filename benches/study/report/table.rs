//! The values of one plot, and their output as CSV and Markdown.

use std::fmt;

use tightwire_benches::{Quartiles, markdown};

use super::format_value;

/// How a table's values were obtained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    InMemory,
    OnVeth,
    OnNics,
    Predicted,
}

/// The x axis, with its label. Numbers are drawn as lines, and names as bars.
#[derive(Clone, Copy)]
pub enum Axis {
    Linear(&'static str),
    Log(&'static str),
    Names(&'static str),
}

/// A position on the x axis. A name on an axis of numbers, such as IMIX among sizes, is listed but
/// not drawn.
#[derive(Clone, Debug, PartialEq)]
pub enum X {
    Number(f64),
    Name(String),
}

pub struct Point {
    pub series: String,
    pub x: X,
    pub value: Quartiles,
}

pub struct Table {
    pub(super) basis: Basis,
    /// The stem of the CSV and SVG files.
    pub(super) name: String,
    pub(super) title: String,
    pub(super) axis: Axis,
    pub(super) unit: &'static str,
    pub(super) is_logarithmic: bool,
    pub(super) points: Vec<Point>,
    pub(super) notes: Vec<String>,
}

impl Basis {
    /// Starts a table whose values have this basis.
    pub fn table(self, name: &str, title: &str, axis: Axis, unit: &'static str) -> Table {
        Table {
            basis: self,
            name: name.into(),
            title: title.into(),
            axis,
            unit,
            is_logarithmic: false,
            points: Vec::new(),
            notes: Vec::new(),
        }
    }
}

impl Table {
    /// Draws the values on a logarithmic scale.
    pub fn logarithmic(mut self) -> Self {
        self.is_logarithmic = true;
        self
    }

    /// Series and names keep the order in which they first appear.
    pub fn add(&mut self, series: impl ToString, x: impl Into<X>, value: impl Into<Quartiles>) {
        self.points.push(Point {
            series: series.to_string(),
            x: x.into(),
            value: value.into(),
        });
    }

    /// Adds a sentence under the table.
    pub fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    /// The title, with the unit and the basis.
    pub(super) fn heading(&self) -> String {
        format!("{} ({}, {})", self.title, self.unit, self.basis)
    }

    pub(super) fn series(&self) -> Vec<&str> {
        distinct(self.points.iter().map(|point| point.series.as_str()))
    }

    pub(super) fn xs(&self) -> Vec<&X> {
        distinct(self.points.iter().map(|point| &point.x))
    }

    pub(super) fn to_csv(&self) -> String {
        let quote = |text: &str| match text.contains([',', '"']) {
            true => format!("\"{}\"", text.replace('"', "\"\"")),
            false => text.into(),
        };
        let label = quote(self.axis.label());
        let mut csv = format!("series,{label},median,lower quartile,upper quartile,unit,basis\n");
        for point in &self.points {
            let value = point.value;
            let values = [value.median, value.lower, value.upper].map(format_value);
            let [series, x, unit] = [&point.series, &point.x.to_string(), self.unit].map(quote);
            csv += &format!("{series},{x},{},{unit},{}\n", values.join(","), self.basis);
        }
        csv
    }

    /// The medians, followed by the notes. Each series is a row, unless the x axis has more names
    /// than there are series.
    pub(super) fn to_markdown(&self) -> String {
        let xs = self.xs();
        let cell = |series: &str, x: &X| {
            let point = (self.points.iter()).find(|it| it.series == series && it.x == *x);
            point.map_or(String::new(), |point| format_value(point.value.median))
        };
        let mut rows = vec![vec![self.axis.label().to_owned()]];
        rows[0].extend(xs.iter().map(ToString::to_string));
        for series in self.series() {
            let cells = xs.iter().map(|x| cell(series, x));
            rows.push([series.to_owned()].into_iter().chain(cells).collect());
        }
        if matches!(self.axis, Axis::Names(_)) && xs.len() >= rows.len() {
            let column = |index: usize| rows.iter().map(|row| row[index].clone()).collect();
            rows = (0..=xs.len()).map(column).collect();
        }
        let notes = self.notes.iter().map(|note| format!("\n{note}\n"));
        markdown(&rows) + &notes.collect::<String>()
    }
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}

impl Axis {
    pub(super) fn label(self) -> &'static str {
        let (Self::Linear(label) | Self::Log(label) | Self::Names(label)) = self;
        label
    }
}

impl From<f64> for X {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl From<usize> for X {
    fn from(number: usize) -> Self {
        Self::Number(number as f64)
    }
}

impl From<&str> for X {
    fn from(name: &str) -> Self {
        Self::Name(name.into())
    }
}

impl From<String> for X {
    fn from(name: String) -> Self {
        Self::Name(name)
    }
}

impl fmt::Display for X {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{}", *number as f32),
            Self::Name(name) => f.pad(name),
        }
    }
}

impl fmt::Display for Basis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InMemory => "in memory",
            Self::OnVeth => "on veth",
            Self::OnNics => "on NICs",
            Self::Predicted => "predicted",
        })
    }
}
