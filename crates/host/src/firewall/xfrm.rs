//! Finds out whether there are IPsec policies, from the kernel's counts.

use std::io;

use netlink_packet_xfrm::policy::{DefaultMessage, GetSpdInfoMessage, SpdInfoAttrs};
use netlink_packet_xfrm::{XFRM_USERPOLICY_BLOCK, XfrmMessage};
use netlink_sys::protocols::NETLINK_XFRM;

use super::FilterHook;
use crate::netlink::{Channel, Module};

pub(super) struct Xfrm {
    channel: Channel,
    module: Module,
}

impl Xfrm {
    pub(super) fn new() -> Self {
        Self {
            channel: Channel::new(NETLINK_XFRM),
            module: Module::new("/sys/module/xfrm_user"),
        }
    }

    pub(super) fn scan(&mut self) -> io::Result<Vec<FilterHook>> {
        let channel = &mut self.channel;
        let check = || Ok(has_policy(channel)? || blocks_by_default(channel)?);
        Ok(
            match self.module.request(&[libc::EPROTONOSUPPORT], check)? {
                Some(true) => vec![FilterHook::everywhere("an IPsec (xfrm) policy")],
                _ => Vec::new(),
            },
        )
    }
}

/// Per-socket policies, which every IKE daemon has, are counted separately and do not matter.
fn has_policy(channel: &mut Channel) -> io::Result<bool> {
    let request = XfrmMessage::GetSpdInfo(GetSpdInfoMessage::default());
    channel.get(request, |reply| {
        let XfrmMessage::NewSpdInfo(info) = reply else {
            return None;
        };
        info.nlas.iter().find_map(|attribute| match attribute {
            SpdInfoAttrs::SpdInfo(it) => Some([it.incnt, it.fwdcnt, it.outcnt] != [0; 3]),
            _ => None,
        })
    })
}

fn blocks_by_default(channel: &mut Channel) -> io::Result<bool> {
    let request = XfrmMessage::GetPolicyDefault(DefaultMessage::default());
    channel.get(request, |reply| {
        let XfrmMessage::GetPolicyDefault(DefaultMessage { user_policy }) = reply else {
            return None;
        };
        let verdicts = [user_policy.input, user_policy.forward, user_policy.output];
        Some(verdicts.contains(&XFRM_USERPOLICY_BLOCK))
    })
}
