//! The live state goes back into the file, and nothing else in it is lost.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};

use tightwire_config::{Endpoint, Peer, Tunnel};
use tightwire_protocol::{PresharedKey, PrivateKey};

use crate::support::*;

fn new_peer(seed: u64) -> Peer {
    Peer {
        name: None,
        public_key: key(seed).parse().unwrap(),
        preshared_key: None,
        endpoint: Some(Endpoint::Address("203.0.113.9:9".parse().unwrap())),
        allowed_ips: vec!["10.9.0.0/16".parse().unwrap()],
        persistent_keepalive: None,
    }
}

/// Returns the file's new text.
#[track_caller]
fn assert_saved(tunnel: &Tunnel) -> String {
    save(tunnel).unwrap();
    assert_eq!(&load_one(&tunnel.file).unwrap().tunnels[0], tunnel);
    fs::read_to_string(&tunnel.file).unwrap()
}

#[test]
fn a_conf_is_saved_in_wg_quicks_order() {
    let site = Site::new();
    let peer = conf_peer(1, "Endpoint = gw.example:7\n# friendly_name = b");
    let rest = "PostDown = d\nPreUp = a %i\nsaveconfig = yes\nTable = main\nMTU = 1400\n\
        DNS = a.example, ::1\nAddress = 192.0.2.1/24, ::2";
    let mut tunnel = site
        .load_conf(conf(&format!("{rest}\n{peer}")))
        .unwrap()
        .tunnels
        .remove(0);
    (tunnel.listen_port, tunnel.fwmark, tunnel.mtu) = (Some(7), Some(255), Some(1300));
    tunnel.peers.push(new_peer(2));
    let expected = format!(
        "[Interface]\nAddress = 192.0.2.1/24\nAddress = ::2/128\nDNS = ::1\nDNS = a.example\n\
         MTU = 1300\nTable = main\nSaveConfig = true\nPreUp = a %i\nPostDown = d\n\
         ListenPort = 7\nFwMark = 0xff\nPrivateKey = {}\n\n\
         [Peer]\n# friendly_name = b\nPublicKey = {}\nEndpoint = gw.example:7\n\n\
         [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.0/16\nEndpoint = 203.0.113.9:9\n",
        *tunnel.private_key.as_ref().unwrap().to_base64(),
        key(1),
        key(2)
    );
    assert_eq!(assert_saved(&tunnel), expected);
}

#[test]
fn toml_changes_only_where_the_state_differs() {
    let site = Site::new();
    site.write("b.psk", key(9));
    let (own, first) = (own_key().public_key(), key(1));
    let before = format!(
        r#"# Office
[interface]
private_key_file = 'tw.key' # kept apart
listen_port = 51_820 # open in the firewall

[[peer]] # this host
public_key = "{own}"

# Branch
[[peer]]
public_key = "{first}"
preshared_key_file = "b.psk"
# It roams.
endpoint = "203.0.113.1:1" # last seen
allowed_ips = [
    # Their LAN
    "10.1.0.1/16",
    "10.2.0.0/16",
]
persistent_keepalive = 25

[dataplane] # fast
ports = "auto"

# Gone
{}
[metrics]
listen = "127.0.0.1:9586"
# The end
"#,
        peer(2, "").trim_end()
    );
    let mut tunnel = site.load(&before).unwrap().tunnels.remove(0);
    assert_eq!(assert_saved(&tunnel), before);

    tunnel.listen_port = Some(7);
    tunnel.peers[1] = new_peer(3);
    let branch = &mut tunnel.peers[0];
    branch.endpoint = new_peer(3).endpoint;
    branch.allowed_ips[1] = "10.3.0.0/16".parse().unwrap();
    branch.persistent_keepalive = None;
    let added = peer(
        3,
        "endpoint = \"203.0.113.9:9\"\nallowed_ips = [\"10.9.0.0/16\"]",
    );
    let after = before
        .replace("51_820", "7")
        .replace("203.0.113.1:1", "203.0.113.9:9")
        .replace("10.2.0.0", "10.3.0.0")
        .replace("persistent_keepalive = 25\n", &format!("\n{added}"))
        .replace(&format!("\n# Gone\n{}\n", peer(2, "").trim_end()), "");
    assert_eq!(assert_saved(&tunnel), after);

    tunnel.private_key = Some(PrivateKey::from_bytes(bytes(10)));
    tunnel.peers[0].preshared_key = Some(PresharedKey::from_bytes(bytes(11)));
    save(&tunnel).unwrap();
    let saved = load_one(&tunnel.file).unwrap().tunnels.remove(0);
    assert_eq!(
        (&saved.private_key, &saved.peers[..]),
        (&tunnel.private_key, &tunnel.peers[..])
    );
    assert_eq!(fs::read_to_string(site.path("b.psk")).unwrap(), key(9));
}

