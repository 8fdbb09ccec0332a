//! Whether each step of a traced packet is on the fast path, and if not, why.

use std::net::IpAddr;

use tightwire_dataplane::{Fallback, Forwarder, Path, PeerRef, Verdict};
use tightwire_host::netlink::{MAIN_TABLE, NeighbourId, Route, RouteFilter, Via};
use tightwire_io::xdp::Plain;
use tightwire_packet::IpPacket;
use tightwire_packet::checksum::Sum;
use tightwire_packet::ethernet::HEADER_LEN;

use super::{FastOrWhyNot, Trace, Tunnel};
use crate::api::explanation::Question;

const FIREWALL: &str = "the firewall must see it; `tightwire doctor` names the rules";

impl Trace<'_> {
    /// Whether the XDP program takes the plaintext packet on this interface.
    pub(super) fn takes_plaintext(&mut self, device: u32, tunnel: &Tunnel) -> FastOrWhyNot {
        let fast_path = self.router.fast_path();
        let intake = fast_path
            .interface_settings(device)
            .ok_or_else(|| self.not_accelerated(device))?;
        let is_filtered = fast_path.filters.sees_tunnel(tunnel.interface.index);
        // An ingress hook also keeps the program from taking encrypted packets.
        self.may_pass(is_filtered || !intake.takes_sealed || intake.plain == Plain::Bypassing)?;
        if intake.plain == Plain::None {
            return Err(self.not_accelerated(device));
        }
        let size = self.question.size;
        if usize::from(size) + HEADER_LEN > intake.max_frame.into() {
            return Err("it is too long for a frame".into());
        }
        if size > self.router.least_mtu(tunnel.interface.index) {
            return Err("it exceeds the MTU of one of the tunnel's routes".into());
        }
        if self.question.source.is_ipv6() && self.default_route_misleads() {
            return Err(
                "XDP cannot follow a full tunnel's rules past an IPv6 default route".into(),
            );
        }
        Ok(())
    }

    /// `device` is the interface on which the peer's packets have arrived.
    pub(super) fn takes_encrypted(&self, device: Option<u32>) -> FastOrWhyNot {
        let device = device.ok_or("nothing has come from the peer, so its port is unknown")?;
        let intake = self.router.fast_path().interface_settings(device);
        let intake = intake.ok_or_else(|| self.not_accelerated(device))?;
        intake.takes_sealed.then_some(()).ok_or(FIREWALL.into())
    }

    /// The lanes' own verdict decides. The checks after it only put the reason into words.
    pub(super) fn forwards_decrypted(&self, tunnel: &Tunnel, route: &Route) -> FastOrWhyNot {
        let (bytes, peers) = (sample_packet(&self.question), tunnel.device.peers());
        let packet = IpPacket::parse(&bytes).ok_or("it is too short for an IP packet")?;
        let (_, peer) = (peers.find(self.question.source)).ok_or("no peer may send it")?;
        let (table, from) = (
            self.router.forwarding_table(),
            PeerRef::new(tunnel.id(), peer),
        );
        match Forwarder::new(table, peers.allowed_ips(), from).verdict(&packet, true) {
            Verdict::Port(_) | Verdict::Tunnel(_) => return Ok(()),
            Verdict::Kernel(Fallback::Firewall) => return Err(FIREWALL.into()),
            Verdict::Kernel(_) | Verdict::Drop(_) => {}
        }
        let Via::Device {
            index: device,
            gateway,
        } = route.via
        else {
            return Err("the fast path does not model its route".into());
        };
        let filters = &self.router.fast_path().filters;
        self.may_pass(filters.sees_tunnel(tunnel.interface.index) || filters.sees_tunnel(device))?;
        if self.tunnels.iter().all(|it| it.interface.index != device) {
            let address = gateway.unwrap_or(self.question.destination);
            self.reaches(NeighbourId { device, address })?;
        }
        Err("the fast path does not model a routing rule or filter that applies to it".into())
    }

    pub(super) fn sends_encrypted(
        &self,
        tunnel: &Tunnel,
        path: &Path,
        next: NeighbourId,
    ) -> FastOrWhyNot {
        let Path::Port(route) = path else {
            self.reaches(next)?;
            return Err("the fast path does not model the route or the NAT to the endpoint".into());
        };
        let (table, mut text) = (
            self.router.forwarding_table(),
            sample_packet(&self.question),
        );
        text.resize(table.padded_len(&text, text.len(), tunnel.interface.mtu), 0);
        table
            .verdict_to_peer(route, &text, false)
            .map_err(|fallback| match fallback {
                Fallback::Firewall => FIREWALL.into(),
                _ => format!(
                    "once sealed it exceeds the path's MTU of {}; lower the tunnel's",
                    route.mtu
                ),
            })
    }

    fn reaches(&self, next: NeighbourId) -> FastOrWhyNot {
        if !self.router.has_exit(next.device) {
            return Err(self.not_accelerated(next.device));
        }
        if !self.router.view().neighbours.contains_key(&next) {
            return Err(format!("Linux has yet to resolve {}", next.address));
        }
        Ok(())
    }

    fn may_pass(&self, is_filtered: bool) -> FastOrWhyNot {
        let Question {
            source,
            destination,
            ..
        } = self.question;
        match self
            .router
            .forwarding_table()
            .check_firewall(source, destination)
        {
            Err(_) if is_filtered => Err(FIREWALL.into()),
            _ => Ok(()),
        }
    }

    fn not_accelerated(&self, device: u32) -> String {
        let (fast_path, name) = (self.router.fast_path(), self.name(device));
        let port = fast_path.ports().iter().find(|port| port.name == name);
        match port.and_then(|port| port.reason.as_ref()) {
            Some(reason) => format!("of port {name}: {reason}"),
            None if fast_path.passes(device) => {
                format!("{name} is not accelerated; see `tightwire show`")
            }
            None => format!("{name} is not among the `ports`"),
        }
    }

    /// For IPv6 the XDP program's route lookup ignores `suppress_prefixlength`.
    fn default_route_misleads(&mut self) -> bool {
        let rules = self.netlink.rules().unwrap_or_default();
        if !rules
            .iter()
            .any(|it| !it.ipv4 && it.suppress_prefix_len.is_some())
        {
            return false;
        }
        let mut routes = self.netlink.routes(RouteFilter::Ipv6).unwrap_or_default();
        routes.retain(|it| {
            it.table == MAIN_TABLE && it.destination.contains(&self.question.destination)
        });
        routes.iter().map(|it| it.destination.prefix_len()).max() == Some(0)
    }
}

/// Builds the packet that the question describes, with a TTL of 64.
fn sample_packet(question: &Question) -> Vec<u8> {
    let (size, protocol) = (
        question.size,
        question.protocol.number(question.source.is_ipv4()),
    );
    let octets = |address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let mut bytes = if question.source.is_ipv4() {
        [
            &[0x45, 0],
            &size.to_be_bytes()[..],
            &[0, 0, 0, 0, 64, protocol, 0, 0],
        ]
        .concat()
    } else {
        [
            &[0x60, 0, 0, 0],
            &size.saturating_sub(40).to_be_bytes()[..],
            &[protocol, 64],
        ]
        .concat()
    };
    bytes.extend([question.source, question.destination].map(octets).concat());
    if question.source.is_ipv4() {
        let sum = Sum::of(&bytes).checksum();
        bytes[10..12].copy_from_slice(&sum);
    }
    bytes.extend([0, question.port].map(u16::to_be_bytes).concat());
    bytes.resize(size.into(), 0);
    bytes
}
