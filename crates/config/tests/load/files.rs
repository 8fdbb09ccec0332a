//! Encodings, sizes, permissions and names of files.

use std::fs::File;

use tightwire_config::limits;

use crate::support::*;

fn encodings(text: &str) -> [Vec<u8>; 6] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        text.replace('\n', "\r\n").into(),
        format!("\u{feff}{text}").into(),
        text.trim_end().into(),
        text.replace('\n', "\r").into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ]
}

#[test]
fn line_ends_and_byte_order_marks_change_nothing() {
    let site = Site::new();
    let good = format!("{INTERFACE}{}", peer(1, "name = '''Zürich\n🙂\u{fffd}'''"));
    let expected = format!("{:?}", site.load(&good).unwrap());
    for variant in encodings(&good) {
        assert_eq!(format!("{:?}", site.load(variant).unwrap()), expected);
    }
    for variant in encodings(&format!("{good}oops = 1\n")) {
        assert_refused(site.load(variant), "tw0.toml:9", &["oops"]);
    }
    let conf = conf(&format!(
        "PostUp = a\n{}",
        conf_peer(1, "# friendly_name = Zürich 🙂\u{fffd}")
    ));
    let expected = site.load_conf(&conf).unwrap().tunnels;
    for variant in encodings(&conf) {
        assert_eq!(site.load_conf(variant).unwrap().tunnels, expected);
    }
    for variant in encodings(&(key(0) + "\n")) {
        site.write("tw.key", variant);
        assert_eq!(
            site.load(&good).unwrap().tunnels[0].private_key,
            Some(own_key())
        );
    }
}

#[test]
fn other_encodings_are_named_as_the_cause() {
    let site = Site::new();
    assert_refused(site.load(b"\n# Z\xfcrich\n"), "tw0.toml:2", ENCODING_ERROR);
    let utf32: Vec<_> = INTERFACE
        .chars()
        .flat_map(|c| u32::from(c).to_le_bytes())
        .collect();
    assert_refused(site.load(utf32), "tw0.toml:1", ENCODING_ERROR);
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let without_bom = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(to_bytes));
        let (toml, conf) = (without_bom(INTERFACE), without_bom(&conf("")));
        assert_refused(site.load(toml), "tw0.toml:1", ENCODING_ERROR);
        assert_refused(site.load_conf(conf), "wg0.conf:1", ENCODING_ERROR);
        site.write("tw.key", without_bom(&key(0)));
        assert_refused(site.load(INTERFACE), "tw0.toml:4", ENCODING_ERROR);
    }
}

#[test]
fn huge_and_endless_files_are_refused() {
    let site = Site::new();
    let huge = File::create(site.path("huge.toml")).unwrap();
    huge.set_len(limits::FILE_BYTES as u64 + 1).unwrap();
    assert_refused(load_one(site.path("huge.toml")), "huge.toml", &["64 MiB"]);
    assert_refused(load_one("/dev/zero"), "/dev/zero", &["64 MiB"]);
    let endless_key = site.load("[interface]\nprivate_key_file = \"/dev/zero\"");
    assert_refused(endless_key, "tw0.toml:2", &["/dev/zero", "4 KiB"]);
}

#[test]
fn deep_nesting_is_an_error_not_a_crash() {
    let text = format!("address = {}", "[".repeat(100_000));
    assert_refused(tunnel(&text), "tw0.toml:5", &["not valid TOML"]);
}

#[test]
fn an_unreadable_file_is_named() {
    let site = Site::new();
    assert_refused(
        load_one(site.path("none.toml")),
        "none.toml",
        &["No such file"],
    );
    assert_refused(load_one(site.path("")), "/", &["directory"]);
    site.write("tw.key", "");
    assert_refused(site.load(INTERFACE), "tw0.toml:4", &["tw.key", "genkey"]);
}

#[test]
fn a_stem_that_cannot_name_a_tunnel_asks_for_a_name() {
    let site = Site::new();
    let unnamed = site.write("my office.toml", INTERFACE);
    assert_refused(load_one(unnamed), "my office.toml:3", &["add name ="]);
    let named = site.write("my office.toml", format!("{INTERFACE}name = \"tw7\""));
    assert_eq!(load_one(named).unwrap().tunnels[0].name, "tw7");
}

#[test]
fn a_secret_that_everyone_can_read_brings_one_warning() {
    let site = Site::new();
    let shared = "preshared_key_file = \"all.psk\"";
    site.write("all.psk", key(9));
    let file = site.write(
        "tw0.toml",
        [INTERFACE, &peer(1, shared), &peer(2, shared)].concat(),
    );
    site.chmod("tw0.toml", 0o644);
    site.chmod("tw.key", 0o640);
    assert!(load_one(&file).unwrap().warnings.is_empty());
    site.chmod("all.psk", 0o644);
    assert_one_warning(&load_one(&file).unwrap(), &["all.psk", "chmod 600"]);

    site.write(
        "tw0.toml",
        format!("[interface]\nprivate_key = \"{}\"", key(0)),
    );
    site.chmod("tw0.toml", 0o644);
    assert_one_warning(&load_one(&file).unwrap(), &["tw0.toml:2", "chmod 600"]);
}

#[test]
fn control_characters_never_reach_a_message() {
    let site = Site::new();
    let text = r#""a\u001b[2J\n\u009b\u202e""#;
    let name = format!("name = {text}");
    let mut results = vec![
        load_one(site.path("a\u{1b}[2J\n")),
        load_one(site.write("b\u{1b}[2J\n.toml", INTERFACE)),
        site.load(format!("[interface]\nprivate_key_file = {text}")),
    ];
    results.extend(
        [
            format!("{text} = 1"),
            format!("table = {text}"),
            format!("address = [{text}]"),
            format!("[dataplane]\nports = [{text}]"),
            peer(1, &format!("endpoint = {text}")),
            peer(1, &name).repeat(2),
            name,
        ]
        .map(|rest| tunnel(&rest)),
    );
    for result in results {
        let message = message(&result.unwrap_err()).replacen("\nhelp", "", 1);
        assert!(message.contains(r"\u{1b}[2J\n"), "{message:?}");
        assert!(
            !message.contains(|c: char| c.is_control() || c == '\u{202e}'),
            "{message:?}"
        );
    }
}
