//! The same packets through Tightwire and through the kernel's WireGuard must have the same effect.
//!
//! ```text
//!        .--- lan0  Linux with its WireGuard  wan0 ---.
//! hosts <                                              > peers A and B, and the Internet
//!        '--- lan0  Linux with Tightwire      wan0 ---'
//! ```
//!
//! The test plays everything but the two gateways, frame by frame.

mod addresses;
mod connection;
mod exceptions;
mod flows;
mod framing;
mod gateways;
mod layout;
mod outer_packet;
mod output;
mod packets;
mod probe;
mod random;
mod random_rules;
mod report;
mod rules;
mod setups;
mod stream;
mod wire;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tightwire_tests::Counts;

use exceptions::Exception;
use gateways::Gateways;
use output::Output;
use probe::Probe;
use setups::Setup;
use stream::{Arrival, Input, Stream};

/// A marker may overtake an output on another path, so a difference must persist for these rounds.
const FURTHER_MARKER_ROUNDS: usize = 4;
/// Sessions are renewed well before a gateway would rekey.
const SESSION_TIME: Duration = Duration::from_secs(60);
const SHOWN_DIFFERENCES: usize = 20;

/// What the fast path did with some of the inputs.
#[derive(Debug, Default)]
struct Share {
    inputs: u64,
    /// The inputs for which kernel WireGuard sent anything.
    with_output: u64,
    fast: Counts,
}

fn assert_gateways_agree(setup: &Setup) {
    let mut pair = Gateways::start(setup);
    let mut session_start = None::<Instant>;
    let mut stream = Stream::new(setup);
    let (mut differences, mut shown_rules) = (Vec::new(), String::new());
    let mut excepted = BTreeMap::<Exception, usize>::new();
    // The first is for the inputs without rules, and the second for those with rules.
    let mut shares = [Share::default(), Share::default()];
    let changes = setup.firewall.changes(setup.seed, pair.device());
    let inputs = setup.inputs / changes.len().max(1);
    for period in 0..changes.len().max(1) {
        let change = changes.get(period);
        let has_rules = change.is_some_and(|it| it.leaves_rules);
        if let Some(change) = change {
            pair.change_rules(change);
        }
        if !has_rules {
            // Conntrack now misses segments. Only Tightwire's entries would later forgive that.
            stream.flows.clear();
        }
        let share = &mut shares[usize::from(has_rules)];
        let before = pair.gateway.status().unwrap().packets;
        for number in period * inputs..(period + 1) * inputs {
            if session_start.is_none_or(|start| start.elapsed() > SESSION_TIME) {
                pair.handshake();
                session_start = Some(Instant::now());
            }
            let input = stream.next_input();
            let outputs = send(&mut pair, &input.arrival);
            stream.flows.observe(&outputs[0]);
            share.inputs += 1;
            share.with_output += u64::from(!outputs[0].is_empty());
            match explain(&mut pair, &input, &outputs) {
                Some(exceptions) => {
                    for exception in exceptions {
                        *excepted.entry(exception).or_default() += 1;
                    }
                }
                None => {
                    if differences.is_empty() {
                        let so_far = changes.iter().take(period + 1);
                        shown_rules = so_far.map(|it| it.script.as_str()).collect();
                    }
                    let mut text = report::difference(number, &input, &outputs);
                    if has_rules && differences.len() < SHOWN_DIFFERENCES {
                        text += &pair.gateway.command(&["flows"]).unwrap().success().unwrap();
                    }
                    differences.push(text);
                }
            }
        }
        let fast = pair.gateway.status().unwrap().packets.since(before).fast;
        share.fast.encrypted += fast.encrypted;
        share.fast.decrypted += fast.decrypted;
    }

    let [without, with] = &shares;
    println!("without rules: {without:?}; with rules: {with:?}; exceptions: {excepted:?}");
    let count = differences.len();
    differences.truncate(SHOWN_DIFFERENCES);
    assert!(
        count == 0,
        "{shown_rules}\n{count} inputs differ:\n\n{}",
        differences.join("\n")
    );
    let percents = [setup.fast_percent, setup.offloaded_percent];
    for (Share { inputs, fast, .. }, percents) in shares.into_iter().zip(percents) {
        let least = percents.map(|percent| percent * inputs / 100);
        assert!(
            fast.encrypted >= least[0] && fast.decrypted >= least[1],
            "the fast path should have sealed and opened {least:?} of {inputs} inputs"
        );
    }
}

/// Returns Linux's and Tightwire's outputs.
fn send(pair: &mut Gateways, arrival: &Arrival) -> [Vec<Output>; 2] {
    let mut probes = [&mut pair.linux, &mut pair.tightwire];
    for probe in &mut probes {
        probe.send(arrival);
    }
    exchange_markers(&mut probes);
    // An anomalous outer packet may move the peer's endpoint, and a later marker moves it back.
    if matches!(arrival, Arrival::Sealed { outer, .. } if outer.anomaly.is_some()) {
        exchange_markers(&mut probes);
    }
    for _ in 0..FURTHER_MARKER_ROUNDS {
        if probes[0].outputs() != probes[1].outputs() {
            exchange_markers(&mut probes);
        }
    }
    probes.map(Probe::take_outputs)
}

/// The exceptions that make the outputs equal, or `None` if none do.
fn explain(
    pair: &mut Gateways,
    input: &Input,
    [linux, tightwire]: &[Vec<Output>; 2],
) -> Option<Vec<Exception>> {
    exceptions::reconcile(&input.arrival, linux, tightwire).or_else(|| {
        if input.is_invalid_segment && tightwire.is_empty() {
            return Some(vec![Exception::InvalidSegment]);
        }
        if input.is_invalid_segment && input.anomalies.contains(&flows::INHERITED_ENTRY) {
            return Some(vec![Exception::LiberalEntry]);
        }
        let (exception, equivalent) = exceptions::equivalent(&input.arrival)?;
        pair.linux.send(&equivalent);
        for _ in 0..=FURTHER_MARKER_ROUNDS {
            exchange_markers(&mut [&mut pair.linux]);
        }
        let others = exceptions::reconcile(&equivalent, &pair.linux.take_outputs(), tightwire)?;
        Some([vec![exception], others].concat())
    })
}

fn exchange_markers(probes: &mut [&mut Probe]) {
    probes.iter_mut().for_each(|probe| probe.send_markers());
    probes.iter_mut().for_each(|probe| probe.await_markers());
}
