//! The survey of ports that have no sockets yet.

use std::collections::BTreeMap;

use tightwire_dataplane::Threads;
use tightwire_host::netlink::{Elsewhere, Link};

use super::ambiguity::{self, Ambiguity};
use crate::driver::Driver;
use crate::fast_path::bind::Plan;
use crate::fast_path::groups::{self, GroupPlan, Member};
use crate::fast_path::stack::Port;
use crate::forecast::{Forecast, Frames, Hindrance, NicForecast, PortForecast};
use crate::xsk::{Class, Shape, fill_level};
use crate::{FastPath, Mode};

impl FastPath {
    /// What [`Self::open`] would find for the named ports. It changes nothing.
    pub fn forecast(
        links: &BTreeMap<u32, Link>,
        names: &[String],
        threads: Threads,
        insist: Option<Mode>,
    ) -> Forecast {
        let elsewhere = Elsewhere::find(links);
        let ports = names.iter().map(|name| port(links, &elsewhere, name));
        let mut ports: Vec<_> = ports.collect();
        for nic in ports.iter_mut().flat_map(|port| &mut port.nics) {
            nic.left_to_linux.take_if(|_| insist.is_some());
        }
        let best = insist.unwrap_or(Mode::ZeroCopy);
        let nics = ports.iter().flat_map(|port| &port.nics);
        let nics: BTreeMap<_, _> = nics.map(|nic| (nic.site.device, nic)).collect();
        let frames = frames(&Vec::from_iter(nics.into_values()), threads, best);
        Forecast { ports, frames }
    }
}

fn port(links: &BTreeMap<u32, Link>, elsewhere: &Elsewhere, name: &str) -> PortForecast {
    let port = Port::find(links, name);
    let nic = |link: &&Link| {
        let mut nic = NicForecast::of(link, Plan::of(link).site());
        let driver = Driver::of(&link.name);
        let hidden = ambiguity::hidden_tags(links, elsewhere, &port.stacks[0], link, &driver);
        let shared =
            (port.stacks.iter()).find_map(|it| ambiguity::shared_mac(elsewhere, it.device));
        let shared = shared.map(|reason| Ambiguity { reason, cure: None });
        for Ambiguity { reason, cure } in hidden.into_iter().chain(shared) {
            (nic.hindrances).push(Hindrance::Ambiguity { reason, cure });
        }
        nic
    };
    PortForecast {
        name: name.into(),
        devices: port.stacks.iter().map(|it| it.device.index).collect(),
        nics: port.nics.iter().map(nic).collect(),
        refusal: port.refusal,
    }
}

/// As they would be once every hindrance that has a cure is gone.
fn frames(nics: &[&NicForecast], threads: Threads, best: Mode) -> Vec<Frames> {
    let mtu = |nic: &NicForecast| match nic.hindrances.first() {
        Some(Hindrance::Mtu(limit)) => limit.most,
        _ => nic.mtu,
    };
    let mode = |nic: &NicForecast| nic.no_zero_copy.as_ref().map_or(best, |_| Mode::Copy);
    let member = |nic: &&NicForecast| Member {
        class: Some(Class::of(mode(nic), mtu(nic)))
            .filter(|_| !nic.hindrances.contains(&Hindrance::NoXdp) && nic.left_to_linux.is_none()),
        node: nic.site.node,
        queues: nic.site.queues,
    };
    let members: Vec<_> = nics.iter().map(member).collect();
    let drivers: Vec<_> = nics.iter().map(|nic| Driver::named(&nic.driver)).collect();
    let of_group = |GroupPlan {
                        class,
                        node,
                        queues,
                    }| {
        let Class { mode, .. } = class;
        let alike = (0..nics.len()).filter(|&it| members[it].class == Some(class));
        let shape = Shape::common(mode, alike.map(|it| (&drivers[it], mtu(nics[it]))));
        let ring = |place: usize| nics[place].ring.filter(|_| mode == Mode::ZeroCopy);
        let levels = queues
            .iter()
            .map(|it| fill_level(ring(it.1).map_or(0, |it| it.0 as usize)));
        let senders = queues.iter().filter(|it| (it.0 as usize) < threads.lanes);
        let bytes = shape.layout(senders.count(), levels.sum(), threads).bytes();
        Frames { node, bytes }
    };
    groups::plan(&members).into_iter().map(of_group).collect()
}
