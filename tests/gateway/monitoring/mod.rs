//! Metrics, the dashboard and its alerts, `top` and the log.

mod log;
mod metrics;
mod promtool;
mod top;
mod top_screenshot;

/// A further peer, whose name needs escaping in metrics and on a terminal.
const UNESCAPED_PEER: &str = r#"[[peer]]
name = "a\"} 1\nb\\ \u001b[2J"
public_key = "xTIBA5rboUvnH4htodjb6e697QjLERt1NAB4mZqp8Dg="
allowed_ips = ["10.99.0.1/32"]"#;