#[test]
fn a_comment_in_a_list_stays_with_its_prefix() {
    let tall = "[\n  '::1', # one\n  '::2', # two\n  # three\n  '::3' # last\n]";
    for (before, live, after) in [
        (
            tall,
            "::1 ::3",
            "[\n  '::1', # one\n  # three\n  '::3', # last\n]",
        ),
        (tall, "::2", "[\n  '::2', # two\n]"),
        (
            tall,
            "::1 ::4 ::5",
            "[\n  '::1', # one\n  \"::4/128\",\n  \"::5/128\",\n]",
        ),
        (
            "['::1', '::2'] # both",
            "::2 ::4",
            "['::2', \"::4/128\"] # both",
        ),
    ] {
        let site = Site::new();
        let text = |list| format!("{INTERFACE}address = {list}\n");
        let mut tunnel = site.load(text(before)).unwrap().tunnels.remove(0);
        let addresses = live
            .split(' ')
            .map(|address| format!("{address}/128").parse().unwrap());
        tunnel.addresses = addresses.collect();
        assert_eq!(assert_saved(&tunnel), text(after));
    }
}

#[test]
fn inline_tables_and_dotted_keys_are_saved_too() {
    let peers = format!("# Peers\npeer = [{{ public_key = \"{}\" }}]", key(1));
    for text in [
        format!("interface = {{ private_key_file = \"tw.key\" }}\n{peers}"),
        "peer = []\ninterface.private_key_file = \"tw.key\"".into(),
        INTERFACE.into(),
    ] {
        let site = Site::new();
        let mut tunnel = site.load(text).unwrap().tunnels.remove(0);
        tunnel.listen_port = Some(7);
        tunnel.peers.push(new_peer(2));
        assert_saved(&tunnel);
        tunnel.peers.clear();
        assert_saved(&tunnel);
    }
}

#[test]
fn what_the_daemon_only_derived_is_not_written() {
    let site = Site::new();
    let mut tunnel = site.load(INTERFACE).unwrap().tunnels.remove(0);
    let mut clamped = bytes(0);
    clamped[0] ^= 1;
    (tunnel.private_key, tunnel.mtu) = (Some(PrivateKey::from_bytes(clamped)), Some(1420));
    save(&tunnel).unwrap();
    assert_eq!(fs::read_to_string(&tunnel.file).unwrap(), INTERFACE);
}

#[test]
fn the_file_behind_a_link_is_replaced_and_keeps_its_owner() {
    let site = Site::new();
    let real = site.write("real", conf(""));
    site.chmod("real", 0o644);
    // Only root can give a file away.
    let _ = chown(&real, Some(65534), Some(65534));
    symlink("real", site.path("wg0.conf")).unwrap();
    let before = fs::metadata(&real).unwrap();
    assert_saved(&load_one(site.path("wg0.conf")).unwrap().tunnels[0]);
    let after = fs::metadata(&real).unwrap();
    assert!(site.path("wg0.conf").is_symlink() && after.ino() != before.ino());
    assert_eq!(
        (after.uid(), after.gid(), after.mode() & 0o777),
        (before.uid(), before.gid(), 0o600)
    );
    assert_eq!(fs::read_dir(site.path("")).unwrap().count(), 3);
}

#[test]
fn a_file_that_would_not_load_stays_and_the_state_goes_beside_it() {
    let site = Site::new();
    let mut tunnel = site.load(INTERFACE).unwrap().tunnels.remove(0);
    tunnel.peers.push(new_peer(2));
    for (text, private_key) in [("[interface", Some(own_key())), (INTERFACE, None)] {
        site.write("tw0.toml", text);
        tunnel.private_key = private_key;
        assert!(message(&save(&tunnel).unwrap_err()).contains("tw0.toml.unsaved"));
        assert_eq!(fs::read_to_string(&tunnel.file).unwrap(), text);
        let aside = site.path("tw0.toml.unsaved");
        assert!(fs::read_to_string(&aside).unwrap().contains(&key(2)));
        fs::remove_file(aside).unwrap();
    }
    tunnel.file = site.path("");
    assert!(message(&save(&tunnel).unwrap_err()).contains("regular file"));
}
