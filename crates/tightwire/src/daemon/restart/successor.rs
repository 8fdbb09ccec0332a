//! The start of the process's new program, while the stand-in forwards.
//!
//! The stand-in has checked all this a moment ago. A failure now ends the process as a crash would,
//! so whatever need not be fatal is only reported.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tightwire_config::{Config, Overrides};

use super::{Descriptors, Handover, ProcessRecord, Program, StandIn, time_to_prepare};
use crate::Failure;
use crate::api::control_socket::Client;
use crate::api::{gate, metrics};
use crate::daemon::start::{self, Threads};
use crate::daemon::supervisor::{Arrival, Beginning, ManagedTunnel, Operation, Supervisor};
use crate::daemon::{Launched, advice, hooks};

/// How long a file may stay unreadable that the stand-in could read. An editor may be writing it.
const FILE_TIMEOUT: Duration = Duration::from_secs(30);
const FILE_RETRY: Duration = Duration::from_millis(500);

pub(super) fn launch(
    handover: Handover,
    mut record: ProcessRecord,
    mut descriptors: Descriptors,
    overrides: Overrides,
) -> Result<Launched, Failure> {
    let program = Program::inherit(record.program.clone().into());
    let gates = [&gate::WG, &gate::OTHERS].map(|it| it.close(0));
    let (id, channel) = record.stand_in;
    let stand_in = StandIn::inherit(id, descriptors.take(channel)?.into());
    let client = record.client.map(|it| descriptors.take(it)).transpose()?;
    let (threads, channels) = Threads::start()?;

    let (config, mut tunnels) = load_patiently(&handover, &overrides)?;
    let sources = record.sources(handover.paths(), overrides, &mut descriptors)?;
    if record.outcome.operation == Operation::Restart {
        record.outcome.warnings.extend(config.warnings);
    }
    let inherited = record.metrics.map(|it| descriptors.take(it)).transpose()?;
    let inherited = inherited.filter(|_| handover.metrics == config.metrics.map(|it| it.listen));
    let metrics = inherited.map(metrics::Listener::from).or_else(|| {
        let bound = metrics::Listener::bind(config.metrics?.listen);
        record.outcome.note(bound)
    });
    // If the address could not be bound, the next reload tries again.
    let process = (
        config.dataplane,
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

    let channel = stand_in.channel();
    let sessions = channel.ask_for_sessions(time_to_prepare(control.count_peers()));
    (record.outcome.warnings).extend(control.take_over(sessions, true));
    channel.report(Ok(None));

    let supervisor = Supervisor {
        server: Arc::clone(&threads.server),
        requests: threads.requests.clone(),
        tunnels,
        sources,
        process,
        metrics,
        program,
    };
    let arrival = Arrival {
        stand_in,
        gates,
        dns,
        outcome: record.outcome,
        client: client.map(Client::inherit),
    };
    let thread = threads.supervise(supervisor, Beginning::Restart(Box::new(arrival)));
    Ok((control, thread))
}

fn load_patiently(
    handover: &Handover,
    overrides: &Overrides,
) -> Result<(Config, Vec<ManagedTunnel>), Failure> {
    let deadline = Instant::now() + FILE_TIMEOUT;
    loop {
        match super::load(handover, overrides) {
            Err(failure) if Instant::now() < deadline && !hooks::has_stop_signal() => {
                tracing::warn!(target: "recurring", "the restart waits for its files: {failure}");
                thread::sleep(FILE_RETRY);
            }
            loaded => return loaded,
        }
    }
}
