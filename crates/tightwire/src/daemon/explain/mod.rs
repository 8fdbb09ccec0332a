//! `tightwire explain`: traces a hypothetical packet through Linux's routing and the lanes' tables.
//!
//! The control thread makes the trace, as if each flow that meets rules were offloaded. The client's
//! thread then judges those flows, since it may have to wait for the rules.

mod bridge;
mod judgement;
mod path;

use std::fmt::Display;
use std::io;
use std::net::IpAddr;

use judgement::{Judgement, Leg};
use rustix::io::Errno;
use tightwire_dataplane::{Path, TunnelId};
use tightwire_host::conntrack::Conntrack;
use tightwire_host::netlink::{Flow, NeighbourId, Netlink, Route, Via};
use tightwire_host::sysctl;
use tightwire_offload::conntrack::Entry;
use tightwire_packet::Tuple;
use tightwire_protocol::PeerId;
use tightwire_protocol::limits::REJECT_AFTER_TIME;
use tightwire_sys::clock;

use super::control::{Control, ControlHandle, Router, Tunnel};
use crate::Failure;
use crate::api::explanation::{Explanation, Question, Step};

/// Returns `None` if the tunnel has stopped.
pub fn explain(
    control: &ControlHandle,
    id: TunnelId,
    question: Question,
) -> Option<Result<Explanation, Failure>> {
    let traced = control.call(move |it| trace(it, id, question))??;
    Some(traced.map(Judgement::finish))
}

fn trace(
    control: &Control,
    id: TunnelId,
    question: Question,
) -> Option<Result<Judgement, Failure>> {
    let (tunnels, router) = (control.tunnels(), control.router());
    let tunnel = tunnels.iter().find(|it| it.id() == id)?;
    if tunnel.interface.is_moved() {
        let name = tunnel.device.name();
        return Some(Err(Failure::new(
            format_args!("the device {name} is in another namespace, so all takes the kernel path"),
            "run `ip route get` there",
        )));
    }
    let judgement = Netlink::open().map(|netlink| {
        let mut trace = Trace {
            tunnels,
            router,
            netlink,
            conntrack: Conntrack::default(),
            asked: question,
            entry: None,
            question,
            steps: Vec::new(),
            legs: Vec::new(),
        };
        let outcome = trace.run(tunnel);
        Judgement::new(router, &question, trace.steps, trace.legs, outcome)
    });
    Some(judgement.map_err(Failure::from))
}

struct Trace<'a> {
    tunnels: &'a [Tunnel],
    router: &'a Router,
    netlink: Netlink,
    conntrack: Conntrack,
    /// The packet as it arrives, and its conntrack entry.
    asked: Question,
    entry: Option<Entry>,
    /// The packet as it is routed, which is after destination NAT.
    question: Question,
    steps: Explanation,
    /// The flows that must be offloaded for the packet to be fast.
    legs: Vec<Leg>,
}

/// Why the packet gets no further.
type DeadEnd = String;

/// `Ok` stands for the fast path. The error says why the packet takes the kernel path.
type FastOrWhyNot = Result<(), String>;

impl<'a> Trace<'a> {
    fn run(&mut self, tunnel: &'a Tunnel) -> Result<FastOrWhyNot, DeadEnd> {
        let translation = self.follow_nat();
        let Question {
            source,
            destination,
            ..
        } = self.question;
        let reverse = self
            .look_up(None, source, None)
            .map(|route| (route.via == Via::Local, route.device()));
        let forward = self
            .look_up(None, destination, None)
            .ok()
            .and_then(|it| it.device());
        let own = Some(tunnel.interface.index);
        // Under `table = "off"`, a peer's source need have no route.
        let is_from_peer = match reverse {
            Ok((true, _)) => false,
            Ok((_, device)) if device == own => true,
            _ => forward != own && tunnel.device.peers().find(source).is_some(),
        };
        let (arrival, mut fast) = match reverse {
            _ if is_from_peer => (own, self.decrypt(tunnel)?),
            Ok((true, _)) => {
                self.note("from", "this host");
                (
                    None,
                    Err("the host's own packets come through Linux".into()),
                )
            }
            Ok((_, Some(device))) => {
                self.note(
                    "from",
                    format_args!("{}, by the route back to {source}", self.name(device)),
                );
                self.check_carrier(device)?;
                (Some(device), Ok(()))
            }
            _ => {
                return Err(format!(
                    "unknown, since {source} is among no peer's allowed IPs and has no route; from \
                     a peer it would be dropped as source_not_allowed"
                ));
            }
        };

        if let Some(after) = translation {
            let (source, destination) = (after.source, after.destination);
            self.note(
                "nat",
                format_args!("becomes {source} to {destination}, by its conntrack entry"),
            );
            if self.bypasses(source.ip(), destination.ip()) {
                fast = fast.and(Err("`bypass_prefixes` covers it only after its NAT".into()));
            }
        }

        let route = self.route(arrival)?;
        if route.via == Via::Local {
            self.note("route", "to this host");
            return Ok(fast.and(Err("the packet is for this host".into())));
        }
        let device = route
            .device()
            .ok_or("dropped, since its route leads nowhere")?;
        self.note(
            "route",
            format_args!("to {}, in table {}", self.name(device), route.table),
        );
        let next = self.tunnels.iter().find(|it| it.interface.index == device);
        let is_multipath = |it: &Tunnel| it.device.file().settings.multipath;
        let shares_multipath_route = is_multipath(tunnel) && next.is_some_and(is_multipath);
        if !is_from_peer && Some(device) != own && !shares_multipath_route {
            return Err(self.not_tunnelled(tunnel));
        }
        self.check_size(&route, device)?;
        if is_from_peer {
            fast = fast.and(self.forwards_decrypted(tunnel, &route, device));
        } else if let Some((port, next)) = arrival.zip(next) {
            fast = fast.and(self.takes_plaintext(port, next));
        }
        match next {
            Some(next) => Ok(fast.and(self.encrypt(next)?)),
            None => {
                let address = match route.via {
                    Via::Device { gateway, .. } => gateway.unwrap_or(destination),
                    _ => destination,
                };
                self.note_next_hop(NeighbourId { device, address });
                self.check_carrier(device)?;
                Ok(fast)
            }
        }
    }

