//! Writes a tunnel as `wg-quick save` does, plus its peers' names and its search domains.

use std::collections::HashMap;
use std::fmt::{Display, Write};

use zeroize::Zeroizing;

use super::line::{Keyword, Line};
use super::sections::{PeerSection, Style, peer_sections};
use super::value;
use crate::{Peer, Table, Tunnel};

/// `earlier` is the file's previous text.
pub(crate) fn write(tunnel: &Tunnel, earlier: &str) -> Zeroizing<String> {
    let mut file = File(Zeroizing::new("[Interface]\n".into()));
    file.each("Address", &tunnel.addresses);
    file.each("DNS", &tunnel.dns.servers);
    file.each("DNS", &tunnel.dns.search);
    file.each("MTU", tunnel.mtu);
    file.each("Table", table(tunnel.table, earlier));
    file.each("SaveConfig", tunnel.save_config.then_some(true));
    let names = ["PreUp", "PostUp", "PreDown", "PostDown"];
    for (name, commands) in names.into_iter().zip(tunnel.hooks.lists()) {
        file.each(name, commands);
    }
    file.each("ListenPort", tunnel.listen_port);
    file.each("FwMark", tunnel.fwmark.map(|mark| format!("{mark:#x}")));
    file.each(
        "PrivateKey",
        (tunnel.private_key.as_ref())
            .map(|key| key.to_base64())
            .as_deref(),
    );
    let named = peer_sections(earlier).filter(has_informal_name);
    let named: HashMap<_, _> =
        (named.filter_map(|it| Some((it.public_key(earlier)?, it)))).collect();
    for peer in &tunnel.peers {
        file.0.push('\n');
        file.peer(peer, named.get(&peer.public_key));
    }
    file.0
}

pub(crate) fn peer_section(peer: &Peer) -> Zeroizing<String> {
    let mut file = File(Zeroizing::default());
    file.peer(peer, None);
    file.0
}

fn has_informal_name(section: &PeerSection<'_>) -> bool {
    (section.name)
        .is_some_and(|it| it.style != Style::FriendlyName && it.offset != section.header_offset)
}

/// Keeps the earlier spelling, so that a table's name does not become a number.
fn table(table: Table, earlier: &str) -> Option<String> {
    let written = earlier.lines().find_map(|line| match Line::read(line) {
        Line::Setting(it) if it.key == Keyword::Table && value::table(it.value) == Ok(table) => {
            Some(it.value.to_owned())
        }
        _ => None,
    });
    written.or((table != Table::Auto).then(|| table.to_string()))
}

struct File(Zeroizing<String>);

impl File {
    /// The comments of the `earlier` section stay, since the tool that wrote them looks for them.
    fn peer(&mut self, peer: &Peer, earlier: Option<&PeerSection<'_>>) {
        let earlier = earlier.filter(|it| it.name.map(|it| it.name) == peer.name.as_deref());
        match earlier.and_then(|section| Some((section.name?, section.header_offset))) {
            Some((name, header)) if name.offset < header => self.0.extend([name.line, "[Peer]\n"]),
            Some((name, _)) => self.0.extend(["[Peer]\n", name.line]),
            None => {
                self.0.push_str("[Peer]\n");
                // A line break would let a name add settings.
                let name = peer.name.as_ref().map(|name| name.replace('\n', " "));
                self.each("# friendly_name", name);
            }
        }
        self.each("PublicKey", [peer.public_key]);
        let preshared_key = peer.preshared_key.as_ref().map(|key| key.to_base64());
        self.each("PresharedKey", preshared_key.as_deref());
        let prefixes: Vec<_> = peer.allowed_ips.iter().map(ToString::to_string).collect();
        self.each(
            "AllowedIPs",
            (!prefixes.is_empty()).then(|| prefixes.join(", ")),
        );
        self.each("Endpoint", &peer.endpoint);
        self.each("PersistentKeepalive", peer.persistent_keepalive);
        self.0.extend(earlier.and_then(|section| section.closing));
    }

    fn each(&mut self, key: &str, values: impl IntoIterator<Item = impl Display>) {
        for value in values {
            writeln!(self.0, "{key} = {value}").expect("a string takes any text");
        }
    }
}
