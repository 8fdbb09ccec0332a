use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;
use crate::text::list;

const CONF: &str = "[Interface]\nPrivateKey = yAnz5TF+lXXJte14tji3zlMNq+hd2rYUIgJBgB3fBmk=\n";
const TOML: &str = "[interface]\nprivate_key = 'yAnz5TF+lXXJte14tji3zlMNq+hd2rYUIgJBgB3fBmk='\n";
const PORTS: &str = "[dataplane]\nports = ['lan0']\n";
const METRICS: &str = "[metrics]\nlisten = '127.0.0.1:9586'\n";

/// A temporary /etc, with `tw` for /etc/tightwire and `wg` for /etc/wireguard.
struct Etc(TempDir);

impl Etc {
    fn with(files: &[(&str, &str)]) -> Self {
        let root = TempDir::new().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Self(root)
    }

    fn files(&self, name: Option<&str>) -> Result<Files, Failure> {
        let directories = Directories {
            tightwire: &self.0.path().join("tw"),
            wireguard: &self.0.path().join("wg"),
            memory: usize::MAX,
        };
        match name {
            Some(name) => directories.of_tunnel(name),
            None => directories.of_all_tunnels(),
        }
    }

    /// The files, or why there are none.
    fn choice(&self, name: Option<&str>) -> String {
        let text = match self.files(name) {
            Ok(files) => list(files.paths().iter().map(|path| path.display())),
            Err(failure) => failure.cause,
        };
        text.replace(&format!("{}/", self.0.path().display()), "")
    }

    /// Returns the number of files and the warnings.
    fn start(&self, name: &str, leases: &mut Leases) -> Result<(usize, String), Failure> {
        let mut files = self.files(Some(name))?;
        let warnings = resolve_conflicts(&directories(usize::MAX), &mut files, leases)?;
        Ok((files.paths().len(), warnings.concat()))
    }

    fn leases(&self, holder: &str) -> Leases<'_> {
        Leases::new(self.0.path(), holder.into())
    }
}

#[test]
fn a_tunnels_own_settings_replace_the_shared_ones() {
    let (conf, shared) = (("wg/a.conf", CONF), ("tw/dataplane.toml", PORTS));
    let own = |text| ("tw/a.toml", text);
    let [with_metrics, with_defaults] =
        [METRICS, "[dataplane]\n"].map(|more| TOML.to_owned() + more);
    let cases: [(&[_], _); 8] = [
        (&[conf], "wg/a.conf"),
        (&[conf, shared], "wg/a.conf, tw/dataplane.toml"),
        (&[conf, shared, own(METRICS)], "wg/a.conf, tw/a.toml"),
        (&[conf, shared, own("# none\n")], "wg/a.conf, tw/a.toml"),
        (&[conf, own(TOML)], "tw/a.toml"),
        (&[shared, own(TOML)], "tw/a.toml, tw/dataplane.toml"),
        (&[shared, own(&with_metrics)], "tw/a.toml"),
        (&[shared, own(&with_defaults)], "tw/a.toml"),
    ];
    for (files, expected) in cases {
        assert_eq!(Etc::with(files).choice(Some("a")), expected, "{files:?}");
    }
}

#[test]
fn a_missing_misnamed_or_bad_file_is_named() {
    let misnamed = format!("{TOML}name = 'b'\n");
    let cases: [(&[_], _); 5] = [
        (&[], "there is no wg/a.conf"),
        (&[("tw/a.toml", PORTS)], "there is no wg/a.conf"),
        (
            &[("tw/a.toml", &misnamed)],
            "tw/a.toml defines the tunnel b",
        ),
        (&[("wg/a.conf", CONF), ("tw/a.toml", "[")], "tw/a.toml:1"),
        (
            &[("tw/a.toml", TOML), ("tw/dataplane.toml", "[")],
            "tw/dataplane.toml:1",
        ),
    ];
    for (files, expected) in cases {
        let choice = Etc::with(files).choice(Some("a"));
        assert!(choice.starts_with(expected), "{choice}");
    }
}

