//! Parses wg-quick's format into a draft. A file that wg and wg-quick accept gives the same result
//! here, with a warning where they silently drop a setting.

mod line;
mod names;
mod sections;
mod value;
mod write;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use tightwire_protocol::{PresharedKey, PublicKey};

use self::line::{IF_TOML, Keyword, Line, Section, Setting};
use self::sections::peer_sections;
use self::value::without_blanks;
pub(crate) use self::write::{peer_section, write};
use crate::draft::{Draft, List, PeerDraft, Placed, TunnelDraft, add_item};
use crate::error::Warnings;
use crate::secret::{self, Secrets};
use crate::source::{Place, Source};
use crate::whitespace::is_invisible;
use crate::{Dns, Endpoint, Error, Hooks, Table};

/// Whether the text has a line that only this format has.
pub(crate) fn resembles(text: &str) -> bool {
    text.lines().any(|line| match Line::read(line) {
        Line::Header(_) => line.contains("[Interface]"),
        Line::Setting(setting) => {
            matches!(setting.key, Keyword::PrivateKey | Keyword::PublicKey) && !setting.is_quoted()
        }
        _ => false,
    })
}

/// The part of a line that is more than a comment. Names and hooks count in full.
pub(crate) fn used_text(line: &str) -> &str {
    match Line::read(line) {
        Line::Blank | Line::Header(_) => "",
        Line::FriendlyName(text) | Line::Unknown(text) => text,
        Line::Setting(setting) => setting.value,
    }
}

/// The bytes of each section with this key, together with the comments that name it.
pub(crate) fn extents_of(text: &str, key: &PublicKey) -> Vec<Range<usize>> {
    let sections = peer_sections(text).filter(|it| it.public_key(text).as_ref() == Some(key));
    sections.map(|section| section.extent).collect()
}

pub(crate) fn parse<'a>(source: &'a Source, warnings: &mut Warnings) -> Result<Draft<'a>, Error> {
    let mut reader = Reader {
        tunnel: empty_tunnel(source),
        section: None,
        peer: None,
        keys: HashSet::new(),
        indexed_peers: 0,
        written: HashMap::new(),
        secrets: Secrets::new(source, warnings),
    };
    let mut offset = 0;
    for line in source.text().split_inclusive('\n') {
        reader.read(Line::read(line), source.place(offset))?;
        offset += line.len();
    }
    reader.end_peer()?;
    for (peer, section) in (reader.tunnel.peers.iter_mut()).zip(peer_sections(source.text())) {
        peer.name = (section.name).map(|it| source.place(it.offset).holding(it.name.to_owned()));
    }
    if reader.section.is_none() {
        let cure = "start it with [Interface] and PrivateKey = KEY";
        return Err(Error::new("the file has no [Interface] section", cure).at(source.place(0)));
    }
    Ok(Draft {
        tunnel: Some(reader.tunnel),
        dataplane: None,
        metrics: None,
    })
}

fn empty_tunnel(source: &Source) -> TunnelDraft<'_> {
    TunnelDraft {
        source,
        place: source.place(0),
        name: None,
        private_key: None,
        listen_port: None,
        addresses: Vec::new(),
        mtu: None,
        table: Table::Auto,
        fwmark: None,
        leak_guard: true,
        guard_prefixes: Vec::new(),
        clamp_mss: false,
        multipath: None,
        source_addresses: Vec::new(),
        hooks: Hooks::default(),
        dns: Dns::default(),
        save_config: false,
        peers: Vec::new(),
    }
}

struct Reader<'a, 'w> {
    tunnel: TunnelDraft<'a>,
    section: Option<Section>,
    /// The `[Peer]` section that is being read.
    peer: Option<Placed<'a, OpenPeer<'a>>>,
    /// The public keys of the first `indexed_peers` peers. Filled lazily, since few files need it.
    keys: HashSet<PublicKey>,
    indexed_peers: usize,
    /// The single-valued settings seen so far, of the interface and of the current peer.
    written: HashMap<Keyword, Placed<'a, Setting<'a>>>,
    secrets: Secrets<'a, 'w>,
}

