//! The functions on netfilter's IP and bridge hooks, as `nft list hooks` shows them.
//!
//! This finds what has no rules to read: connection tracking, BPF programs and vendors' modules.
//! It needs a kernel with `CONFIG_NETFILTER_NETLINK_HOOK`.

use std::io;

use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use tightwire_ruleset::nftables::Attributes;

use super::bpf_links::BPF_PROGRAM;
use super::{FilterHook, Place};
use crate::netlink::{Channel, NFNETLINK_MISSING};

const NFNL_SUBSYS_HOOK: u8 = 12;
const NFNL_MSG_HOOK_GET: u8 = 0;
const NFNLA_HOOK_HOOKNUM: u16 = 1;
const NFNLA_HOOK_FUNCTION_NAME: u16 = 4;
/// Each of the three families has this many hooks.
const HOOKS: u32 = 5;

/// Name prefixes of the hook functions that leave a routed packet alone unless there are rules.
const IDLE_WITHOUT_RULES: [&str; 15] = [
    // This stands in for a function that is being removed.
    "accept_all",
    // nftables, legacy tables and the NAT core.
    "nft_",
    "nf_route_table_",
    "ipt_do_table",
    "ip6t_do_table",
    "iptable_",
    "ip6table_",
    "ebt_",
    "nf_nat_ipv",
    // Security modules, which act on the labels that SECMARK rules give.
    "apparmor_",
    "selinux_",
    "smack_",
    // br_netfilter only shows a bridge's frames to the IP hooks.
    "ip_sabotage_in",
    "br_nf_",
    // This acts only on the frames of an ipvlan, which is not accelerated.
    "ipvlan_nf_input",
];

/// Name prefixes of the hook functions of conntrack, and of the defragmentation before it.
const CONNTRACK: [&str; 7] = [
    "ipv4_conntrack_",
    "ipv6_conntrack_",
    "ipv6_defrag",
    "ipv4_confirm",
    "ipv6_confirm",
    "nf_confirm",
    "nf_ct_bridge_",
];

pub(super) struct HookList(Channel);

impl HookList {
    /// `None` if the kernel cannot list its hooks.
    pub(super) fn open() -> Option<Self> {
        let mut list = Self(Channel::new(NETLINK_NETFILTER));
        let error = list.scan(false).err().and_then(|it| it.raw_os_error());
        (!error.is_some_and(|code| NFNETLINK_MISSING.contains(&code))).then_some(list)
    }

    /// Returns the hook functions that may act on a packet.
    pub(super) fn scan(&mut self, has_bridge: bool) -> io::Result<Vec<FilterHook>> {
        let mut found = Vec::new();
        for hook in 0..HOOKS {
            for family in [Family::IPv4, Family::IPv6] {
                found.extend(self.functions(family, hook, Place::Everywhere)?);
            }
            let place = Place::of_bridge_hook(hook);
            if !has_bridge || place == Place::BridgeForward {
                continue;
            }
            match self.functions(Family::Bridge, hook, place) {
                // The kernel has no netfilter for bridges.
                Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => {}
                functions => found.extend(functions?),
            }
        }
        Ok(found)
    }

    fn functions(
        &mut self,
        family: Family,
        hook: u32,
        place: Place,
    ) -> io::Result<Vec<FilterHook>> {
        let number = DefaultNla::new(NFNLA_HOOK_HOOKNUM, hook.to_be_bytes().into());
        let message = NetfilterMessageInner::Other {
            subsys: NFNL_SUBSYS_HOOK.into(),
            message_type: NFNL_MSG_HOOK_GET,
            attributes: vec![number],
        };
        let request = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message);
        let mut found = Vec::new();
        self.0.for_each(request, |entry| {
            let function = Attributes::of_message(entry).text(NFNLA_HOOK_FUNCTION_NAME);
            found.extend(classify(&function, place));
        })?;
        Ok(found)
    }
}

fn classify(function: &str, place: Place) -> Option<FilterHook> {
    let is_among = |prefixes: &[&str]| prefixes.iter().any(|it| function.starts_with(it));
    if is_among(&IDLE_WITHOUT_RULES) {
        return None;
    }
    Some(match function {
        "nf_hook_run_bpf" => FilterHook::new(place, BPF_PROGRAM),
        _ if is_among(&CONNTRACK) => FilterHook::offloadable("connection tracking"),
        _ => FilterHook::new(place, format_args!("the netfilter hook `{function}`")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_counts_unless_it_is_known_to_be_idle() {
        let what = |function| classify(function, Place::Everywhere).map(|it| it.what);
        assert_eq!(what("nft_do_chain_inet"), None);
        assert_eq!(what("ipv4_conntrack_in").unwrap(), "connection tracking");
        assert_eq!(what("vendor_in").unwrap(), "the netfilter hook `vendor_in`");
        assert!(what("").is_some());
    }

    #[test]
    fn only_conntrack_allows_offload() {
        let allows = |function| {
            classify(function, Place::Everywhere)
                .unwrap()
                .allows_offload
        };
        assert!(allows("ipv6_conntrack_local") && allows("nf_confirm") && allows("ipv6_defrag"));
        assert!(!allows("vendor_conntrack_in") && !allows("ipv4_synproxy_hook"));
        assert!(!allows("nf_hook_run_bpf"));
    }
}
