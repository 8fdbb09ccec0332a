//! What a good file turns into.

use tightwire_config::{Cpus, Dataplane, Endpoint, Interrupts, Table, Threading, XdpMode, limits};

use crate::support::*;

#[test]
fn a_private_key_alone_gets_the_defaults() {
    let config = tunnel("").unwrap();
    let [tunnel] = &config.tunnels[..] else {
        panic!("{config:?}")
    };
    assert_eq!(tunnel.name, "tw0");
    assert_eq!(tunnel.private_key, Some(own_key()));
    assert_eq!(
        (tunnel.listen_port, tunnel.mtu, tunnel.fwmark),
        (None, None, None)
    );
    assert_eq!((tunnel.table, tunnel.leak_guard), (Table::Auto, true));
    assert!(tunnel.addresses.is_empty() && tunnel.peers.is_empty());
    assert_eq!(config.dataplane, Dataplane::default());
    assert!(config.warnings.is_empty());
}

#[test]
fn every_setting_reaches_the_model() {
    let site = Site::new();
    site.write("b.psk", key(9));
    let text = format!(
        r#"
        [interface]
        name = "office"
        private_key = "{}"
        listen_port = 51_820
        address = ["100.64.0.1/24", "2001:db8::1"]
        mtu = 1280
        table = 1234
        fwmark = 0xca6c
        leak_guard = false

        [dataplane]
        ports = ["lan0", "wan0.7"]
        threading = "pipeline"
        lanes = 1
        cpus = [3, 2]
        busy_poll = true
        interrupts = [0]
        xdp = "zero-copy"
        firewall = "bypass"

        [[peer]]
        name = "Zürich \"HQ\""
        public_key = "{}"
        preshared_key_file = "b.psk"
        endpoint = "gw.example:51821"
        allowed_ips = ["203.0.113.0/24", "192.0.2.7", "2001:db8:b::7"]
        persistent_keepalive = 25
        "#,
        key(0),
        key(1)
    );
    let config = site.load(text).unwrap();
    let tunnel = &config.tunnels[0];
    assert_eq!(tunnel.name, "office");
    assert_eq!(tunnel.file, site.path("tw0.toml"));
    assert_eq!(tunnel.private_key, Some(own_key()));
    assert_eq!((tunnel.listen_port, tunnel.mtu), (Some(51820), Some(1280)));
    assert_eq!(
        strings(&tunnel.addresses),
        ["100.64.0.1/24", "2001:db8::1/128"]
    );
    assert_eq!(
        (tunnel.table, tunnel.fwmark),
        (Table::Number(1234), Some(51820))
    );
    assert!(!tunnel.leak_guard);
    let peer = &tunnel.peers[0];
    assert_eq!(peer.name.as_deref(), Some("Zürich \"HQ\""));
    assert_eq!(peer.public_key.to_base64(), key(1));
    assert_eq!(peer.preshared_key.as_ref().unwrap().as_bytes(), &bytes(9));
    let host = "gw.example".to_owned();
    assert_eq!(peer.endpoint, Some(Endpoint::Name { host, port: 51821 }));
    assert_eq!(
        strings(&peer.allowed_ips),
        ["203.0.113.0/24", "192.0.2.7/32", "2001:db8:b::7/128"]
    );
    assert_eq!(peer.persistent_keepalive, Some(25));
    let dataplane = Dataplane {
        ports: strings(&["lan0", "wan0.7"]),
        auto_ports: false,
        threading: Threading::Pipeline,
        lanes: Some(1),
        cpus: Some(Cpus::Listed(vec![3, 2])),
        busy_poll: true,
        interrupts: Interrupts::Reserved(vec![0]),
        xdp: XdpMode::ZeroCopy,
        bypass_firewall: true,
        bypass_prefixes: Vec::new(),
    };
    assert_eq!(config.dataplane, dataplane);
    assert!(config.warnings.is_empty());
}