#[derive(Default)]
struct OpenPeer<'a> {
    public_key: Option<Placed<'a, PublicKey>>,
    preshared_key: Option<PresharedKey>,
    endpoint: Option<Placed<'a, Endpoint>>,
    allowed_ips: List<'a, ipnet::IpNet>,
    /// Each prefix that was written with a `-`, and how many of `allowed_ips` came before it.
    removals: Vec<(ipnet::IpNet, usize)>,
    /// The last AllowedIPs line has a `+` or `-`.
    is_incremental: bool,
    persistent_keepalive: Option<u16>,
}

/// Applies the `-` prefixes. Each removes only the prefixes that were written before it.
fn remove_prefixes(
    prefixes: &mut List<'_, ipnet::IpNet>,
    mut removals: Vec<(ipnet::IpNet, usize)>,
) {
    removals.sort_unstable();
    let mut count = 0;
    prefixes.retain(|prefix| {
        count += 1;
        let net = prefix.value.trunc();
        let next = removals.partition_point(|&removal| removal < (net, count));
        removals
            .get(next)
            .is_none_or(|&(removed, _)| removed != net)
    });
}

impl<'a> Reader<'a, '_> {
    fn read(&mut self, line: Line<'a>, place: Place<'a>) -> Result<(), Error> {
        match line {
            Line::Blank | Line::FriendlyName(_) => {}
            Line::Header(section) => {
                self.end_peer()?;
                match (section, self.section.replace(section)) {
                    (Section::Peer, _) => self.peer = Some(place.holding(OpenPeer::default())),
                    (Section::Interface, None) => self.tunnel.place = place,
                    (Section::Interface, Some(_)) => {}
                }
            }
            Line::Setting(setting) => self.set(setting, place).map_err(|error| error.at(place))?,
            Line::Unknown(code) => return Err(line::explain_unknown(code, self.section).at(place)),
        }
        Ok(())
    }

    fn end_peer(&mut self) -> Result<(), Error> {
        let Some(Placed {
            value: mut peer,
            place,
        }) = self.peer.take()
        else {
            return Ok(());
        };
        self.written
            .retain(|_, setting| setting.value.section == Section::Interface);
        let public_key = peer.public_key.ok_or_else(|| {
            let cure = "add PublicKey = KEY, with what `tightwire pubkey` prints on the peer";
            Error::new("this [Peer] has no PublicKey", cure).at(place)
        })?;
        self.tunnel.source.count_peer(place)?;
        if peer.is_incremental && self.has_section_for(&public_key.value) {
            let cause =
                "AllowedIPs with + or - would change an earlier section with this PublicKey";
            return Err(Error::new(cause, "merge the two sections").at(place));
        }
        remove_prefixes(&mut peer.allowed_ips, peer.removals);
        self.tunnel.peers.push(PeerDraft {
            name: None,
            public_key,
            preshared_key: peer.preshared_key,
            endpoint: peer.endpoint,
            allowed_ips: peer.allowed_ips,
            persistent_keepalive: peer.persistent_keepalive,
        });
        Ok(())
    }

    fn has_section_for(&mut self, key: &PublicKey) -> bool {
        let further = &self.tunnel.peers[self.indexed_peers..];
        self.keys
            .extend(further.iter().map(|it| it.public_key.value));
        self.indexed_peers = self.tunnel.peers.len();
        self.keys.contains(key)
    }

    fn set(&mut self, setting: Setting<'a>, place: Place<'a>) -> Result<(), Error> {
        let (key, name, section) = (setting.key, setting.name, setting.section);
        if self.section != Some(section) {
            let header = section.header();
            let cure = format!("move it below the {header} line");
            return Err(Error::new(format!("{name} belongs in {header}"), cure));
        }
        if setting.is_quoted() {
            let cure = format!("remove the quotes; {IF_TOML}");
            return Err(Error::new(format!("{name} has a value in quotes"), cure));
        }
        // Generators write unset options as empty values. An empty key, though, is an error.
        if setting.value.is_empty() && !matches!(key, Keyword::PrivateKey | Keyword::PublicKey) {
            return Ok(());
        }
        if key.is_hook() {
            self.inspect_hook(setting, place);
        }
        if !key.accumulates()
            && let Some(earlier) = self.written.insert(key, place.holding(setting))
            && earlier.value.value != setting.value
        {
            self.secrets.warnings.add(|| {
                let cure = match section {
                    Section::Interface => "remove one of them",
                    Section::Peer => "remove one of them, or add a [Peer] line that is missing",
                };
                Error::new(
                    format!("{name} replaces the one at {}", earlier.place),
                    cure,
                )
                .at(place)
            });
        }
        self.store(setting, place)
            .map_err(|error| error.about(name))
    }

    fn store(&mut self, setting: Setting<'a>, place: Place<'a>) -> Result<(), Error> {
        let (text, compact) = (setting.value, without_blanks(setting.value));
        let (tunnel, secrets) = (&mut self.tunnel, &mut self.secrets);
        let budget = &tunnel.source.budget;
        let add_hook = |hooks: &mut Vec<String>| {
            budget.grow(hooks)?;
            hooks.push(crate::value::hook(text)?);
            Ok::<_, Error>(())
        };
        match (setting.key, self.peer.as_mut().map(|peer| &mut peer.value)) {
            (Keyword::PrivateKey, _) => {
                tunnel.private_key = value::private_key(secrets.inline(&compact, place)?);
            }
            (Keyword::ListenPort, _) => {
                tunnel.listen_port = Some(place.holding(value::port(&compact)?))
            }
            (Keyword::FwMark, _) => tunnel.fwmark = Some(place.holding(value::fwmark(&compact)?)),
            (Keyword::Address, _) => {
                for word in value::words(text) {
                    add_item(
                        &mut tunnel.addresses,
                        place.holding(value::address(word)?),
                        budget,
                    )?;
                }
            }
            (Keyword::Dns, _) => {
                value::words(text).try_for_each(|word| tunnel.dns.add(word, budget))?
            }
            (Keyword::Mtu, _) => tunnel.mtu = Some(place.holding(value::mtu(text)?)),
            (Keyword::Table, _) => tunnel.table = value::table(text)?,
            (Keyword::PreUp, _) => add_hook(&mut tunnel.hooks.pre_up)?,
            (Keyword::PostUp, _) => add_hook(&mut tunnel.hooks.post_up)?,
            (Keyword::PreDown, _) => add_hook(&mut tunnel.hooks.pre_down)?,
            (Keyword::PostDown, _) => add_hook(&mut tunnel.hooks.post_down)?,
            (Keyword::SaveConfig, _) => tunnel.save_config = value::boolean(text)?,
            (Keyword::PublicKey, Some(peer)) => {
                peer.public_key = Some(place.holding(secret::key(&compact)?));
            }
            (Keyword::PresharedKey, Some(peer)) => {
                peer.preshared_key = Some(secrets.inline(&compact, place)?);
            }
            (Keyword::AllowedIps, Some(peer)) => {
                peer.is_incremental = false;
                value::for_each_allowed_ip(text, |(sign, prefix)| {
                    peer.is_incremental |= sign.is_some();
                    if sign == Some('-') {
                        budget.grow(&mut peer.removals)?;
                        peer.removals.push((prefix.trunc(), peer.allowed_ips.len()));
                    } else if peer.removals.is_empty() {
                        add_item(&mut peer.allowed_ips, place.holding(prefix), budget)?;
                    } else {
                        // `add_item` drops repetitions, which would shift the removals' positions.
                        budget.grow(&mut peer.allowed_ips)?;
                        peer.allowed_ips.push(place.holding(prefix));
                    }
                    Ok(())
                })?;
            }
            (Keyword::Endpoint, Some(peer)) => {
                peer.endpoint = value::endpoint(&compact)?.map(|to| place.holding(to));
                if peer.endpoint.is_none() {
                    let cause =
                        "this Endpoint leads nowhere and is ignored, so the peer must initiate";
                    let cure = "give its address and port, or remove the line";
                    secrets.warnings.add(|| Error::new(cause, cure).at(place));
                }
            }
            (Keyword::PersistentKeepalive, Some(peer)) => {
                peer.persistent_keepalive = Some(value::keepalive(&compact)?);
            }
            (_, None) => unreachable!("`set` admits a peer's keys only within its section"),
        }
        Ok(())
    }

    fn inspect_hook(&mut self, hook: Setting<'a>, place: Place<'a>) {
        let command = hook.value.split(" #").next().unwrap_or_default();
        if command.contains(is_invisible) {
            let cause = "the command holds an invisible character, such as a no-break space";
            let cure = "retype it, since bash does not take that for a space";
            (self.secrets.warnings).add(|| Error::new(cause, cure).about(hook.name).at(place));
        }
    }
}
