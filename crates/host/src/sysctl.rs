//! Reads and writes the sysctls under `/proc/sys/net`.

use std::str::FromStr;
use std::time::Duration;
use std::{fs, io};

use tightwire_dataplane::Forwarding;
use tightwire_offload::conntrack::Timeouts;
use tightwire_xdp_abi::RpFilter;

fn read<T: FromStr>(name: &str) -> Option<T> {
    let text = fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?;
    text.trim().parse().ok()
}

fn write(name: &str, value: u8) -> io::Result<()> {
    fs::write(format!("/proc/sys/net/{name}"), value.to_string())
}

fn is_on(name: &str) -> bool {
    read::<i32>(name).is_some_and(|value| value != 0)
}

/// The settings for packets that arrive on `device`. An unreadable sysctl counts as its strictest.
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

/// The device name `default` gives the setting of a device that is yet to be created.
pub fn has_ipv6(device: &str) -> bool {
    read(&format!("ipv6/conf/{device}/disable_ipv6")) == Some(0)
}

/// Turns ICMP redirects off as kernel WireGuard does, since a hub must not redirect one spoke to
/// another. Linux needs both sysctls off. Other devices keep their own, which is on by default.
pub(crate) fn disable_redirects(device: &str) {
    for name in [device, "all"] {
        // The sysctls may be read-only in a container. A redirect does a spoke no harm.
        let _ = write(&format!("ipv4/conf/{name}/send_redirects"), 0);
    }
}

/// Lets a new address outlive the old primary of its subnet. A container may forbid the write.
pub(crate) fn promote_secondaries(device: &str) {
    let _ = write(&format!("ipv4/conf/{device}/promote_secondaries"), 1);
}

/// Makes the reverse-path filter use a packet's mark, and returns whether that succeeded.
pub(crate) fn enable_src_valid_mark() -> bool {
    const NAME: &str = "ipv4/conf/all/src_valid_mark";
    is_on(NAME) || write(NAME, 1).is_ok()
}

fn carrier_setting(family: &str, device: &str) -> String {
    format!("{family}/conf/{device}/ignore_routes_with_linkdown")
}

/// Whether Linux skips the device's routes while the device has no carrier.
pub(crate) fn ignores_linkdown(device: &str) -> bool {
    is_on(&carrier_setting("ipv4", device))
}

/// Writes only a sysctl that differs, since the sysctls may be read-only in a container.
pub(crate) fn set_ignore_linkdown(device: &str, ignores: bool) -> io::Result<()> {
    let wanted = u8::from(ignores);
    for name in ["ipv4", "ipv6"].map(|family| carrier_setting(family, device)) {
        if read(&name).is_some_and(|value: u8| value != wanted) {
            write(&name, wanted)?;
        }
    }
    Ok(())
}

/// Whether a multipath route hashes the TCP and UDP ports too.
pub fn multipath_by_ports(ipv4: bool) -> bool {
    let family = if ipv4 { "ipv4" } else { "ipv6" };
    read(&format!("{family}/fib_multipath_hash_policy")) == Some(1)
}

/// Linux uses the higher of the device's value and the value of `all`.
pub fn rp_filter(device: &str) -> RpFilter {
    let value = |device| read::<u8>(&format!("ipv4/conf/{device}/rp_filter"));
    let both = value("all").zip(value(device));
    match both.map(|(all, own)| all.max(own)) {
        Some(0) => RpFilter::Off,
        Some(1) | None => RpFilter::Strict,
        Some(_) => RpFilter::Loose,
    }
}

/// The settings of br_netfilter, which shows a bridge's frames to the rules on IP hooks.
#[derive(Clone, Copy)]
pub struct BridgeNetfilter {
    /// It serves all bridges, for IPv4 or for IPv6.
    pub calls_iptables: bool,
    pub filters_tagged: bool,
    /// The rules see a tagged frame on its VLAN's device, and not on the bridge.
    pub passes_vlan_device: bool,
}

/// `None` while br_netfilter is not loaded.
pub fn bridge_netfilter() -> Option<BridgeNetfilter> {
    Some(BridgeNetfilter {
        calls_iptables: read::<i32>("bridge/bridge-nf-call-iptables")? != 0
            || is_on("bridge/bridge-nf-call-ip6tables"),
        filters_tagged: is_on("bridge/bridge-nf-filter-vlan-tagged"),
        passes_vlan_device: is_on("bridge/bridge-nf-pass-vlan-input-dev"),
    })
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

/// `None` while conntrack is not loaded.
pub fn conntrack_timeouts() -> Option<Timeouts> {
    let seconds = |name| read(&format!("netfilter/nf_conntrack_{name}")).map(Duration::from_secs);
    Some(Timeouts {
        udp: seconds("udp_timeout")?,
        udp_stream: seconds("udp_timeout_stream")?,
        syn_sent: seconds("tcp_timeout_syn_sent")?,
        established: seconds("tcp_timeout_established")?,
        fin_wait: seconds("tcp_timeout_fin_wait")?,
        close_wait: seconds("tcp_timeout_close_wait")?,
        time_wait: seconds("tcp_timeout_time_wait")?,
        close: seconds("tcp_timeout_close")?,
    })
}
