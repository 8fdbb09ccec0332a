//! Writes a tunnel as TOML: a new document, or a minimal edit of the original.

use std::collections::HashMap;
use std::mem;

use toml_edit::{Array, DocumentMut, Item, TableLike, Value};
use zeroize::Zeroizing;

use super::prefix_list;
use super::schema::{INTERFACE, PEER};
use crate::{Peer, Table, Tunnel, secret};

/// Each key with its value, or with `None` for its default.
type Settings = Vec<(&'static str, Option<Value>)>;

/// `heading` is made of comment lines.
pub(crate) fn write(tunnel: &Tunnel, heading: &str) -> Zeroizing<String> {
    let mut document = DocumentMut::new();
    let mut interface = new_section(interface_settings(tunnel));
    interface.decor_mut().set_prefix(heading);
    document[INTERFACE.name] = interface.into();
    let peers = tunnel
        .peers
        .iter()
        .map(|peer| new_section(peer_settings(peer)));
    document[PEER.name] = Item::ArrayOfTables(peers.collect());
    Zeroizing::new(document.to_string())
}

pub(crate) fn peer_section(peer: &Peer) -> Zeroizing<String> {
    let settings = new_section(peer_settings(peer));
    Zeroizing::new(format!("[[{}]]\n{settings}", PEER.name))
}

/// Changes `text`, which loads as `old`, so that it loads as `new`. A comment is removed only
/// together with its setting or peer.
pub(crate) fn edit(text: &str, old: &Tunnel, new: &Tunnel) -> Option<Zeroizing<String>> {
    let mut document: DocumentMut = text.parse().ok()?;
    let interface = document.get_mut(INTERFACE.name)?.as_table_like_mut()?;
    update(interface, interface_settings(old), interface_settings(new));

    let [old_peers, mut new_peers] = [old, new].map(|tunnel| {
        let peers = tunnel.peers.iter().map(|peer| (peer.public_key, peer));
        peers.collect::<HashMap<_, _>>()
    });
    let own_key = new.private_key.as_ref().map(|key| key.public_key());
    let written = mem::take(&mut document[PEER.name]).into_array_of_tables();
    let kept = written
        .unwrap_or_default()
        .into_iter()
        .filter_map(|mut section| {
            let public_key = secret::key(section.get("public_key")?.as_str()?).ok()?;
            match (old_peers.get(&public_key), new_peers.remove(&public_key)) {
                (Some(old), Some(new)) => {
                    update(&mut section, peer_settings(old), peer_settings(new))
                }
                (None, Some(new)) => section = new_section(peer_settings(new)),
                // This host's own entry in a mesh's list.
                (_, None) if Some(public_key) == own_key => {}
                (_, None) => return None,
            }
            Some(section)
        });
    let mut sections: Vec<_> = kept.collect();
    let added = new
        .peers
        .iter()
        .filter(|peer| new_peers.contains_key(&peer.public_key));
    sections.extend(added.map(|peer| new_section(peer_settings(peer))));
    document[PEER.name] = Item::ArrayOfTables(sections.into_iter().collect());
    Some(Zeroizing::new(document.to_string()))
}

fn interface_settings(tunnel: &Tunnel) -> Settings {
    let table = match tunnel.table {
        Table::Auto => None,
        Table::Off => Some("off".into()),
        Table::Number(table) => Some(number(table)),
    };
    let servers = tunnel.dns.servers.iter().map(ToString::to_string);
    let dns: Vec<_> = servers.chain(tunnel.dns.search.iter().cloned()).collect();
    let private_key = tunnel.private_key.as_ref();
    vec![
        ("name", Some(text(&tunnel.name))),
        (
            "private_key",
            private_key.map(|key| text(&*key.to_base64())),
        ),
        ("listen_port", tunnel.listen_port.map(number)),
        ("address", list(&tunnel.addresses)),
        ("mtu", tunnel.mtu.map(number)),
        ("table", table),
        ("fwmark", tunnel.fwmark.map(hexadecimal)),
        ("leak_guard", (!tunnel.leak_guard).then(|| false.into())),
        ("guard_prefixes", list(&tunnel.guard_prefixes)),
        ("clamp_mss", tunnel.clamp_mss.then(|| true.into())),
        ("multipath", tunnel.multipath.then(|| true.into())),
        ("source_address", list(&tunnel.source_addresses)),
        ("dns", list(&dns)),
        ("pre_up", commands(&tunnel.hooks.pre_up)),
        ("post_up", commands(&tunnel.hooks.post_up)),
        ("pre_down", commands(&tunnel.hooks.pre_down)),
        ("post_down", commands(&tunnel.hooks.post_down)),
        ("save_config", tunnel.save_config.then(|| true.into())),
    ]
}

fn peer_settings(peer: &Peer) -> Settings {
    let preshared_key = peer.preshared_key.as_ref();
    vec![
        ("name", peer.name.as_ref().map(text)),
        ("public_key", Some(text(&peer.public_key))),
        (
            "preshared_key",
            preshared_key.map(|key| text(&*key.to_base64())),
        ),
        ("endpoint", peer.endpoint.as_ref().map(text)),
        ("allowed_ips", list(&peer.allowed_ips)),
        (
            "persistent_keepalive",
            peer.persistent_keepalive.map(number),
        ),
    ]
}

fn new_section(settings: Settings) -> toml_edit::Table {
    let set = settings
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)));
    set.collect()
}

fn update(section: &mut dyn TableLike, old: Settings, new: Settings) {
    let shown = |value: &Option<Value>| value.as_ref().map(Value::to_string);
    for ((key, old), (_, new)) in old.into_iter().zip(new) {
        if shown(&old) == shown(&new) {
            continue;
        }
        // Other programs may use the key file, so it stays unchanged and the new key goes inline.
        section.remove(&format!("{key}_file"));
        match (section.get_mut(key).and_then(Item::as_value_mut), new) {
            (_, None) => drop(section.remove(key)),
            (None, Some(new)) => drop(section.insert(key, new.into())),
            (Some(Value::Array(written)), Some(Value::Array(new))) if key == "allowed_ips" => {
                prefix_list::update(written, &new, |prefix| prefix.trunc());
            }
            (Some(Value::Array(written)), Some(Value::Array(new))) if key == "address" => {
                prefix_list::update(written, &new, |address| address);
            }
            (Some(written), Some(mut new)) => {
                *new.decor_mut() = written.decor().clone();
                *written = new;
            }
        }
    }
}

fn text(value: &impl ToString) -> Value {
    value.to_string().into()
}

fn number(value: impl Into<i64>) -> Value {
    value.into().into()
}

fn hexadecimal(value: u32) -> Value {
    format!("{value:#x}").parse().unwrap_or(number(value))
}

fn list(items: &[impl ToString]) -> Option<Value> {
    (!items.is_empty()).then(|| items.iter().map(text).collect())
}

/// Formats a list with one command on each line.
fn commands(commands: &[String]) -> Option<Value> {
    if commands.len() < 2 {
        return list(commands);
    }
    let lines = commands
        .iter()
        .map(|command| text(command).decorated("\n    ", ""));
    let mut array: Array = lines.collect();
    array.set_trailing_comma(true);
    array.set_trailing("\n");
    Some(array.into())
}
