//! A wg-quick file and its TOML are the same tunnel.

use tightwire_config::{Format, Tunnel, import};

use crate::support::*;

/// Imports the text, and then saves each format over its own file.
#[track_caller]
pub fn assert_survives(text: &str) {
    let site = Site::new();
    let config = site.load_conf(text).unwrap();
    let original = &config.tunnels[0];
    let imported = import(&original.file).unwrap();
    assert_eq!(imported.warnings, config.warnings);
    let as_toml = Tunnel {
        file: site.path("tw0.toml"),
        format: Format::Toml,
        ..original.clone()
    };
    assert_eq!(
        site.load(&*imported.toml).unwrap().tunnels[0],
        as_toml,
        "{text}"
    );
    for tunnel in [original, &as_toml] {
        save(tunnel).unwrap();
        assert_eq!(
            &load_one(&tunnel.file).unwrap().tunnels[0],
            tunnel,
            "{text}"
        );
    }
}

struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 += 1;
        usize::from(bytes(self.0)[7]) % end
    }

    fn pick<'a>(&mut self, choices: &'a str) -> &'a str {
        let choices: Vec<_> = choices.split('|').collect();
        choices[self.below(choices.len())]
    }

    fn text(&mut self) -> String {
        let fragments =
            "a|%i|\"|'|'''|\"\"\"|\\|\\n| |\t|\r|#|=|;|[Peer]|é|🙂|\u{1b}|\u{7f}|\u{85}|$(b)";
        (0..self.below(9)).map(|_| self.pick(fragments)).collect()
    }

    /// Up to two lines for each key.
    fn lines(&mut self, keys: &[(&str, &str)]) -> String {
        let mut lines = String::new();
        for (key, choices) in keys {
            for _ in 0..self.below(3) {
                let value = self.pick(choices).replace('@', &self.text());
                lines += &format!("{key} = {value}\n");
            }
        }
        lines
    }
}

#[test]
fn seeded_files_survive_import_and_save() {
    for seed in 0..200 {
        let mut random = Random(seed << 20);
        let mut text =
            conf(random.pick("|Address = 192.0.2.1/24, 2001:db8::1|Address = 10.0.0.1")) + "\n";
        text += &random.lines(&[
            ("ListenPort", "0|1|65535"),
            ("FwMark", "off|7|0xffffffff"),
            ("MTU", "1280|65455"),
            ("Table", "auto|off|main|4294967295"),
            ("DNS", "192.0.2.53|a.example, ::1|~."),
            ("SaveConfig", "true|false"),
            ("PreUp", "@"),
            ("PostUp", "@"),
            ("PreDown", "@"),
            ("PostDown", "@"),
        ]);
        for _ in 0..random.below(6) {
            let rest = random.lines(&[
                ("# friendly_name", "@"),
                ("PresharedKey", &format!("|{}|{}", key(20), key(21))),
                (
                    "AllowedIPs",
                    "|0.0.0.0/0|10.1.2.3/8, 2001:db8::/32|10.0.0.0/8|192.0.2.7",
                ),
                (
                    "Endpoint",
                    "gw.example:1|[2001:db9::1]:2|[fe80::1%wan0]:3|[fe80::1%2]:4",
                ),
                ("PersistentKeepalive", "off|25|65535"),
            ]);
            text += &conf_peer(1 + random.below(5) as u64, &rest);
        }
        assert_survives(&text);
    }
}

#[test]
fn the_toml_is_laid_out_for_reading() {
    let peer = conf_peer(1, "# friendly_name = b\nAllowedIPs = ::/0, 10.0.0.0/8");
    let text = format!("[Interface]\nFwMark = 51820\nPostUp = a \"%i\"\nPostUp = b\n{peer}");
    let toml = import(&Site::new().write("wg0.conf", text)).unwrap().toml;
    let (heading, settings) = toml.split_once("\n\n").unwrap();
    assert!(heading.contains("leak guard"), "{heading}");
    let expected = format!(
        r#"[interface]
name = "wg0"
fwmark = 0xca6c
post_up = [
    'a "%i"',
    "b",
]

[[peer]]
name = "b"
public_key = "{}"
allowed_ips = ["::/0", "10.0.0.0/8"]
"#,
        key(1)
    );
    assert_eq!(settings, expected);
}

#[test]
fn import_says_what_toml_will_insist_on() {
    let site = Site::new();
    let looping = conf_peer(1, "Endpoint = 192.0.2.1:7\nAllowedIPs = 128.0.0.0/1");
    assert_survives(&conf(&format!(
        "PreUp = ip route add 192.0.2.1 dev wan0\n{looping}"
    )));
    for (text, cure) in [
        (conf(&looping), "set `fwmark`"),
        ("[Interface]".into(), "private_key_file"),
    ] {
        let warnings = import(&site.write("wg0.conf", text)).unwrap().warnings;
        assert!(
            warnings[1].contains("before it loads") && warnings[1].contains(cure),
            "{warnings:?}"
        );
    }
    let refusal = import(&site.write("tw0.toml", INTERFACE)).err().unwrap();
    assert!(message(&refusal).contains("not a wg-quick file"));
}
