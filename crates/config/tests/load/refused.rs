//! Each mistake in one file gets its line, cause and cure.

use tightwire_config::check_interface_name;

use crate::support::*;

/// Each row follows [`INTERFACE`] and is wrong in its last line.
#[track_caller]
fn assert_rows_refused(before: &str, rows: &[(&str, &str)]) {
    for (row, words) in rows {
        let text = format!("{before}{row}");
        let line = INTERFACE.lines().count() + text.lines().count();
        assert_refused(tunnel(&text), &format!("tw0.toml:{line}"), &[words]);
    }
}

#[test]
fn an_unknown_key_names_the_nearest_known_one() {
    assert_rows_refused(
        "",
        &[
            ("listen_prot = 1", "is `listen_port`"),
            ("ListenPort = 1", "is `listen_port`"),
            ("listen = 1", "is `listen_port`"),
            ("port = 1", "is `listen_port`"),
            ("addresses = []", "is `address`"),
            ("MTU = 1420", "is `mtu`"),
            ("[Peer]", "is [[peer]]"),
            ("[[peers]]", "is [[peer]]"),
            ("[data_plane]", "is [dataplane]"),
        ],
    );
    assert_rows_refused(
        &peer(1, ""),
        &[
            (
                "AllowedIPs = []",
                r#""AllowedIPs" in [[peer]]; the nearest known one is `allowed_ips`"#,
            ),
            ("PersistentKeepalive = 1", r#""PersistentKeepalive" in"#),
            ("keepalive = 25", "is `persistent_keepalive`"),
        ],
    );
}

#[test]
fn a_key_in_the_wrong_section_names_the_right_one() {
    assert_rows_refused(
        "",
        &[
            ("ports = []", "belongs in [dataplane]"),
            ("AllowedIPs = []", "`allowed_ips` belongs in [[peer]]"),
        ],
    );
    assert_rows_refused(&peer(1, ""), &[("address = []", "belongs in [interface]")]);
    let above_header = Site::new().load(format!("mtu = 1400\n{INTERFACE}"));
    assert_refused(above_header, "tw0.toml:1", &["belongs in [interface]"]);
}

#[test]
fn broken_syntax_gets_a_cure_that_fits() {
    assert_rows_refused(
        "",
        &[
            ("[peer]", "written as [[peer]]"),
            ("[peer]\n[peer]", "double brackets"),
            ("[[dataplane]]", "written as [dataplane]"),
            ("[interface]", "merge the two"),
            ("[dataplane", "header alone"),
            ("mtu = 1400\nmtu = 1400", "each key once"),
            ("name = tw0", "double quotes"),
            ("name = \"tw0", "close the quotes"),
            ("name = “tw0”", "typographic"),
            ("mtu\u{a0}= 1400", "invisible"),
            ("; remark", "with #"),
            ("mtu = 1400\rtable = 7", "CR alone"),
            ("mtu = 01400", "leading zeros"),
            ("leak_guard = True", "true or false"),
            ("leak_guard = no # remark", "true or false"),
            ("name = \"a\\q\"", "backslash"),
            ("address = [192.0.2.1/24]", "double quotes"),
            ("address = [\"192.0.2.1\" \"192.0.2.2\"]", "write a list"),
            ("address = [\"192.0.2.1\"", "write a list"),
            ("mtu: 1400", "key = 123"),
        ],
    );
}

#[test]
fn a_bad_value_says_what_is_allowed() {
    assert_rows_refused(
        "",
        &[
            ("name = \"../tw0\"", "cannot name a tunnel"),
            ("name = 7", "double quotes"),
            ("listen_port = 65536", "0 to 65535"),
            ("listen_port = -1", "0 to 65535"),
            ("listen_port = 99999999999999999999999", "0 to 65535"),
            ("listen_port = \"51820\"", "without quotes"),
            ("mtu = 575", "576 to 65455"),
            ("mtu = 65456", "576 to 65455"),
            ("table = 0", "1 to 4294967295"),
            ("table = \"main\"", "\"off\""),
            ("fwmark = 0x1_0000_0000", "0 to 4294967295"),
            ("leak_guard = \"yes\"", "true or false"),
            ("address = \"192.0.2.1/24\"", "address = [...]"),
            ("address = [\"224.0.0.1/24\"]", "that a host can have"),
            ("address = [\"192.0.2.1/24\",\n\"192.0.2.1/25\"]", "twice"),
            ("[dataplane]\nthreading = \"fast\"", "\"pipeline\""),
            ("[dataplane]\nxdp = \"zerocopy\"", "\"zero-copy\""),
            ("[dataplane]\nfirewall = \"off\"", "\"bypass\""),
            ("[dataplane]\ncpus = [1024]", "0 to 1023"),
            ("[dataplane]\ncpus = \"2,3\"", "cpus = [2, 3]"),
            ("[dataplane]\nlanes = 0", "1 to 32"),
            ("[dataplane]\nlanes = 33", "1 to 32"),
            ("[dataplane]\nbusy_poll = 50", "true or false"),
            ("[dataplane]\ninterrupts = \"auto\"", "\"lanes\""),
            ("[dataplane]\ninterrupts = 0", "interrupts = [...]"),
            ("[dataplane]\nports = \"lan0\"", "ports = [...]"),
        ],
    );
    let long_name = format!("name = \"{}\"", "é".repeat(257));
    assert_rows_refused(
        &peer(1, ""),
        &[
            (&long_name, "256 characters"),
            ("allowed_ips = [\"192.0.2.0/33\"]", "prefix length"),
            ("allowed_ips = [\"192.0.2.0/+8\"]", "prefix length"),
            (
                "allowed_ips = [\"192.0.2.0/255.255.255.0\"]",
                "prefix length",
            ),
            ("allowed_ips = [\"192.0.2.010\"]", "leading zeros"),
            ("allowed_ips = [\"192.0.2.0/24, ::/0\"]", "its own quotes"),
            (
                "allowed_ips = [\n\"::/0\",\n\"192.0.2\"]",
                "\"192.0.2\" is not",
            ),
            ("endpoint = \"gw.example\"", "no port"),
            ("endpoint = \"[2001:db8::1]\"", "no port"),
            ("endpoint = \"2001:db8::1:51820\"", "brackets"),
            ("endpoint = \"192.0.2.1:0\"", "1 to 65535"),
            ("endpoint = \"192.0.2.300:1\"", "neither"),
            ("endpoint = \"udp://gw.example:1\"", "neither"),
            ("endpoint = \"0.0.0.0:1\"", "one host"),
            ("endpoint = \"[fe80::1%a/b]:1\"", "name or index"),
            ("persistent_keepalive = 65536", "0 to 65535"),
            ("preshared_key = \"\"", "genpsk"),
            (
                "preshared_key_file = \"none.psk\"",
                "none.psk does not exist",
            ),
        ],
    );
}

#[test]
fn bad_hooks_dns_metrics_and_ports_are_refused() {
    let long_hook = format!("pre_up = [\"{}\"]", "x".repeat(65537));
    assert_rows_refused(
        "",
        &[
            (r#"post_up = "true""#, "post_up = [...]"),
            (r#"post_up = ["a\u0000"]"#, "zero byte"),
            (&long_hook, "64 KiB"),
            (r#"dns = ["a.example\nnameserver 192.0.2.1"]"#, "neither"),
            (r#"dns = ["a.example b.example"]"#, "neither"),
            (r#"dns = ["192.0.2.300"]"#, "neither"),
            ("[metrics]", "no `listen`"),
            ("[metrics]\nlisten = \":9586\"", "127.0.0.1:9586"),
            ("[dataplane]\nports = [\"lan0\", \"auto\"]", "alone"),
        ],
    );
}

#[test]
fn guard_prefixes_that_would_guard_nothing_are_refused() {
    let guard = "guard_prefixes = [\"192.0.2.0/24\"]";
    let cases = [
        (guard.to_owned(), "needs table"),
        (
            format!("{guard}\ntable = \"off\"\nleak_guard = false"),
            "no effect",
        ),
        (
            "guard_prefixes = [\"::/0\"]\ntable = \"off\"".into(),
            "two halves",
        ),
    ];
    for (text, explanation) in cases {
        assert_refused(tunnel(&text), "tw0.toml:5", &[explanation]);
    }
}

#[test]
fn missing_and_doubled_keys_are_refused() {
    let site = Site::new();
    assert_refused(site.load(""), "tw0.toml:1", &["no [interface]"]);
    let peers_alone = format!("[dataplane]\n{}", peer(1, ""));
    assert_refused(site.load(peers_alone), "tw0.toml:2", &["no [interface]"]);
    assert_refused(site.load("\n[interface]"), "tw0.toml:2", &["genkey"]);
    assert_rows_refused(
        "",
        &[
            ("[[peer]]", "no `public_key`"),
            (&format!("private_key = \"{}\"", key(0)), "both"),
        ],
    );
    let both = format!(
        "preshared_key_file = \"tw.key\"\npreshared_key = \"{}\"",
        key(2)
    );
    assert_rows_refused(&peer(1, ""), &[(&both, "both")]);
}

#[test]
fn two_peers_cannot_share_a_key() {
    let text = peer(1, "name = \"a\"") + &peer(1, "name = \"b\"");
    assert_refused(
        tunnel(&text),
        "tw0.toml:9",
        &["peer \"a\"", "peer \"b\"", "tw0.toml:6"],
    );
}

#[test]
fn an_equal_prefix_names_both_peers() {
    let prefixes = r#"allowed_ips = ["198.51.100.0/24"]"#;
    let text = peer(1, prefixes) + &peer(2, &format!("name = \"b\"\n{prefixes}"));
    let words = ["198.51.100.0/24", &key(1), "peer \"b\"", "tw0.toml:7"];
    assert_refused(tunnel(&text), "tw0.toml:11", &words);
}

#[test]
fn prefixes_that_differ_only_in_host_bits_are_equal() {
    let text = peer(1, r#"allowed_ips = ["192.0.2.2/24"]"#)
        + &peer(2, r#"allowed_ips = ["192.0.2.3/24"]"#);
    assert_refused(
        tunnel(&text),
        "tw0.toml:10",
        &[&key(1), &key(2), "write 192.0.2.3 "],
    );
}

#[test]
fn a_route_that_covers_an_endpoint_is_refused() {
    for (setting, endpoint, prefix) in [
        ("", "203.0.113.130", "203.0.113.128/25"),
        ("", "[2001:db8::1]", "2001:db8::/32"),
        ("fwmark = 0", "203.0.113.130", "128.0.0.0/1"),
        ("table = 254", "203.0.113.130", "0.0.0.0/0"),
    ] {
        let rest = format!("endpoint = \"{endpoint}:1\"\nallowed_ips = [\"{prefix}\"]");
        let result = tunnel(&format!("{setting}\n{}", peer(1, &rest)));
        assert_refused(result, "tw0.toml:9", &[prefix, "loop", "tw0.toml:8"]);
    }
}

#[test]
fn ipv6_needs_an_mtu_of_1280() {
    assert_eq!(tunnel("mtu = 576").unwrap().tunnels[0].mtu, Some(576));
    for ipv6 in [
        r#"address = ["2001:db8::1/64"]"#,
        &peer(1, r#"allowed_ips = ["::/0"]"#),
    ] {
        assert_refused(
            tunnel(&format!("mtu = 1279\n{ipv6}")),
            "tw0.toml:5",
            &["1280"],
        );
    }
}

#[test]
fn interface_names_are_safe_as_file_names() {
    for good in ["tw0", "a", "A_=+.-9", "fifteen-letters"] {
        assert_eq!(check_interface_name(good), Ok(()));
    }
    for bad in [
        "",
        ".",
        "..",
        "all",
        "a/b",
        "a b",
        "tü",
        "a\n",
        "sixteen-letters!",
        "0123456789abcdef",
    ] {
        assert!(check_interface_name(bad).is_err(), "{bad:?}");
    }
}
