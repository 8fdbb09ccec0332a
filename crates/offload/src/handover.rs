//! Passes the offloaded flows to the next process.
//!
//! A flow keeps its place and its counters, and its conntrack entry goes on being refreshed. It does
//! not keep its permits, since the rules may have changed unseen: its next samples restore them. The
//! lanes have missed some segments, so they learn TCP's windows again.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use tightwire_dataplane::{Direction, FlowId, Traffic};
use tightwire_packet::{Transport, Tuple};

use crate::devices::Path;
use crate::flows::{EntryState, Flows, Record};
use crate::upkeep::Schedule;
use crate::{Devices, Kernel};

/// A later release may read this. So fields may be added with defaults, but not changed.
#[derive(Serialize, Deserialize)]
pub struct FlowState {
    is_tcp: bool,
    /// The source and the destination of the original direction.
    ends: [SocketAddr; 2],
    /// The ID of the conntrack entry, if there is one.
    entry: Option<u32>,
    is_liberal: bool,
    /// The index of the tunnel's device.
    tunnel: u32,
    /// The input and the output device, by direction.
    paths: [[Option<u32>; 2]; 2],
    /// Packets and bytes, by direction.
    traffic: [[u64; 2]; 2],
}

impl FlowState {
    pub(crate) fn of(id: FlowId, flows: &Flows) -> Self {
        let (record, [original, _]) = (flows.get(id), flows.tuples(id));
        let traffic = Direction::BOTH.map(|it| flows.table.traffic(id, it));
        Self {
            is_tcp: original.transport == Transport::Tcp,
            ends: [original.source, original.destination],
            entry: record.entry.map(|it| it.id),
            is_liberal: record.is_liberal,
            tunnel: record.tunnel.0,
            paths: (record.directions.each_ref()).map(|it| [it.path.input, it.path.output]),
            traffic: traffic.map(|it| [it.packets, it.bytes]),
        }
    }

    /// Returns `None` if the flow has ended meanwhile, or has lost its tunnel.
    pub(crate) fn add(
        self,
        devices: &Devices,
        flows: &mut Flows,
        schedule: &mut Schedule,
        kernel: &mut impl Kernel,
    ) -> Option<()> {
        let ([source, destination], now) = (self.ends, kernel.now());
        let original = Tuple {
            transport: match self.is_tcp {
                true => Transport::Tcp,
                false => Transport::Udp,
            },
            source,
            destination,
        };
        let entry = kernel.entry(original).ok()?;
        let is_unchanged = entry.map(|it| it.id) == self.entry
            && entry.is_none_or(|it| it.is_plain() && it.tcp.is_none_or(|it| it.state.is_open()));
        let tunnel = devices.tunnel(Some(self.tunnel)).filter(|_| is_unchanged)?;
        let paths = self.paths.map(|[input, output]| Path {
            input,
            output,
            mac: Default::default(),
            dscp: 0,
        });
        let state = entry.as_ref().map(EntryState::of);
        let mut record = Record::new((self.tunnel, tunnel), state, paths, now);
        record.is_liberal = self.is_liberal;
        record.expires_at = entry.map_or(now, |it| now + it.timeout);
        for (direction, [packets, _]) in record.directions.iter_mut().zip(self.traffic) {
            direction.packets = packets;
        }
        let tuples = entry.map_or([original, original.inverse()], |it| it.tuples);
        let sides = entry.and_then(|it| it.tcp).map(|it| it.sides);
        let id = flows.add(tuples, sides, record, kernel)?;
        for (direction, [packets, bytes]) in Direction::BOTH.into_iter().zip(self.traffic) {
            (flows.table).add_traffic(id, direction, Traffic { packets, bytes });
        }
        schedule.check_soon(id, flows, now);
        Some(())
    }
}
