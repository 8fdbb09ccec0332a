//! Builds the [`Config`] from drafts, with every check that compares two values.

mod dataplane;
mod guards;
mod multipath;
mod peers;
mod prefixes;
mod routes;
mod threads;
mod tunnel;

use std::collections::HashMap;

use ipnet::IpNet;

pub(crate) use self::peers::check_peer_name;
use self::routes::Routes;
use crate::draft::{Draft, Placed};
use crate::error::Warnings;
use crate::{Config, Error, Overrides, limits, redact};

pub(crate) fn config(
    drafts: Vec<Draft<'_>>,
    overrides: &Overrides,
    mut warnings: Warnings,
) -> Result<Config, Error> {
    let mut tunnels = Vec::new();
    let (mut dataplane, mut metrics) = (None, None);
    let mut names = HashMap::new();
    let mut listen_ports = HashMap::new();
    let mut routes = Routes::default();
    let count = drafts.iter().filter(|it| it.tunnel.is_some()).count();

    for draft in drafts {
        set_once("[dataplane]", &mut dataplane, draft.dataplane)?;
        set_once("[metrics]", &mut metrics, draft.metrics)?;
        let Some(mut draft) = draft.tunnel else {
            continue;
        };
        if tunnels.len() == limits::TUNNELS {
            return Err(too_many_tunnels().at(draft.place));
        }
        let name = tunnel::name(&draft)?;
        if let Some(first) = names.insert(name.value.clone(), name.place) {
            return Err(Error::new(
                format!(
                    "the tunnel at {first} is also named {}",
                    redact::quoted(&name.value)
                ),
                draft.wording(
                    "give each file once, and each tunnel its own `name`",
                    "give each file once, and rename one of two that have the same name",
                ),
            )
            .at(name.place));
        }
        if let Some(port) = draft.listen_port.filter(|port| port.value != 0)
            && let Some(first) = listen_ports.insert(port.value, port.place)
        {
            return Err(Error::new(
                format!(
                    "{} {} is already used at {first}",
                    draft.wording("listen_port", "ListenPort"),
                    port.value
                ),
                "give each tunnel its own port",
            )
            .at(port.place));
        }
        tunnel::warn_of_likely_mistakes(&draft, &name.value, &mut warnings);
        peers::check(&mut draft, &mut warnings)?;
        guards::check(&mut draft, &mut warnings)?;
        multipath::check(&draft)?;
        routes.add(&draft, tunnels.len() + 1 == count, &mut warnings)?;
        tunnels.push(tunnel::finish(name.value, draft)?);
    }

    let dataplane = dataplane.map(|section| section.value).unwrap_or_default();
    Ok(Config {
        dataplane: dataplane::finish(dataplane, overrides, &tunnels, &mut warnings)?,
        metrics: metrics.map(|section| section.value),
        tunnels,
        warnings: warnings.into_lines(),
    })
}

fn set_once<'a, T>(
    header: &str,
    setting: &mut Option<Placed<'a, T>>,
    section: Option<Placed<'a, T>>,
) -> Result<(), Error> {
    match (&*setting, section) {
        (Some(first), Some(second)) => {
            let cause = format!("{header} is already set at {}", first.place);
            let cure = "it applies to the whole process, so keep it in one file";
            return Err(Error::new(cause, cure).at(second.place));
        }
        (None, section) => *setting = section,
        (Some(_), None) => {}
    }
    Ok(())
}

fn without_host_bits(written: Placed<'_, IpNet>, warnings: &mut Warnings) -> IpNet {
    let Placed { value, place } = written;
    let prefix = value.trunc();
    if prefix != value {
        warnings.add(|| {
            Error::new(
                format!("{value} has host bits set and is read as {prefix}"),
                format!("write that, or {} for the one host", value.addr()),
            )
            .at(place)
        });
    }
    prefix
}

pub(crate) fn too_many_tunnels() -> Error {
    Error::new(
        format!("a process runs at most {} tunnels", limits::TUNNELS),
        "make some of them peers of one tunnel, or start another process on other ports",
    )
}
