//! Parses single values, from any file format or flag.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use crate::limits::{HOOK_BYTES, INTERFACE_NAME_BYTES};
use crate::redact::{self, quoted};
use crate::{Cpus, Endpoint, Error, Threading, XdpMode};

/// Checks a tunnel's name by wg-quick's rule. A name that passes is also safe as a file name.
pub fn check_interface_name(name: &str) -> Result<(), Error> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_=+.-".contains(c);
    check_device_name(name, allowed).map_err(|reason| {
        Error::new(
            format!("{} cannot name a tunnel: {reason}", quoted(name)),
            format!("use 1 to {INTERFACE_NAME_BYTES} letters, digits or any of _=+.-, as in tw0"),
        )
    })
}

/// The user does not choose a NIC's name, so this accepts every printable name that Linux does.
pub(crate) fn check_port_name(name: &str) -> Result<(), Error> {
    let allowed = |c: char| c.is_ascii_graphic() && !"/:".contains(c);
    check_device_name(name, allowed).map_err(|reason| {
        Error::new(
            format!("{} cannot name a port: {reason}", quoted(name)),
            "give each NIC's name on its own, as `ip link` shows it",
        )
    })
}

fn check_device_name(name: &str, allowed: fn(char) -> bool) -> Result<(), &'static str> {
    match name {
        "" => Err("it is empty"),
        // Each device gets a directory under /proc/sys/net, where these four are taken.
        "." | ".." | "all" | "default" => Err("Linux reserves it"),
        _ if name.len() > INTERFACE_NAME_BYTES => Err("it is too long for Linux"),
        _ if !name.chars().all(allowed) => Err("it has a character that is not allowed"),
        _ => Ok(()),
    }
}

/// Parses a flag's prefix. The error displays its cure too, as argument parsers show nothing else.
pub fn parse_prefix(text: &str) -> Result<IpNet, Error> {
    prefix(text).map_err(Error::with_cure_inline)
}

/// Parses `HOST:PORT`, or a host alone if there is a default port.
pub fn parse_endpoint(text: &str, default_port: Option<u16>) -> Result<Endpoint, Error> {
    match default_port {
        Some(port) if text.parse::<Ipv6Addr>().is_ok() => endpoint(&format!("[{text}]:{port}")),
        Some(port) if text.ends_with(']') || !text.contains(':') => {
            endpoint(&format!("{text}:{port}"))
        }
        _ => endpoint(text),
    }
}

/// Checks a flag's name server or search domain.
pub fn parse_dns(text: &str) -> Result<String, Error> {
    match text.trim().parse::<IpAddr>() {
        Ok(server) => Ok(server.to_string()),
        Err(_) => search_domain(text.trim()).map_err(Error::with_cure_inline),
    }
}

/// Parses a prefix and keeps its host bits. A bare address is a /32 or /128.
pub(crate) fn prefix(text: &str) -> Result<IpNet, Error> {
    // `IpNet`'s own parser would read 010.0.0.1 as decimal, where other tools read octal.
    let (address, length) = match text.trim().split_once('/') {
        Some((address, length)) => (address, Some(length)),
        None => (text.trim(), None),
    };
    let refuse = |what: &str, cure: &str| {
        if text.trim().contains([',', ' ']) {
            Error::new(
                format!("{} is not a single prefix", quoted(text)),
                r#"give each prefix its own quotes, as in ["192.0.2.0/24", "2001:db8::/64"]"#,
            )
        } else {
            Error::new(format!("{} {what}", quoted(text)), cure)
        }
    };
    let address: IpAddr = address.parse().map_err(|_| {
        refuse(
            "is not an IP address or prefix",
            r#"write it like "192.0.2.0/24" or "2001:db8::/64", without leading zeros in IPv4"#,
        )
    })?;
    let Some(length) = length else {
        return Ok(address.into());
    };
    decimal(length)
        .and_then(|length| IpNet::new(address, length).ok())
        .ok_or_else(|| {
            refuse(
                "has a bad prefix length",
                "put a number after the slash: up to 32 for IPv4, up to 128 for IPv6",
            )
        })
}

pub(crate) fn endpoint(text: &str) -> Result<Endpoint, Error> {
    const FORMS: &str =
        r#"write it like "192.0.2.1:51820", "[2001:db8::1]:51820" or "gw.example:51820""#;
    let text = text.trim();
    let refuse = |what: &str, cure: &str| Error::new(format!("{} {what}", quoted(text)), cure);

    let Some((host, port)) = text.rsplit_once(':').filter(|_| !text.ends_with(']')) else {
        return Err(refuse("has no port", FORMS));
    };
    if text.parse::<Ipv6Addr>().is_ok() || host.parse::<Ipv6Addr>().is_ok() {
        return Err(refuse("lacks brackets around its IPv6 address", FORMS));
    }
    let Some(port) = decimal::<u16>(port).filter(|&port| port != 0) else {
        return Err(refuse("does not end in a port from 1 to 65535", FORMS));
    };
    if let Ok(mut address) = text.parse::<SocketAddr>() {
        // An IPv4-mapped address is IPv4 on the wire and in the routing table.
        address.set_ip(address.ip().to_canonical());
        if !is_unicast(address.ip()) {
            return Err(refuse(
                "is not the address of one host",
                "give the peer's address, or remove the line and let the peer initiate",
            ));
        }
        return Ok(Endpoint::Address(address));
    }
    // Only the running gateway knows the index of a zone's device, so it is resolved like a name.
    if let Some(scoped) = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
        && let Some((address, zone)) = scoped.split_once('%')
    {
        if address.parse::<Ipv6Addr>().is_err() || check_interface_name(zone).is_err() {
            return Err(refuse(
                "is not an IPv6 address with a zone",
                r#"give the device's name or index, as in "[fe80::1%wan0]:51820""#,
            ));
        }
        let host = scoped.to_owned();
        return Ok(Endpoint::Name { host, port });
    }
    if !is_host_name(host) {
        return Err(refuse("has neither an IP address nor a host name", FORMS));
    }
    Ok(Endpoint::Name {
        host: host.to_owned(),
        port,
    })
}

