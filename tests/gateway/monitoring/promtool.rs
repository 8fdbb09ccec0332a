//! Prometheus's own checks of the files in monitoring/.

use std::io::{Seek, Write};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};
use tightwire_tests::in_repository;

/// Runs promtool with `input` on standard input, and fails if it objects.
pub fn promtool(arguments: &[&str], input: &str) -> String {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_bytes()).unwrap();
    stdin.rewind().unwrap();
    let output = (Command::new(program()).args(arguments).stdin(stdin))
        .current_dir(in_repository(""))
        .output()
        .expect("promtool is missing; run `cargo xtask setup`");
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{said}\n{input}");
    said
}

/// promtool's path in xtask's cache, or else its name for a search of `PATH`.
fn program() -> PathBuf {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let cached = cache.map(|cache| cache.join("tightwire/bin/promtool"));
    (cached.filter(|path| path.is_file())).unwrap_or("promtool".into())
}

pub fn read(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap()
}

#[test]
fn each_alert_is_valid_and_fires_when_it_should() {
    const CASES: &str = "tests/gateway/monitoring/alerts.test.yml";
    promtool(&["check", "rules", "monitoring/alerts.yml"], "");
    promtool(&["test", "rules", CASES], "");
    let (cases, manual) = (read(CASES), read("docs/reference/metrics.md"));
    for rule in read("monitoring/alerts.yml").split("- alert: ").skip(1) {
        let name = rule.lines().next().unwrap();
        assert!(cases.contains(name) && manual.contains(name), "{name}");
    }
}

#[test]
fn each_query_of_the_dashboard_parses() {
    let dashboard: Value = serde_json::from_str(&read("monitoring/grafana.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let targets = (panels.iter()).flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |(place, target): (usize, &Value)| {
        let query = target["expr"].as_str().unwrap();
        json!({"record": format!("query:{place}"), "expr": query.replace("$__rate_interval", "1m")})
    };
    let rules = Vec::from_iter(targets.enumerate().map(rule));
    // JSON is YAML too.
    let file = json!({"groups": [{"name": "dashboard", "rules": rules}]});
    let said = promtool(&["check", "rules", "/dev/stdin"], &file.to_string());
    assert!(rules.len() >= panels.len() && said.contains(&format!(" {} rules", rules.len())));
}
