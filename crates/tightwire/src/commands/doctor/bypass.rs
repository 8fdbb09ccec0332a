//! Works out a `bypass_prefixes` list.

use ipnet::IpNet;

/// `listed`, and whatever it lacks for traffic between the sites. `None` if no peer has a network
/// that could be listed.
pub fn propose(listed: &[IpNet], remote: &[IpNet], local: &[IpNet]) -> Option<Vec<IpNet>> {
    let remote = sites(remote);
    if remote.is_empty() {
        return None;
    }
    let has_peers_of = |net: &IpNet| {
        remote
            .iter()
            .any(|it| it.addr().is_ipv4() == net.addr().is_ipv4())
    };
    let local: Vec<_> = sites(local).into_iter().filter(has_peers_of).collect();
    let covered = IpNet::aggregate(&listed.to_vec());
    let is_missing = |net: &&IpNet| !covered.iter().any(|it| it.contains(*net));
    let missing: Vec<_> = local
        .iter()
        .chain(&remote)
        .filter(is_missing)
        .copied()
        .collect();
    if missing.is_empty() {
        return Some(listed.to_vec());
    }
    Some(sites(&[listed, &missing].concat()))
}

/// In as few prefixes as can be, and without those that stand for the Internet: a default route,
/// or pieces of one such as 0.0.0.0/1.
fn sites(prefixes: &[IpNet]) -> Vec<IpNet> {
    // The largest private blocks are 10.0.0.0/8 and fc00::/7.
    let is_site = |net: &IpNet| net.prefix_len() >= if net.addr().is_ipv4() { 8 } else { 7 };
    let mut sites = IpNet::aggregate(&prefixes.iter().copied().filter(is_site).collect());
    sites.retain(is_site);
    sites
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proposal(listed: &str, remote: &str, local: &str) -> Option<String> {
        let nets =
            |text: &str| Vec::from_iter(text.split_whitespace().map(|it| it.parse().unwrap()));
        let prefixes = propose(&nets(listed), &nets(remote), &nets(local))?;
        Some(Vec::from_iter(prefixes.iter().map(IpNet::to_string)).join(" "))
    }

    #[test]
    fn sites_are_merged_and_the_internet_is_never_listed() {
        let lan = "10.0.0.0/24 fd00::/64";
        for (listed, remote, expected) in [
            ("", "10.0.1.0/24 0.0.0.0/0 ::/0", Some("10.0.0.0/23")),
            ("", "fd01::/64", Some("fd00::/64 fd01::/64")),
            ("", "0.0.0.0/1 128.0.0.0/1 2000::/3", None),
            (
                "10.9.0.0/16",
                "10.0.1.0/24",
                Some("10.0.0.0/23 10.9.0.0/16"),
            ),
            (
                "10.0.1.0/24 10.0.0.0/24",
                "10.0.1.0/24",
                Some("10.0.1.0/24 10.0.0.0/24"),
            ),
        ] {
            assert_eq!(
                proposal(listed, remote, lan).as_deref(),
                expected,
                "{remote}"
            );
        }
        let pieces = String::from_iter((0..=255).map(|first| format!("{first}.0.0.0/8 ")));
        assert_eq!(proposal("", &pieces, lan), None);
    }
}
