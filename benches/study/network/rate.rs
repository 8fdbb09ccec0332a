//! One measurement of one contender's rate.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tightwire_testbed::network::LAN;
use tightwire_testbed::traffic::{Flood, UdpFrame, pattern};
use tightwire_testbed::{Gateway, Packets};

use super::contender::{Contender, Running};
use super::counter::Counter;
use super::rig::{Bench, Rig};

const ETHERNET_HEADER: usize = 14;
const IP_AND_UDP_HEADERS: usize = 28;
/// Lets heaps and pools grow to their working size.
const WARM_UP: Duration = Duration::from_millis(300);

/// In packets a second.
#[derive(Clone, Copy)]
pub struct Sample {
    pub offered: f64,
    pub delivered: f64,
}

/// The counters are read at rest, before and after, so that reading them disturbs nothing. What the
/// gateway has queued at the end counts too: a few thousand packets at most.
pub fn measure(
    bench: &Bench,
    contender: Contender,
    frame_length: usize,
    duration: Duration,
) -> Result<Sample> {
    let rig = Rig::new(bench)?;
    let core = rig.near.gateway.confined_to(bench.gateway_cpu);
    let running = contender.start(&bench.peers_folder, &core, rig.tunnel.clone())?;
    let gateway = match &running {
        Running::Tightwire(gateway) => Some(&**gateway),
        Running::Other { .. } => None,
    };
    flood(bench, &rig, gateway, frame_length, duration).map_err(|error| match gateway {
        Some(gateway) => anyhow!("{error:#}\n{}", gateway.report()),
        None => error,
    })
}

fn flood(
    bench: &Bench,
    rig: &Rig,
    gateway: Option<&Gateway>,
    frame_length: usize,
    duration: Duration,
) -> Result<Sample> {
    let packet_length = frame_length - ETHERNET_HEADER;
    let payload = pattern(0, packet_length - IP_AND_UDP_HEADERS);
    let pipe = rig.connect(payload)?;
    let frame = UdpFrame {
        destination_mac: rig.near.gateway.link(LAN)?.mac()?,
        source_mac: rig.near.host_link.mac()?,
        source: pipe.source.local_addr()?,
        destination: pipe.sink.local_addr()?,
        ttl: 64,
        payload: payload.into(),
    };
    let counter = Counter::install(&rig.far.gateway, packet_length)?;
    let mut sender = Flood::new(&rig.near.host_link.confined_to(bench.sender_cpu), &frame)?;
    let packets = || {
        gateway
            .map(|gateway| Ok(gateway.status()?.packets))
            .transpose()
    };

    sender.run(WARM_UP)?;
    let before = counter.settled()?;
    let packets_before: Result<_> = packets();
    let offered = sender.run(duration)?;
    let after = counter.settled()?;

    let delivered = after.right - before.right;
    ensure!(
        after.wrong == 0,
        "{} data messages had a wrong length",
        after.wrong
    );
    ensure!(delivered > 0, "no packet reached the peer");
    ensure!(
        delivered <= offered,
        "{delivered} packets arrived, but only {offered} were sent"
    );
    if let Some((before, after)) = packets_before?.zip(packets()?) {
        ensure_fast(after.since(before), delivered)?;
    }
    let rate = |count| count as f64 / duration.as_secs_f64();
    Ok(Sample {
        offered: rate(offered),
        delivered: rate(delivered),
    })
}

fn ensure_fast(moved: Packets, delivered: u64) -> Result<()> {
    ensure!(
        moved.fast_share() > 0.99 && moved.fast.encrypted * 100 >= delivered * 99,
        "the {delivered} packets that arrived did not take the fast path: {moved:?}"
    );
    Ok(())
}