    /// Finds the packet's connection, if the question has both ports. Returns its tuple after NAT.
    fn follow_nat(&mut self) -> Option<Tuple> {
        let tuple = self.asked.tuple()?;
        let is_exact = tuple.source.port() != 0 && tuple.destination.port() != 0;
        let may_be_offloaded = !self.router.offload_devices().0.is_empty()
            && !self.bypasses(self.asked.source, self.asked.destination);
        (is_exact && may_be_offloaded).then_some(())?;
        self.entry = self.conntrack.entry(tuple).ok().flatten();
        let answers = self.entry?.tuples.into_iter().find(|&it| it != tuple)?;
        let after = answers.inverse();
        (self.question.destination, self.question.port) =
            (after.destination.ip(), after.destination.port());
        (after != tuple).then_some(after)
    }

    fn decrypt(&mut self, tunnel: &Tunnel) -> Result<FastOrWhyNot, DeadEnd> {
        let source = self.question.source;
        let (prefix, id) = tunnel.device.peers().find(source).ok_or_else(|| {
            format!(
                "dropped as source_not_allowed: {source} is among no peer's allowed IPs; add it to \
                 those of the peer that sends it"
            )
        })?;
        self.note(
            "from",
            format_args!(
                "peer {}, whose allowed IPs have {prefix}",
                label(tunnel, id)
            ),
        );
        let endpoint = tunnel
            .device
            .protocol()
            .peer_status(id)
            .and_then(|it| it.endpoint);
        let device = endpoint.and_then(|it| it.device());
        device.map_or(Ok(()), |it| self.check_carrier(it))?;
        Ok(self.takes_encrypted(tunnel, id, endpoint))
    }

    fn encrypt(&mut self, tunnel: &Tunnel) -> Result<FastOrWhyNot, DeadEnd> {
        let destination = self.question.destination;
        let (prefix, id) = tunnel.device.peers().find(destination).ok_or_else(|| {
            format!(
                "dropped as no_peer: {destination} is among no peer's allowed IPs; add it to those \
                 of the peer that it is behind"
            )
        })?;
        self.note(
            "peer",
            format_args!("{}, whose allowed IPs have {prefix}", label(tunnel, id)),
        );
        let known = tunnel.route_cache.get(&id).zip(tunnel.device.path(id));
        let (route, path) = known.ok_or(
            "dropped as no_endpoint: the peer has not called yet; give it an endpoint, or give its \
             side a persistent keepalive",
        )?;
        let endpoint = route.flow().destination;
        let latest = tunnel
            .device
            .protocol()
            .peer_status(id)
            .and_then(|it| it.latest_handshake);
        let age = latest.map(|at| clock::wall().saturating_sub(at));
        let age = age.filter(|&age| age < REJECT_AFTER_TIME);
        let session = age.map_or("no session".into(), |age| {
            format!("a session from {} s ago", age.as_secs())
        });
        self.note("endpoint", format_args!("{endpoint}, with {session}"));
        if tunnel.device.protocol().public_key().is_none() {
            return Err("not sent, since there is no private key to call the peer with".into());
        }
        if *path == Path::Loop {
            return Err(format!(
                "dropped as routing_loop: the route to {endpoint} leads into the tunnel; take it \
                 out of the allowed IPs, or give it a route of its own"
            ));
        }
        let Some(next) = route.neighbour() else {
            self.note(
                "next hop",
                format_args!("none: {endpoint} is this host's, or has no route"),
            );
            return Ok(Err("no port leads to the endpoint".into()));
        };
        self.note_next_hop(next);
        self.check_carrier(next.device)?;
        if age.is_none() {
            return Ok(Err("the packet waits for a handshake".into()));
        }
        Ok(self.sends_encrypted(tunnel, path, next))
    }

