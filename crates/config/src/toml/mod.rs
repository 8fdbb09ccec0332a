//! Parses the TOML format into a draft.
//!
//! This walks the text rather than deriving `Deserialize`, because serde's messages
//! repeat the offending key or value, which may be a secret. `outline` finds the sections, and
//! `field` reads their values.

mod field;
mod folding;
mod outline;
mod prefix_list;
mod scanner;
mod schema;
mod syntax_errors;
mod write;

use std::ops::Range;

use tightwire_protocol::PublicKey;

use self::field::{Field, Section};
pub(crate) use self::folding::Folded;
use self::outline::Outline;
pub(crate) use self::write::{edit, peer_section, write};
use crate::draft::{DataplaneDraft, Draft, List, PeerDraft, Placed, TunnelDraft};
use crate::error::Warnings;
use crate::secret::{Key, Secrets};
use crate::source::Source;
use crate::{Cpus, Dns, Error, Hooks, Interrupts, Metrics, Table, limits, value};

pub(crate) fn parse<'a>(source: &'a Source, warnings: &mut Warnings) -> Result<Draft<'a>, Error> {
    read(source, warnings).map_err(|error| syntax_errors::diagnose(source).unwrap_or(error))
}

/// The bytes of each peer's section with this key, from its header to the end of its last value.
pub(crate) fn extents_of(source: &Source, key: &PublicKey) -> Result<Vec<Range<usize>>, Error> {
    let outline = Outline::read(source)?;
    let peers = outline.sections(&schema::PEER).iter();
    let peers = peers.filter(|it| it.public_key().is_ok_and(|it| it.value == *key));
    peers.map(Section::extent).collect()
}

/// Whether the file has `peer = [...]` in place of `[[peer]]` headers.
pub(crate) fn has_inline_peers(source: &Source) -> bool {
    Outline::read(source).is_ok_and(|outline| outline.is_inline(&schema::PEER))
}

fn read<'a>(source: &'a Source, warnings: &mut Warnings) -> Result<Draft<'a>, Error> {
    let outline = Outline::read(source)?;
    let [interface, dataplane, metrics] =
        [&schema::INTERFACE, &schema::DATAPLANE, &schema::METRICS]
            .map(|schema| outline.sections(schema).first());
    let peers = outline.sections(&schema::PEER);
    if interface.is_none() && (source.text().trim().is_empty() || !peers.is_empty()) {
        return Err(Error::new(
            "the file has no [interface] section",
            r#"start it with [interface] and private_key_file = "FILE""#,
        )
        .at(peers.first().map_or(source.place(0), Section::place)));
    }
    let mut secrets = Secrets::new(source, warnings);
    Ok(Draft {
        tunnel: interface
            .map(|interface| read_tunnel(source, interface, peers, &mut secrets))
            .transpose()?,
        dataplane: dataplane.map(read_dataplane).transpose()?,
        metrics: metrics.map(read_metrics).transpose()?,
    })
}

fn read_tunnel<'a>(
    source: &'a Source,
    interface: &Section<'a>,
    peers: &[Section<'a>],
    secrets: &mut Secrets<'_, '_>,
) -> Result<TunnelDraft<'a>, Error> {
    let mut dns = Dns::default();
    interface.for_each("dns", |item| {
        item.parse(|text| dns.add(text.trim(), &source.budget))
    })?;
    let tunnel = TunnelDraft {
        source,
        place: interface.place(),
        name: interface.placed("name", Field::string)?,
        listen_port: interface.placed("listen_port", |port| port.integer(0..=u16::MAX))?,
        addresses: interface.list("address", |address| address.parse(value::prefix))?,
        mtu: interface.placed("mtu", |mtu| mtu.integer(limits::MTU))?,
        table: interface.value("table", read_table)?.unwrap_or_default(),
        fwmark: interface.placed("fwmark", |mark| mark.integer_or_off(u32::MAX))?,
        leak_guard: interface.flag("leak_guard", true)?,
        guard_prefixes: interface.list("guard_prefixes", |prefix| prefix.parse(value::prefix))?,
        clamp_mss: interface.flag("clamp_mss", false)?,
        multipath: interface.placed("multipath", Field::boolean)?,
        source_addresses: interface.list("source_address", |it| it.parse(value::source_address))?,
        hooks: Hooks {
            pre_up: interface.hooks("pre_up")?,
            post_up: interface.hooks("post_up")?,
            pre_down: interface.hooks("pre_down")?,
            post_down: interface.hooks("post_down")?,
        },
        dns,
        save_config: interface.flag("save_config", false)?,
        private_key: read_secret(interface, "private_key", "private_key_file", secrets)?,
        peers: peers
            .iter()
            .map(|peer| read_peer(peer, secrets))
            .collect::<Result<_, _>>()?,
    };
    if tunnel.private_key.is_none() && !tunnel.hooks.has_up_hook() {
        return Err(Error::new(
            "[interface] has neither `private_key_file` nor `private_key`",
            r#"run `(umask 077; tightwire genkey > tw0.key)`, and add private_key_file = "tw0.key""#,
        )
        .at(interface.place()));
    }
    Ok(tunnel)
}

