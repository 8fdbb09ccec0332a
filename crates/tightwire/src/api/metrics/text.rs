//! Prometheus's text format, version 0.0.4.
//!
//! This is not OpenMetrics, which names a counter's family without `_total`: `promtool` refuses
//! that.

use std::fmt::{self, Display, Write};

use crate::text::escape;

#[derive(Default)]
pub struct Text(pub String);

impl Text {
    pub fn counter(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, "counter", help)
    }

    pub fn gauge(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, "gauge", help)
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> Family<'_> {
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
        let text = &mut self.0;
        Family { name, text }
    }
}

/// Borrows the text, since the format requires a family's samples to be contiguous.
pub struct Family<'a> {
    name: &'static str,
    text: &'a mut String,
}

impl Family<'_> {
    pub fn add(&mut self, labels: &Labels, value: impl Display) {
        let _ = writeln!(self.text, "{}{labels} {value}", self.name);
    }

    pub fn extend<V: Display>(mut self, samples: impl IntoIterator<Item = (Labels, V)>) {
        for (labels, value) in samples {
            self.add(&labels, value);
        }
    }
}

#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(String);

pub fn label(name: &str, value: &str) -> Labels {
    Labels::default().and(name, value)
}

impl Labels {
    pub fn and(mut self, name: &str, value: &str) -> Self {
        let comma = if self.0.is_empty() { "" } else { "," };
        // The format can escape only newlines, so other control characters are spelled out.
        let lines = value.split('\n').map(escape);
        let lines = lines.map(|line| line.replace('\\', r"\\").replace('"', r#"\""#));
        let value = lines.collect::<Vec<_>>().join(r"\n");
        let _ = write!(self.0, "{comma}{name}=\"{value}\"");
        self
    }
}

impl Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        write!(f, "{{{}}}", self.0)
    }
}
