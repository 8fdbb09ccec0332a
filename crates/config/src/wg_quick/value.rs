//! Parses values as wg, wg-quick and `ip` do, which is more lenient than for TOML.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use tightwire_protocol::PrivateKey;
use zeroize::Zeroizing;

use super::names;
use crate::model::MAIN_TABLE;
use crate::redact::quoted;
use crate::value::{self, decimal};
use crate::whitespace::is_blank;
use crate::{Endpoint, Error, Table, limits};

/// wg drops all whitespace from a line before it reads it.
pub(super) fn without_blanks(text: &str) -> Zeroizing<String> {
    let mut compact = Zeroizing::new(String::with_capacity(text.len()));
    compact.extend(text.chars().filter(|&c| !is_blank(c)));
    compact
}

/// The items of a list with commas or whitespace between them.
pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c| c == ',' || is_blank(c))
        .filter(|word| !word.is_empty())
}

/// Normalises the key as `wg showconf` does: clamped, or `None` if it is all zeros.
pub(super) fn private_key(key: PrivateKey) -> Option<PrivateKey> {
    (*key.as_bytes() != [0; 32]).then(|| key.clamped())
}

/// Calls `add` for each prefix, with its leading `+` or `-` if it has one.
pub(super) fn for_each_allowed_ip(
    text: &str,
    mut add: impl FnMut((Option<char>, IpNet)) -> Result<(), Error>,
) -> Result<(), Error> {
    let signed = |text: &str| {
        let sign = text.chars().next().filter(|it| matches!(it, '+' | '-'));
        value::prefix(&text[sign.map_or(0, char::len_utf8)..]).map(|prefix| (sign, prefix))
    };
    for item in text.split(',') {
        // wg reads `192.0.2.0 / 24` as one prefix. If that fails, whitespace separates prefixes.
        match signed(&without_blanks(item)) {
            Ok(prefix) => add(prefix)?,
            Err(_) => words(item).try_for_each(|word| add(signed(word)?))?,
        }
    }
    Ok(())
}

/// `ip` takes a netmask in place of the length.
pub(super) fn address(text: &str) -> Result<IpNet, Error> {
    let with_netmask = text.split_once('/').and_then(|(address, mask)| {
        IpNet::with_netmask(
            IpAddr::V4(address.parse().ok()?),
            IpAddr::V4(mask.parse().ok()?),
        )
        .ok()
    });
    with_netmask.map_or_else(|| value::prefix(text), Ok)
}

pub(super) fn port(text: &str) -> Result<u16, Error> {
    let port = decimal(text).or_else(|| names::udp_port(text));
    port.ok_or_else(|| value::unknown_value(text, "a port from 0 to 65535"))
}

/// `None` for a placeholder such as `0.0.0.0:0`, which wg accepts although it leads nowhere.
pub(super) fn endpoint(text: &str) -> Result<Option<Endpoint>, Error> {
    let parts = text.rsplit_once(':').filter(|_| !text.ends_with(']'));
    let Some((host, Ok(port))) = parts.map(|(host, service)| (host, port(service))) else {
        return value::endpoint(text).map(Some);
    };
    let in_brackets = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'));
    let host = in_brackets.unwrap_or(host);
    if port == 0
        || host
            .parse()
            .is_ok_and(|address: IpAddr| address.is_unspecified())
    {
        return Ok(None);
    }
    let address = host.split('%').next().unwrap_or(host);
    value::endpoint(&match address.parse::<Ipv6Addr>() {
        Ok(_) => format!("[{host}]:{port}"),
        Err(_) => format!("{host}:{port}"),
    })
    .map(Some)
}

pub(super) fn fwmark(text: &str) -> Result<u32, Error> {
    let mark = off(text)
        .or_else(|| hexadecimal(text))
        .or_else(|| decimal(text));
    mark.ok_or_else(|| value::unknown_value(text, "off, or a number up to 0xffffffff"))
}

pub(super) fn keepalive(text: &str) -> Result<u16, Error> {
    let seconds = off(text).or_else(|| decimal(text));
    seconds.ok_or_else(|| value::unknown_value(text, "off, or 0 to 65535 seconds"))
}

pub(super) fn mtu(text: &str) -> Result<u16, Error> {
    let mtu = c_number(text).and_then(|mtu| u16::try_from(mtu).ok());
    mtu.filter(|mtu| limits::MTU.contains(mtu)).ok_or_else(|| {
        let (lowest, highest) = limits::MTU.into_inner();
        value::unknown_value(text, &format!("a number from {lowest} to {highest}"))
    })
}

pub(super) fn table(text: &str) -> Result<Table, Error> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(Table::Auto);
    }
    if text.eq_ignore_ascii_case("off") {
        return Ok(Table::Off);
    }
    match c_number(text).or_else(|| names::table(text)) {
        // Linux takes an unspecified table for the main one.
        Some(0) => Ok(Table::Number(MAIN_TABLE)),
        Some(number) => Ok(Table::Number(number)),
        None => Err(Error::new(
            format!("no routing table is named {}", quoted(text)),
            "use auto, off or a number, or list the name in /etc/iproute2/rt_tables",
        )),
    }
}

pub(super) fn boolean(text: &str) -> Result<bool, Error> {
    match &*text.to_ascii_lowercase() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(value::unknown_value(text, "true or false")),
    }
}

/// Parses a number as `ip` does: a leading zero makes it octal, and `0x` hexadecimal.
pub(super) fn c_number(text: &str) -> Option<u32> {
    match text.strip_prefix('0') {
        Some(_) => hexadecimal(text).or_else(|| u32::from_str_radix(text, 8).ok()),
        None => decimal(text),
    }
}

fn hexadecimal(text: &str) -> Option<u32> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"))?;
    u32::from_str_radix(digits, 16)
        .ok()
        .filter(|_| !digits.starts_with('+'))
}

fn off<T: Default>(text: &str) -> Option<T> {
    text.eq_ignore_ascii_case("off").then(T::default)
}
