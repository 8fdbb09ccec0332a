//! The functions on netfilter's IP hooks, as `nft list hooks` shows them.
//!
//! This finds what has no rules to read: connection tracking, BPF programs and vendors' modules.
//! It needs a kernel with `CONFIG_NETFILTER_NETLINK_HOOK`.

use std::io;

use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::FilterHook;
use super::bpf_links::BPF_PROGRAM;
use super::nftables::text_attribute;
use crate::netlink::{Channel, NFNETLINK_MISSING};

const NFNL_SUBSYS_HOOK: u8 = 12;
const NFNL_MSG_HOOK_GET: u8 = 0;
const NFNLA_HOOK_HOOKNUM: u16 = 1;
const NFNLA_HOOK_FUNCTION_NAME: u16 = 4;
const NF_INET_NUMHOOKS: u32 = 5;

/// Name prefixes of the hook functions that leave a routed packet alone unless there are rules.
const IDLE_WITHOUT_RULES: [&str; 13] = [
    // nftables, legacy tables and the NAT core.
    "nft_",
    "nf_route_table_",
    "ipt_do_table",
    "ip6t_do_table",
    "iptable_",
    "ip6table_",
    "nf_nat_ipv",
    // Security modules, which act on the labels that SECMARK rules give.
    "apparmor_",
    "selinux_",
    "smack_",
    // These act only on the frames of a bridge or an ipvlan, and neither is accelerated.
    "ip_sabotage_in",
    "br_nf_",
    "ipvlan_nf_input",
];

pub(super) struct HookList(Channel);

impl HookList {
    /// `None` if the kernel cannot list its hooks.
    pub(super) fn open() -> Option<Self> {
        let mut list = Self(Channel::new(NETLINK_NETFILTER));
        let error = list.scan().err().and_then(|it| it.raw_os_error());
        (!error.is_some_and(|code| NFNETLINK_MISSING.contains(&code))).then_some(list)
    }

    /// Returns the first hook function that may act on a packet.
    pub(super) fn scan(&mut self) -> io::Result<Vec<FilterHook>> {
        for family in [Family::IPv4, Family::IPv6] {
            for hook in 0..NF_INET_NUMHOOKS {
                let number = DefaultNla::new(NFNLA_HOOK_HOOKNUM, hook.to_be_bytes().into());
                let message = NetfilterMessageInner::Other {
                    subsys: NFNL_SUBSYS_HOOK.into(),
                    message_type: NFNL_MSG_HOOK_GET,
                    attributes: vec![number],
                };
                let request = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message);
                let read =
                    |entry: &[u8]| classify(&text_attribute(entry, NFNLA_HOOK_FUNCTION_NAME));
                if let Some(found) = self.0.find(request, read)? {
                    return Ok(vec![found]);
                }
            }
        }
        Ok(Vec::new())
    }
}

fn classify(function: &str) -> Option<FilterHook> {
    if IDLE_WITHOUT_RULES.iter().any(|it| function.starts_with(it)) {
        return None;
    }
    Some(match function {
        "nf_hook_run_bpf" => FilterHook::everywhere(BPF_PROGRAM),
        _ if function.contains("conntrack") => FilterHook::everywhere("connection tracking"),
        _ => FilterHook::everywhere(format_args!("the netfilter hook `{function}`")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_counts_unless_it_is_known_to_be_idle() {
        let what = |function| classify(function).map(|it| it.what);
        assert_eq!(what("nft_do_chain_inet"), None);
        assert_eq!(what("ipv4_conntrack_in").unwrap(), "connection tracking");
        assert_eq!(what("vendor_in").unwrap(), "the netfilter hook `vendor_in`");
        assert!(what("").is_some());
    }
}