    /// Linux keeps the routes of a device that has lost its carrier.
    fn check_carrier(&self, device: u32) -> Result<(), DeadEnd> {
        match self.router.view().links.get(&device) {
            Some(link) if !link.has_carrier => {
                Err(format!("lost, since {} has no carrier", link.name))
            }
            _ => Ok(()),
        }
    }

    /// Asks Linux, so that its policy rules and its reverse-path filter apply.
    fn route(&mut self, arrival: Option<u32>) -> Result<Route, DeadEnd> {
        let Question {
            source,
            destination,
            ..
        } = self.question;
        let error = match self.look_up(Some(source), destination, arrival) {
            Ok(route) if route.via == Via::Local => return Ok(route),
            Ok(route) => return self.check_forwarding(arrival).map(|()| route),
            Err(error) => error,
        };
        self.check_forwarding(arrival)?;
        Err(match Errno::from_io_error(&error) {
            Some(Errno::XDEV) => format!("dropped by the reverse-path filter; give {source} a route back, or set rp_filter=0"),
            Some(Errno::HOSTUNREACH) => "dropped by an unreachable route, such as a leak guard whose tunnel has lost its route".into(),
            _ => format!("dropped, since Linux has no route for it ({error})"),
        })
    }

    fn check_forwarding(&self, arrival: Option<u32>) -> Result<(), DeadEnd> {
        let Some(forwarding) = arrival.map(|device| sysctl::forwarding(self.name(device))) else {
            return Ok(());
        };
        let (is_on, setting) = match self.question.source {
            IpAddr::V4(_) => (forwarding.ipv4, "net.ipv4.ip_forward"),
            IpAddr::V6(_) => (forwarding.ipv6, "net.ipv6.conf.all.forwarding"),
        };
        let dead_end = || format!("dropped, since {setting} is off; see `tightwire doctor`");
        is_on.then_some(()).ok_or_else(dead_end)
    }

    fn not_tunnelled(&self, tunnel: &Tunnel) -> DeadEnd {
        let (destination, name) = (self.question.destination, tunnel.device.name());
        match tunnel.device.peers().find(destination) {
            Some((prefix, _)) => format!(
                "not sent into {name}, although a peer has {prefix}; `ip route add {destination} \
                 dev {name}` would send it there"
            ),
            None => format!("not sent into {name}: {destination} is among no peer's allowed IPs"),
        }
    }

    fn check_size(&self, route: &Route, device: u32) -> Result<(), DeadEnd> {
        let link = self.router.view().links.get(&device).map(|link| link.mtu);
        match route
            .mtu
            .or(link)
            .filter(|&mtu| mtu < self.question.size.into())
        {
            Some(mtu) => Err(format!(
                "too big for an MTU of {mtu}: the sender gets an ICMP error, or Linux makes \
                 fragments if the packet allows that"
            )),
            None => Ok(()),
        }
    }

    fn note_next_hop(&mut self, next: NeighbourId) {
        let mac = self.router.view().neighbours.get(&next).map(|it| it.mac);
        let mac = mac.map(|mac| format!(", at {}", mac_text(mac)));
        let member = self.bridge_member(next).ok().flatten();
        let member = member.map(|it| format!(", behind {}", self.name(it)));
        let (address, device) = (next.address, self.name(next.device));
        self.note(
            "next hop",
            format_args!(
                "{address} on {device}{}{}",
                mac.unwrap_or_default(),
                member.unwrap_or_default()
            ),
        );
    }

    fn look_up(
        &mut self,
        source: Option<IpAddr>,
        to: IpAddr,
        arrival: Option<u32>,
    ) -> io::Result<Route> {
        let flow = Flow {
            source,
            source_port: source.map_or(0, |_| self.question.source_port),
            destination: (to, source.map_or(0, |_| self.question.port)).into(),
            mark: None,
        };
        (self.netlink).route_of(&flow, self.question.protocol.number(to.is_ipv4()), arrival)
    }

    fn name(&self, device: u32) -> &'a str {
        let link = self.router.view().links.get(&device);
        link.map_or("a device that has gone", |link| &link.name)
    }

    fn note(&mut self, heading: &str, text: impl Display) {
        self.steps
            .push(Step(heading.into(), text.to_string(), None));
    }
}

fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|it| format!("{it:02x}")).join(":")
}

fn label(tunnel: &Tunnel, id: PeerId) -> String {
    let Some(key) = tunnel.device.peers().get(id).map(|peer| peer.public_key) else {
        return String::new();
    };
    match tunnel.device.file().peer_name(&key) {
        Some(name) => format!("{key} ({name})"),
        None => key.to_base64(),
    }
}
