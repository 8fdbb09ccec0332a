//! `tightwire flows`: names the devices of a tunnel's offloaded flows, and sends them to a client.

use std::collections::HashMap;
use std::io;

use tightwire_dataplane::TunnelId;
use tightwire_offload::{DirectionReport, FlowReport};
use tightwire_packet::Transport;

use super::control::{Control, ControlHandle};
use crate::api::control_socket::Client;
use crate::api::flows::{self, Direction, Flow, Protocol};

/// The name of a device that has been deleted since a flow last passed it.
const GONE: &str = "(gone)";

struct Names {
    devices: HashMap<u32, String>,
    tunnels: HashMap<TunnelId, String>,
}

/// Runs on the client's thread. The control thread only hands out the names and the handle.
pub fn send(control: &ControlHandle, id: TunnelId, client: &Client) -> io::Result<()> {
    let ask = |it: &mut Control| (Names::of(it), it.router().offload().cloned());
    let Some((names, offload)) = control
        .call(ask)
        .filter(|it| it.0.tunnels.contains_key(&id))
    else {
        return Ok(());
    };
    let mut reports = offload.map(|it| it.flows()).unwrap_or_default();
    reports.retain(|it| it.tunnel == id || it.other_tunnel == Some(id));
    client.answer(Ok(reports.len()));
    flows::write(client.stream(), reports.iter().map(|it| names.flow(it)))
}

impl Names {
    fn of(control: &Control) -> Self {
        let (links, tunnels) = (
            control.router().view().links.values(),
            control.tunnels().iter(),
        );
        Self {
            devices: links.map(|it| (it.index, it.name.clone())).collect(),
            tunnels: tunnels
                .map(|it| (it.id(), it.device.name().into()))
                .collect(),
        }
    }

    fn flow(&self, report: &FlowReport) -> Flow<&str> {
        let [original, reply] = &report.directions;
        Flow {
            tunnel: self.tunnels.get(&report.tunnel).map_or(GONE, |it| it),
            protocol: match original.tuple.transport {
                Transport::Tcp => Protocol::Tcp,
                Transport::Udp => Protocol::Udp,
            },
            outer: report.is_outer,
            original: self.direction(original),
            reply: self.direction(reply),
        }
    }

    fn direction(&self, report: &DirectionReport) -> Direction<&str> {
        let device = |index| self.devices.get(&index).map_or(GONE, |it| it);
        Direction {
            source: report.tuple.source,
            destination: report.tuple.destination,
            translated_source: report.translated.source,
            translated_destination: report.translated.destination,
            input: report.input.map(device),
            output: report.output.map(device),
            fast: report.refusal.is_none(),
            reason: report.refusal.as_ref().map(|it| it.reason.name()),
            packets: report.traffic.packets,
            bytes: report.traffic.bytes,
        }
    }
}
