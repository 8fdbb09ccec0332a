//! The commands that need no network and no privileges.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

/// Alice's key pair and Bob's public key from RFC 7748, section 6.1.
const PRIVATE: &str = "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=";
const PUBLIC: &str = "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=";
const PEER: &str = "3p7bfXt9wbTTW2HC7OQ1Nz+DQ8hbeGdNrfx+FG+IK08=";
const PRESHARED: &str = "Sl2dW6TOLeFyjjv0gDUPJeB+IclH0Z4zdvCbPB4WF0I=";

#[derive(Debug)]
struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

fn run(program: &str, arguments: &[&str], input: &[u8]) -> Outcome {
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // A command may end before it has read everything.
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    Outcome {
        code: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

fn tightwire(arguments: &[&str], input: &[u8]) -> Outcome {
    run(env!("CARGO_BIN_EXE_tightwire"), arguments, input)
}

fn configuration() -> String {
    format!(
        r#"[interface]
private_key = "{PRIVATE}"
listen_port = 51820

[[peer]]
name = "site\u001b[2J-b"
public_key = "{PEER}"
preshared_key = "{PRESHARED}"
endpoint = "gw.example:51820"
allowed_ips = ["203.0.113.0/24", "2001:db8:b::/64"]
"#
    )
}

fn check(text: &str, flags: &[&str]) -> Outcome {
    check_file("tw7.toml", text, flags)
}

fn on_file(command: &str, name: &str, text: &str, flags: &[&str]) -> Outcome {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join(name);
    fs::write(&file, text).unwrap();
    tightwire(&[&[command, file.to_str().unwrap()], flags].concat(), b"")
}

fn check_file(name: &str, text: &str, flags: &[&str]) -> Outcome {
    let outcome = on_file("check", name, text, flags);
    for secret in [PRIVATE, PRESHARED] {
        let printed = outcome.stdout.clone() + &outcome.stderr;
        assert!(!printed.contains(&secret[4..20]), "{outcome:?}");
    }
    outcome
}

#[test]
fn pubkey_gives_the_known_answer_however_the_line_ends() {
    for input in ["KEY", "KEY\n", "KEY\r\n", "\u{feff} KEY \n\n"] {
        let outcome = tightwire(&["pubkey"], input.replace("KEY", PRIVATE).as_bytes());
        assert_eq!((outcome.code, outcome.stdout), (0, format!("{PUBLIC}\n")));
    }
}

#[test]
fn pubkey_refuses_what_is_no_key_and_does_not_quote_it() {
    let twice = format!("{PRIVATE}\n{PRIVATE}\n");
    let endless = PRIVATE.repeat(10_000);
    let inputs = ["", &PRIVATE[..43], &PRIVATE[1..], &twice, &endless];
    for input in inputs
        .map(str::as_bytes)
        .into_iter()
        .chain([&[0xff; 44][..]])
    {
        let outcome = tightwire(&["pubkey"], input);
        assert_eq!((outcome.code, outcome.stdout.as_str()), (1, ""));
        assert!(outcome.stderr.contains("help: "), "{outcome:?}");
        assert!(!outcome.stderr.contains(&PRIVATE[4..20]), "{outcome:?}");
    }
}

#[test]
fn generated_keys_are_fresh_and_agree_with_wg() {
    for command in ["genkey", "genpsk"] {
        let [first, second] = [(); 2].map(|()| tightwire(&[command], b"").stdout);
        assert_ne!(first, second);
        let theirs = run("wg", &["pubkey"], first.as_bytes());
        assert_eq!(theirs.code, 0, "{theirs:?}");
        assert_eq!(
            tightwire(&["pubkey"], first.as_bytes()).stdout,
            theirs.stdout
        );
    }
}

#[test]
fn check_prints_the_promised_json() {
    let outcome = check(&configuration(), &["--json"]);
    assert_eq!(outcome.code, 0, "{outcome:?}");
    let printed: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let expected = [
        ("/name", json!("tw7")),
        ("/public_key", json!(PUBLIC)),
        ("/listen_port", json!(51820)),
        ("/peers/0/name", json!("site\x1b[2J-b")),
        ("/peers/0/public_key", json!(PEER)),
        ("/peers/0/endpoint", json!("gw.example:51820")),
        (
            "/peers/0/allowed_ips",
            json!(["203.0.113.0/24", "2001:db8:b::/64"]),
        ),
    ];
    for (place, value) in expected {
        assert_eq!(printed.pointer(place), Some(&value), "{place}");
    }
}

#[test]
fn check_prints_what_skips_the_firewall() {
    for (setting, firewall, prefixes, line) in [
        ("", "respect", json!([]), "firewall: respect\n"),
        (
            r#"firewall = "bypass""#,
            "bypass",
            json!([]),
            "firewall: bypass\n",
        ),
        (
            r#"bypass_prefixes = ["10.0.0.0/8"]"#,
            "respect",
            json!(["10.0.0.0/8"]),
            "bypass prefixes: 10.0.0.0/8\n",
        ),
    ] {
        let text = format!("{}[dataplane]\n{setting}", configuration());
        let printed: Value = serde_json::from_str(&check(&text, &["--json"]).stdout).unwrap();
        assert_eq!(printed["dataplane"]["firewall"], firewall);
        assert_eq!(printed["dataplane"]["bypass_prefixes"], prefixes);
        let outcome = check(&text, &[]);
        assert!(outcome.stdout.contains(line), "{outcome:?}");
    }
}

#[test]
fn check_prints_where_threads_and_interrupts_go() {
    for (setting, fields, line) in [
        (
            "",
            json!({"cpus": null, "pinned": false, "lanes": null}),
            "cpus: not pinned",
        ),
        (
            "cpus = [3, 2]\nlanes = 2",
            json!({"cpus": [3, 2], "pinned": true, "lanes": 2}),
            "lanes: 2",
        ),
        (
            "busy_poll = true",
            json!({"cpus": null, "pinned": true, "busy_poll": true}),
            "cpus: auto",
        ),
        (
            "interrupts = [1]",
            json!({"interrupts": "reserved", "interrupt_cpus": [1]}),
            "interrupts: on CPUs 1",
        ),
    ] {
        let text = format!(
            "{}[dataplane]\nports = [\"lan0\"]\n{setting}",
            configuration()
        );
        let printed: Value = serde_json::from_str(&check(&text, &["--json"]).stdout).unwrap();
        for (name, value) in fields.as_object().unwrap() {
            assert_eq!(&printed["dataplane"][name], value, "{setting}");
        }
        let outcome = check(&text, &[]);
        assert!(outcome.stdout.contains(line), "{outcome:?}");
    }
}

#[test]
fn check_prints_a_name_as_text() {
    let outcome = check(&configuration(), &[]);
    assert_eq!(outcome.code, 0, "{outcome:?}");
    assert!(outcome.stdout.contains(r"site\u{1b}[2J-b"), "{outcome:?}");
    assert!(!outcome.stdout.contains('\x1b'));
}

#[test]
fn check_gives_line_cause_and_cure() {
    let faults = [
        ("listen_prot = 1", "`listen_port`"),
        ("listen_port = 70000", "65535"),
        ("post_up = \"true\"", "post_up = [...]"),
    ];
    for (fault, explanation) in faults {
        let outcome = check(
            &configuration().replace("listen_port = 51820", fault),
            &["--json"],
        );
        assert_eq!((outcome.code, outcome.stdout.as_str()), (1, ""));
        for part in ["tw7.toml:3: ", explanation, "\nhelp: "] {
            assert!(outcome.stderr.contains(part), "{part} in {outcome:?}");
        }
    }
}

/// Its hook holds a secret.
fn wg_quick_file() -> String {
    format!(
        "[Interface]\nDNS = 192.0.2.53, corp.example\nSaveConfig = true\n\
         PostUp = wg set %i private-key <(echo {PRIVATE})\n\
         [Peer]\n# friendly_name = b\nPublicKey = {PEER}\nAllowedIPs = 192.0.2.7/24\n"
    )
}

#[test]
fn check_counts_hooks_and_does_not_show_them() {
    let outcome = check_file("wg0.conf", &wg_quick_file(), &[]);
    for line in [
        "public key: (none)\n",
        "hooks: 1 post-up\n",
        "dns search: corp.example\n",
    ] {
        assert!(outcome.stdout.contains(line), "{outcome:?}");
    }
}

#[test]
fn check_sees_the_same_tunnel_before_and_after_import() {
    let imported = on_file("import", "wg0.conf", &wg_quick_file(), &[]);
    assert_eq!(imported.code, 0, "{imported:?}");
    assert!(imported.stderr.starts_with("warning: ") && imported.stderr.contains("host bits"));
    let [mut before, after] = [
        ("wg0.conf", wg_quick_file()),
        ("other.toml", imported.stdout),
    ]
    .map(|(name, text)| {
        check_file(name, &text, &["--json"])
            .stdout
            .parse::<Value>()
            .unwrap()
    });
    assert_eq!(
        (&before["name"], &before["public_key"]),
        (&json!("wg0"), &Value::Null)
    );
    assert_eq!(before["format"], "wg-quick");
    before["format"] = json!("toml");
    assert_eq!(before, after);

    let refused = on_file("import", "wg0.conf", "[Peer]", &[]);
    assert_eq!((refused.code, refused.stdout.as_str()), (1, ""));
}

#[test]
fn check_prints_a_file_of_process_settings() {
    let text = "[dataplane]\nports = \"auto\"\n[metrics]\nlisten = \"[::1]:9586\"";
    let printed: Value = check(text, &["--json"]).stdout.parse().unwrap();
    assert_eq!(printed["dataplane"]["auto_ports"], true);
    assert_eq!(printed["metrics"]["listen"], "[::1]:9586");
    assert!(check(text, &[]).stdout.contains("ports: auto\n"));
}

#[test]
fn a_missing_file_or_tunnel_is_a_failure() {
    let missing = Path::new(env!("CARGO_TARGET_TMPDIR")).join("absent.toml");
    let missing = missing.to_str().unwrap();
    let files = ["check", "up"].map(|command| [command, missing]);
    let tunnels = ["show", "flows"].map(|command| [command, "twt-absent"]);
    for arguments in files.into_iter().chain(tunnels) {
        let outcome = tightwire(&arguments, b"");
        assert_eq!((outcome.code, outcome.stdout.as_str()), (1, ""));
        assert!(outcome.stderr.contains("absent"), "{outcome:?}");
    }
}

#[test]
fn bench_predicts_each_design_from_its_terms_and_the_stated_driver() {
    let outcome = tightwire(&["bench", "--json", "--driver-ns", "1000000000"], b"");
    assert_eq!(outcome.code, 0, "{outcome:?}");
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(report["terms"][1]["direction"], "decrypt");
    let rows = report["predictions"].as_array().unwrap();
    let is_for = |row: &Value, threading| row["threading"] == threading && row["cores"] == 1;
    assert!(!rows.iter().any(|row| is_for(row, "pipeline")));
    for threading in ["single", "auto", "inline", "rss"] {
        // One packet a second, whatever the machine.
        let row = rows.iter().find(|row| is_for(row, threading)).unwrap();
        assert_eq!((row["mpps"].as_f64().unwrap() * 1e6).round(), 1.0);
        assert_eq!(row["limit"], "driver");
    }
}

#[test]
fn wrong_usage_exits_with_two() {
    let cases: [&[&str]; 9] = [
        &[],
        &["sideways"],
        &["up"],
        &["up", "tw0.toml", "--threading", "many"],
        &["up", "tw0.toml", "--cpus", "first"],
        &["down", "../tw0"],
        &["flows", "../tw0"],
        &["explain", "tw0", "::1", "::2", "--source-port", "65536"],
        &["show", "/etc/tightwire/tw0.toml"],
    ];
    for arguments in cases {
        let outcome = tightwire(arguments, b"");
        assert_eq!(
            (outcome.code, outcome.stdout.as_str()),
            (2, ""),
            "{arguments:?}"
        );
    }
}
