//! Adding and removing one peer in a file.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::{fs, thread};

use rustix::fs::{XattrFlags, getxattr, setxattr};
use tightwire_config::{FileLock, LockedFile, Peer};
use tightwire_protocol::{PresharedKey, PublicKey};

use crate::support::*;

fn new_peer(seed: u64, name: &str) -> Peer {
    Peer {
        name: Some(name.into()),
        public_key: PublicKey::from_bytes(bytes(seed)),
        preshared_key: None,
        endpoint: None,
        allowed_ips: vec![format!("10.0.0.{seed}/32").parse().unwrap()],
        persistent_keepalive: None,
    }
}

fn add(path: &Path, peer: &Peer) -> Result<(), String> {
    let added = LockedFile::open(path).and_then(|mut file| file.add_peer(peer));
    added.map_err(|error| message(&error))
}

fn remove(path: &Path, seed: u64) {
    let key = PublicKey::from_bytes(bytes(seed));
    LockedFile::open(path).unwrap().remove_peer(&key).unwrap();
}

fn peers_of(path: &Path) -> Vec<Peer> {
    load_one(path).unwrap().tunnels.remove(0).peers
}

fn both_formats() -> [(&'static str, String); 2] {
    let toml = INTERFACE.to_owned() + &peer(1, "# ä\n\n[dataplane] # ours\n# The end.");
    let conf = conf(&conf_peer(1, "# ä ö\n; The end."));
    [("tw0.toml", toml), ("wg0.conf", conf)]
}

#[test]
fn adding_keeps_every_byte_and_removing_restores_the_file() {
    let site = Site::new();
    for (name, text) in both_formats() {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let mut files = vec![
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            windows.into_bytes(),
            text.replace('\n', "\r").into_bytes(),
            text.clone().into_bytes(),
        ];
        files.extend(
            name.ends_with("conf")
                .then(|| [b"# caf\xe9\n", text.as_bytes()].concat()),
        );
        for original in files {
            let path = site.write(name, &original);
            add(&path, &new_peer(2, "Zürich")).unwrap();
            assert!(fs::read(&path).unwrap().starts_with(&original));
            assert_eq!(peers_of(&path)[1], new_peer(2, "Zürich"));
            remove(&path, 2);
            assert_eq!(fs::read(&path).unwrap(), original);
        }
        let path = site.write(name, text.trim_end());
        add(&path, &new_peer(2, "b")).unwrap();
        assert!(fs::read_to_string(&path).unwrap().starts_with(&text));
    }
}

#[test]
fn removing_takes_the_section_and_its_name_and_no_other_comment() {
    let site = Site::new();
    let named = format!("# BEGIN_PEER a\n{}", conf_peer(1, "# END_PEER a"));
    let (head, tail) = (
        conf("\n# The office.\n"),
        format!("# The lab.\n{}", conf_peer(2, "")),
    );
    let path = site.write(
        "wg0.conf",
        format!("{head}{named}{tail}{}", conf_peer(1, "")),
    );
    remove(&path, 1);
    assert_eq!(
        fs::read_to_string(&path).unwrap().trim_end(),
        (head + &tail).trim_end()
    );

    let first = peer(1, "allowed_ips = [\n  \"10.0.0.1\", # Its own.\n] # Too.");
    let tail = format!("# The lab.\n{}", peer(2, ""));
    let path = site.write("tw0.toml", format!("{INTERFACE}{first}{tail}"));
    remove(&path, 1);
    assert_eq!(
        fs::read_to_string(&path).unwrap(),
        format!("{INTERFACE}{tail}")
    );
}

#[test]
fn removing_spares_disabled_peers_and_notes_that_are_set_apart() {
    let site = Site::new();
    let named = format!("# BEGIN_PEER a\n{}", conf_peer(1, "# END_PEER a"));
    for (above, below) in [
        (
            "",
            "# BEGIN_PEER a\n#[Peer]\n#PublicKey = old\n# END_PEER a\n",
        ),
        (
            "\n### Client old\n# Its key is in the safe.\n\n",
            "# The end.\n",
        ),
        ("\n### Client old\n#[Peer] # Until May.\n", "# The end.\n"),
    ] {
        let head = conf(above);
        let path = site.write("wg0.conf", format!("{head}{named}{below}"));
        remove(&path, 1);
        assert_eq!(fs::read_to_string(&path).unwrap(), head + below);
    }
}

#[test]
fn a_name_stays_text_or_is_refused() {
    let site = Site::new();
    for (file, text) in both_formats() {
        for (name, fits_a_comment) in [
            ("a \"b\" 'c' \\ # $(d) `e` = [Peer]", true),
            ("\x1b[2J 東京", true),
            ("a\n[Interface]\nPostUp = b", false),
            ("a\"\"\"\r\n[[peer]]\r", false),
            (" a ", false),
        ] {
            let (path, peer) = (site.write(file, &text), new_peer(2, name));
            if fits_a_comment || file.ends_with("toml") {
                add(&path, &peer).unwrap();
                assert_eq!(peers_of(&path)[1..], [peer]);
            } else {
                assert!(add(&path, &peer).unwrap_err().contains("line breaks"));
                assert_eq!(fs::read_to_string(&path).unwrap(), text);
            }
        }
    }
}

#[test]
fn a_change_that_would_not_load_as_intended_leaves_the_file() {
    let site = Site::new();
    for (name, text, words) in [
        ("tw0.toml", format!("peer = []\n{INTERFACE}"), "[[peer]]"),
        (
            "tw0.toml",
            INTERFACE.to_owned() + &peer(2, ""),
            "same public key",
        ),
        (
            "wg0.conf",
            conf(&conf_peer(1, "AllowedIPs = 10.0.0.2")),
            "another peer",
        ),
    ] {
        let path = site.write(name, &text);
        let error = add(&path, &new_peer(2, "b")).unwrap_err();
        assert!(error.contains(words), "{error}");
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn links_and_modes_stay_but_a_secret_is_hidden_from_others() {
    let site = Site::new();
    let (target, link) = (site.write("real", INTERFACE), site.path("tw0.toml"));
    symlink(&target, &link).unwrap();
    site.chmod("real", 0o644);
    let mode = || fs::metadata(&target).unwrap().permissions().mode() & 0o777;
    add(&link, &new_peer(1, "a")).unwrap();
    assert_eq!((mode(), link.is_symlink()), (0o644, true));
    let mut secretive = new_peer(2, "b");
    secretive.preshared_key = Some(PresharedKey::from_bytes(bytes(9)));
    add(&link, &secretive).unwrap();
    assert_eq!((mode(), peers_of(&link).len()), (0o640, 2));
}

#[test]
fn an_acl_stays_and_none_is_inherited() {
    const ACCESS: &str = "system.posix_acl_access";
    // Version 2, and then u::rw, u:1234:r, g::-, m::r and o::r, each with its ID.
    let words = [
        2, 0x6_0001, !0, 0x4_0002, 1234, 0x4, !0, 0x4_0010, !0, 0x4_0020, !0,
    ];
    let acl = words.map(u32::to_le_bytes).concat();
    let set = |path: &Path, name| setxattr(path, name, &acl, XattrFlags::empty()).unwrap();
    let acl_of = |path: &Path| {
        let mut bytes = [0; 64];
        let len = getxattr(path, ACCESS, &mut bytes[..]).ok()?;
        Some(bytes[..len].to_vec())
    };
    let site = Site::new();
    let [with, without] = ["tw0.toml", "tw1.toml"].map(|name| site.write(name, INTERFACE));
    set(&with, ACCESS);
    add(&with, &new_peer(1, "a")).unwrap();
    assert_eq!(acl_of(&with).as_ref(), Some(&acl));

    site.chmod("tw1.toml", 0o640);
    set(without.parent().unwrap(), "system.posix_acl_default");
    add(&without, &new_peer(1, "a")).unwrap();
    assert_eq!(acl_of(&without), None);
}

#[test]
fn a_restore_spares_what_the_gateway_has_saved_meanwhile() {
    let site = Site::new();
    let path = site.write("wg0.conf", conf(""));
    let mut file = LockedFile::open(&path).unwrap();
    let mut live = file.tunnel().clone();
    live.peers.push(new_peer(1, "saved"));
    file.add_peer(&new_peer(2, "b")).unwrap();
    save(&live).unwrap();
    assert!(message(&file.restore().unwrap_err()).contains("another program"));
    assert_eq!(peers_of(&path), live.peers);
}

#[test]
fn changes_at_the_same_time_lose_none_and_a_restore_undoes_only_its_own() {
    let site = Site::new();
    let path = &site.write("tw0.toml", INTERFACE);
    thread::scope(|scope| {
        for seed in 1..=16 {
            scope.spawn(move || {
                let mut file = LockedFile::open(path).unwrap();
                file.add_peer(&new_peer(seed, &seed.to_string())).unwrap();
                if seed % 2 == 0 {
                    file.restore().unwrap();
                }
            });
        }
    });
    let names = peers_of(path)
        .into_iter()
        .map(|it| it.name.unwrap().parse().unwrap());
    let mut seeds: Vec<u64> = names.collect();
    seeds.sort();
    assert_eq!(seeds, [1, 3, 5, 7, 9, 11, 13, 15]);
}

#[test]
fn a_reader_cannot_hold_the_lock_and_nothing_is_left_of_it() {
    let site = Site::new();
    let path = &site.write("tw0.toml", INTERFACE);
    site.chmod("tw0.toml", 0o644);
    let reader = fs::File::open(path).unwrap();
    reader.lock().unwrap();

    let lock_file = path.with_file_name(".tw0.toml.lock");
    let lock = FileLock::try_take(path).unwrap();
    assert!(lock.is_some() && FileLock::try_take(path).unwrap().is_none());
    let mode = fs::metadata(&lock_file).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    drop(lock);

    // A command that is killed leaves this file behind.
    fs::write(&lock_file, "").unwrap();
    add(path, &new_peer(1, "a")).unwrap();
    assert!(!lock_file.exists());
}
