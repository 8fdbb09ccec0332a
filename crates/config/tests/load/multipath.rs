//! `multipath` and `source_address`.

use crate::support::*;

const MEMBER: &str = "multipath = true";

/// `settings` from line 5 on.
fn routing(settings: &str, prefix: &str) -> String {
    let peer = peer(1, &format!("allowed_ips = [\"{prefix}\"]"));
    format!("{INTERFACE}{settings}\n{peer}")
}

#[test]
fn only_members_share_a_prefix() {
    for prefix in ["192.0.2.0/24", "::/0"] {
        let load =
            |settings: [&str; 2]| Site::new().load_all(&settings.map(|it| routing(it, prefix)));
        let config = load([MEMBER, MEMBER]).unwrap();
        assert!(config.tunnels.iter().all(|tunnel| tunnel.multipath));
        for settings in [[MEMBER, ""], ["", MEMBER]] {
            assert_refused(load(settings), "tw1.toml:8", &["multipath = true"]);
        }
    }
}

#[test]
fn members_of_a_full_tunnel_need_one_mark() {
    let texts = [1, 2].map(|mark| routing(&format!("{MEMBER}\nfwmark = {mark}"), "0.0.0.0/0"));
    assert_refused(
        Site::new().load_all(&texts),
        "tw1.toml:9",
        &["one `fwmark`"],
    );
}

#[test]
fn a_member_has_a_guard_one_peer_and_no_route_to_itself() {
    for (more, line, words) in [
        ("leak_guard = false".into(), 5, "in the clear"),
        (r#"table = "off""#.into(), 5, "`guard_prefixes`"),
        (peer(2, ""), 5, "only one"),
        (r#"address = ["192.0.2.1/24"]"#.into(), 6, "this one tunnel"),
    ] {
        let loaded = Site::new().load(routing(&format!("{MEMBER}\n{more}"), "192.0.2.0/24"));
        assert_refused(loaded, &format!("tw0.toml:{line}"), &[words]);
    }
}

#[test]
fn there_is_one_source_address_for_each_family() {
    let config = tunnel(r#"source_address = ["::ffff:192.0.2.9", "2001:db8::9"]"#).unwrap();
    let sources = strings(&config.tunnels[0].source_addresses);
    assert_eq!(sources, ["192.0.2.9", "2001:db8::9"]);
    for (list, words) in [
        (r#""192.0.2.9", "192.0.2.8""#, "one family"),
        (r#""192.0.2.9/32""#, "without prefix length"),
        (r#""0.0.0.0""#, "one host"),
    ] {
        let loaded = tunnel(&format!("source_address = [{list}]"));
        assert_refused(loaded, "tw0.toml:5", &[words]);
    }
}
