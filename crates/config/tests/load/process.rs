//! Several files in one process, `[dataplane]`, and the flags that override it.

use tightwire_config::{Config, Cpus, Error, Overrides, Threading, limits, load};

use crate::support::*;

fn two_tunnels(first: &str, second: &str) -> Result<Config, Error> {
    Site::new().load_all(&[
        format!("{INTERFACE}{first}"),
        format!("{INTERFACE}{second}"),
    ])
}

/// `setting` on line 5, and `prefix` on line 8.
fn routing(setting: &str, prefix: &str) -> String {
    format!(
        "{setting}\n{}",
        peer(1, &format!("allowed_ips = [\"{prefix}\"]"))
    )
}

fn with_flags(rest: &str, overrides: &Overrides) -> Result<Config, Error> {
    let site = Site::new();
    load(
        &[site.write("tw0.toml", format!("{INTERFACE}{rest}"))],
        overrides,
    )
}

fn ports(names: &[&str]) -> Overrides {
    Overrides {
        ports: Some(strings(names)),
        ..Overrides::default()
    }
}

fn cpus(numbers: &[usize]) -> Overrides {
    Overrides {
        cpus: Some(Cpus::Listed(numbers.to_vec())),
        ..Overrides::default()
    }
}

#[test]
fn dataplane_may_have_a_file_of_its_own() {
    let config = Site::new().load("[dataplane]\nports = [\"lan0\"]").unwrap();
    assert!(config.tunnels.is_empty());
    assert_eq!(config.dataplane.ports, ["lan0"]);
}

#[test]
fn a_file_may_hold_only_metrics_or_only_comments() {
    let texts = ["[metrics]\nlisten = \"[::1]:9586\"", "# [dataplane]\n"];
    let config = Site::new().load_all(&strings(&texts)).unwrap();
    assert!(config.tunnels.is_empty());
    assert_eq!(config.metrics.unwrap().listen.to_string(), "[::1]:9586");
}

#[test]
fn auto_leaves_the_ports_to_start_up() {
    let auto = "[dataplane]\nports = \"auto\"\nxdp = \"copy\"\ninterrupts = \"lanes\"";
    let flagged = with_flags("[dataplane]\nports = [\"lan0\"]", &ports(&["auto"]));
    for config in [tunnel(auto), flagged] {
        let dataplane = config.unwrap().dataplane;
        assert!(dataplane.auto_ports && dataplane.ports.is_empty());
    }
    let dataplane = with_flags(auto, &ports(&["lan0"])).unwrap().dataplane;
    assert!(!dataplane.auto_ports && dataplane.ports == ["lan0"]);
}

#[test]
fn tunnels_cannot_share_a_name_a_port_or_the_dataplane() {
    for (both, words) in [
        ("name = \"x\"", "also named \"x\""),
        ("listen_port = 7", "listen_port 7"),
        ("[dataplane]", "one file"),
        ("[metrics]\nlisten = \"[::1]:1\"", "one file"),
    ] {
        assert_refused(
            two_tunnels(both, both),
            "tw1.toml:5",
            &[words, "tw0.toml:5"],
        );
    }
    assert_refused(
        two_tunnels("", "name = \"tw0\""),
        "tw1.toml:5",
        &["also named"],
    );
    let any_port = two_tunnels("listen_port = 0", "listen_port = 0").unwrap();
    assert_eq!(any_port.tunnels.len(), 2);
}

#[test]
fn a_prefix_is_routed_once_in_each_table() {
    for (first, second, prefix, clash) in [
        ("", "", "192.0.2.0/24", Some("the main table")),
        ("", "table = 254", "192.0.2.0/24", Some("the main table")),
        ("table = 7", "table = 7", "192.0.2.0/24", Some("table 7")),
        ("", "table = 51820", "::/0", Some("table 51820")),
        ("fwmark = 7", "table = 7", "::/0", Some("table 7")),
        (
            "fwmark = 7",
            "fwmark = 8",
            "0.0.0.0/0",
            Some("already takes"),
        ),
        ("", "table = 7", "192.0.2.0/24", None),
        ("", "table = 7", "0.0.0.0/0", None),
        ("table = \"off\"", "table = \"off\"", "192.0.2.0/24", None),
    ] {
        let result = two_tunnels(&routing(first, prefix), &routing(second, prefix));
        match clash {
            Some(words) => assert_refused(result, "tw1.toml:8", &[words, prefix, "tw0.toml:8"]),
            None => assert_eq!(result.unwrap().tunnels.len(), 2),
        }
    }
}

#[test]
fn each_family_may_have_its_own_full_tunnel() {
    let config = two_tunnels(&routing("", "0.0.0.0/0"), &routing("", "::/0"));
    assert_eq!(config.unwrap().tunnels.len(), 2);
}

#[test]
fn a_full_tunnel_keeps_out_of_the_main_table() {
    assert_refused(
        tunnel(&routing("fwmark = 254", "::/0")),
        "tw0.toml:5",
        &["fwmark 254"],
    );
}

