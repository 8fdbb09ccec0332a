//! Writes a tunnel as `wg-quick save` does, plus its peers' names and its search domains.

use std::fmt::{Display, Write};

use zeroize::Zeroizing;

use super::line::{Keyword, Line};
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
    tunnel.peers.iter().for_each(|peer| file.peer(peer));
    file.0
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
    fn peer(&mut self, peer: &Peer) {
        self.0.push_str("\n[Peer]\n");
        // A line break would let a name add settings.
        self.each(
            "# friendly_name",
            peer.name.as_ref().map(|name| name.replace('\n', " ")),
        );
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
    }

    fn each(&mut self, key: &str, values: impl IntoIterator<Item = impl Display>) {
        for value in values {
            writeln!(self.0, "{key} = {value}").expect("a string takes any text");
        }
    }
}