pub(crate) fn source_address(text: &str) -> Result<IpAddr, Error> {
    let address = text.trim().parse().map(|it: IpAddr| it.to_canonical());
    address.ok().filter(|&it| is_unicast(it)).ok_or_else(|| {
        Error::new(
            format!("{} is not the address of one host", quoted(text)),
            r#"write it like "203.0.113.9", without prefix length or port"#,
        )
    })
}

pub(crate) fn listen_address(text: &str) -> Result<SocketAddr, Error> {
    text.trim().parse().map_err(|_| {
        Error::new(
            format!("{} is not an IP address with a port", quoted(text)),
            r#"write it like "127.0.0.1:9586", or "[::]:9586" for every address"#,
        )
    })
}

/// A leading `~` marks a routing-only domain for systemd-resolved.
pub(crate) fn search_domain(text: &str) -> Result<String, Error> {
    let domain = text.strip_prefix('~').unwrap_or(text);
    if domain == "." || is_host_name(domain) {
        return Ok(text.to_owned());
    }
    Err(Error::new(
        format!("{} is neither an IP address nor a domain", quoted(text)),
        "list each on its own: servers like 192.0.2.53, without port or zone, \
         and search domains like corp.example",
    ))
}

/// No message repeats a hook, since it may hold a secret.
pub(crate) fn hook(text: &str) -> Result<String, Error> {
    if text.contains('\0') {
        let cause = "the command holds a zero byte, which bash cannot take";
        return Err(Error::new(cause, "remove it"));
    }
    if text.len() > HOOK_BYTES {
        let cause = format!("the command is longer than {} KiB", HOOK_BYTES >> 10);
        return Err(Error::new(cause, "put it in a script, and call that"));
    }
    Ok(text.to_owned())
}

pub(crate) fn is_unicast(address: IpAddr) -> bool {
    let broadcast = matches!(address, IpAddr::V4(v4) if v4.is_broadcast());
    !(address.is_unspecified() || address.is_multicast() || broadcast)
}

/// Follows RFC 1123, but also allows underscores, as resolvers do.
fn is_host_name(host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_label = |label: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        (1..=63).contains(&label.len()) && !label.starts_with('-') && label.chars().all(allowed)
    };
    // A numeric last label is a mistyped address, which a resolver might read as another address.
    let numeric = host.rsplit('.').next().is_some_and(all_digits);
    host.len() <= 253 && host.split('.').all(is_label) && !numeric && !redact::holds_key(host)
}

fn all_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Unlike `parse`, refuses a sign.
pub(crate) fn decimal<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| all_digits(text))
}

pub(crate) fn threading(text: &str) -> Result<Threading, Error> {
    match text {
        "auto" => Ok(Threading::Auto),
        "single" => Ok(Threading::Single),
        "pipeline" => Ok(Threading::Pipeline),
        "inline" => Ok(Threading::Inline),
        "rss" => Ok(Threading::Rss),
        _ => Err(unknown_value(
            text,
            r#""auto", "single", "pipeline", "inline" or "rss""#,
        )),
    }
}

pub(crate) fn cpus(text: &str) -> Result<Cpus, Error> {
    if text == "auto" {
        return Ok(Cpus::Auto);
    }
    let numbers: Result<_, _> = text.split(',').map(str::parse).collect();
    numbers
        .map(Cpus::Listed)
        .map_err(|_| unknown_value(text, "auto, or numbers as in 2,3,4"))
}

pub(crate) fn xdp_mode(text: &str) -> Result<XdpMode, Error> {
    match text {
        "auto" => Ok(XdpMode::Auto),
        "zero-copy" => Ok(XdpMode::ZeroCopy),
        "copy" => Ok(XdpMode::Copy),
        _ => Err(unknown_value(text, r#""auto", "zero-copy" or "copy""#)),
    }
}

/// Whether the firewall is bypassed.
pub(crate) fn firewall(text: &str) -> Result<bool, Error> {
    match text {
        "respect" => Ok(false),
        "bypass" => Ok(true),
        _ => Err(unknown_value(text, r#""respect" or "bypass""#)),
    }
}

pub(crate) fn unknown_value(text: &str, choices: &str) -> Error {
    Error::new(
        format!("unknown value {}", quoted(text)),
        format!("use {choices}"),
    )
}
