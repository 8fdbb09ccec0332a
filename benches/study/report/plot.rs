//! Draws a table as SVG: lines over numbers and bars over names, with whiskers for the quartiles.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::table::Point;
use super::{Axis, Basis, Table, X, format_value};

const PLOT_WIDTH: u32 = 560;
const HEIGHT: u32 = 330;
const TITLE_HEIGHT: u32 = 30;
const FONT: (&str, u32) = ("sans-serif", 15);
/// The approximate width of a character in [`FONT`].
const CHARACTER_WIDTH: u32 = 7;
/// Okabe and Ito's colours, which the colour-blind can tell apart, and then three of Paul Tol's.
const COLOURS: [u32; 10] = [
    0x0072b2, 0xd55e00, 0x009e73, 0xe69f00, 0xcc79a7, 0x56b4e9, 0x000000, 0x999933, 0x882255,
    0x888888,
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<Scale, Scale>>;

pub fn draw(table: &Table) -> Result<String> {
    let series = table.series();
    let longest = series.iter().map(|name| name.chars().count()).max();
    let legend_width = 40 + CHARACTER_WIDTH * longest.unwrap_or(0) as u32;
    let is_bars = matches!(table.axis, Axis::Names(_));
    let height = match is_bars {
        true => 85 + (table.xs().len() * (16 * series.len() + 8)) as u32,
        false => HEIGHT,
    };
    let height = height.max(TITLE_HEIGHT + 20 * series.len() as u32 + 10);
    let title_width = 20 + (CHARACTER_WIDTH + 1) * table.heading().chars().count() as u32;
    let size = (title_width.max(PLOT_WIDTH + legend_width), height);

    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let title = (FONT.0, 17, FontStyle::Bold);
        page.draw(&Text::new(table.heading(), (10, 10), title))?;
        let (_, body) = page.split_vertically(TITLE_HEIGHT);
        let (plot, legend) = body.split_horizontally(size.0 - legend_width);
        match is_bars {
            true => draw_bars(&plot, table)?,
            false => draw_lines(&plot, table)?,
        }
        for (index, name) in series.into_iter().enumerate() {
            let y = 14 + 20 * index as i32;
            let swatch = [(4, y - 3), (22, y + 3)];
            legend.draw(&Rectangle::new(swatch, colour(index).filled()))?;
            legend.draw(&Text::new(name, (28, y), label_style()))?;
        }
        page.present()?;
    }
    // These attributes repeat SVG's defaults, and make up a third of the file.
    let svg = svg.replace(" opacity=\"1\"", "");
    Ok(svg.replace(" stroke-width=\"1\"", ""))
}

/// Predictions are dashed.
fn draw_lines(area: &Area, table: &Table) -> Result<()> {
    let number = |x: &X| match x {
        X::Number(number) => Some(*number),
        X::Name(_) => None,
    };
    let xs: Vec<_> = table.xs().into_iter().filter_map(number).collect();
    let x_scale = Scale::over(&xs, matches!(table.axis, Axis::Log(_))).prefer_ticks(&xs);
    let y_scale = Scale::of_values(table);
    let labels = [table.axis.label(), table.unit];
    let mut chart = chart(area, [x_scale.clone(), y_scale.clone()], labels)?;
    for (index, series) in table.series().into_iter().enumerate() {
        let colour = colour(index);
        let points = table.points.iter().filter(|point| point.series == series);
        let points = points.filter_map(|point| Some((x_scale.position(number(&point.x)?), point)));
        let points = Vec::from_iter(points);
        let median = |&(x, point): &(f64, &Point)| (x, y_scale.position(point.value.median));
        let (medians, stroke) = (points.iter().map(median), colour.stroke_width(2));
        let dot = if table.basis == Basis::Predicted {
            chart.draw_series(DashedLineSeries::new(medians.clone(), 6, 5, stroke))?;
            colour.into()
        } else {
            chart.draw_series(LineSeries::new(medians.clone(), stroke))?;
            colour.filled()
        };
        chart.draw_series(medians.map(|median| Circle::new(median, 3, dot)))?;
        chart.draw_series(points.iter().map(|&(x, Point { value, .. })| {
            let ends = [value.lower, value.upper].map(|value| (x, y_scale.position(value)));
            PathElement::new(ends, colour)
        }))?;
    }
    Ok(())
}

fn draw_bars(area: &Area, table: &Table) -> Result<()> {
    let (names, series) = (table.xs(), table.series());
    let mut scale = Scale::of_values(table);
    // Leave room for the number beside the longest bar.
    scale.range.end += (scale.range.end - scale.range.start) * 0.08;
    let ticks = names.iter().enumerate();
    let rows = Scale {
        range: 0.5 - names.len() as f64..0.5,
        is_logarithmic: false,
        ticks: ticks
            .map(|(row, x)| (-(row as f64), x.to_string()))
            .collect(),
    };
    let mut chart = chart(area, [scale.clone(), rows], [table.unit, ""])?;
    let thickness = 0.8 / series.len() as f64;
    for point in &table.points {
        let row = names.iter().position(|&x| *x == point.x).unwrap_or(0);
        let index = series.iter().position(|&name| name == point.series);
        let index = index.unwrap_or(0);
        let top = 0.4 - row as f64 - thickness * index as f64;
        let (value, middle) = (point.value, top - thickness / 2.0);
        let corners = [
            (scale.range.start, top),
            (scale.position(value.median), top - thickness),
        ];
        chart.draw_series([Rectangle::new(corners, colour(index).filled())])?;
        let ends = [value.lower, value.upper].map(|value| (scale.position(value), middle));
        chart.draw_series([PathElement::new(ends, BLACK)])?;
        let label = Text::new(format_value(value.median), (4, 0), label_style());
        chart.draw_series([EmptyElement::at(ends[1]) + label])?;
    }
    Ok(())
}

