//! The comments that name a peer in a `.conf`.

use crate::support::*;

/// Each `@` stands for the next peer's public key.
fn file(peers: &str) -> String {
    let parts = peers.split('@').zip(0..).map(|(part, seed)| match seed {
        0 => part.to_owned(),
        _ => format!("PublicKey = {}{part}", key(seed)),
    });
    conf(&String::from_iter(parts))
}

#[track_caller]
fn assert_names(peers: &str, expected: &[&str]) {
    let (site, text) = (Site::new(), file(peers));
    for text in [text.replace('\n', "\r\n"), text.trim_end().into(), text] {
        let config = site.load_conf(&text).unwrap();
        let (tunnel, peers) = (&config.tunnels[0], &config.tunnels[0].peers);
        let names = Vec::from_iter(peers.iter().map(|it| it.name.as_deref().unwrap_or("")));
        assert_eq!(names, expected, "{text}");
        assert_eq!(config.warnings, [""; 0]);
        save(tunnel).unwrap();
        assert_eq!(
            &load_one(&tunnel.file).unwrap().tunnels[0],
            tunnel,
            "{text}"
        );
    }
}

#[test]
fn each_style_names_its_own_peer_and_survives_saving() {
    for section in [
        "### Client NAME\n[Peer]\n@\n",
        "# BEGIN_PEER NAME\n[Peer]\n@\n# END_PEER NAME\n",
        "### begin NAME ###\n[Peer]\n@\n### end NAME ###\n",
        "# Client: NAME (5f1c-77)\n[Peer]\n@\n",
        "[Peer]\n# Client: NAME (3)\n@\n",
        "# ID:     c5\n# Name:   NAME\n# Email:  a\n[Peer]\n@\n",
        "[Peer]\n# Name = NAME\n@\n",
        "# friendly_name = NAME\n[Peer]\n@\n",
        "[Peer]\n# friendly_name = NAME\n@\n",
        "# NAME\n[Peer]\n@\n",
        "[Peer]\n# NAME\n@\n",
        "[Peer] # NAME\n@\n",
    ] {
        let [alice, bob] = ["alice", "bob-2"].map(|name| section.replace("NAME", name));
        for gap in ["", "\n"] {
            let peers = ["", &alice, "[Peer]\n@\n", &bob, "[Peer]\n@\n"].join(gap);
            assert_names(&peers, &["alice", "", "bob-2", ""]);
        }
    }
}

#[test]
fn a_name_below_a_section_is_that_peers_unless_it_is_set_apart_with_the_next_header() {
    let peers = "[Peer]\n@\n# friendly_name = a\n\n[Peer]\n@\n\n### Client c\n\n[Peer]\n@\n\n\
                 [Peer]\n@\n\n# friendly_name = d\n";
    assert_names(peers, &["a", "", "c", "d"]);
    assert_names("[Peer]\n@\n\n# friendly_name = b\n[Peer]\n@\n", &["", "b"]);
    let compact = "[Peer]\n@\n# friendly_name = a\n[Peer]\n@\n# friendly_name = b\n";
    assert_names(compact, &["a", "b"]);
}

#[test]
fn the_most_explicit_comment_wins() {
    assert_names(
        "### Client a\n[Peer]\n# friendly_name = b\n# Name: c\n@\n",
        &["b"],
    );
    assert_names("# Name: Bob's phone\n[Peer]\n# word\n@\n", &["Bob's phone"]);
}

#[test]
fn other_comments_and_disabled_peers_name_nobody() {
    for comment in [
        "# Ask before you change this".into(),
        "# Endpoint = a:7".into(),
        "# 10.0.0.7".into(),
        "# Peers\n".into(),
        "# They are sorted by\n# address".into(),
        format!("### Client {}", key(9)),
        format!("# Name: {}", "x ".repeat(200)),
        "### Client gone\n#[Peer]\n#PublicKey = x".into(),
        "### Client gone\n#[peer] # Until May.\n#PublicKey = x\n".into(),
        "# [Peer]\n# friendly_name = gone\n".into(),
        "### begin gone ###\n#[disabled] [Peer]\n### end gone ###".into(),
    ] {
        assert_names(&format!("[Peer]\n@\n\n{comment}\n[Peer]\n@\n"), &["", ""]);
    }
}

#[test]
fn saving_keeps_the_comments_that_other_tools_look_for() {
    let peers = "\n### Client a\n[Peer]\n@\n\n# BEGIN_PEER b\n[Peer]\n@\n# END_PEER b\n";
    let site = Site::new();
    save(&site.load_conf(file(peers)).unwrap().tunnels[0]).unwrap();
    let saved = std::fs::read_to_string(site.path("wg0.conf")).unwrap();
    assert!(saved.ends_with(&file(peers)[conf("").len()..]), "{saved}");
}
