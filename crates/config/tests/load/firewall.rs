//! `firewall` and `bypass_prefixes`.

use std::net::Ipv4Addr;

use tightwire_config::{Config, Error, limits};

use crate::support::*;

/// `settings` start on line 6.
fn dataplane(settings: &str) -> Result<Config, Error> {
    tunnel(&format!("[dataplane]\n{settings}"))
}

#[test]
fn the_firewall_is_respected_unless_it_is_bypassed() {
    for (setting, is_bypassed) in [
        ("", false),
        (r#"firewall = "respect""#, false),
        (r#"firewall = "bypass""#, true),
        ("firewall = \"bypass\"\nbypass_prefixes = []", true),
    ] {
        let config = dataplane(setting).unwrap();
        assert_eq!(config.dataplane.bypass_firewall, is_bypassed, "{setting}");
        assert!(config.warnings.is_empty(), "{:?}", config.warnings);
    }
}

#[test]
fn bypass_prefixes_lose_their_host_bits_and_repeats() {
    let list = r#"["192.0.2.7/24", "2001:db8::1", "192.0.2.0/24"]"#;
    let config = dataplane(&format!("bypass_prefixes = {list}")).unwrap();
    assert_eq!(
        strings(&config.dataplane.bypass_prefixes),
        ["192.0.2.0/24", "2001:db8::1/128"]
    );
    assert_one_warning(&config, &["tw0.toml:6", "192.0.2.7/24 has host bits"]);
}

#[test]
fn bypass_prefixes_beside_a_whole_bypass_bring_a_warning() {
    let config = dataplane("firewall = \"bypass\"\nbypass_prefixes = [\"10.0.0.0/8\"]").unwrap();
    assert_one_warning(&config, &["tw0.toml:7", "no effect"]);
}

#[test]
fn bypass_prefixes_are_prefixes_and_are_limited() {
    let malformed = dataplane(r#"bypass_prefixes = ["10.0.0.0/33"]"#);
    assert_refused(malformed, "tw0.toml:6", &["bypass_prefixes"]);

    let numbered = |count: usize| {
        let hosts = (0..count as u32).map(|host| Ipv4Addr::from(host).to_string());
        dataplane(&format!("bypass_prefixes = {:?}", Vec::from_iter(hosts)))
    };
    let full = numbered(limits::BYPASS_PREFIXES).unwrap();
    assert_eq!(full.dataplane.bypass_prefixes.len(), 4096);
    let overfull = numbered(limits::BYPASS_PREFIXES + 1);
    assert_refused(overfull, "tw0.toml:6", &["at most 4096"]);
}