fn chart<'a, 'b>(
    area: &'a Area<'b>,
    [x, y]: [Scale; 2],
    [x_label, y_label]: [&str; 2],
) -> Result<Chart<'a, 'b>> {
    let longest = y.ticks.iter().map(|tick| tick.1.chars().count()).max();
    let label_width = if y_label.is_empty() { 12 } else { 32 };
    let mut chart = ChartBuilder::on(area)
        .margin(8)
        .margin_right(16)
        .x_label_area_size(38)
        .y_label_area_size(label_width + CHARACTER_WIDTH * longest.unwrap_or(0) as u32)
        .build_cartesian_2d(x, y)?;
    let mut mesh = chart.configure_mesh();
    mesh.label_style(FONT).x_desc(x_label).y_desc(y_label);
    mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.1));
    if y_label.is_empty() {
        mesh.disable_y_mesh();
    }
    mesh.draw()?;
    Ok(chart)
}

fn colour(index: usize) -> RGBColor {
    let [_, red, green, blue] = COLOURS[index % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

fn label_style() -> TextStyle<'static> {
    TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center))
}

/// A linear or logarithmic axis with ticks at chosen values.
#[derive(Clone)]
struct Scale {
    /// The range and the ticks are positions, which on a logarithmic axis are logarithms.
    range: Range<f64>,
    is_logarithmic: bool,
    ticks: Vec<(f64, String)>,
}

impl Scale {
    fn of_values(table: &Table) -> Self {
        let ends = |point: &Point| [point.value.lower, point.value.upper];
        let values: Vec<_> = table.points.iter().flat_map(ends).collect();
        Self::over(&values, table.is_logarithmic)
    }

    /// An axis that covers `values`. A linear axis starts at zero.
    fn over(values: &[f64], is_logarithmic: bool) -> Self {
        let positive = || values.iter().copied().filter(|&v| v > 0.0 && v.is_finite());
        let min = positive().reduce(f64::min).unwrap_or(1.0);
        let max = positive().reduce(f64::max).unwrap_or(1.0);
        let (range, ticks) = if is_logarithmic {
            let steps: &[f64] = match max / min > 1e3 {
                true => &[1.0],
                false => &[1.0, 2.0, 5.0],
            };
            let decade = |power| steps.iter().map(move |step| step * 10f64.powi(power));
            let ticks = (-6..12).flat_map(decade).collect();
            (min.log10() - 0.1..max.log10() + 0.1, ticks)
        } else {
            let range = 0.0..max * 1.04;
            (range.clone(), RangedCoordf64::from(range).key_points(8))
        };
        let scale = Self {
            range,
            is_logarithmic,
            ticks: Vec::new(),
        };
        scale.with_ticks(&ticks)
    }

    /// Puts the ticks at these values instead, if their labels have room.
    fn prefer_ticks(self, values: &[f64]) -> Self {
        let candidate = self.clone().with_ticks(values);
        let room = (self.range.end - self.range.start) / 14.0;
        let has_room = |pair: &[(f64, String)]| (pair[1].0 - pair[0].0).abs() > room;
        match candidate.ticks.windows(2).all(has_room) {
            true => candidate,
            false => self,
        }
    }

    fn with_ticks(mut self, values: &[f64]) -> Self {
        let tick = |&value: &f64| (self.position(value), format!("{}", value as f32));
        let ticks = values.iter().map(tick);
        let is_inside = |position: f64| position > self.range.start || !self.is_logarithmic;
        let ticks = ticks.filter(|tick| is_inside(tick.0) && tick.0 <= self.range.end);
        self.ticks = ticks.collect();
        self.ticks.sort_by(|a, b| a.0.total_cmp(&b.0));
        self
    }

    fn position(&self, value: f64) -> f64 {
        match self.is_logarithmic {
            true => value.log10().max(self.range.start),
            false => value,
        }
    }
}

impl Ranged for Scale {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, position: &f64, pixels: (i32, i32)) -> i32 {
        RangedCoordf64::from(self.range()).map(position, pixels)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let ticks = self.ticks.iter().filter(|_| hint.max_num_points() > 0);
        ticks.map(|tick| tick.0).collect()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Scale {
    fn format_ext(&self, position: &f64) -> String {
        let tick = self.ticks.iter().find(|tick| tick.0 == *position);
        tick.map(|tick| tick.1.clone()).unwrap_or_default()
    }
}
