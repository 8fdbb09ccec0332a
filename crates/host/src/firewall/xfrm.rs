//! IPsec policies. The kernel counts them, so none is listed.

use std::io;

use netlink_packet_xfrm::policy::{DefaultMessage, GetSpdInfoMessage, SpdInfoAttrs};
use netlink_packet_xfrm::{XFRM_USERPOLICY_BLOCK, XfrmMessage};
use netlink_sys::protocols::NETLINK_XFRM;

use super::FilterHook;
use super::module::Module;
use crate::netlink::Channel;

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

    pub(super) fn survey(&mut self) -> io::Result<Vec<FilterHook>> {
        let channel = &mut self.channel;
        let question = || Ok(has_policy(channel)? || blocks_by_default(channel)?);
        Ok(match self.module.ask(&[libc::EPROTONOSUPPORT], question)? {
            Some(true) => vec![FilterHook::everywhere("an IPsec (xfrm) policy")],
            _ => Vec::new(),
        })
    }
}

/// Those of single sockets, as every IKE daemon has them, are counted apart.
fn has_policy(channel: &mut Channel) -> io::Result<bool> {
    channel.get(
        XfrmMessage::GetSpdInfo(GetSpdInfoMessage::default()),
        |answer| {
            let XfrmMessage::NewSpdInfo(info) = answer else {
                return None;
            };
            info.nlas.iter().find_map(|attribute| match attribute {
                SpdInfoAttrs::SpdInfo(counts) => {
                    Some([counts.incnt, counts.fwdcnt, counts.outcnt] != [0; 3])
                }
                _ => None,
            })
        },
    )
}

fn blocks_by_default(channel: &mut Channel) -> io::Result<bool> {
    channel.get(
        XfrmMessage::GetPolicyDefault(DefaultMessage::default()),
        |answer| {
            let XfrmMessage::GetPolicyDefault(DefaultMessage {
                user_policy: verdicts,
            }) = answer
            else {
                return None;
            };
            Some(
                [verdicts.input, verdicts.forward, verdicts.output]
                    .contains(&XFRM_USERPOLICY_BLOCK),
            )
        },
    )
}
