//! The kernel's forwarding settings.

use std::str::FromStr;
use std::{fs, io};

use tightwire_dataplane::Forwarding;
use tightwire_xdp_abi::RpFilter;

fn read<T: FromStr>(name: &str) -> Option<T> {
    let text = fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?;
    text.trim().parse().ok()
}

fn is_on(name: &str) -> bool {
    read::<i32>(name).is_some_and(|value| value != 0)
}

/// For packets that arrive on `device`. A setting that cannot be read counts as its strictest.
pub fn forwarding(device: &str) -> Forwarding {
    Forwarding {
        ipv4: is_on(&format!("ipv4/conf/{device}/forwarding")),
        ipv6: forwards_ipv6(device),
        rp_filter: rp_filter(device) != RpFilter::Off,
        is_filtered: false,
    }
}

pub fn forwards_ipv6(device: &str) -> bool {
    (forwards_any_ipv6() || is_on(&format!("ipv6/conf/{device}/force_forwarding")))
        && has_ipv6(device)
}

pub fn forwards_any_ipv6() -> bool {
    is_on("ipv6/conf/all/forwarding")
}

/// `default` stands for a device that has yet to be made.
pub fn has_ipv6(device: &str) -> bool {
    read(&format!("ipv6/conf/{device}/disable_ipv6")) == Some(0)
}

/// As kernel WireGuard does, since a hub must not tell one spoke to go to another directly. Linux
/// needs both settings off. Other devices keep their own, which are on by default.
pub(crate) fn stop_redirects(device: &str) {
    for name in [device, "all"] {
        // In a container the settings may be read-only. A spoke comes to no harm by that.
        let _ = fs::write(
            format!("/proc/sys/net/ipv4/conf/{name}/send_redirects"),
            "0",
        );
    }
}

/// So that a new address outlasts the old one of its subnet. In a container it may be read-only.
pub(crate) fn promote_secondaries(device: &str) {
    let _ = fs::write(
        format!("/proc/sys/net/ipv4/conf/{device}/promote_secondaries"),
        "1",
    );
}

/// Returns whether it could be turned on.
pub(crate) fn heed_marks_in_reverse_paths() -> bool {
    const NAME: &str = "ipv4/conf/all/src_valid_mark";
    is_on(NAME) || fs::write(format!("/proc/sys/net/{NAME}"), "1").is_ok()
}

fn carrier_setting(family: &str, device: &str) -> String {
    format!("{family}/conf/{device}/ignore_routes_with_linkdown")
}

/// Whether Linux passes over the device's routes while it has no carrier.
pub(crate) fn heeds_carrier(device: &str) -> bool {
    is_on(&carrier_setting("ipv4", device))
}

/// Writes only what differs, since a container may have the settings read-only.
pub(crate) fn heed_carrier(device: &str, heeds: bool) -> io::Result<()> {
    let wanted = u8::from(heeds);
    for name in ["ipv4", "ipv6"].map(|family| carrier_setting(family, device)) {
        if read(&name).is_some_and(|value: u8| value != wanted) {
            fs::write(format!("/proc/sys/net/{name}"), wanted.to_string())?;
        }
    }
    Ok(())
}

/// Whether a multipath route spreads the flows between two hosts.
pub fn multipath_by_ports(ipv4: bool) -> bool {
    let family = if ipv4 { "ipv4" } else { "ipv6" };
    read(&format!("{family}/fib_multipath_hash_policy")) == Some(1)
}

/// The higher of the device's value and that of `all` holds.
pub fn rp_filter(device: &str) -> RpFilter {
    let value = |device| read::<u8>(&format!("ipv4/conf/{device}/rp_filter"));
    match value("all")
        .zip(value(device))
        .map(|(all, own)| all.max(own))
    {
        Some(0) => RpFilter::Off,
        Some(1) | None => RpFilter::Strict,
        Some(_) => RpFilter::Loose,
    }
}

pub fn default_ttl() -> u8 {
    read("ipv4/ip_default_ttl").unwrap_or(64)
}

pub fn hop_limit(device: &str) -> u8 {
    read(&format!("ipv6/conf/{device}/hop_limit")).unwrap_or(64)
}

/// A router advertisement can set this below the device's MTU.
pub fn ipv6_mtu(device: &str) -> Option<u32> {
    read(&format!("ipv6/conf/{device}/mtu"))
}

pub(crate) fn has_conntrack_entries() -> bool {
    is_on("netfilter/nf_conntrack_count")
}
