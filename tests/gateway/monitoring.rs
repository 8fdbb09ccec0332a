//! Metrics, the dashboard and its alerts, `top` and the log.

mod log;
mod metrics;
mod picture;
mod promtool;
mod screen;
mod terminal;
mod top;

use std::path::{Path, PathBuf};

/// A further peer, whose name tries to break out of wherever it is put.
const AWKWARD_PEER: &str = r#"[[peer]]
name = "a\"} 1\nb\\ \u001b[2J"
public_key = "xTIBA5rboUvnH4htodjb6e697QjLERt1NAB4mZqp8Dg="
allowed_ips = ["10.99.0.1/32"]"#;

fn in_repository(path: &str) -> PathBuf {
    (Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")).join(path)
}
