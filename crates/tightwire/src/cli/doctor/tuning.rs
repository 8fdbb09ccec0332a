//! Checks the placement of threads, interrupts and frames.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use tightwire_config::{Cpus, Dataplane, Interrupts};
use tightwire_host::topology::{
    HUGE_PAGE, HugePages, InterruptCpus, InterruptSnapshot, NicLocation, QueueInterrupt, SysRoot,
};
use tightwire_io::FastPath;
use tightwire_io::forecast::{Forecast, Frames};

use super::cure::Cure;
use super::facts::Facts;
use super::report::{Finding, Level, Report, count};
use super::shell::quote;
use crate::Failure;
use crate::daemon::Layout;
use crate::daemon::placement::Placement;

/// Returns `None` if `up` could not place its threads.
pub fn check_threads(facts: &Facts, report: &mut Report) -> Option<Layout> {
    (lay_out(&facts.dataplane).map_err(|failure| report.failure(Level::Problem, failure))).ok()
}

fn lay_out(dataplane: &Dataplane) -> Result<Layout, Failure> {
    Layout::choose(dataplane, &FastPath::locations(&dataplane.ports)?)
}

pub fn check_machine(
    facts: &Facts,
    forecast: &Forecast,
    placement: Option<&Placement>,
    root: &SysRoot,
    report: &mut Report,
) {
    // Sorted by device index, the order in which `up` assigns the interrupts.
    let nics = forecast.ports.iter().flat_map(|port| &port.nics);
    let nics: BTreeMap<_, _> = nics
        .map(|it| (it.location.device, it.location.clone()))
        .collect();
    let nics: Vec<_> = nics.into_values().collect();
    let Some(placement) = placement.filter(|_| !nics.is_empty()) else {
        return;
    };
    let survey = InterruptSnapshot::of(root, &nics);
    match &placement.interrupts {
        Some(cpus) => check_managed(&survey, cpus, facts.is_running(), report),
        None => {
            let on_lanes = Dataplane {
                interrupts: Interrupts::Lanes,
                cpus: facts.dataplane.cpus.clone().or(Some(Cpus::Auto)),
                ..facts.dataplane.clone()
            };
            let better = (lay_out(&on_lanes).ok()).and_then(|it| it.placement.interrupts);
            check_unmanaged(&survey, better.as_ref(), report);
        }
    }
    if facts.dataplane.busy_poll {
        nics.iter().for_each(|nic| check_busy_polling(nic, report));
    }
    let pools: Vec<_> = facts.statuses().flat_map(|it| &it.frame_pools).collect();
    if !pools.is_empty() && pools.iter().all(|pool| pool.huge_pages) {
        report.ok("the frames are in huge pages");
    } else if !facts.is_running() || !pools.is_empty() {
        check_huge_pages(&forecast.frames, root, report);
    }
}

/// For the settings under which the gateway moves the interrupts to `cpus`.
fn check_managed(
    survey: &InterruptSnapshot,
    cpus: &InterruptCpus,
    runs: bool,
    report: &mut Report,
) {
    if survey.count() == 0 {
        (report.note("the ports' queues have no interrupts of their own to place"))
            .set_in_dataplane(Cure::Interrupts, "interrupts = \"leave\"");
        return;
    }
    let (all, misplaced) = (count(survey.count(), "interrupt"), survey.moves(cpus));
    if misplaced.is_empty() {
        report.ok(format_args!("{all} on the CPUs that `interrupts` asks for"));
    } else if runs {
        let wrong = misplaced.len();
        let text = format_args!("{wrong} of {all} not on the CPUs that `interrupts` asks for");
        add_move_commands(report.note(text), &misplaced);
    } else {
        report.ok(format_args!("`up` will place {all}"));
    }
    if survey.has_irqbalance {
        (report.note("irqbalance runs, and moves the interrupts that the gateway places"))
            .run(Cure::StopIrqbalance, "systemctl disable --now irqbalance");
    }
}

/// For `interrupts = "leave"`. `better` is where `"lanes"` would put the interrupts.
fn check_unmanaged(
    survey: &InterruptSnapshot,
    better: Option<&InterruptCpus>,
    report: &mut Report,
) {
    let is_spread =
        |cpus: &&InterruptCpus| matches!(cpus, InterruptCpus::OfLanes(it) if it.len() > 1);
    if let Some(((nic, cpu), better)) = survey.crowded().zip(better.filter(is_spread)) {
        let finding = report.note(format_args!("all queues of {nic} interrupt CPU {cpu}"));
        finding.set_in_dataplane(Cure::Interrupts, "interrupts = \"lanes\"");
        if survey.has_irqbalance {
            finding.run(Cure::StopIrqbalance, "systemctl disable --now irqbalance");
        }
        finding.help("or, until the next boot:");
        add_move_commands(finding, &survey.moves(better));
    } else if survey.count() > 0 {
        let owner = match survey.has_irqbalance {
            true => "irqbalance",
            false => "the kernel",
        };
        let interrupts = count(survey.count(), "interrupt");
        report.ok(format_args!("{interrupts} left to {owner}"));
    }
}

/// One command for each CPU.
fn add_move_commands(finding: &mut Finding, moves: &[QueueInterrupt]) {
    for cpu in BTreeSet::from_iter(moves.iter().map(|it| it.cpu)) {
        let irqs = moves.iter().filter(|it| it.cpu == cpu);
        let irqs = String::from_iter(irqs.map(|it| format!(" {}", it.irq)));
        let command =
            format!("for irq in{irqs}; do echo {cpu} > /proc/irq/$irq/smp_affinity_list; done");
        finding.run(Cure::MoveInterrupts, command);
    }
}

fn check_busy_polling(nic: &NicLocation, report: &mut Report) {
    if !nic.defers_interrupts() {
        let name = &nic.name;
        let finding = report.note(format_args!("{name} still interrupts between busy polls"));
        for (file, value) in [("napi_defer_hard_irqs", 2), ("gro_flush_timeout", 200_000)] {
            let file = quote(format!("/sys/class/net/{name}/{file}"));
            finding.run(Cure::BusyPolling, format_args!("echo {value} > {file}"));
        }
    }
}

fn check_huge_pages(frames: &[Frames], root: &SysRoot, report: &mut Report) {
    let mut needs = BTreeMap::new();
    for Frames { node, bytes } in frames {
        *needs.entry(*node).or_insert(0) += bytes.div_ceil(HUGE_PAGE);
    }
    for (node, needed) in needs {
        let HugePages { total, free } = HugePages::count(root, node);
        let pages = count(needed, "huge page");
        let place = node.map_or(String::new(), |node| format!(" on node {node}"));
        if free >= needed {
            report.ok(format_args!(
                "`up` will find the {pages} for its frames{place}"
            ));
            continue;
        }
        let text = format_args!("the frames could use {pages}{place}, and {free} are free");
        let finding = report.note(text);
        if HugePages::are_default(root) {
            let (total, folder) = (total + needed - free, HugePages::folder(node));
            let command = format_args!("echo {total} > /{folder}/nr_hugepages");
            finding.run(Cure::HugePages, command);
        } else {
            finding.help(
                "that takes default_hugepagesz=2M on the kernel's command line, if no other \
                 program relies on the present size",
            );
        }
    }
}
