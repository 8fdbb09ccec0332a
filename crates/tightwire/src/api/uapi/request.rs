//! Parses a UAPI request.

use std::io::{self, BufRead, Read};
use std::net::{SocketAddr, SocketAddrV6};
use std::os::unix::net::UnixDatagram;
use std::str::FromStr;

use ipnet::IpNet;
use rustix::io::Errno;
use tightwire_config::Endpoint;
use tightwire_device::{Change, PeerChange, PrefixChange};
use tightwire_protocol::{PresharedKey, PrivateKey, PublicKey};
use zeroize::Zeroizing;

/// The longest valid line has 85 bytes.
const MAX_LINE_BYTES: u64 = 256;
/// Eight lines for each peer of the largest possible tunnel.
const MAX_LINES: usize = 8 * tightwire_config::limits::PEERS;

#[derive(Debug, PartialEq)]
pub enum Request {
    Get,
    Set(Change),
}

/// Returns `None` if the client closes before the final empty line, or exceeds a limit. A malformed
/// request gives the error number for its first fault.
pub fn read(reader: &mut impl BufRead) -> io::Result<Option<Result<Request, Errno>>> {
    let mut line = Zeroizing::new(Vec::with_capacity(MAX_LINE_BYTES as usize));
    let mut request = None;
    for _ in 0..MAX_LINES {
        line.clear();
        reader.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        let Some(text) = line.strip_suffix(b"\n") else {
            break;
        };
        if text.is_empty() {
            return Ok(Some(request.unwrap_or(Err(Errno::PROTO))));
        }
        let pair = str::from_utf8(text).ok().and_then(|it| it.split_once('='));
        request = Some(match (request, pair) {
            (Some(Err(first)), _) => Err(first),
            (None, Some(("get", "1"))) => Ok(Request::Get),
            (None, Some(("set", "1"))) => Ok(Request::Set(Change::default())),
            (Some(Ok(Request::Set(mut change))), Some((key, value))) => {
                let added = add(&mut change, key, value).ok_or(Errno::INVAL);
                added.map(|()| Request::Set(change))
            }
            (_, Some(_)) => Err(Errno::INVAL),
            (_, None) => Err(Errno::PROTO),
        });
    }
    Ok(None)
}

fn add(change: &mut Change, key: &str, value: &str) -> Option<()> {
    if key == "public_key" {
        let peer = PeerChange::new(PublicKey::from_bytes(*bytes(value)?));
        change.peers.push(peer);
        return (change.peers.len() <= 2 * tightwire_config::limits::PEERS).then_some(());
    }
    if let Some(peer) = change.peers.last_mut() {
        return add_to_peer(peer, key, value);
    }
    match key {
        "private_key" => {
            let key = secret(value)?.map(|key| PrivateKey::from_bytes(*key).clamped());
            change.private_key = Some(key);
        }
        "listen_port" => change.listen_port = Some(number(value)?),
        "fwmark" if value.is_empty() => change.mark = Some(0),
        "fwmark" => change.mark = Some(number(value)?),
        "replace_peers" => change.replaces_peers = flag(value)?,
        _ => return None,
    }
    Some(())
}

fn add_to_peer(peer: &mut PeerChange, key: &str, value: &str) -> Option<()> {
    match key {
        "remove" => peer.removes = flag(value)?,
        "update_only" => peer.only_updates = flag(value)?,
        "preshared_key" => {
            peer.preshared_key = Some(secret(value)?.map(|key| PresharedKey::from_bytes(*key)));
        }
        "endpoint" => peer.endpoint = Some(Some(Endpoint::Address(endpoint(value)?))),
        "persistent_keepalive_interval" => peer.keepalive = Some(number(value)?),
        "replace_allowed_ips" => {
            peer.replaces_prefixes = flag(value)?;
            peer.prefixes.clear();
        }
        "allowed_ip" => peer.prefixes.push(match value.strip_prefix('-') {
            Some(value) => PrefixChange::Remove(prefix(value)?),
            None => PrefixChange::Add(prefix(value)?),
        }),
        "protocol_version" if value == "1" => {}
        _ => return None,
    }
    Some(())
}

