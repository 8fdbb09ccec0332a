//! Checks a tunnel's `[interface]` settings, and builds its [`Tunnel`].

use std::collections::HashSet;

use crate::draft::{List, PeerDraft, Placed, TunnelDraft};
use crate::error::Warnings;
use crate::{Error, Format, Peer, Tunnel, check_interface_name, limits, value};

/// The name as written, or else the file's stem.
pub(super) fn name<'a>(draft: &TunnelDraft<'a>) -> Result<Placed<'a, String>, Error> {
    if let Some(name) = &draft.name {
        check_interface_name(&name.value).map_err(|error| error.at(name.place))?;
        return Ok(name.clone());
    }
    let stem = draft.source.path().file_stem().unwrap_or_default();
    let stem = stem.to_string_lossy();
    // Some editors save wg0.conf as wg0.conf.txt.
    let stem = match (draft.source.format(), draft.source.path().extension()) {
        (Format::WgQuick, Some(suffix)) if suffix != "conf" => {
            stem.strip_suffix(".conf").unwrap_or(&stem)
        }
        _ => &stem,
    };
    check_interface_name(stem).map_err(|error| {
        Error::new(
            format!("the file's stem {error}"),
            draft.wording(
                r#"add name = "tw0" under [interface], or rename the file"#,
                "rename the file, as in wg0.conf",
            ),
        )
        .at(draft.place)
    })?;
    Ok(draft.place.holding(stem.to_owned()))
}

pub(super) fn warn_of_likely_mistakes(
    draft: &TunnelDraft<'_>,
    name: &str,
    warnings: &mut Warnings,
) {
    let mut warn =
        |cause: &str, cure: &str| warnings.add(|| Error::new(cause, cure).at(draft.place));
    if draft.private_key.is_none() && !draft.hooks.has_up_hook() {
        warn(
            "there is no PrivateKey, and no PreUp or PostUp hook that could set one",
            "add one, or the tunnel carries nothing until `wg set` gives it a key",
        );
    }
    let access = draft.source.access;
    if access.others_can_write && draft.hooks.lists().iter().any(|list| !list.is_empty()) {
        warn(
            "another user can write this file, and so run commands through its hooks",
            "give it to root, and restrict it with `chmod 600`",
        );
    }
    let is_stream = ["/dev/stdin", "/dev/fd", "/proc"]
        .iter()
        .any(|it| draft.source.path().starts_with(it));
    if is_stream && draft.source.format() == Format::WgQuick {
        warn(
            &format!("the file comes through a pipe, whose path names the tunnel {name}"),
            "for another name, save it as NAME.conf",
        );
    }
    if draft.dns.servers.is_empty() && !draft.dns.search.is_empty() {
        warn(
            "DNS search domains have no effect without a server",
            "add a server's address to the list",
        );
    }
}

pub(super) fn finish(name: String, draft: TunnelDraft<'_>) -> Result<Tunnel, Error> {
    check_addresses(&draft)?;
    check_mtu(&draft)?;
    let multipath = draft.is_multipath();
    Ok(Tunnel {
        name,
        file: draft.source.path().to_owned(),
        format: draft.source.format(),
        private_key: draft.private_key,
        listen_port: draft
            .listen_port
            .map(|port| port.value)
            .filter(|&port| port != 0),
        addresses: values(draft.addresses),
        mtu: draft.mtu.map(|mtu| mtu.value),
        table: draft.table,
        fwmark: draft
            .fwmark
            .map(|mark| mark.value)
            .filter(|&mark| mark != 0),
        leak_guard: draft.leak_guard,
        guard_prefixes: values(draft.guard_prefixes),
        clamp_mss: draft.clamp_mss,
        multipath,
        source_addresses: values(draft.source_addresses),
        hooks: draft.hooks,
        dns: draft.dns,
        save_config: draft.save_config,
        peers: draft.peers.into_iter().map(finish_peer).collect(),
    })
}

fn finish_peer(draft: PeerDraft<'_>) -> Peer {
    Peer {
        name: draft
            .name
            .map(|name| name.value)
            .filter(|name| !name.is_empty()),
        public_key: draft.public_key.value,
        // WireGuard treats an all-zero preshared key as no key.
        preshared_key: draft.preshared_key.filter(|key| *key.as_bytes() != [0; 32]),
        endpoint: draft.endpoint.map(|endpoint| endpoint.value),
        // The list would otherwise keep the larger allocation of its draft.
        allowed_ips: values(draft.allowed_ips).into_boxed_slice().into(),
        persistent_keepalive: draft.persistent_keepalive.filter(|&seconds| seconds != 0),
    }
}

fn values<T: Copy>(list: List<'_, T>) -> Vec<T> {
    list.iter().map(|item| item.value).collect()
}

fn check_addresses(draft: &TunnelDraft<'_>) -> Result<(), Error> {
    let mut seen = HashSet::new();
    for Placed { value, place } in &draft.addresses {
        let address = value.addr();
        if !value::is_unicast(address) {
            return Err(Error::new(
                format!("{address} is not an address that a host can have"),
                format!(
                    "give this host's own address in the tunnel; what to route goes in {}",
                    draft.wording("`allowed_ips`", "AllowedIPs")
                ),
            )
            .at(place));
        }
        if !seen.insert(address) {
            let cause = format!("the address {address} is listed twice");
            return Err(Error::new(cause, "remove one of them").at(place));
        }
    }
    Ok(())
}

fn check_mtu(draft: &TunnelDraft<'_>) -> Result<(), Error> {
    let Some(mtu) = draft.mtu.filter(|mtu| mtu.value < limits::IPV6_MIN_MTU) else {
        return Ok(());
    };
    let allowed_ips = draft.peers.iter().flat_map(|peer| &peer.allowed_ips);
    let mut prefixes = draft.addresses.iter().chain(allowed_ips);
    match prefixes.find(|prefix| prefix.value.addr().is_ipv6()) {
        Some(ipv6) => Err(Error::new(
            format!(
                "{} {} is too small for IPv6, which the tunnel carries ({} at {})",
                draft.wording("mtu", "MTU"),
                mtu.value,
                ipv6.value,
                ipv6.place
            ),
            format!(
                "raise it to at least {}, or remove the IPv6 addresses and allowed IPs",
                limits::IPV6_MIN_MTU
            ),
        )
        .at(mtu.place)),
        None => Ok(()),
    }
}
