//! Formats inputs and outputs for a failure's message.

use std::fmt::Write;

use super::output::Output;
use super::stream::{Arrival, Input};
use super::wire::{self, ETHERNET_LEN, ICMP, ICMP_V6, TCP, UDP, word};

/// Enough for the headers of an ICMPv6 error and of the packet that it quotes.
const SHOWN_BYTES: usize = 96;

pub fn difference(number: usize, input: &Input, [linux, tightwire]: &[Vec<Output>; 2]) -> String {
    let mut text = format!("input {number} {:?}\n", input.anomalies);
    text += &match &input.arrival {
        Arrival::Plain { port, frame } => {
            let (ethernet, rest) = frame.split_at(ETHERNET_LEN);
            format!("    on the {port:?}, {}\n{}", link(ethernet), packet(rest))
        }
        Arrival::Sealed {
            spoke,
            plaintext,
            outer,
        } => {
            let (from, to, tos) = (outer.path.from, outer.path.to, outer.tos);
            let outer = format!("{from} > {to} tos {tos:#04x}");
            format!("    sealed by {spoke:?}, {outer}\n{}", packet(plaintext))
        }
    };
    for (name, outputs) in [("Linux", linux), ("Tightwire", tightwire)] {
        writeln!(text, "  {name} sends {}", outputs.len()).unwrap();
        text.extend(outputs.iter().map(output));
    }
    for (linux, tightwire) in linux.iter().zip(tightwire) {
        let mut pairs = linux.packet.iter().zip(&tightwire.packet);
        if let Some(at) = pairs.position(|(linux, tightwire)| linux != tightwire) {
            writeln!(text, "  the packets first differ at byte {at}").unwrap();
        }
    }
    text
}

fn output(output: &Output) -> String {
    let mut text = format!("    on the {:?}, {}\n", output.port, link(&output.ethernet));
    if let Some(outer) = &output.outer {
        for header in &outer.ip_headers {
            writeln!(text, "      outer {}", summary(header)).unwrap();
        }
        let ([from, to, length], checksum) = (outer.udp, outer.checksum);
        let udp = format!("ports {from} > {to} length {length} checksum {checksum:?}");
        writeln!(text, "      outer {udp}, opened by {:?}", outer.spoke).unwrap();
    }
    text + &packet(&output.packet)
}

fn link(ethernet: &[u8]) -> String {
    let (to, from, kind) = (&ethernet[..6], &ethernet[6..12], &ethernet[12..]);
    format!("{} > {} type {}", hex(from), hex(to), hex(kind))
}

fn packet(bytes: &[u8]) -> String {
    let mut text = format!("      {} bytes: {}\n", bytes.len(), summary(bytes));
    for line in bytes[..bytes.len().min(SHOWN_BYTES)].chunks(48) {
        let groups: Vec<_> = line.chunks(4).map(hex).collect();
        writeln!(text, "        {}", groups.join(" ")).unwrap();
    }
    text
}

fn summary(bytes: &[u8]) -> String {
    let Some(ip) = wire::parse(bytes) else {
        return "not IP".into();
    };
    let (header, payload) = (&ip.header, ip.payload);
    let mut text = format!(
        "{} > {} length {} ttl {} tos {:#04x} id/label {:#x} protocol {}",
        header.source,
        header.destination,
        ip.len,
        header.ttl,
        header.tos,
        header.id,
        header.protocol
    );
    if header.dont_fragment {
        text += " DF";
    }
    match (header.fragment, header.protocol, payload.len()) {
        (Some(fragment), ..) => write!(text, " {fragment:?}"),
        (_, TCP | UDP, 4..) => write!(text, " ports {} > {}", word(payload, 0), word(payload, 2)),
        (_, ICMP | ICMP_V6, 2..) => write!(text, " type {} code {}", payload[0], payload[1]),
        _ => Ok(()),
    }
    .unwrap();
    text
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
