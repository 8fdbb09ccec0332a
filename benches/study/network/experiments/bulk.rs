//! One TCP connection through two gateways, on each kind of veth and each path.

use std::time::Duration;

use anyhow::Result;

use crate::frame::{Axis, Basis, Goal, Progress, Quartiles, Study, Table, Target};
use crate::network::contender::{Contender, Entrant, HUB_PEERS, Setting};
use crate::network::rig::{Rig, USUAL_MTU};

const JUMBO_MTU: u32 = 9000;
const COPY: Entrant = Entrant::Usual(Contender::Tightwire);
const GO: Entrant = Entrant::Usual(Contender::WireguardGo);

#[derive(Clone, Copy, PartialEq)]
enum Links {
    Offloads,
    Hub,
    Wires,
    Jumbo,
}

type Case = (Links, Entrant);

/// Each with the least ratio of the first case to the second.
const TARGETS: [(&str, f64, Case, Case); 6] = {
    use Entrant::{BestPath, KernelPath};
    use Links::*;
    [
        (
            "with offloads, the kernel path over wireguard-go",
            2.0,
            (Offloads, KernelPath),
            (Offloads, GO),
        ),
        (
            "to a hub, the kernel path over wireguard-go",
            2.0,
            (Hub, KernelPath),
            (Hub, GO),
        ),
        (
            "with offloads, xdp auto over the kernel path",
            0.9,
            (Offloads, BestPath),
            (Offloads, KernelPath),
        ),
        (
            "on wires, xdp auto over wireguard-go",
            1.2,
            (Wires, BestPath),
            (Wires, GO),
        ),
        (
            "on wires, MTU 9000 over 1500, xdp auto",
            2.5,
            (Jumbo, BestPath),
            (Wires, BestPath),
        ),
        (
            "on wires, MTU 9000 over 1500, xdp copy",
            2.5,
            (Jumbo, COPY),
            (Wires, COPY),
        ),
    ]
};

impl Links {
    const ALL: [Self; 4] = [Self::Offloads, Self::Hub, Self::Wires, Self::Jumbo];

    fn name(self) -> &'static str {
        ["offloads", "offloads, hub", "wires", "wires, MTU 9000"][self as usize]
    }

    fn rig(self, contenders: &[Contender], duration: Duration) -> Result<Rig> {
        match self {
            Self::Offloads | Self::Hub => Rig::with_offloads(contenders, duration),
            Self::Wires => Rig::on_wires(contenders, duration, USUAL_MTU),
            Self::Jumbo => Rig::on_wires(contenders, duration, JUMBO_MTU),
        }
    }

    fn entrants(self) -> &'static [Entrant] {
        use Entrant::{BestPath, KernelPath};
        const ROUTER: Entrant = Entrant::Usual(Contender::Router);
        match self {
            Self::Hub => &[KernelPath, GO],
            _ => &[BestPath, COPY, KernelPath, GO, ROUTER],
        }
    }

    fn setting(self) -> Setting {
        match self {
            Self::Hub => Setting::Hub,
            _ => Setting::EndToEnd,
        }
    }
}

pub fn run(
    study: &mut Study,
    contenders: &[Contender],
    duration: Duration,
    rounds: usize,
) -> Result<()> {
    let cases = Links::ALL.map(|links| links.entrants().iter().map(move |&it| (links, it)));
    let mut cases: Vec<Case> = cases.into_iter().flatten().collect();
    cases.retain(|(_, entrant)| contenders.contains(&entrant.contender()));
    let rates = measure(&cases, contenders, duration, rounds)?;

    let axis = Axis::Names("Gateways");
    let mut table = Table::new("veth-bulk", "Bulk TCP, by links and path", axis, "Gbit/s");
    for ((links, entrant), rates) in cases.iter().zip(&rates) {
        let spread = Quartiles::of(rates.clone());
        table.add(links.name(), entrant.to_string(), spread, Basis::OnVeth);
    }
    table.note(format!(
        "Plain \"Tightwire\" has xdp = \"copy\". The hub is the far gateway: it has {HUB_PEERS} \
         peers, of which one sends, and masquerades them."
    ));
    study.publish(&table)?;

    let of = |case| Some(&rates[cases.iter().position(|&it| it == case)?]);
    for (measure, least, ours, other) in TARGETS {
        if let Some((ours, other)) = of(ours).zip(of(other)) {
            study.judge(Target {
                measure: format!("TCP {measure}"),
                goal: Goal::AtLeast(least),
                ratio: Quartiles::of_ratios(ours, other),
                basis: Basis::OnVeth,
            });
        }
    }
    Ok(())
}

/// In Gbit/s, by case and round. Every round has all cases, so that a noisy spell hits all alike.
fn measure(
    cases: &[Case],
    contenders: &[Contender],
    duration: Duration,
    rounds: usize,
) -> Result<Vec<Vec<f64>>> {
    let rigs = Links::ALL.iter().map(|it| it.rig(contenders, duration));
    let mut rigs: Vec<_> = rigs.collect::<Result<_>>()?;
    let mut progress = Progress::new("Bulk TCP", rounds * cases.len());
    let mut rates = vec![Vec::new(); cases.len()];
    for round in 1..=rounds {
        let mut turns = Vec::from_iter(cases.iter().zip(&mut rates));
        // A turn may feel how Linux cleans up after the one before.
        if round % 2 == 0 {
            turns.reverse();
        }
        for (&(links, entrant), rates) in turns {
            let name = links.name();
            progress.step(format_args!("round {round} of {rounds}, {name}, {entrant}"));
            let rig = &mut rigs[links as usize];
            rates.push(rig.turn(entrant, links.setting(), |turn| turn.tcp_rate())? / 1e9);
        }
    }
    rigs.into_iter().try_for_each(Rig::finish)?;
    Ok(rates)
}
