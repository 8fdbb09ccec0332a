//! The files that the project ships load as they are.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

fn files_in(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_in(&path));
        } else {
            files.push(path);
        }
    }
    files
}

/// Copies `text` to a scratch directory, beside the key files that it names.
fn assert_loads_cleanly(name: &str, text: &str) {
    assert!(!text.contains("private_key ="), "{name} holds a secret");
    let site = Site::new();
    for (seed, line) in (1..).zip(text.lines()) {
        if let Some((_, file)) = line.split_once("_key_file = ") {
            site.write(file.trim_matches('"'), key(seed));
        }
    }
    let config = load_one(site.write(name, text)).unwrap();
    assert!(config.warnings.is_empty(), "{:?}", config.warnings);
    let has_peers = config.tunnels.iter().any(|tunnel| !tunnel.peers.is_empty());
    assert!(has_peers || config.metrics.is_some(), "{name} sets nothing");
}

#[test]
fn every_example_loads_without_warnings() {
    let files = files_in(&in_repository("examples"));
    assert!(files.len() >= 6, "{files:?}");
    for file in files {
        let name = file.file_name().unwrap().to_str().unwrap();
        let text = fs::read_to_string(&file).unwrap();
        if let Some((_, rest)) = text.split_once(".toml: |\n") {
            // This is a ConfigMap, whose key file is mounted from a Secret.
            let toml = rest.split_once("\n---").unwrap().0;
            assert_loads_cleanly("link0.toml", &toml.replace("/etc/tightwire-key/", ""));
        } else if name != "keepalived.conf" && !name.ends_with(".bird") && !name.ends_with(".yaml")
        {
            // The gateway suite tests the files that configure other programs.
            assert_loads_cleanly(name, &text);
        }
    }
}

#[test]
fn the_reference_opens_with_a_file_that_loads() {
    let page = fs::read_to_string(in_repository("docs/reference/configuration.md")).unwrap();
    let (_, rest) = page.split_once("```toml\n").unwrap();
    assert_loads_cleanly("tw0.toml", rest.split_once("```").unwrap().0);
}
