//! Edge cases of wg-quick's format that the samples do not cover.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;

use tightwire_config::{Format, Overrides, Table, load};

use crate::support::*;

#[test]
fn spellings_that_wg_takes_mean_the_same() {
    let site = Site::new();
    let (head, tail) = (&key(2)[..20], &key(2)[20..]);
    let in_interface = [
        ("Listen Port\t=\t51 820", "ListenPort = 51820"),
        ("ListenPort\u{a0}=\u{a0}7\u{200b}", "ListenPort = 7"),
        ("ListenPort = 7\nListenPort = 7", "ListenPort = 7"),
        ("FwMark = 010", "FwMark = 0xA"),
        ("FwMark = OFF", ""),
        ("Table = main", "Table = 254"),
        ("Table = 0", "Table = 254"),
        ("Table = 0x10", "Table = 020"),
        ("Table = auto\nMTU =\nDNS =\nPostUp =", ""),
        ("SaveConfig = TRUE", "SaveConfig = true"),
        (
            "Address = 192.0.2.1 2001:db8::1",
            "Address = 192.0.2.1/32\nAddress = 2001:db8::1/128",
        ),
        (
            "Address = 192.0.2.1/255.255.255.0",
            "Address = 192.0.2.1/24",
        ),
        ("DNS = a.example ::1", "DNS = ::1\nDNS = a.example"),
        ("[ interface ]\nMTU = 1400", "MTU = 1400"),
    ];
    let zeros = format!("PresharedKey = {}=", "A".repeat(43));
    let split_key = (
        format!("PresharedKey = {head} {tail}"),
        format!("PresharedKey = {head}{tail}"),
    );
    let in_peer = [
        ("AllowedIPs = 192.0.2.0 / 24", "AllowedIPs = 192.0.2.0/24"),
        (
            "AllowedIPs = ::1\nAllowedIPs = ::2",
            "AllowedIPs = ::1/128, ::2/128",
        ),
        ("Endpoint = 2001:db8::1:7", "Endpoint = [2001:db8::1]:7"),
        ("Endpoint = [192.0.2.1] : 7", "Endpoint = 192.0.2.1:7"),
        ("#friendly_name=a = b #1 ", "  # friendly_name = a = b #1"),
        (
            "# Friendly_Name = a\n## friendly_name = b\n[Interface]\n# friendly_name = c",
            "",
        ),
        (&zeros, ""),
        (&split_key.0, &split_key.1),
    ];
    for (before, rows) in [
        (conf(""), &in_interface[..]),
        (conf(&conf_peer(1, "")), &in_peer),
    ] {
        for (written, clean) in rows {
            let [written, clean] =
                [written, clean].map(|row| site.load_conf(before.clone() + row).unwrap());
            assert_eq!((written.tunnels, written.warnings), (clean.tunnels, vec![]));
        }
    }
}

#[test]
fn names_tables_and_hooks_reach_the_model() {
    let peers = conf_peer(
        1,
        "# friendly_name = old\n# friendly_name = Bob's \"phone\" #2",
    ) + &conf_peer(2, "");
    let text = conf(&format!("Table = main\nPreDown =  a=b  'c'  %i \n{peers}"));
    let tunnel = Site::new().load_conf(text).unwrap().tunnels.remove(0);
    assert_eq!((&*tunnel.name, tunnel.format), ("wg0", Format::WgQuick));
    assert_eq!(
        (tunnel.table, tunnel.leak_guard),
        (Table::Number(254), true)
    );
    assert_eq!(tunnel.hooks.pre_down, ["a=b  'c'  %i"]);
    let names: Vec<_> = tunnel
        .peers
        .iter()
        .map(|peer| peer.name.as_deref())
        .collect();
    assert_eq!(names, [Some("Bob's \"phone\" #2"), None]);
}

#[test]
fn sections_take_effect_in_order() {
    let owners = |sections: &[(u64, &str)]| {
        let peer = |&(seed, prefixes)| conf_peer(seed, &format!("AllowedIPs = {prefixes}"));
        let text: String = sections.iter().map(peer).collect();
        let peers = Site::new()
            .load_conf(conf(&text))
            .unwrap()
            .tunnels
            .remove(0)
            .peers;
        strings(
            &peers
                .iter()
                .map(|peer| strings(&peer.allowed_ips).concat())
                .collect::<Vec<_>>(),
        )
    };
    assert_eq!(
        owners(&[(1, "::/1"), (2, "::/1"), (1, "::/1")]),
        ["::/1", ""]
    );
    assert_eq!(
        owners(&[(1, "::/1"), (2, "::/1"), (2, "::/2")]),
        ["", "::/2"]
    );
    assert_eq!(owners(&[(1, "::/1, ::/1"), (2, "::/2")]), ["::/1", "::/2"]);
}

