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
mod exceptions;
mod framing;
mod gateways;
mod outer_packet;
mod output;
mod packets;
mod probe;
mod random;
mod report;
mod rules;
mod setups;
mod stream;
mod wire;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use exceptions::Exception;
use gateways::Gateways;
use output::Output;
use probe::Probe;
use setups::Setup;
use stream::{Arrival, Stream};

const INPUTS: usize = 2000;
/// A marker may overtake an output on another path, so a difference must persist for these rounds.
const FURTHER_MARKER_ROUNDS: usize = 4;
/// Sessions are renewed well before a gateway would rekey.
const SESSION_TIME: Duration = Duration::from_secs(60);
const SHOWN_DIFFERENCES: usize = 20;

fn assert_gateways_agree(setup: &Setup) {
    let mut pair = Gateways::start(setup);
    pair.handshake();
    let mut session_start = Instant::now();
    let mut differences = Vec::new();
    let mut excepted = BTreeMap::<Exception, usize>::new();
    for (number, input) in Stream::new(setup).take(INPUTS).enumerate() {
        let share = INPUTS / setup.rule_sets.len();
        if number % share == 0 && setup.has_rules() {
            pair.load_rules(setup.rule_sets[number / share]);
        }
        if session_start.elapsed() > SESSION_TIME {
            pair.handshake();
            session_start = Instant::now();
        }
        match compare(&mut pair, &input.arrival) {
            Ok(exceptions) => {
                for exception in exceptions {
                    *excepted.entry(exception).or_default() += 1;
                }
            }
            Err(outputs) => differences.push(report::difference(number, &input, &outputs)),
        }
    }

    let fast = pair.gateway.status().unwrap().packets.fast;
    println!("{INPUTS} inputs; fast path: {fast:?}; exceptions: {excepted:?}");
    let count = differences.len();
    differences.truncate(SHOWN_DIFFERENCES);
    assert!(
        count == 0,
        "{count} inputs differ:\n\n{}",
        differences.join("\n")
    );
    let least = setup
        .fast_percent
        .map(|percent| percent * INPUTS as u64 / 100);
    if setup.rule_sets.iter().all(|set| !set.is_empty()) {
        assert_eq!(fast.total(), 0);
    }
    assert!(
        fast.encrypted >= least[0] && fast.decrypted >= least[1],
        "the fast path should have sealed and opened {least:?}"
    );
}

/// Returns the exceptions that make the outputs equal, or else Linux's and Tightwire's outputs.
fn compare(pair: &mut Gateways, arrival: &Arrival) -> Result<Vec<Exception>, [Vec<Output>; 2]> {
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
    let [linux, tightwire] = probes.map(Probe::take_outputs);
    let exceptions = exceptions::reconcile(arrival, &linux, &tightwire).or_else(|| {
        let (exception, equivalent) = exceptions::equivalent(arrival)?;
        pair.linux.send(&equivalent);
        for _ in 0..=FURTHER_MARKER_ROUNDS {
            exchange_markers(&mut [&mut pair.linux]);
        }
        let others = exceptions::reconcile(&equivalent, &pair.linux.take_outputs(), &tightwire)?;
        Some([vec![exception], others].concat())
    });
    exceptions.ok_or([linux, tightwire])
}

fn exchange_markers(probes: &mut [&mut Probe]) {
    probes.iter_mut().for_each(|probe| probe.send_markers());
    probes.iter_mut().for_each(|probe| probe.await_markers());
}