#[test]
fn zero_and_off_mean_unset() {
    for off in ["0", "\"off\""] {
        let peer = peer(1, &format!("persistent_keepalive = {off}"));
        let config = tunnel(&format!("listen_port = 0\nfwmark = {off}\n{peer}")).unwrap();
        let tunnel = &config.tunnels[0];
        assert_eq!((tunnel.listen_port, tunnel.fwmark), (None, None));
        assert_eq!(tunnel.peers[0].persistent_keepalive, None);
    }
}

#[test]
fn hooks_and_dns_reach_the_model_and_a_hook_may_stand_for_the_key() {
    let text = r#"[interface]
        pre_up = ["a"]
        post_up = ["wg set %i private-key /k # all of it", "c"]
        pre_down = ["d"]
        post_down = ["e"]
        dns = ["192.0.2.53", "corp.example", "2001:db8::53", "~."]
        save_config = true"#;
    let config = Site::new().load(text).unwrap();
    let tunnel = &config.tunnels[0];
    assert_eq!(tunnel.private_key, None);
    let hooks = &tunnel.hooks;
    assert_eq!(hooks.post_up, ["wg set %i private-key /k # all of it", "c"]);
    let others = [&hooks.pre_up, &hooks.pre_down, &hooks.post_down];
    assert_eq!(others, [&["a"], &["d"], &["e"]]);
    assert_eq!(strings(&tunnel.dns.servers), ["192.0.2.53", "2001:db8::53"]);
    assert_eq!(tunnel.dns.search, ["corp.example", "~."]);
    assert!(tunnel.save_config && config.warnings.is_empty());
    assert!(!format!("{config:?}").contains("wg set"));
}

