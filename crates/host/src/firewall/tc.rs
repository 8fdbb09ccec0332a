//! Finds qdiscs that shape traffic, and tc filters.

#[cfg(test)]
mod fuzz;

use std::io;

use netlink_packet_core::NlasIterator;
use netlink_packet_route::RouteNetlinkMessage::{
    self, GetQueueDiscipline, GetTrafficFilter, NewQueueDiscipline,
};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcMessageBuffer, TcOption};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::devices::{DeviceNames, LinkEvents};
use super::scan::Subsystem;
use super::{FilterHook, Place};
use crate::netlink::{Channel, nla_value};

/// Qdiscs that hold packets only while the NIC is busy. Any other may shape, delay or classify.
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
    events: LinkEvents,
    finds_shapers_and_bpf: bool,
}

struct Qdisc {
    device: u32,
    handle: TcHandle,
    is_root: bool,
    kind: String,
    has_max_rate: bool,
}

impl Tc {
    pub(super) fn new(events: LinkEvents) -> Self {
        Self {
            channel: Channel::new(NETLINK_ROUTE),
            events,
            finds_shapers_and_bpf: true,
        }
    }

    pub(super) fn without_shapers_and_bpf(events: LinkEvents) -> Self {
        Self {
            finds_shapers_and_bpf: false,
            ..Self::new(events)
        }
    }

    fn has_filter(&mut self, device: u32, parent: TcHandle) -> io::Result<bool> {
        let mut filters = TcMessage::with_index(device.cast_signed());
        filters.header.parent = parent;
        let counts = |filter: &[u8]| (self.finds_shapers_and_bpf || !is_bpf(filter)).then_some(());
        let first = self.channel.find(GetTrafficFilter(filters), counts)?;
        Ok(first.is_some())
    }
}

impl Subsystem for Tc {
    fn has_changed(&mut self) -> io::Result<bool> {
        Ok(self.events.take())
    }

    fn scan(
        &mut self,
        devices: &DeviceNames,
        _: Option<&[FilterHook]>,
    ) -> io::Result<Vec<FilterHook>> {
        let all = GetQueueDiscipline(TcMessage::default());
        let qdiscs = match self.channel.dump(all, Qdisc::read) {
            // The kernel was built without `NET_SCHED`.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
            qdiscs => qdiscs?,
        };
        let mut found = Vec::new();
        for qdisc in qdiscs {
            // A device that has only just appeared is left for the next scan.
            let Some(name) = devices.get(&qdisc.device) else {
                continue;
            };
            if qdisc.shapes() && self.finds_shapers_and_bpf {
                let what = format!("the {} qdisc on {name}", qdisc.kind);
                found.push(FilterHook::new(Place::Egress(qdisc.device), what));
                continue;
            }
            for (place, parent) in qdisc.filter_hooks() {
                if self.has_filter(qdisc.device, parent)? {
                    let what = format_args!("a tc filter on {name}");
                    found.push(FilterHook::new(place, what));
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

    /// A qdisc from `net.core.default_qdisc` has no handle, so nobody can have configured it.
    fn is_default(&self) -> bool {
        self.handle == TcHandle::UNSPEC
    }

    fn shapes(&self) -> bool {
        let kind = self.kind.as_str();
        let is_plain = PLAIN.contains(&kind) || matches!(kind, "ingress" | "clsact");
        self.has_max_rate || !(is_plain || self.is_default())
    }

    /// The places where this qdisc can hold filters, each with the parent that lists them.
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
            // A filter names its qdisc by handle, and a filter without a handle goes to the root.
            _ if self.is_root || !self.is_default() => vec![(egress, self.handle)],
            _ => Vec::new(),
        }
    }
}

fn is_bpf(filter: &[u8]) -> bool {
    NlasIterator::new(
        filter
            .get(size_of::<TcMessageBuffer>()..)
            .unwrap_or_default(),
    )
    .flatten()
    .any(|attribute| attribute.kind() == libc::TCA_KIND && attribute.value() == b"bpf\0")
}

/// netlink-packet-route leaves fq's options as one opaque attribute.
fn has_max_rate(options: &TcOption) -> bool {
    NlasIterator::new(&nla_value(options))
        .flatten()
        .any(|option| option.kind() == TCA_FQ_FLOW_MAX_RATE && option.value() != UNLIMITED)
}
