//! Follows an imagined packet, by asking Linux and looking at what the lanes have been told.

mod path;

use std::fmt::Display;
use std::io;
use std::net::IpAddr;

use rustix::io::Errno;
use tightwire_dataplane::{Path, TunnelId};
use tightwire_host::netlink::{Flow, NeighbourId, Netlink, Route, Via};
use tightwire_host::sysctl;
use tightwire_protocol::PeerId;
use tightwire_protocol::limits::REJECT_AFTER_TIME;
use tightwire_sys::clock;

use super::control::Control;
use super::router::Router;
use super::tunnel::Tunnel;
use crate::Failure;
use crate::api::explanation::{Explanation, Question};

/// `None` if the tunnel has stopped.
pub fn follow(
    control: &Control,
    id: TunnelId,
    question: Question,
) -> Option<Result<Explanation, Failure>> {
    let tunnels = control.tunnels();
    let tunnel = tunnels.iter().find(|it| it.identity.id == id)?;
    let walk = Netlink::open().map(|netlink| Walk {
        tunnels,
        router: control.router(),
        netlink,
        question,
        steps: Vec::new(),
    });
    Some(walk.map(|walk| walk.finish(tunnel)).map_err(Failure::from))
}

struct Walk<'a> {
    tunnels: &'a [Tunnel],
    router: &'a Router,
    netlink: Netlink,
    question: Question,
    steps: Explanation,
}

/// Why the packet gets no further.
type Stop = String;

/// `Err` has why the packet takes the kernel path.
type Fast = Result<(), String>;

impl<'a> Walk<'a> {
    fn finish(mut self, tunnel: &'a Tunnel) -> Explanation {
        match self.go(tunnel) {
            Ok(Ok(())) => self.say("path", "fast"),
            Ok(Err(reason)) => self.say("path", format_args!("kernel, because {reason}")),
            Err(stop) => self.say("result", stop),
        }
        self.steps
    }

    fn go(&mut self, tunnel: &'a Tunnel) -> Result<Fast, Stop> {
        let Question {
            source,
            destination,
            ..
        } = self.question;
        let back = self
            .ask(None, source, None)
            .map(|route| (route.via == Via::Local, route.device()));
        let onward = self
            .ask(None, destination, None)
            .ok()
            .and_then(|it| it.device());
        let own = Some(tunnel.identity.device);
        // Under `table = "off"`, a peer's source need have no route.
        let is_from_peer = match back {
            Ok((true, _)) => false,
            Ok((_, device)) if device == own => true,
            _ => onward != own && tunnel.peers.find(source).is_some(),
        };
        let (arrival, mut fast) = match back {
            _ if is_from_peer => (own, self.open(tunnel)?),
            Ok((true, _)) => {
                self.say("from", "this host");
                (
                    None,
                    Err("the host's own packets come through Linux".into()),
                )
            }
            Ok((_, Some(device))) => {
                self.say(
                    "from",
                    format_args!("{}, by the route back to {source}", self.name(device)),
                );
                self.check_carrier(device)?;
                (Some(device), self.intake(device, tunnel))
            }
            _ => {
                return Err(format!(
                    "unknown, since {source} is among no peer's allowed IPs and has no route; from \
                     a peer it would be dropped as source_not_allowed"
                ));
            }
        };

        let route = self.route(arrival)?;
        if route.via == Via::Local {
            self.say("route", "to this host");
            return Ok(fast.and(Err("the packet is for this host".into())));
        }
        let device = route
            .device()
            .ok_or("dropped, since its route leads nowhere")?;
        self.say(
            "route",
            format_args!("to {}, in table {}", self.name(device), route.table),
        );
        let next = self.tunnels.iter().find(|it| it.identity.device == device);
        let shares_the_link = tunnel.is_multipath() && next.is_some_and(|it| it.is_multipath());
        if !is_from_peer && Some(device) != own && !shares_the_link {
            return Err(self.not_tunnelled(tunnel));
        }
        self.check_size(&route, device)?;
        if is_from_peer {
            fast = fast.and(self.forwards_opened(tunnel, &route));
        }
        match next {
            Some(next) => Ok(fast.and(self.seal(next)?)),
            None => {
                let address = match route.via {
                    Via::Device { gateway, .. } => gateway.unwrap_or(destination),
                    _ => destination,
                };
                self.say_hop(NeighbourId { device, address });
                self.check_carrier(device)?;
                Ok(fast)
            }
        }
    }

    fn open(&mut self, tunnel: &Tunnel) -> Result<Fast, Stop> {
        let source = self.question.source;
        let (prefix, id) = tunnel.peers.find(source).ok_or_else(|| {
            format!(
                "dropped as source_not_allowed: {source} is among no peer's allowed IPs; add it to \
                 those of the peer that sends it"
            )
        })?;
        self.say(
            "from",
            format_args!(
                "peer {}, whose allowed IPs have {prefix}",
                label(tunnel, id)
            ),
        );
        let endpoint = tunnel.protocol.peer_status(id).and_then(|it| it.endpoint);
        let device = endpoint.and_then(|it| it.device());
        device.map_or(Ok(()), |it| self.check_carrier(it))?;
        Ok(self.takes_sealed(device))
    }