#[test]
fn guard_prefixes_are_tidied_and_one_over_an_endpoint_brings_a_warning() {
    let load = |list: &str| {
        let peer = peer(1, "endpoint = \"203.0.113.1:1\"");
        tunnel(&format!(
            "table = \"off\"\nguard_prefixes = [{list}]\n{peer}"
        ))
        .unwrap()
    };
    let config = load(r#""192.0.2.7/24", "192.0.2.0/24", "2001:db8::/32""#);
    let guards = strings(&config.tunnels[0].guard_prefixes);
    assert_eq!(guards, ["192.0.2.0/24", "2001:db8::/32"]);
    assert_one_warning(&config, &["host bits"]);
    assert_one_warning(&load(r#""203.0.113.0/24""#), &["the endpoint 203.0.113.1"]);
}

#[test]
fn endpoints_are_addresses_or_names() {
    for (written, shown, is_address) in [
        ("192.0.2.1:1", "192.0.2.1:1", true),
        ("[2001:DB8::1]:65535", "[2001:db8::1]:65535", true),
        ("[fe80::1%2]:7", "[fe80::1%2]:7", true),
        ("[::ffff:192.0.2.1]:7", "192.0.2.1:7", true),
        ("[fe80::1%wan0]:7", "[fe80::1%wan0]:7", false),
        ("gateway:7", "gateway:7", false),
        ("3a_b-c.example.:7", "3a_b-c.example.:7", false),
    ] {
        let config = tunnel(&peer(1, &format!("endpoint = \"{written}\""))).unwrap();
        let endpoint = config.tunnels[0].peers[0].endpoint.as_ref().unwrap();
        assert_eq!(endpoint.to_string(), shown);
        assert_eq!(matches!(endpoint, Endpoint::Address(_)), is_address);
    }
}

#[test]
fn prefixes_may_nest_and_a_peer_may_repeat_its_own() {
    let wide = peer(
        1,
        r#"allowed_ips = ["192.0.2.0/24", "0.0.0.0/0", "192.0.2.0/24"]"#,
    );
    let config = tunnel(&(wide + &peer(2, r#"allowed_ips = ["192.0.2.0/25"]"#))).unwrap();
    let peers = &config.tunnels[0].peers;
    assert_eq!(
        strings(&peers[0].allowed_ips),
        ["192.0.2.0/24", "0.0.0.0/0"]
    );
    assert_eq!(strings(&peers[1].allowed_ips), ["192.0.2.0/25"]);
    assert!(config.warnings.is_empty());
}

#[test]
fn host_bits_are_cleared_with_a_warning() {
    let config = tunnel(&peer(1, r#"allowed_ips = ["192.0.2.7/24"]"#)).unwrap();
    assert_eq!(
        strings(&config.tunnels[0].peers[0].allowed_ips),
        ["192.0.2.0/24"]
    );
    assert_one_warning(&config, &["tw0.toml:7: 192.0.2.7/24", "192.0.2.0/24"]);
}

#[test]
fn a_peer_with_our_own_key_is_skipped_with_its_prefixes() {
    let prefixes = r#"allowed_ips = ["192.0.2.0/24"]"#;
    let own = format!(
        "[[peer]]\npublic_key = \"{}\"\n{prefixes}\n",
        own_key().public_key()
    );
    let config = tunnel(&(own + &peer(1, prefixes))).unwrap();
    assert_eq!(config.tunnels[0].peers.len(), 1);
    assert_eq!(config.tunnels[0].peers[0].public_key.to_base64(), key(1));
    assert_one_warning(&config, &["tw0.toml:6: ", "own key"]);
}

#[test]
fn an_endpoint_may_lie_in_allowed_ips_where_that_cannot_loop() {
    for (setting, prefix) in [
        ("", "0.0.0.0/0"),
        ("", "203.0.113.0/25"),
        ("table = \"off\"", "203.0.113.128/25"),
        ("table = 7", "203.0.113.128/25"),
    ] {
        let rest = format!("endpoint = \"203.0.113.130:1\"\nallowed_ips = [\"{prefix}\"]");
        let config = tunnel(&format!("{setting}\n{}", peer(1, &rest))).unwrap();
        assert!(config.warnings.is_empty());
    }
}

#[test]
fn an_endpoint_may_lie_behind_another_peer_unless_that_closes_a_loop() {
    let peers = |first_endpoint: &str| {
        let rest =
            |endpoint, prefix| format!("endpoint = \"{endpoint}:1\"\nallowed_ips = [\"{prefix}\"]");
        peer(1, &rest(first_endpoint, "10.1.0.0/16"))
            + &peer(2, &rest("10.1.0.1", "10.2.0.0/16"))
            + &peer(3, &rest("10.2.0.1", "10.3.0.0/16"))
    };
    assert!(tunnel(&peers("203.0.113.1")).unwrap().warnings.is_empty());
    let words = ["10.3.0.0/16 covers 10.3.0.1", "loop"];
    assert_refused(tunnel(&peers("10.3.0.1")), "tw0.toml:16", &words);
}

#[test]
fn a_fwmark_turns_a_possible_loop_into_a_warning() {
    let rest = "endpoint = \"203.0.113.130:1\"\nallowed_ips = [\"203.0.113.128/25\"]";
    let config = tunnel(&format!("fwmark = 7\n{}", peer(1, rest))).unwrap();
    assert_one_warning(&config, &["203.0.113.128/25 covers 203.0.113.130"]);
}

#[test]
fn ten_thousand_peers_load_and_their_warnings_are_bounded() {
    let mut text = String::new();
    for index in 1..=10_000 {
        let mut prefixes: Vec<_> = (1..10)
            .map(|net| format!("2001:db8:{index:x}:{net}::/64"))
            .collect();
        prefixes.push(format!("2001:db8:{index:x}::1/64"));
        let rest = format!("endpoint = \"192.0.2.1:{index}\"\nallowed_ips = {prefixes:?}");
        text += &peer(index, &rest);
    }
    let config = tunnel(&text).unwrap();
    let peers = &config.tunnels[0].peers;
    assert_eq!(peers.len(), 10_000);
    assert!(peers.iter().all(|peer| peer.allowed_ips.len() == 10));
    assert_eq!(config.warnings.len(), limits::WARNINGS + 1);
    assert!(config.warnings[limits::WARNINGS].ends_with("9900"));
}
