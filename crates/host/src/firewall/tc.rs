//! Qdiscs and tc filters.

#[cfg(test)]
mod fuzz;

use std::io;

use netlink_packet_core::{Nla, NlasIterator};
use netlink_packet_route::RouteNetlinkMessage::{
    self, GetQueueDiscipline, GetTrafficFilter, NewQueueDiscipline,
};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::devices::Names;
use super::events::Events;
use super::survey::Subsystem;
use super::{FilterHook, Place};
use crate::netlink::Channel;

/// These only hold packets while the NIC is busy. Any other kind may shape, delay or classify.
const PLAIN: [&str; 9] = [
    "bfifo",
    "codel",
    "fq",
    "fq_codel",
    "mq",
    "noqueue",
    "pfifo",
    "pfifo_fast",
    "pfifo_head_drop",
];
const TCA_FQ_FLOW_MAX_RATE: u16 = 7;
const UNLIMITED: [u8; 4] = u32::MAX.to_ne_bytes();

pub(super) struct Tc {
    channel: Channel,
    events: Events,
}

struct Qdisc {
    device: u32,
    handle: TcHandle,
    is_root: bool,
    kind: String,
    has_max_rate: bool,
}

impl Tc {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            channel: Channel::new(NETLINK_ROUTE),
            // A device that goes up or down, or changes its queues, swaps qdiscs without a tc event.
            events: Events::subscribe(NETLINK_ROUTE, &[libc::RTNLGRP_TC, libc::RTNLGRP_LINK])?,
        })
    }

    fn has_filter(&mut self, device: u32, parent: TcHandle) -> io::Result<bool> {
        let mut filters = TcMessage::with_index(device.cast_signed());
        filters.header.parent = parent;
        self.channel.has_any(GetTrafficFilter(filters))
    }
}

impl Subsystem for Tc {
    fn has_changed(&mut self) -> io::Result<bool> {
        Ok(self.events.take())
    }

    fn survey(&mut self, devices: &Names) -> io::Result<Vec<FilterHook>> {
        let qdiscs = match self
            .channel
            .dump(GetQueueDiscipline(TcMessage::default()), Qdisc::read)
        {
            // The kernel was built without `NET_SCHED`.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
            qdiscs => qdiscs?,
        };
        let mut found = Vec::new();
        for qdisc in qdiscs {
            // The next survey knows a device that has only just appeared.
            let Some(name) = devices.get(&qdisc.device) else {
                continue;
            };
            if qdisc.shapes() {
                let what = format!("the {} qdisc on {name}", qdisc.kind);
                found.push(FilterHook::new(Place::Egress(qdisc.device), what));
                continue;
            }
            for (place, parent) in qdisc.filter_hooks() {
                if self.has_filter(qdisc.device, parent)? {
                    found.push(FilterHook::new(
                        place,
                        format_args!("a tc filter on {name}"),
                    ));
                }
            }
        }
        Ok(found)
    }
}

impl Qdisc {
    fn read(message: RouteNetlinkMessage) -> Option<Self> {
        let NewQueueDiscipline(message) = message else {
            return None;
        };
        let (mut kind, mut options) = Default::default();
        for attribute in message.attributes {
            match attribute {
                TcAttribute::Kind(text) => kind = text,
                TcAttribute::Options(list) => options = list,
                _ => {}
            }
        }
        Some(Self {
            device: message.header.index.cast_unsigned(),
            handle: message.header.handle,
            is_root: message.header.parent == TcHandle::ROOT,
            has_max_rate: kind == "fq" && options.iter().any(has_max_rate),
            kind,
        })
    }

    /// What `net.core.default_qdisc` chose has no handle, and so nobody can have set it up.
    fn is_default(&self) -> bool {
        self.handle == TcHandle::UNSPEC
    }

    fn shapes(&self) -> bool {
        let kind = self.kind.as_str();
        let is_plain = PLAIN.contains(&kind) || matches!(kind, "ingress" | "clsact");
        self.has_max_rate || !(is_plain || self.is_default())
    }

    /// Where it can hold filters, and the parent under which those are listed.
    fn filter_hooks(&self) -> Vec<(Place, TcHandle)> {
        let (ingress, egress) = (Place::Ingress(self.device), Place::Egress(self.device));
        let class = |minor| TcHandle {
            minor,
            ..self.handle
        };
        match self.kind.as_str() {
            "ingress" => vec![(ingress, self.handle)],
            "clsact" => vec![
                (ingress, class(TcHandle::MIN_INGRESS)),
                (egress, class(TcHandle::MIN_EGRESS)),
            ],
            "noqueue" => Vec::new(),
            // A filter names its qdisc by the handle, and without one it goes to the root.
            _ if self.is_root || !self.is_default() => vec![(egress, self.handle)],
            _ => Vec::new(),
        }
    }
}

/// The crate leaves fq's options as one opaque attribute.
fn has_max_rate(options: &TcOption) -> bool {
    let mut bytes = vec![0; options.value_len()];
    options.emit_value(&mut bytes);
    NlasIterator::new(&bytes)
        .flatten()
        .any(|option| option.kind() == TCA_FQ_FLOW_MAX_RATE && option.value() != UNLIMITED)
}