    fn seal(&mut self, tunnel: &Tunnel) -> Result<Fast, Stop> {
        let destination = self.question.destination;
        let (prefix, id) = tunnel.peers.find(destination).ok_or_else(|| {
            format!(
                "dropped as no_peer: {destination} is among no peer's allowed IPs; add it to those \
                 of the peer that it is behind"
            )
        })?;
        self.say(
            "peer",
            format_args!("{}, whose allowed IPs have {prefix}", label(tunnel, id)),
        );
        let (route, path) = tunnel.routes.way(id).ok_or(
            "dropped as no_endpoint: the peer has not called yet; give it an endpoint, or give its \
             side a persistent keepalive",
        )?;
        let endpoint = route.flow().destination;
        let latest = tunnel
            .protocol
            .peer_status(id)
            .and_then(|it| it.latest_handshake);
        let age = latest.map(|at| clock::wall().saturating_sub(at));
        let age = age.filter(|&age| age < REJECT_AFTER_TIME);
        let session = age.map_or("no session".into(), |age| {
            format!("a session from {} s ago", age.as_secs())
        });
        self.say("endpoint", format_args!("{endpoint}, with {session}"));
        if tunnel.protocol.public_key().is_none() {
            return Err("not sent, since there is no private key to call the peer with".into());
        }
        if *path == Path::Loop {
            return Err(format!(
                "dropped as routing_loop: the route to {endpoint} leads into the tunnel; take it \
                 out of the allowed IPs, or give it a route of its own"
            ));
        }
        let Some(next) = route.neighbour() else {
            self.say(
                "next hop",
                format_args!("none: {endpoint} is this host's, or has no route"),
            );
            return Ok(Err("no port leads to the endpoint".into()));
        };
        self.say_hop(next);
        self.check_carrier(next.device)?;
        if age.is_none() {
            return Ok(Err("the packet waits for a handshake".into()));
        }
        Ok(self.sends_sealed(tunnel, path, next))
    }

    /// Linux keeps the routes of a device that has lost its carrier.
    fn check_carrier(&self, device: u32) -> Result<(), Stop> {
        match self.router.view().links.get(&device) {
            Some(link) if !link.has_carrier => {
                Err(format!("lost, since {} has no carrier", link.name))
            }
            _ => Ok(()),
        }
    }

    /// Linux's own verdict, with its rules and its reverse-path filter.
    fn route(&mut self, arrival: Option<u32>) -> Result<Route, Stop> {
        let Question {
            source,
            destination,
            ..
        } = self.question;
        let error = match self.ask(Some(source), destination, arrival) {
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

    fn check_forwarding(&self, arrival: Option<u32>) -> Result<(), Stop> {
        let Some(forwarding) = arrival.map(|device| sysctl::forwarding(self.name(device))) else {
            return Ok(());
        };
        let (is_on, setting) = match self.question.source {
            IpAddr::V4(_) => (forwarding.ipv4, "net.ipv4.ip_forward"),
            IpAddr::V6(_) => (forwarding.ipv6, "net.ipv6.conf.all.forwarding"),
        };
        let stop = || format!("dropped, since {setting} is off; see `tightwire doctor`");
        is_on.then_some(()).ok_or_else(stop)
    }

    fn not_tunnelled(&self, tunnel: &Tunnel) -> Stop {
        let (destination, name) = (self.question.destination, &tunnel.name);
        match tunnel.peers.find(destination) {
            Some((prefix, _)) => format!(
                "not sent into {name}, although a peer has {prefix}; `ip route add {destination} \
                 dev {name}` would send it there"
            ),
            None => format!("not sent into {name}: {destination} is among no peer's allowed IPs"),
        }
    }

    fn check_size(&self, route: &Route, device: u32) -> Result<(), Stop> {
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

    fn say_hop(&mut self, next: NeighbourId) {
        let mac = self.router.view().neighbours.get(&next).map(|it| it.mac);
        let mac = mac.map(|mac| format!(", at {}", mac.map(|it| format!("{it:02x}")).join(":")));
        let (address, device) = (next.address, self.name(next.device));
        self.say(
            "next hop",
            format_args!("{address} on {device}{}", mac.unwrap_or_default()),
        );
    }

    fn ask(
        &mut self,
        source: Option<IpAddr>,
        to: IpAddr,
        arrival: Option<u32>,
    ) -> io::Result<Route> {
        let flow = Flow {
            source,
            source_port: 0,
            destination: (to, source.map_or(0, |_| self.question.port)).into(),
            mark: None,
        };
        (self.netlink).route_of(&flow, self.question.protocol.number(to.is_ipv4()), arrival)
    }

    fn name(&self, device: u32) -> &'a str {
        let link = self.router.view().links.get(&device);
        link.map_or("a device that has gone", |link| &link.name)
    }

    fn say(&mut self, heading: &str, text: impl Display) {
        self.steps.push((heading.into(), text.to_string()));
    }
}

fn label(tunnel: &Tunnel, id: PeerId) -> String {
    let Some(key) = tunnel.peers.get(id).map(|peer| peer.public_key) else {
        return String::new();
    };
    match tunnel.file.entry(&key).and_then(|it| it.name.as_ref()) {
        Some(name) => format!("{key} ({name})"),
        None => key.to_base64(),
    }
}
