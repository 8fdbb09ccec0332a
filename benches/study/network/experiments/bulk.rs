//! Measures one TCP connection through two gateways, on each kind of veth and each path.

use std::time::Duration;

use anyhow::Result;
use tightwire_benches::{Quartiles, interleave};

use crate::network::contender::{Contender, HUB_PEERS, Scenario, Variant};
use crate::network::rig::{ETHERNET_MTU, Rig};
use crate::report::{Axis, Basis, Goal, Study};
use Links::{Hub, Jumbo, Offloads, Wires};

const JUMBO_MTU: u32 = 9000;
const AUTO: Variant = Variant::BestPath;
const KERNEL: Variant = Variant::KernelPath;
const COPY: Variant = Variant::Standard(Contender::Tightwire);
const GO: Variant = Variant::Standard(Contender::WireguardGo);

#[derive(Clone, Copy, PartialEq)]
enum Links {
    Offloads,
    /// Like `Offloads`, with a hub as the far gateway.
    Hub,
    /// veth without offloads, which carries the frames that a cable would.
    Wires,
    Jumbo,
}

type Case = (Links, Variant);

/// Each target has the minimum ratio of its first case to its second.
#[rustfmt::skip]
const TARGETS: [(&str, f64, Case, Case); 11] = [
    ("with offloads, xdp auto over wireguard-go", 2.2, (Offloads, AUTO), (Offloads, GO)),
    ("to a hub, the kernel path over wireguard-go", 2.0, (Hub, KERNEL), (Hub, GO)),
    ("with offloads, xdp auto over the kernel path", 0.95, (Offloads, AUTO), (Offloads, KERNEL)),
    ("with offloads, xdp auto over copy", 0.95, (Offloads, AUTO), (Offloads, COPY)),
    ("on wires, xdp auto over wireguard-go", 1.4, (Wires, AUTO), (Wires, GO)),
    ("on wires, xdp auto over the kernel path", 0.95, (Wires, AUTO), (Wires, KERNEL)),
    ("on wires, xdp auto over copy", 0.95, (Wires, AUTO), (Wires, COPY)),
    ("at MTU 9000, xdp auto over the kernel path", 0.95, (Jumbo, AUTO), (Jumbo, KERNEL)),
    ("at MTU 9000, xdp auto over copy", 0.95, (Jumbo, AUTO), (Jumbo, COPY)),
    ("on wires, MTU 9000 over 1500, xdp auto", 2.5, (Jumbo, AUTO), (Wires, AUTO)),
    ("on wires, MTU 9000 over 1500, xdp copy", 2.5, (Jumbo, COPY), (Wires, COPY)),
];

impl Links {
    const ALL: [Self; 4] = [Self::Offloads, Self::Hub, Self::Wires, Self::Jumbo];

    fn name(self) -> &'static str {
        ["offloads", "offloads, hub", "wires", "wires, MTU 9000"][self as usize]
    }

    fn rig(self, contenders: &[Contender], duration: Duration) -> Result<Rig> {
        match self {
            Self::Offloads | Self::Hub => Rig::with_offloads(contenders, duration),
            Self::Wires => Rig::on_wires(contenders, duration, ETHERNET_MTU),
            Self::Jumbo => Rig::on_wires(contenders, duration, JUMBO_MTU),
        }
    }

    fn variants(self) -> &'static [Variant] {
        const ROUTER: Variant = Variant::Standard(Contender::Router);
        match self {
            Self::Hub => &[KERNEL, GO],
            _ => &[AUTO, COPY, KERNEL, GO, ROUTER],
        }
    }

    fn scenario(self) -> Scenario {
        match self {
            Self::Hub => Scenario::Hub,
            _ => Scenario::EndToEnd,
        }
    }
}

pub fn run(
    study: &mut Study,
    contenders: &[Contender],
    duration: Duration,
    rounds: usize,
) -> Result<()> {
    let cases = Links::ALL.map(|links| links.variants().iter().map(move |&it| (links, it)));
    let mut cases: Vec<Case> = cases.into_iter().flatten().collect();
    cases.retain(|(_, variant)| contenders.contains(&variant.contender()));
    let rigs = Links::ALL.iter().map(|it| it.rig(contenders, duration));
    let mut rigs: Vec<_> = rigs.collect::<Result<_>>()?;
    let rates = interleave("Bulk TCP", &cases, rounds, |(links, variant)| {
        let rig = &mut rigs[links as usize];
        Ok(rig.trial(variant, links.scenario(), |trial| trial.tcp_rate())? / 1e9)
    })?;
    rigs.into_iter().try_for_each(Rig::finish)?;

    let axis = Axis::Names("Gateways");
    let mut table = Basis::OnVeth.table("veth-bulk", "Bulk TCP, by links and path", axis, "Gbit/s");
    for ((links, variant), rates) in cases.iter().zip(&rates) {
        let quartiles = Quartiles::of(rates.clone());
        table.add(links.name(), variant.to_string(), quartiles);
    }
    table.note(format!(
        "Plain \"Tightwire\" has xdp = \"copy\". The hub is the far gateway: it has {HUB_PEERS} \
         peers, of which one sends, and masquerades them."
    ));
    study.publish(&table)?;

    let of = |case| Some(&rates[cases.iter().position(|&it| it == case)?]);
    for (measure, min, ours, other) in TARGETS {
        if let Some((ours, other)) = of(ours).zip(of(other)) {
            let measure = format!("TCP {measure}");
            let ratio = Quartiles::of_ratios(ours, other);
            study.add_target(Basis::OnVeth, measure, Goal::AtLeast(min), ratio);
        }
    }
    Ok(())
}
