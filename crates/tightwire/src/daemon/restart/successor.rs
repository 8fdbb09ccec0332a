//! The start of the process's new program, while the stand-in forwards.
//!
//! The signals that the supervisor acts on stay blocked meanwhile, so that they outlast a
//! [fallback](super::fallback).

use tightwire_config::Overrides;

use super::fallback::{Attempt, Fallback, Programs};
use super::handover::Received;
use super::{Channel, Handover, Memfd, ProcessRecord, Program, StandIn};
use crate::Failure;
use crate::api::control_socket::Client;
use crate::api::gate::{self, Closed};
use crate::api::metrics;
use crate::daemon::control::Absent;
use crate::daemon::start::{self, Threads};
use crate::daemon::supervisor::{Arrival, Beginning, ManagedTunnel, Operation, Supervisor};
use crate::daemon::{Launched, advice};

/// What a failed start must not drop: the next attempt finds the same files and clients.
struct Pending {
    fallback: Fallback,
    snapshot: Option<Memfd>,
    gates: [Closed; 2],
}

pub(super) fn run(
    received: Received,
    record: ProcessRecord,
    overrides: Overrides,
) -> Result<(), Failure> {
    let Received {
        handover,
        memfd,
        descriptors,
        attempt,
    } = received;
    let program = Program::inherit(record.program.clone().into());
    if !(descriptors.get(record.stand_in.1)).is_some_and(|it| attempt.is_worthwhile(it)) {
        return Err(Failure::new(
            "no program could take over from the stand-in",
            "the log has the causes; the leak guard stays, and the next start takes over",
        ));
    }
    let programs = Programs {
        new: handover.program,
        old: record.old_program,
    };
    let mut pending = Some(Pending {
        fallback: Fallback::arm(attempt.clone(), programs, memfd, descriptors),
        snapshot: None,
        gates: [&gate::WG, &gate::OTHERS].map(|it| it.close()),
    });
    let inherited = (handover, record, attempt);
    let served = crate::daemon::serve(|| launch(inherited, program, overrides, &mut pending));
    match (served, &pending) {
        (Err(failure), Some(pending)) => pending.fallback.take(failure),
        (served, _) => served,
    }
}

/// Empties `slot` when nothing can fail any more.
fn launch(
    (handover, mut record, attempt): (Handover, ProcessRecord, Attempt),
    program: Program,
    overrides: Overrides,
    slot: &mut Option<Pending>,
) -> Result<Launched, Failure> {
    let pending = slot.as_mut().expect("a start begins with its fallback");
    let mut descriptors = pending.fallback.descriptors()?;
    let snapshot = (pending.snapshot).insert(descriptors.take(handover.snapshot)?.into());
    let channel = Channel::from(descriptors.take(record.stand_in.1)?);
    let client = record.client.map(|it| descriptors.take(it)).transpose()?;
    let (threads, channels) = Threads::start()?;

    let (config, mut tunnels) =
        super::load(&handover, &overrides, &super::read_snapshot(snapshot))?;
    let sources = record.sources(handover.paths(), overrides, &mut descriptors)?;
    if record.outcome.operation == Operation::Restart {
        record.outcome.warnings.extend(config.warnings);
    }
    record.outcome.note(attempt.outcome());
    let inherited = record.metrics.map(|it| descriptors.take(it)).transpose()?;
    let inherited = inherited.filter(|_| handover.metrics == config.metrics.map(|it| it.listen));
    let metrics = inherited.map(metrics::Listener::from).or_else(|| {
        let bound = metrics::Listener::bind(config.metrics?.listen);
        record.outcome.note(bound)
    });
    // Where these differ from the files, the next reload tries again.
    let process = (
        attempt.dataplane(config.dataplane, record.old_dataplane),
        config.metrics.filter(|_| metrics.is_some()),
    );

    let (mut dns, mut records) = (Vec::new(), Vec::new());
    for (tunnel, (managed, record)) in tunnels.iter_mut().zip(handover.tunnels) {
        managed.serve(tunnel, &threads.server, &mut descriptors)?;
        dns.push((!managed.is_starting()).then(|| managed.dns()));
        records.push(record);
    }
    let mut dataplane = process.0.clone();
    let (layout, locations) = start::choose_layout(&mut dataplane)?;
    let nics = record.nics.map_links(|link| descriptors.take(link))?;
    let (records, layout) = (tunnels.iter().zip(records), (&dataplane, layout));
    let mut control = super::prepare(records, layout, nics, &mut descriptors, channels)?;
    control.import_flows(record.flows);
    advice::on_dataplane(&dataplane);
    advice::on_busy_polling(&dataplane, &locations);
    start::serve_clients(&mut tunnels, metrics.as_ref(), &threads.server)?;

    let gates = slot.take().expect("only this line empties the slot").gates;
    drop(descriptors);
    tunnels.iter_mut().for_each(ManagedTunnel::own_sockets);
    control.add_readers();
    let taken = control.take_over(&channel, Absent::CallPeers);
    record.outcome.warnings.extend(taken.unwrap_or_else(Some));
    channel.report(Ok(None));

    let arrival = Arrival {
        stand_in: StandIn::inherit(record.stand_in.0, channel),
        gates,
        dns,
        outcome: record.outcome,
        client: client.map(Client::inherit),
    };
    let supervisor = Supervisor::new(&threads, tunnels, sources, process, metrics, program);
    let thread = threads.supervise(supervisor, Beginning::Restart(Box::new(arrival)));
    Ok((control, thread))
}
