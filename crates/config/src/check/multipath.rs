//! Checks `multipath` and `source_address`.

use crate::draft::{Placed, TunnelDraft};
use crate::{Error, Table};

pub(super) fn check(tunnel: &TunnelDraft<'_>) -> Result<(), Error> {
    check_multipath(tunnel)?;
    check_sources(tunnel)
}

/// Linux skips a dead member's routes, so only a leak guard keeps its packets from leaking.
fn check_multipath(tunnel: &TunnelDraft<'_>) -> Result<(), Error> {
    const LEAK: &str = "packets could leave in the clear while all members are dead";
    let Some(Placed { value: true, place }) = tunnel.multipath else {
        return Ok(());
    };
    let error = if tunnel.peers.len() > 1 {
        Error::new(
            "a multipath tunnel is up only while its peer answers, so it can have only one",
            "give each other peer a tunnel of its own",
        )
    } else if !tunnel.leak_guard {
        Error::new(
            format!("with leak_guard = false, {LEAK}"),
            "remove that line",
        )
    } else if tunnel.table == Table::Off && tunnel.guard_prefixes.is_empty() {
        Error::new(
            format!(r#"under table = "off", {LEAK}"#),
            "list what your routes cover in `guard_prefixes`",
        )
    } else {
        return check_subnets(tunnel);
    };
    Err(error.at(place))
}

/// An address adds a connected route through its own device, which would take every flow.
fn check_subnets(tunnel: &TunnelDraft<'_>) -> Result<(), Error> {
    let allowed = || tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips);
    for &Placed { value, place } in &tunnel.addresses {
        let subnet = value.trunc();
        if tunnel.table != Table::Off && allowed().any(|it| it.value == subnet) {
            let cause = format!("{value} would route all of {subnet} into this one tunnel");
            return Err(Error::new(cause, "write it without a prefix length").at(place));
        }
    }
    Ok(())
}

fn check_sources(tunnel: &TunnelDraft<'_>) -> Result<(), Error> {
    let mut by_family = [None; 2];
    for &Placed { value, place } in &tunnel.source_addresses {
        if let Some(first) = by_family[usize::from(value.is_ipv4())].replace(value) {
            let cause = format!("the source addresses {first} and {value} are of one family");
            return Err(Error::new(cause, "keep one for IPv4 and one for IPv6").at(place));
        }
    }
    Ok(())
}
