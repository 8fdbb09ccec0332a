//! Measures flow offload, with default settings behind masquerade and a stateful firewall.
//!
//! The links are veth without offloads. With offloads, `xdp = "auto"` chooses the kernel path.

use std::time::Duration;

use anyhow::{Context, Result};
use tightwire_benches::{Quartiles, interleave};

use super::Rounds;
use super::rates::{Floods, LARGE, SMALL, decrypting, mpps};
use crate::network::contender::{Contender, Scenario, Variant};
use crate::network::load::{Direction, FloodSpec, Losses, Protocol};
use crate::network::rig::{ETHERNET_MTU, Rig, Trial};
use crate::report::{Axis, Basis, Goal, Study, X};

const DEFAULTS: Variant = Variant::BestPath;
const CHANGING_SECONDS: u8 = 5;

fn rig(contenders: &[Contender], duration: Duration) -> Result<Rig> {
    Rig::on_wires(contenders, duration, ETHERNET_MTU)?.behind_firewall()
}

pub fn one_core(
    study: &mut Study,
    contenders: &[Contender],
    duration: Duration,
    rounds: usize,
) -> Result<()> {
    let mut rig = rig(contenders, duration)?;
    let mut variants = vec![DEFAULTS, Variant::KernelPath];
    let peers = (Contender::COMPETITORS.into_iter()).filter(|it| it.is_wireguard());
    variants.extend(
        peers
            .filter(|it| contenders.contains(it))
            .map(Variant::Standard),
    );
    // Packets of flows that alternate cannot be sent by GSO.
    let alternating = FloodSpec {
        flows: 2,
        ..decrypting(LARGE)
    };
    let specs: [&[_]; 2] = [
        &[LARGE, SMALL],
        &[alternating, decrypting(SMALL), decrypting(LARGE)],
    ];
    let variants = (variants, Scenario::OneCore);
    let rounds = Rounds::run("Behind rules", &mut rig, variants, rounds, |trial| {
        let mut floods = Floods::default();
        for of_direction in specs {
            // A flow's first packets take the kernel path, so the first flood is not counted.
            trial.flood(of_direction[0])?;
            trial.running.allow_kernel_path_so_far()?;
            floods.run(trial, of_direction.iter().copied())?;
            trial.running.check_path()?;
        }
        Ok(floods)
    })?;

    let points = [
        SMALL,
        LARGE,
        decrypting(SMALL),
        decrypting(LARGE),
        alternating,
    ]
    .map(|spec| {
        let verb = match spec.direction {
            Direction::Encrypt => "encrypt",
            Direction::Decrypt => "decrypt",
        };
        let flows = if spec == alternating {
            ", two flows"
        } else {
            ""
        };
        (X::from(format!("{verb} {}{flows}", spec.size)), spec)
    });
    let title = "One core behind masquerade and a stateful firewall, on wires";
    let mut table = rounds.table("firewall", title, Axis::Names("Frames"), "Mpps");
    rounds.fill(&mut table, &points, mpps);
    rounds.note_limits(&mut table, &points);
    study.publish(&table)?;
    for (name, spec) in points {
        let rate = |floods: &Floods| floods.delivered(spec);
        if let Some(best) = rounds.best_competitor(rate) {
            let [ours, theirs] =
                [DEFAULTS, Variant::Standard(best)].map(|it| rounds.values(it, rate));
            let measure = format!("{name} behind rules, over the best competitor ({best})");
            let ratio = Quartiles::of_ratios(&ours, &theirs);
            study.add_target(rounds.basis, measure, Goal::AtLeast(2.5), ratio);
        }
    }
    rig.finish()
}

pub fn connections(study: &mut Study, duration: Duration, rounds: usize) -> Result<()> {
    let mut rig = rig(&[Contender::Tightwire], duration)?;
    let variants = [DEFAULTS, Variant::KernelPath];
    let rates = interleave("Short connections", &variants, rounds, |variant| {
        rig.trial(variant, Scenario::NearOnly, |trial| {
            let rate = trial.connection_rate()?;
            trial.running.allow_kernel_path_so_far()?;
            Ok(rate)
        })
    })?;

    let (title, axis) = ("Short TCP connections behind rules", Axis::Names("Gateway"));
    let mut table = Basis::OnVeth.table("veth-connections", title, axis, "connections/s");
    for (variant, rates) in variants.iter().zip(&rates) {
        table.add(
            "end to end",
            variant.to_string(),
            Quartiles::of(rates.clone()),
        );
    }
    study.publish(&table)?;
    let measure = "short TCP connections behind rules, over the kernel path alone".into();
    let ratio = Quartiles::of_ratios(&rates[0], &rates[1]);
    study.add_target(Basis::OnVeth, measure, Goal::AtLeast(0.9), ratio);
    rig.finish()
}

/// What became of long flows while the rules changed.
struct Outcome {
    fast_share: f64,
    losses: Losses,
    /// The packets that the gateway dropped, for any reason.
    dropped: u64,
}

pub fn rule_changes(study: &mut Study, duration: Duration, rounds: usize) -> Result<()> {
    let mut rig = rig(&[Contender::Tightwire], duration)?;
    let protocols = [Protocol::Udp, Protocol::Tcp];
    let outcomes = interleave("Rule changes", &protocols, rounds, |protocol| {
        rig.trial(DEFAULTS, Scenario::NearOnly, |trial| {
            under_changes(trial, protocol)
        })
    })?;

    let (title, axis) = (
        "Long flows while a rule changes every second",
        Axis::Names("Flows"),
    );
    let mut table = Basis::OnVeth.table("veth-rule-changes", title, axis, "% fast");
    for (name, outcomes) in ["UDP", "TCP"].into_iter().zip(&outcomes) {
        let share = Quartiles::of(outcomes.iter().map(|it| it.fast_share));
        table.add(DEFAULTS, name, share.times(100.0));
        let total = |count: fn(&Outcome) -> u64| outcomes.iter().map(count).sum::<u64>();
        let (sent, reordered) = (total(|it| it.losses.sent), total(|it| it.losses.reordered));
        if sent > 0 {
            table.note(format!("Of {sent} datagrams, {reordered} were overtaken."));
        }
        let mut add_target = |what, goal, value| {
            let measure = format!("{name} while a rule changes every second: {what}");
            study.add_target(Basis::OnVeth, measure, goal, value);
        };
        add_target("share of fast packets", Goal::AtLeast(0.8), share);
        let lost = total(|it| it.losses.lost.max(it.dropped)) as f64;
        add_target("packets lost", Goal::AtMost(0.0), lost.into());
    }
    study.publish(&table)?;
    rig.finish()
}

fn under_changes(trial: &mut Trial, protocol: Protocol) -> Result<Outcome> {
    let status = |trial: &mut Trial| {
        let status = trial.running.allow_kernel_path_so_far()?;
        status.context("only Tightwire has a status")
    };
    let before = status(trial)?;
    let losses = trial.long_flows_under_changes(protocol, CHANGING_SECONDS)?;
    let after = status(trial)?;
    let (packets, drops) = (
        after.packets.since(before.packets),
        after.drops_since(&before),
    );
    if !drops.is_empty() {
        eprintln!("The gateway dropped packets: {drops:?}");
    }
    let [fast, kernel] = [packets.fast, packets.kernel].map(|it| it.total() as f64);
    Ok(Outcome {
        fast_share: fast / (fast + kernel),
        losses,
        dropped: drops.values().sum(),
    })
}