#[test]
fn contradictory_dataplane_settings_are_refused() {
    for (setting, words) in [
        (r#"ports = ["lan0", "lan0"]"#, "twice"),
        (r#"ports = ["tw0"]"#, "name of a tunnel"),
        (r#"ports = ["eth0:1"]"#, "cannot name a port"),
        ("cpus = [1, 1]", "twice"),
        ("cpus = []", "empty"),
        ("cpus = [1]\nthreading = \"pipeline\"", "workers"),
        ("lanes = 2\nthreading = \"single\"", "one lane"),
        ("cpus = [1, 2]\nlanes = 3", "at least 3 CPUs"),
        (
            "cpus = [1, 2, 3]\nlanes = 3\nthreading = \"pipeline\"",
            "at least 4 CPUs",
        ),
        ("interrupts = []", "empty"),
        ("interrupts = [1, 1]", "twice"),
        ("interrupts = [1]\ncpus = [0, 1]", "CPU 1 is reserved"),
        (r#"interrupts = "lanes""#, "no ports"),
        (r#"xdp = "copy""#, "no ports"),
        (r#"xdp = "zero-copy""#, "no ports"),
    ] {
        assert_refused(
            tunnel(&format!("[dataplane]\n{setting}")),
            "tw0.toml:6",
            &[words],
        );
    }
}

#[test]
fn cpus_that_no_thread_uses_bring_a_warning() {
    let config = tunnel("[dataplane]\nthreading = \"single\"\ncpus = [0, 1]").unwrap();
    assert_one_warning(&config, &["tw0.toml:7", "1 of the 2"]);
    let config = tunnel("[dataplane]\nlanes = 2\ncpus = [0, 1, 2]").unwrap();
    assert_one_warning(&config, &["tw0.toml:7", "2 of the 3"]);
}

#[test]
fn busy_polling_and_placed_interrupts_pin_the_threads() {
    for (setting, cpus) in [
        ("busy_poll = false\ninterrupts = \"leave\"", None),
        ("cpus = \"auto\"", Some(Cpus::Auto)),
        ("busy_poll = true", Some(Cpus::Auto)),
        ("interrupts = \"lanes\"", Some(Cpus::Auto)),
        ("interrupts = [0]", Some(Cpus::Auto)),
        ("busy_poll = true\ncpus = [1]", Some(Cpus::Listed(vec![1]))),
    ] {
        let config = tunnel(&format!("[dataplane]\nports = [\"lan0\"]\n{setting}"));
        assert_eq!(config.unwrap().dataplane.cpus, cpus, "{setting}");
    }
}

#[test]
fn the_cpus_flag_takes_auto_or_numbers() {
    assert_eq!("auto".parse(), Ok(Cpus::Auto));
    assert_eq!("3,2".parse(), Ok(Cpus::Listed(vec![3, 2])));
    for text in ["", "auto,1", "1,", "2-5"] {
        let error = text.parse::<Cpus>().unwrap_err().to_string();
        assert!(error.contains("as in 2,3,4"), "{error}");
    }
}

#[test]
fn flags_replace_the_files_settings_before_the_checks() {
    let overrides = Overrides {
        ports: Some(strings(&["wan0"])),
        threading: Some(Threading::Pipeline),
        cpus: Some(Cpus::Listed(vec![4, 5])),
    };
    let file = "[dataplane]\nxdp = \"copy\"\nthreading = \"single\"\ncpus = [1]";
    let dataplane = with_flags(file, &overrides).unwrap().dataplane;
    assert_eq!(dataplane.ports, ["wan0"]);
    assert_eq!(dataplane.threading, Threading::Pipeline);
    assert_eq!(dataplane.cpus, overrides.cpus);
}

#[test]
fn a_bad_flag_is_named() {
    assert_refused(with_flags("", &ports(&["a", "a"])), "--ports", &["twice"]);
    assert_refused(with_flags("", &ports(&["tw0"])), "--ports", &["tunnel"]);
    assert_refused(with_flags("", &ports(&[""])), "--ports", &["empty"]);
    assert_refused(with_flags("", &cpus(&[1, 1])), "--cpus", &["twice"]);
    assert_refused(with_flags("", &cpus(&[1024])), "--cpus", &["0 to 1023"]);
}

#[test]
fn threading_parses_what_it_displays_and_explains_the_rest() {
    use Threading::{Auto, Inline, Pipeline, Rss, Single};
    for mode in [Auto, Single, Pipeline, Inline, Rss] {
        assert_eq!(mode.to_string().parse(), Ok(mode));
    }
    assert_eq!(
        "many".parse::<Threading>().unwrap_err().to_string(),
        r#"unknown value "many"; use "auto", "single", "pipeline", "inline" or "rss""#
    );
}

#[test]
fn tunnels_and_ports_are_limited() {
    let site = Site::new();
    let mut files = vec![INTERFACE.to_owned(); limits::TUNNELS];
    files.push("[dataplane]".to_owned());
    assert_eq!(site.load_all(&files).unwrap().tunnels.len(), 64);
    files[limits::TUNNELS] = INTERFACE.to_owned();
    assert_refused(
        site.load_all(&files),
        "tw64.toml:3",
        &["at most 64 tunnels"],
    );

    let numbered = |count| Overrides {
        ports: Some((0..count).map(|index| format!("eth{index}")).collect()),
        ..Overrides::default()
    };
    assert_eq!(
        with_flags("", &numbered(64)).unwrap().dataplane.ports.len(),
        64
    );
    assert_refused(
        with_flags("", &numbered(65)),
        "--ports",
        &["at most 64 ports"],
    );
}
