//! `tightwire demo`: two sites, real traffic and a short report.

use std::io::{self, Write};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use crate::network::{Family, Host, Site, Veth};
use crate::traffic::{Pipe, Stream, pattern, transfer};
use crate::{Dataplane, Gateway, Tunnel, machine};

/// The duration of each of the three throughput measurements.
const RUN: Duration = Duration::from_millis(2500);
const LATENCY_RUN: Duration = Duration::from_secs(1);
/// The UDP payload of a 64-byte frame.
const SMALL_PAYLOAD: usize = 22;
/// Half of a veth's ring, so that the ring cannot overflow.
const WINDOW: usize = 128;

/// Runs `binary up` as the gateway of two sites, sends traffic between their hosts, and prints what
/// it measured.
pub fn demo(binary: &Path) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the demo needs root to make its network namespaces; run it with sudo"
    );
    let out = &mut io::stdout();
    writeln!(
        out,
        "Two sites in throw-away namespaces, on veth links without offloads:\n"
    )?;
    writeln!(out, "  left --- tightwire === tightwire --- right\n")?;

    let (left, right) = (Site::new(0, &Veth::WIRE)?, Site::new(1, &Veth::WIRE)?);
    left.join(&right, &Veth::WIRE)?;
    let (near, far) = Tunnel::pair(&left, &right, Family::V4);
    let near = Gateway::start(binary, &left.gateway, &[near], Dataplane::AUTO)?;
    let far = Gateway::start(binary, &right.gateway, &[far], Dataplane::AUTO)?;

    measure(out, &left.host(Family::V4), &right.host(Family::V4))
        .and_then(|()| describe(out, [("left", &near), ("right", &far)]))
        .map_err(|error| match error.downcast_ref::<io::Error>() {
            // Standard output was closed, so the gateways' logs would explain nothing.
            Some(cause) if cause.kind() == io::ErrorKind::BrokenPipe => error,
            _ => anyhow!("{error:#}\n{}{}", near.report(), far.report()),
        })?;

    writeln!(out, "\nMeasured on veth: {}.", machine::describe()?)?;
    writeln!(
        out,
        "Both gateways and both hosts shared those CPUs. Every payload was checked."
    )?;
    Ok(())
}

fn row(out: &mut impl Write, label: &str, value: &str) -> Result<()> {
    Ok(writeln!(out, "  {label:<20}{value}")?)
}

fn measure(out: &mut impl Write, left: &Host, right: &Host) -> Result<()> {
    // The first packet waits for the handshake.
    Pipe::open(left, right)?.carry(b"hello")?;
    row(out, "Latency", &latency(left, right)?)?;
    row(out, "TCP, left to right", &tcp_rate(left, right)?)?;
    row(out, "TCP, right to left", &tcp_rate(right, left)?)?;
    row(out, "64-byte packets", &packet_rate(left, right)?)
}

fn latency(left: &Host, right: &Host) -> Result<String> {
    let (there, back) = (Pipe::open(left, right)?, Pipe::open(right, left)?);
    let mut trips = Vec::new();
    let start = Instant::now();
    while trips.is_empty() || start.elapsed() < LATENCY_RUN {
        let payload = pattern(trips.len() as u64, SMALL_PAYLOAD);
        let sent = Instant::now();
        there.carry(payload)?;
        back.carry(payload)?;
        trips.push(sent.elapsed());
        // The packets are spaced out like pings, so that the latency includes waking the gateways.
        thread::sleep(Duration::from_millis(1));
    }
    trips.sort();
    let percentile = |percent: usize| trips[trips.len() * percent / 100].as_micros();
    Ok(format!(
        "{} µs round trip (median of {}; 99% within {} µs)",
        percentile(50),
        trips.len(),
        percentile(99)
    ))
}

fn tcp_rate(from: &Host, to: &Host) -> Result<String> {
    let start = Instant::now();
    let bytes = transfer(from, to, |_| start.elapsed() < RUN)?;
    let gigabits = bytes as f64 * 8.0 / 1e9;
    Ok(format!(
        "{:.2} Gbit/s",
        gigabits / start.elapsed().as_secs_f64()
    ))
}

fn packet_rate(from: &Host, to: &Host) -> Result<String> {
    let stream = Stream {
        flows: 16,
        window: WINDOW,
        lengths: SMALL_PAYLOAD..=SMALL_PAYLOAD,
    };
    let start = Instant::now();
    let tally = stream.run(from, to, |_| start.elapsed() < RUN)?;
    ensure!(tally.lost == 0, "{} small packets were lost", tally.lost);
    Ok(format!(
        "{:.0} thousand a second, from UDP sockets (none lost, {} out of order)",
        tally.delivered as f64 / 1e3 / start.elapsed().as_secs_f64(),
        tally.reordered
    ))
}

fn describe(out: &mut impl Write, gateways: [(&str, &Gateway); 2]) -> Result<()> {
    for (side, gateway) in gateways {
        let status = gateway.status()?;
        writeln!(out, "\nThe {side} gateway:")?;
        for port in &status.ports {
            let path = match port.reason.as_deref() {
                None | Some("") => port.path.clone(),
                Some(reason) => format!("{} ({reason})", port.path),
            };
            row(out, &format!("Path on {}", port.name), &path)?;
        }
        let packets = status.packets;
        let all = packets.fast.total() + packets.kernel.total();
        // Rounded down, so that 100% means every packet.
        let percent = (packets.fast_share() * 1e4).floor() / 100.0;
        row(out, "Fast path", &format!("{percent:.2}% of {all} packets"))?;
        row(out, "Cipher back end", &status.crypto)?;
        row(out, "Threading", &status.threading)?;
    }
    Ok(())
}
