//! Where the threads, the interrupts and the frames go.

use std::collections::{BTreeMap, BTreeSet};

use tightwire_config::{Cpus, Dataplane, Interrupts};
use tightwire_host::machine::{
    HUGE_PAGE, HugePages, InterruptCpus, InterruptSurvey, NicSite, QueueInterrupt, Root,
};
use tightwire_io::FastPath;
use tightwire_io::forecast::{Forecast, Frames};

use super::case::Case;
use super::cure::Cure;
use super::report::{Finding, Level, Report, count};
use super::shell::quote;
use crate::Failure;
use crate::daemon::Layout;
use crate::daemon::placement::Placement;

/// `None` if `up` would find no place for its threads.
pub fn check_threads(case: &Case, report: &mut Report) -> Option<Layout> {
    (lay_out(&case.dataplane).map_err(|failure| report.failure(Level::Problem, failure))).ok()
}

fn lay_out(dataplane: &Dataplane) -> Result<Layout, Failure> {
    Layout::choose(dataplane, &FastPath::sites(&dataplane.ports)?)
}

pub fn check_machine(
    case: &Case,
    forecast: &Forecast,
    placement: Option<&Placement>,
    root: &Root,
    report: &mut Report,
) {
    // In the order in which `up` deals the interrupts.
    let nics = forecast.ports.iter().flat_map(|port| &port.nics);
    let nics: BTreeMap<_, _> = nics.map(|it| (it.site.device, it.site.clone())).collect();
    let nics: Vec<_> = nics.into_values().collect();
    let Some(placement) = placement.filter(|_| !nics.is_empty()) else {
        return;
    };
    let survey = InterruptSurvey::of(root, &nics);
    match &placement.interrupts {
        Some(cpus) => check_placed(&survey, cpus, case.is_running(), report),
        None => {
            let on_lanes = Dataplane {
                interrupts: Interrupts::Lanes,
                cpus: case.dataplane.cpus.clone().or(Some(Cpus::Auto)),
                ..case.dataplane.clone()
            };
            let better = lay_out(&on_lanes)
                .ok()
                .and_then(|it| it.placement.interrupts);
            check_left(&survey, better.as_ref(), report);
        }
    }
    if case.dataplane.busy_poll {
        nics.iter().for_each(|nic| check_busy_polling(nic, report));
    }
    let pools: Vec<_> = case.statuses().flat_map(|it| &it.frame_pools).collect();
    if !pools.is_empty() && pools.iter().all(|pool| pool.huge_pages) {
        report.ok("the frames are in huge pages");
    } else if !case.is_running() || !pools.is_empty() {
        check_huge_pages(&forecast.frames, root, report);
    }
}

/// Under a setting that has the gateway move them to `cpus`.
fn check_placed(survey: &InterruptSurvey, cpus: &InterruptCpus, runs: bool, report: &mut Report) {
    if survey.count() == 0 {
        (report.note("the ports' queues have no interrupts of their own to place"))
            .set_in_dataplane(Cure::Interrupts, "interrupts = \"leave\"");
        return;
    }
    let (all, strays) = (count(survey.count(), "interrupt"), survey.moves(cpus));
    if strays.is_empty() {
        report.ok(format_args!("{all} on the CPUs that `interrupts` asks for"));
    } else if runs {
        let text = format_args!(
            "{} of {all} not on the CPUs that `interrupts` asks for",
            strays.len()
        );
        move_by_hand(report.note(text), &strays);
    } else {
        report.ok(format_args!("`up` will place {all}"));
    }
    if survey.has_irqbalance {
        (report.note("irqbalance runs, and moves the interrupts that the gateway places"))
            .run(Cure::StopIrqbalance, "systemctl disable --now irqbalance");
    }
}

/// Under `interrupts = "leave"`. `better` is where `"lanes"` would put them.
fn check_left(survey: &InterruptSurvey, better: Option<&InterruptCpus>, report: &mut Report) {
    let is_spread =
        |cpus: &&InterruptCpus| matches!(cpus, InterruptCpus::OfLanes(it) if it.len() > 1);
    if let Some(((nic, cpu), better)) = survey.crowded().zip(better.filter(is_spread)) {
        let finding = report.note(format_args!("all queues of {nic} interrupt CPU {cpu}"));
        finding.set_in_dataplane(Cure::Interrupts, "interrupts = \"lanes\"");
        if survey.has_irqbalance {
            finding.run(Cure::StopIrqbalance, "systemctl disable --now irqbalance");
        }
        move_by_hand(
            finding.help("or, until the next boot:"),
            &survey.moves(better),
        );
    } else if survey.count() > 0 {
        let keeper = if survey.has_irqbalance {
            "irqbalance"
        } else {
            "the kernel"
        };
        report.ok(format_args!(
            "{} left to {keeper}",
            count(survey.count(), "interrupt")
        ));
    }
}

/// One command for each CPU.
fn move_by_hand(finding: &mut Finding, moves: &[QueueInterrupt]) {
    for cpu in BTreeSet::from_iter(moves.iter().map(|it| it.cpu)) {
        let irqs = moves.iter().filter(|it| it.cpu == cpu);
        let irqs = String::from_iter(irqs.map(|it| format!(" {}", it.irq)));
        finding.run(
            Cure::MoveInterrupts,
            format_args!(
                "for irq in{irqs}; do echo {cpu} > /proc/irq/$irq/smp_affinity_list; done"
            ),
        );
    }
}

fn check_busy_polling(nic: &NicSite, report: &mut Report) {
    if !nic.defers_interrupts() {
        let name = &nic.name;
        let file = |file| quote(format!("/sys/class/net/{name}/{file}"));
        (report.note(format_args!("{name} still interrupts between busy polls")))
            .run(
                Cure::BusyPolling,
                format_args!("echo 2 > {}", file("napi_defer_hard_irqs")),
            )
            .run(
                Cure::BusyPolling,
                format_args!("echo 200000 > {}", file("gro_flush_timeout")),
            );
    }
}

fn check_huge_pages(frames: &[Frames], root: &Root, report: &mut Report) {
    let mut needs = BTreeMap::new();
    for Frames { node, bytes } in frames {
        *needs.entry(*node).or_insert(0) += bytes.div_ceil(HUGE_PAGE);
    }
    for (node, needed) in needs {
        let HugePages { total, free } = HugePages::count(root, node);
        let (pages, place) = (
            count(needed, "huge page"),
            node.map(|it| format!(" on node {it}")),
        );
        let place = place.unwrap_or_default();
        if free >= needed {
            report.ok(format_args!(
                "a start finds the {pages} for its frames{place}"
            ));
            continue;
        }
        let text = format_args!("the frames could use {pages}{place}, and {free} are free");
        let finding = report.note(text);
        if HugePages::are_default(root) {
            let (total, folder) = (total + needed - free, HugePages::folder(node));
            finding.run(
                Cure::HugePages,
                format_args!("echo {total} > /{folder}/nr_hugepages"),
            );
        } else {
            finding.help(
                "that takes default_hugepagesz=2M on the kernel's command line, if no other \
                 program relies on the present size",
            );
        }
    }
}

#[cfg(test)]
mod tests;