fn read_table(field: &Field<'_>) -> Result<Table, Error> {
    if !field.is_string() {
        return field.integer(1..=u32::MAX).map(Table::Number);
    }
    field.parse(|text| match text {
        "auto" => Ok(Table::Auto),
        "off" => Ok(Table::Off),
        _ => Err(value::unknown_value(
            text,
            r#""auto", "off", or a table's number without quotes"#,
        )),
    })
}

fn read_peer<'a>(
    peer: &Section<'a>,
    secrets: &mut Secrets<'_, '_>,
) -> Result<PeerDraft<'a>, Error> {
    Ok(PeerDraft {
        name: peer.placed("name", Field::string)?,
        public_key: peer.public_key()?,
        preshared_key: read_secret(peer, "preshared_key", "preshared_key_file", secrets)?,
        endpoint: peer.placed("endpoint", |endpoint| endpoint.parse(value::endpoint))?,
        allowed_ips: peer.list("allowed_ips", |prefix| prefix.parse(value::prefix))?,
        persistent_keepalive: peer.value("persistent_keepalive", |seconds| {
            seconds.integer_or_off(u16::MAX)
        })?,
    })
}

fn read_secret<K: Key>(
    section: &Section<'_>,
    inline_key: &'static str,
    file_key: &'static str,
    secrets: &mut Secrets<'_, '_>,
) -> Result<Option<K>, Error> {
    match (section.field(inline_key), section.field(file_key)) {
        (None, None) => Ok(None),
        (Some(key), None) => key.parse(|text| secrets.inline(text, key.place()).map(Some)),
        (None, Some(file)) => file.parse(|path| secrets.in_file(path, file.place()).map(Some)),
        (Some(key), Some(_)) => Err(Error::new(
            format!("both `{inline_key}` and `{file_key}` are set"),
            "remove one of them",
        )
        .at(key.place())),
    }
}

fn read_dataplane<'a>(section: &Section<'a>) -> Result<Placed<'a, DataplaneDraft<'a>>, Error> {
    let value = DataplaneDraft {
        ports: read_ports(section)?,
        threading: section
            .value("threading", |mode| mode.parse(value::threading))?
            .unwrap_or_default(),
        lanes: section.placed("lanes", |lanes| lanes.integer(1..=limits::LANES))?,
        cpus: section.placed("cpus", read_cpus)?,
        busy_poll: section.flag("busy_poll", false)?,
        interrupts: section.placed("interrupts", read_interrupts)?,
        xdp: section.placed("xdp", |mode| mode.parse(value::xdp_mode))?,
        bypass_firewall: section
            .value("firewall", |mode| mode.parse(value::firewall))?
            .unwrap_or(false),
        bypass_prefixes: section.list("bypass_prefixes", |prefix| prefix.parse(value::prefix))?,
    };
    Ok(section.place().holding(value))
}

fn read_ports<'a>(section: &Section<'a>) -> Result<List<'a, String>, Error> {
    if let Some(field) = section.field("ports").filter(Field::is_string) {
        let choices = r#""auto", or a list of NICs: ports = [...]"#;
        return field.parse(|text| match text {
            "auto" => Ok(vec![field.place().holding(text.to_owned())]),
            _ => Err(value::unknown_value(text, choices)),
        });
    }
    section.list("ports", Field::string)
}

fn read_metrics<'a>(section: &Section<'a>) -> Result<Placed<'a, Metrics>, Error> {
    let place = section.place();
    let listen = section.value("listen", |listen| listen.parse(value::listen_address))?;
    let listen = listen.ok_or_else(|| {
        let cure = r#"add listen = "127.0.0.1:9586", or remove the section"#;
        Error::new("[metrics] has no `listen`", cure).at(place)
    })?;
    Ok(place.holding(Metrics { listen }))
}

fn read_cpus(field: &Field<'_>) -> Result<Cpus, Error> {
    if !field.is_string() {
        return read_cpu_numbers(field).map(Cpus::Listed);
    }
    field.parse(|text| match text {
        "auto" => Ok(Cpus::Auto),
        _ => Err(value::unknown_value(
            text,
            r#""auto", or a list of numbers, as in cpus = [2, 3]"#,
        )),
    })
}

fn read_interrupts(field: &Field<'_>) -> Result<Interrupts, Error> {
    if !field.is_string() {
        return read_cpu_numbers(field).map(Interrupts::Reserved);
    }
    field.parse(|text| match text {
        "leave" => Ok(Interrupts::Leave),
        "lanes" => Ok(Interrupts::Lanes),
        _ => Err(value::unknown_value(
            text,
            r#""leave", "lanes", or a list of CPUs, as in interrupts = [0, 1]"#,
        )),
    })
}

fn read_cpu_numbers(field: &Field<'_>) -> Result<Vec<usize>, Error> {
    let numbers = field.list(|cpu| cpu.integer(0..=limits::HIGHEST_CPU))?;
    Ok(numbers.iter().map(|cpu| cpu.value).collect())
}