#[test]
fn what_wg_passes_over_brings_a_warning() {
    let looping = conf_peer(1, "Endpoint = 192.0.2.1:7\nAllowedIPs = 128.0.0.0/1");
    let long_name = format!("# friendly_name = {}", "x ".repeat(200));
    for (rest, words) in [
        (
            "MTU = 1400\nMTU = 1300".into(),
            &["wg0.conf:4: MTU replaces", "wg0.conf:3"][..],
        ),
        (
            conf_peer(1, &format!("PublicKey = {}", key(2))),
            &["[Peer] line"],
        ),
        (conf_peer(1, "Endpoint = 0.0.0.0:51820"), &["leads nowhere"]),
        (conf_peer(1, &long_name), &["friendly_name is ignored"]),
        (looping, &["covers 192.0.2.1"]),
        ("PostUp = ip\u{a0}route".into(), &["no-break space"]),
        ("DNS = corp.example".into(), &["without a server"]),
    ] {
        assert_one_warning(&Site::new().load_conf(conf(&rest)).unwrap(), words);
    }
    let keyless = Site::new().load_conf(conf_peer(1, "")).unwrap();
    assert_one_warning(&keyless, &["no PrivateKey"]);
    let quoted = conf(r#"PostUp = echo "it's" \" # fine"#);
    assert_warnings(&Site::new().load_conf(quoted).unwrap(), &[]);
}

#[test]
fn allowed_ips_may_have_a_sign() {
    let signed = conf_peer(
        1,
        "AllowedIPs = +::/1, ::/2, ::/3\nAllowedIPs = -::/2, - ::/3, -::/4, ::/3",
    );
    let config = Site::new().load_conf(conf(&signed)).unwrap();
    assert_eq!(
        strings(&config.tunnels[0].peers[0].allowed_ips),
        ["::/1", "::/3"]
    );
    let twice = conf(&format!("{}\n{signed}", conf_peer(1, "AllowedIPs = ::/5")));
    assert!(Site::new().load_conf(twice).is_err());
}

#[test]
fn a_mistake_gets_its_line_and_the_formats_own_words() {
    for (rest, words) in [
        (
            "ListenProt = 7".to_owned(),
            "\"ListenProt\"; the nearest known one is ListenPort",
        ),
        (
            conf_peer(1, "PersistentKeepAlve = 7"),
            "\"PersistentKeepAlve\"",
        ),
        ("listen_port = 7".into(), ".toml"),
        ("Address = [\"192.0.2.1\"]".into(), "remove the quotes"),
        ("[dataplane]".into(), "both files"),
        ("[[peer]]".into(), "[Peer]"),
        ("192.0.2.0/24".into(), "all on one line"),
        ("ListenPort = 65536".into(), "ListenPort: "),
        ("FwMark = 0x+1".into(), "FwMark: "),
        ("MTU = 575".into(), "576 to 65455"),
        ("Table = no-such".into(), "rt_tables"),
        ("SaveConfig = maybe".into(), "true or false"),
        ("DNS = 192.0.2.300".into(), "DNS: "),
        ("PrivateKey =".into(), "PrivateKey: "),
        ("Address = 0.0.0.0/0".into(), "AllowedIPs"),
        ("Address = ::2\nMTU = 1000".into(), "MTU 1000"),
        ("Endpoint = a:1".into(), "belongs in [Peer]"),
        ("[Peer]".into(), "no PublicKey"),
        (conf_peer(0, ""), "PublicKey is the same as"),
        (
            conf_peer(1, "AllowedIPs = ::/0, 192.0.2/24"),
            "\"192.0.2/24\"",
        ),
        (conf_peer(1, "PersistentKeepalive = -1"), "65535 seconds"),
        (
            conf_peer(1, "AllowedIPs = ::/0\n[Interface]\nFwMark = 254"),
            "FwMark 254",
        ),
    ] {
        let text = conf(rest.trim_end());
        let place = format!("wg0.conf:{}", text.lines().count());
        assert_refused(Site::new().load_conf(text), &place, &[words]);
    }
    assert_refused(
        Site::new().load_conf("# later\n"),
        "wg0.conf:1",
        &["no [Interface]"],
    );

    let site = Site::new();
    for (both, line, words) in [
        ("ListenPort = 7".into(), 3, "ListenPort 7"),
        (conf_peer(1, "AllowedIPs = ::/0"), 5, "Table = auto"),
        (conf_peer(1, "AllowedIPs = ::/1"), 5, "Table = off"),
    ] {
        let files = ["a.conf", "b.conf"].map(|name| site.write(name, conf(&both)));
        assert_refused(
            load(&files, &Overrides::default()),
            &format!("b.conf:{line}"),
            &[words],
        );
    }
}

#[test]
fn the_format_shows_in_the_suffix_or_else_in_the_text() {
    let site = Site::new();
    for name in ["wg0.CONF", "wg0", "wg0.conf.txt"] {
        let config = load_one(
            site.write(
                name,
                conf("")
                    .to_uppercase()
                    .replace(&key(0).to_uppercase(), &key(0)),
            ),
        )
        .unwrap();
        let tunnel = &config.tunnels[0];
        assert_eq!((&*tunnel.name, tunnel.format), ("wg0", Format::WgQuick));
    }
    assert_eq!(
        load_one(site.write("tw0", INTERFACE)).unwrap().tunnels[0].format,
        Format::Toml
    );
    assert_refused(site.load(conf("")), "tw0.toml:2", &["wg-quick", ".conf"]);
    assert_refused(site.load_conf(INTERFACE), "wg0.conf:4", &[".toml"]);
    assert_refused(
        load_one(site.write("my vpn.conf", conf(""))),
        "my vpn.conf:1",
        &["as in wg0.conf"],
    );

    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(conf("ListenPort = 7").as_bytes()).unwrap();
    drop(writer);
    let piped = load_one(format!("/dev/fd/{}", reader.as_raw_fd())).unwrap();
    assert_eq!(piped.tunnels[0].listen_port, Some(7));
    assert_one_warning(&piped, &["pipe", "NAME.conf"]);
}

#[test]
fn only_a_comment_may_be_in_latin_1() {
    let site = Site::new();
    let with = |line: &[u8]| site.load_conf([conf(&conf_peer(1, "")).as_bytes(), line].concat());
    let clean = with(b"Endpoint = a:7").unwrap().tunnels;
    let commented = with(b"; \xe4\n# \xe4\nEndpoint = a:7 # \xe4\n[Interface] # \xe4").unwrap();
    assert_eq!(commented.tunnels, clean);
    for line in [
        &b"# friendly_name = Z\xfcrich"[..],
        b"Endpoint = z\xfcrich:7",
        b"Endpoint\xa0= a:7",
        b"PostUp = echo '#\xfc'",
    ] {
        assert_refused(with(line), "wg0.conf:6", ENCODING_ERROR);
        // Saving must not replace a file whose text it cannot read.
        assert!(save(&clean[0]).is_err());
        assert!(std::fs::read(&clean[0].file).unwrap().ends_with(line));
    }
}

#[test]
fn a_file_that_is_open_to_others_brings_a_warning() {
    let site = Site::new();
    let warnings_with = |rest: &str, mode, expected: &[&[&str]]| {
        let file = site.write("wg0.conf", conf(rest));
        site.chmod("wg0.conf", mode);
        assert_warnings(&load_one(file).unwrap(), expected);
    };
    warnings_with("", 0o604, &[&["wg0.conf:2: ", "every user can read"]]);
    warnings_with("", 0o620, &[]);
    warnings_with("PreDown = true", 0o620, &[&["hooks"]]);
    warnings_with("PreDown = true", 0o602, &[&["hooks"]]);
    // Only root can give a file away.
    if chown(site.path("wg0.conf"), Some(65534), None).is_ok() {
        warnings_with("PreDown = true", 0o600, &[&["hooks"]]);
    }
}

/// Loading must not be quadratic in the number of peers.
#[test]
fn a_hundred_thousand_peers_load_and_a_lost_prefix_is_not_crowded_out() {
    let peer = |seed: u64, net: u64| {
        let prefix = format!("2001:db8:{:x}:{:x}::1/64", net >> 16, net & 0xffff);
        conf_peer(
            seed,
            &format!("Endpoint = 192.0.2.1:7\nAllowedIPs = {prefix}"),
        )
    };
    let text: String = (1..=100_000)
        .map(|seed| peer(seed, seed.min(99_999)))
        .collect();
    let config = Site::new().load_conf(conf(&text)).unwrap();
    assert_eq!(config.tunnels[0].peers.len(), 100_000);
    assert!(
        config.warnings[0].contains(&key(99_999)),
        "{}",
        config.warnings[0]
    );
}
