//! Asks whether packets wait in a device's qdiscs.

use std::io;

use netlink_packet_route::RouteNetlinkMessage::GetQueueDiscipline;
use netlink_packet_route::tc::TcMessage;
use netlink_sys::protocols::NETLINK_ROUTE;

use super::{Channel, find_nla};

/// The size of `struct tcmsg`, and the offset of its `tcm_ifindex`.
const TCMSG: usize = 20;
const TCM_IFINDEX: usize = 4;
/// The offset of `qlen` in `struct tc_stats`.
const QLEN: usize = 28;

pub struct Backlogs(Channel);

impl Default for Backlogs {
    fn default() -> Self {
        Self(Channel::new(NETLINK_ROUTE))
    }
}

impl Backlogs {
    /// This takes a dump, because older kernels announce a request for one qdisc to all listeners.
    pub fn has_backlog(&mut self, device: u32) -> io::Result<bool> {
        let word =
            |bytes: &[u8], at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let is_busy = |qdisc: &[u8]| {
            (word(qdisc, TCM_IFINDEX)? == device).then_some(())?;
            let stats = find_nla(qdisc.get(TCMSG..)?, libc::TCA_STATS)?;
            (word(stats, QLEN)? > 0).then_some(())
        };
        let all = GetQueueDiscipline(TcMessage::default());
        Ok(self.0.find(all, is_busy)?.is_some())
    }
}