#[test]
fn a_conf_that_toml_hides_brings_a_warning() {
    let etc = Etc::with(&[("wg/a.conf", CONF), ("tw/a.toml", TOML)]);
    let (_, warning) = etc.start("a", &mut etc.leases("first")).unwrap();
    assert!(warning.ends_with("wg/a.conf is not read"), "{warning}");
}

#[test]
fn without_a_name_all_files_and_links_run_but_no_leftovers() {
    let etc = Etc::with(&[
        ("wg/a.conf", CONF),
        ("tw/z.toml", TOML),
        ("tw/dataplane.toml", PORTS),
        ("tw/dataplane.toml.dpkg-old", PORTS),
        ("tw/.#z.toml", "["),
        ("tw/z.key", "["),
    ]);
    symlink("../wg/a.conf", etc.0.path().join("tw/a.conf")).unwrap();
    assert_eq!(etc.choice(None), "tw/a.conf, tw/z.toml, tw/dataplane.toml");

    fs::remove_file(etc.0.path().join("wg/a.conf")).unwrap();
    assert!(etc.choice(None).starts_with("tw/a.conf: cannot read"));
    assert!(Etc::with(&[]).choice(None).starts_with("no .toml or .conf"));
}

fn two_tunnels_and(more: &[(&str, &str)]) -> Etc {
    Etc::with(&[&[("wg/a.conf", CONF), ("wg/b.conf", CONF)], more].concat())
}

#[test]
fn the_second_service_does_without_the_shared_settings_while_the_first_runs() {
    let etc = two_tunnels_and(&[("tw/dataplane.toml", PORTS)]);
    let mut first = etc.leases("first");
    assert_eq!(etc.start("a", &mut first).unwrap(), (2, String::new()));
    // A reload finds the leases its own.
    assert_eq!(etc.start("a", &mut first).unwrap(), (2, String::new()));
    let (files, warning) = etc.start("b", &mut etc.leases("second")).unwrap();
    assert_eq!(files, 1);
    assert!(warning.starts_with("first is using") && warning.ends_with(CURE_FOR_SHARING));

    drop(first);
    let second = etc.start("b", &mut etc.leases("second")).unwrap();
    assert_eq!(second, (2, String::new()));
}

#[test]
fn the_second_service_meets_only_what_the_first_really_uses() {
    let insisting = format!("{PORTS}xdp = 'copy'\n");
    let cases: [(&[_], _); 3] = [
        (&[("tw/dataplane.toml", "# nothing\n")], Ok("")),
        (
            &[("tw/dataplane.toml", PORTS), ("tw/b.toml", PORTS)],
            Ok("first has the port lan0"),
        ),
        (&[("tw/dataplane.toml", &insisting)], Err(CURE_FOR_SHARING)),
    ];
    for (files, expected) in cases {
        let etc = two_tunnels_and(files);
        let mut first = etc.leases("first");
        etc.start("a", &mut first).unwrap();
        let second = etc.start("b", &mut etc.leases("second"));
        let outcome = match &second {
            Ok((_, warning)) => Ok(warning.split(';').next().unwrap()),
            Err(failure) => Err(failure.cure.as_deref().unwrap()),
        };
        assert_eq!(outcome, expected);
    }
}

#[test]
fn a_service_waits_for_the_settings_that_a_dying_one_still_has() {
    let etc = two_tunnels_and(&[("tw/dataplane.toml", PORTS)]);
    let mut dying = etc.leases("first");
    etc.start("a", &mut dying).unwrap();
    let refusal = etc.start("a", &mut etc.leases("first")).unwrap_err();
    assert!(refusal.cause.contains("running already"), "{refusal}");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(200));
            drop(dying);
        });
        let started = etc.start("a", &mut etc.leases("first"));
        assert_eq!(started.unwrap(), (2, String::new()));
    });
}