fn flag(text: &str) -> Option<bool> {
    (text == "true").then_some(true)
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn prefix(text: &str) -> Option<IpNet> {
    text.parse().ok().as_ref().map(IpNet::trunc)
}

fn bytes(text: &str) -> Option<Zeroizing<[u8; 32]>> {
    let digits: &[u8; 64] = text.as_bytes().try_into().ok()?;
    let mut key = Zeroizing::new([0; 32]);
    for (byte, pair) in key.iter_mut().zip(digits.as_chunks::<2>().0) {
        let [high, low] = pair.map(|digit| char::from(digit).to_digit(16));
        *byte = (high? << 4 | low?) as u8;
    }
    Some(key)
}

/// Returns `None` for bad input, and `Some(None)` for all zeros, which remove the key.
fn secret(text: &str) -> Option<Option<Zeroizing<[u8; 32]>>> {
    bytes(text).map(|key| Some(key).filter(|key| **key != [0; 32]))
}

/// Also accepts a device name as the scope of a link-local address, as `wg` writes it.
fn endpoint(text: &str) -> Option<SocketAddr> {
    if let Ok(address) = text.parse::<SocketAddr>() {
        let canonical = address.ip().to_canonical();
        return Some(match canonical == address.ip() {
            true => address,
            false => (canonical, address.port()).into(),
        });
    }
    let (scoped, port) = text.strip_prefix('[')?.rsplit_once("]:")?;
    let (address, device) = scoped.split_once('%')?;
    let device = rustix::net::netdevice::name_to_index(UnixDatagram::unbound().ok()?, device);
    Some(SocketAddrV6::new(address.parse().ok()?, number(port)?, 0, device.ok()?).into())
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn parse(text: &str) -> Option<Result<Request, Errno>> {
        read(&mut text.replace("KEY", &"ff".repeat(32)).as_bytes()).unwrap()
    }

    const WHOLE: &str = "set=1\nprivate_key=KEY\nlisten_port=7\nfwmark=0\nreplace_peers=true\n\
        public_key=KEY\nupdate_only=true\nendpoint=[fe80::1%lo]:9\nallowed_ip=10.9.9.9/32\n\
        replace_allowed_ips=true\nallowed_ip=10.0.0.7/24\nallowed_ip=-::/0\nprotocol_version=1\n\
        persistent_keepalive_interval=25\npublic_key=KEY\nremove=true\n\n";

    #[test]
    fn every_key_is_read() {
        let public_key = PublicKey::from_bytes([0xff; 32]);
        let mut clamped = [0xff; 32];
        (clamped[0], clamped[31]) = (0xf8, 0x7f);
        let updated = PeerChange {
            only_updates: true,
            endpoint: Some(Some(Endpoint::Address("[fe80::1%1]:9".parse().unwrap()))),
            keepalive: Some(25),
            replaces_prefixes: true,
            prefixes: vec![
                PrefixChange::Add("10.0.0.0/24".parse().unwrap()),
                PrefixChange::Remove("::/0".parse().unwrap()),
            ],
            ..PeerChange::new(public_key)
        };
        let change = Change {
            private_key: Some(Some(PrivateKey::from_bytes(clamped))),
            listen_port: Some(7),
            mark: Some(0),
            replaces_peers: true,
            peers: vec![updated, PeerChange::removal(public_key)],
        };
        assert_eq!(parse(WHOLE), Some(Ok(Request::Set(change))));
        assert_eq!(parse("get=1\n\n"), Some(Ok(Request::Get)));
    }

    #[test]
    fn zeros_clear_a_key_and_a_mapped_address_is_ipv4() {
        assert_eq!(secret(&"0".repeat(64)), Some(None));
        assert_eq!(endpoint("[::ffff:1.2.3.4]:5"), "1.2.3.4:5".parse().ok());
    }

    #[test]
    fn the_first_fault_gives_the_error() {
        for line in [
            "listen_port=65536",
            "listen_port=+1",
            "replace_peers=false",
            "private_key=KEY00",
            "endpoint=1.2.3.4:5",
            "public_key=KEY\nlisten_port=1",
            "public_key=KEY\nendpoint=name.example:5",
            "public_key=KEY\nallowed_ip=10.0.0.1",
            "public_key=KEY\nprotocol_version=2",
            "public_key=KEY\ntx_bytes=1\nno pair",
        ] {
            let outcome = parse(&format!("set=1\n{line}\n\n"));
            assert_eq!(outcome, Some(Err(Errno::INVAL)), "{line}");
        }
        assert_eq!(parse("set=1\nno pair\n\n"), Some(Err(Errno::PROTO)));
        assert_eq!(parse("get=2\n\n"), Some(Err(Errno::INVAL)));
    }

    #[test]
    fn a_request_that_is_cut_short_is_none() {
        let whole = WHOLE.replace("KEY", &"ff".repeat(32));
        assert!((0..whole.len()).all(|len| parse(&whole[..len]).is_none()));
        assert_eq!(parse(&format!("set=1\n{}\n\n", "x".repeat(300))), None);
    }

    #[test]
    fn damage_is_refused_or_read_but_never_panics() {
        let (mut rng, mut refused) = (StdRng::seed_from_u64(6), 0);
        for _ in 0..2000 {
            let mut bytes = WHOLE.replace("KEY", &"ff".repeat(32)).into_bytes();
            let place = rng.random_range(0..bytes.len());
            bytes[place] = rng.random();
            refused += usize::from(!matches!(read(&mut &*bytes).unwrap(), Some(Ok(_))));
        }
        assert!(refused > 1500, "{refused}");
    }
}
