//! Link-local multicast, as routing protocols use it.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::network::Link;
use crate::wait_for;

const MESSAGE: &[u8] = b"hello, neighbours";

/// Sends packets of an IP `protocol` to `group` with a TTL of 1, and fails unless a member of
/// the group on the other device receives one. Returns the source address that the sender chose.
pub fn multicast(from: &Link, to: &Link, group: IpAddr, protocol: u8) -> Result<IpAddr> {
    let destination = SocketAddr::new(group, 0);
    let open = |link: &Link| {
        let (domain, protocol) = (Domain::for_address(destination), i32::from(protocol).into());
        let socket =
            (link.namespace).enter(|| Ok(Socket::new(domain, Type::RAW, Some(protocol))?))?;
        socket.bind_device(Some(link.name.as_bytes()))?;
        socket.set_read_timeout(Some(Duration::from_millis(500)))?;
        anyhow::Ok(socket)
    };
    let (sender, mut member) = (open(from)?, open(to)?);
    match group {
        IpAddr::V4(group) => {
            member.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(to.index))?
        }
        IpAddr::V6(group) => member.join_multicast_v6(&group, to.index)?,
    }

    // A NIC's filter and a switch learn of the new member a moment later.
    let source = wait_for(&format!("a packet for {group} on {}", to.name), || {
        sender.send_to(MESSAGE, &destination.into())?;
        Ok(member.peek_sender().ok())
    })?;
    let mut buffer = [0; 128];
    let length = member.read(&mut buffer)?;
    // For IPv4 the header comes first.
    ensure!(
        buffer[..length].ends_with(MESSAGE),
        "the multicast packet arrived damaged"
    );
    Ok(source
        .as_socket()
        .context("the multicast packet has no IP source")?
        .ip())
}
