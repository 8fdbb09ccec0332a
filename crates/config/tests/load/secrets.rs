//! No output shows a secret, wherever it was pasted.

use tightwire_config::{Config, Error, Overrides, load};

use crate::support::*;

#[track_caller]
fn assert_hidden(secret: &str, result: &Result<Config, Error>, mistake: &str) {
    let output = match result {
        Ok(config) => format!("{config:?}"),
        Err(error) => format!("{} {error:?}", message(error)),
    };
    for start in 0..=secret.len() - 6 {
        let part = &secret[start..start + 6];
        assert!(!output.contains(part), "{mistake}\nshows {part}: {output}");
    }
}

/// Malformed lines, in which `@` stands for a secret.
fn mistakes() -> Vec<String> {
    let mut lines = strings(&[
        "@",
        "\"@\"",
        "\"@\" = 1",
        "@ = 1",
        "[@]",
        "[\"@\"]",
        "[[\"@\"]]",
        "a.\"@\" = 1",
        "unknown = \"@\"",
        "PrivateKey = @",
        "\"@\" = 1\n\"@\" = 2",
    ]);
    let keys = "name private_key private_key_file listen_port address mtu table fwmark leak_guard \
        post_up dns ports threading cpus xdp firewall preshared_key preshared_key_file endpoint \
        allowed_ips bypass_prefixes persistent_keepalive";
    let values = [
        "@",
        "\"@\"",
        "\"@",
        "@\"",
        "\"@\" x",
        "[\"@\"]",
        "\"@:51820\"",
        "\"keys/@\"",
        "{ \"@\" = 1 }",
    ];
    for key in keys.split(' ') {
        lines.extend(values.map(|value| format!("{key} = {value}")));
    }
    lines
}

#[test]
fn a_secret_stays_hidden_wherever_it_is_pasted() {
    let site = Site::new();
    let sections = [
        String::new(),
        "[interface]\n".to_owned(),
        INTERFACE.to_owned(),
        "[dataplane]\n".to_owned(),
        format!("{INTERFACE}{}", peer(1, "")),
    ];
    let mut seed = 100;
    for section in &sections {
        for mistake in mistakes() {
            seed += 1;
            let secret = key(seed);
            for pasted in [&secret[..], &secret[..43], &secret[2..]] {
                let text = section.clone() + &mistake.replace('@', pasted);
                assert_hidden(&secret, &site.load(&text), &text);
            }
        }
    }
}

#[test]
fn a_secret_stays_hidden_wherever_it_is_pasted_in_a_conf() {
    let site = Site::new();
    let keys = "PrivateKey ListenPort FwMark Address DNS MTU Table PostUp SaveConfig PresharedKey \
        AllowedIPs Endpoint PersistentKeepalive Unknown #friendly_name";
    let mut mistakes = strings(&[
        "@",
        "[@]",
        "@ = 1",
        "PrivateKey @",
        "PrivateKey: @",
        "[Peer] @",
    ]);
    for key in keys.split(' ') {
        mistakes
            .extend(["@", "\"@\"", "@:7", "a:@", "\"@#"].map(|value| format!("{key} = {value}")));
    }
    let mut seed = 100;
    for section in [String::new(), conf(""), conf(&conf_peer(1, ""))] {
        for mistake in &mistakes {
            seed += 1;
            let secret = key(seed);
            for pasted in [&secret[..], &secret[..43], &secret[2..]] {
                let text = section.clone() + &mistake.replace('@', pasted);
                assert_hidden(&secret, &site.load_conf(&text), &text);
            }
        }
    }
    for tail in 1..44 {
        let wrapped = conf(&key(2)[tail..]);
        assert_hidden(&key(2), &site.load_conf(&wrapped), &wrapped);
    }
}

#[test]
fn a_damaged_secret_stays_hidden() {
    let site = Site::new();
    for seed in 1..200 {
        let secret = key(seed);
        let (head, tail) = secret.split_at(22);
        for damaged in [&secret[..30], tail, &format!("{head} {tail}")] {
            for key in ["private_key", "private_key_file"] {
                let text = format!("[interface]\n{key} = \"{damaged}\"");
                assert_hidden(&secret, &site.load(&text), &text);
            }
            site.write("tw.key", damaged);
            assert_hidden(&secret, &site.load(INTERFACE), damaged);
        }
    }
}

#[test]
fn a_key_given_in_place_of_the_configuration_stays_hidden() {
    let site = Site::new();
    for path in [site.path("tw.key"), key(0).into()] {
        let result = load(&[path], &Overrides::default());
        assert!(result.is_err());
        assert_hidden(&key(0), &result, "as FILE");
    }
}

#[test]
fn a_key_in_place_of_a_path_or_setting_is_explained() {
    let site = Site::new();
    let as_path = format!("[interface]\nprivate_key_file = \"{}\"", key(0));
    assert_refused(site.load(as_path), "tw0.toml:2", &["looks like a key"]);
    assert_refused(tunnel(&key(0)), "tw0.toml:5", &["bare key"]);
    let unquoted = format!("[interface]\nprivate_key = {}", key(0));
    assert_refused(site.load(unquoted), "tw0.toml:2", &["double quotes"]);
}

#[test]
fn a_secret_is_not_taken_for_a_public_key() {
    let private = tunnel(&peer(0, ""));
    assert_hidden(&key(0), &private, "the private key");
    assert_refused(private, "tw0.toml:6", &["private key"]);
    let preshared = tunnel(&peer(1, &format!("preshared_key = \"{}\"", key(1))));
    assert_hidden(&key(1), &preshared, "the preshared key");
    assert_refused(preshared, "tw0.toml:6", &["preshared key"]);
}

#[test]
fn a_peer_may_be_named_after_its_public_key() {
    let config = tunnel(&peer(1, &format!("name = \"{}\"", key(1)))).unwrap();
    assert_eq!(config.tunnels[0].peers[0].name, Some(key(1)));
}
