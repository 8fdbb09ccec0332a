//! Writes the wg-quick file with which a new peer connects to this tunnel.

use std::fmt::{Display, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use tightwire_config::{Endpoint, Tunnel, parse_dns, parse_endpoint, parse_prefix};
use tightwire_host::netlink::{Flow, Netlink};
use tightwire_protocol::{PresharedKey, PrivateKey};
use zeroize::Zeroizing;

use super::edit::Edit;
use crate::Failure;
use crate::api::status::Status;
use crate::cli::terminal;
use crate::text::list;

/// A peer that calls us is usually behind NAT, whose mapping this keeps open.
const KEEPALIVE_SECONDS: u16 = 25;

#[derive(clap::Args)]
#[group(id = "client")]
pub struct Options {
    /// Where the peer is to call this tunnel [default: the address of the default route]
    #[arg(long, value_name = "HOST[:PORT]")]
    endpoint: Option<String>,
    /// What the peer sends into the tunnel, as in 0.0.0.0/0,::/0 [default: the tunnel's networks]
    #[arg(long, value_delimiter = ',', value_name = "PREFIX", value_parser = parse_prefix)]
    routes: Vec<IpNet>,
    /// The peer's name servers and search domains
    #[arg(long, value_delimiter = ',', value_name = "SERVER", value_parser = parse_dns)]
    dns: Vec<String>,
}

pub struct Client<'a> {
    /// `None` if the peer keeps it to itself.
    pub private_key: Option<PrivateKey>,
    pub addresses: &'a [IpNet],
    pub preshared_key: Option<&'a PresharedKey>,
}

impl Client<'_> {
    pub fn file(&self, options: &Options, edit: &Edit) -> Result<Zeroizing<String>, Failure> {
        let (tunnel, running) = (edit.file.tunnel(), edit.running.as_ref());
        let our_key = edit.public_key().ok_or_else(|| {
            Failure::new(
                "the tunnel has no private key yet",
                "give it one, or start it if a hook sets one",
            )
        })?;
        let routes = if options.routes.is_empty() {
            &tunnel.addresses
        } else {
            &options.routes
        };
        if routes.is_empty() {
            let cause = "the tunnel has no address, so the peer would send nothing into it";
            return Err(Failure::new(
                cause,
                "name the networks on this side with --routes",
            ));
        }
        let endpoint = endpoint(options, tunnel, running)?;

        let mut text = Zeroizing::new(String::from("[Interface]\n"));
        let mut line = |key: &str, value: &dyn Display| _ = writeln!(text, "{key} = {value}");
        match &self.private_key {
            Some(key) => line("PrivateKey", &*key.to_base64()),
            None => line("# PrivateKey", &"the peer's own, which only it has"),
        }
        if !self.addresses.is_empty() {
            line("Address", &list(self.addresses));
        }
        if !options.dns.is_empty() {
            line("DNS", &list(&options.dns));
        }
        tunnel.mtu.inspect(|mtu| line("MTU", mtu));
        line("\n[Peer]\nPublicKey", &our_key);
        self.preshared_key
            .inspect(|key| line("PresharedKey", &*key.to_base64()));
        line("Endpoint", &endpoint);
        line("AllowedIPs", &list(routes.iter().map(IpNet::trunc)));
        line("PersistentKeepalive", &KEEPALIVE_SECONDS);
        Ok(text)
    }
}

/// The running tunnel's port takes precedence, since a hook or `wg set` may have set it.
fn endpoint(
    options: &Options,
    tunnel: &Tunnel,
    running: Option<&Status>,
) -> Result<Endpoint, Failure> {
    let port = running.map(|it| it.listen_port).or(tunnel.listen_port);
    if tunnel.listen_port.is_none() {
        terminal::warn("the file has no listen port, so the next start may use another; set one");
    }
    if let Some(text) = &options.endpoint {
        return Ok(parse_endpoint(text, port)?);
    }
    let guess = |port| {
        let pinned = tunnel.source_addresses.first().copied();
        Some(SocketAddr::new(
            pinned.or_else(|| outer_address(tunnel, port))?,
            port,
        ))
    };
    let address = port.and_then(guess).ok_or_else(|| {
        Failure::new(
            "it is not known where the peer can call this tunnel",
            "add --endpoint HOST:PORT",
        )
    })?;
    terminal::remark(format_args!(
        "the peer is to call {address}; behind NAT, give the public address with --endpoint"
    ));
    Ok(Endpoint::Address(address))
}

/// Asks Linux for the source address of its default route. This sends nothing.
fn outer_address(tunnel: &Tunnel, port: u16) -> Option<IpAddr> {
    let mut netlink = Netlink::open().ok()?;
    // These are the first addresses of global unicast, which a narrower route hardly covers.
    let anywhere = [
        Ipv4Addr::new(1, 0, 0, 0).into(),
        Ipv6Addr::from_bits(0x2000 << 112).into(),
    ];
    anywhere.into_iter().find_map(|address| {
        let flow = Flow {
            source: None,
            source_port: port,
            destination: SocketAddr::new(address, port),
            mark: tunnel.mark(),
        };
        netlink.route_for(&flow)?.source
    })
}
