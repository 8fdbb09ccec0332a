//! Fills the lanes' flow table as the daemon would, once Linux had allowed every flow.

use anyhow::{Context, Result};
use tightwire_dataplane::Direction::{Original, Reply};
use tightwire_dataplane::{Egress, FlowId, FlowWriter, Sender, TcpSide, TunnelId};
use tightwire_packet::{Transport, Tuple};

use crate::Workload;
use crate::network::{DEVICE, MAC, sockets};

/// The far hosts never acknowledge, so the window has to hold all that is ever sent.
const TCP_SIDE: TcpSide = TcpSide {
    scale: Some(12),
    has_sent_fin: false,
};

impl Workload {
    /// Adds the peers' outer flows and the hosts' flows, and returns the latter.
    pub(crate) fn offload(
        &self,
        writer: &mut FlowWriter,
    ) -> Result<Vec<(FlowId, TunnelId, [Tuple; 2])>> {
        let router = Egress::neighbour(DEVICE, MAC);
        let mut add = |tuples: [Tuple; 2], direction, sender| {
            let tcp = (tuples[0].transport == Transport::Tcp).then_some([TCP_SIDE; 2]);
            let id = writer.insert(tuples, tcp);
            let id = id.context("the flow table is full")?;
            writer.permit(id, direction, sender, router);
            anyhow::Ok(id)
        };
        for [destination, source] in (0..self.peers).map(sockets) {
            let outer = Tuple {
                transport: Transport::Udp,
                source,
                destination,
            };
            add([outer, outer.inverse()], Reply, Sender::Lanes)?;
        }
        let mut flows = Vec::new();
        for prefix in 0..self.prefixes {
            let tunnel = self.tunnel_of(prefix % self.peers);
            for tuples in (0..self.flows).map(|flow| self.tuples(prefix, flow)) {
                flows.push((add(tuples, Original, Sender::Peer(tunnel))?, tunnel, tuples));
            }
        }
        Ok(flows)
    }
}
