//! Looks up the host's names for routing tables and UDP ports.

use std::fs;
use std::path::{Path, PathBuf};

use super::value::c_number;

/// Where iproute2 looks, the administrator's directory first.
const IPROUTE2: [&str; 3] = ["/etc/iproute2", "/usr/share/iproute2", "/usr/lib/iproute2"];

pub(super) fn table(name: &str) -> Option<u32> {
    match name {
        "default" => Some(253),
        "main" => Some(254),
        "local" => Some(255),
        _ => IPROUTE2
            .iter()
            .find_map(|directory| table_in(Path::new(directory), name)),
    }
}

fn table_in(directory: &Path, name: &str) -> Option<u32> {
    let entries = fs::read_dir(directory.join("rt_tables.d"))
        .into_iter()
        .flatten();
    let mut files: Vec<PathBuf> = (entries.flatten().map(|entry| entry.path()))
        .filter(|path| path.extension() == Some("conf".as_ref()))
        .collect();
    files.sort();
    files.insert(0, directory.join("rt_tables"));
    files.iter().find_map(|file| {
        find_row(file, |words| match words {
            [number, known, ..] if *known == name => c_number(number),
            _ => None,
        })
    })
}

/// wg hands ports to getaddrinfo, which takes a service's name too.
pub(super) fn udp_port(name: &str) -> Option<u16> {
    udp_port_in(Path::new("/etc/services"), name)
}

fn udp_port_in(services: &Path, name: &str) -> Option<u16> {
    find_row(services, |words| match words {
        [first, port, aliases @ ..] if *first == name || aliases.contains(&name) => {
            port.strip_suffix("/udp")?.parse().ok()
        }
        _ => None,
    })
}

fn find_row<T>(file: &Path, matches: impl Fn(&[&str]) -> Option<T>) -> Option<T> {
    let bytes = fs::read(file).ok()?;
    String::from_utf8_lossy(&bytes).lines().find_map(|line| {
        let words: Vec<_> = line.split('#').next()?.split_whitespace().collect();
        matches(&words)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_from_the_lists_but_not_from_their_comments() {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        fs::create_dir(directory.join("rt_tables.d")).unwrap();
        for (file, text) in [
            ("rt_tables", "#1\told\n200\tvpn # office\n"),
            ("rt_tables.d/a.conf", "0x10 lab\n"),
            ("rt_tables.d/README", "7 notes\n"),
            ("services", "web 80/tcp\nweb 443/udp quic # new\n"),
        ] {
            fs::write(directory.join(file), text).unwrap();
        }
        let tables = ["vpn", "lab", "old", "office", "notes"].map(|name| table_in(directory, name));
        assert_eq!(tables, [Some(200), Some(16), None, None, None]);
        let ports =
            ["web", "quic", "new"].map(|name| udp_port_in(&directory.join("services"), name));
        assert_eq!(ports, [Some(443), Some(443), None]);
    }
}
