//! Checks `[dataplane]`, after applying the command line's overrides.

use std::collections::HashSet;

use ipnet::IpNet;

use crate::draft::{DataplaneDraft, List, Placed};
use crate::error::Warnings;
use crate::redact::quoted;
use crate::source::Place;
use crate::{Cpus, Dataplane, Error, Interrupts, Overrides, Tunnel, XdpMode, limits, value};

const AUTO: &str = "auto";

pub(super) fn finish(
    mut draft: DataplaneDraft<'_>,
    overrides: &Overrides,
    tunnels: &[Tunnel],
    warnings: &mut Warnings,
) -> Result<Dataplane, Error> {
    apply(overrides, &mut draft);
    check_ports(&draft.ports, tunnels)?;
    super::threads::check(&draft, warnings)?;
    if let Some(xdp) = draft.xdp
        && xdp.value != XdpMode::Auto
        && draft.ports.is_empty()
    {
        return Err(Error::new(
            format!(r#"xdp = "{}" has no ports to apply to"#, xdp.value),
            r#"add the NICs to accelerate, as in ports = ["lan0", "wan0"], or remove `xdp`"#,
        )
        .at(xdp.place));
    }
    let bypass_prefixes = bypass_prefixes(&draft, warnings)?;
    let interrupts = draft.interrupts.map(|to| to.value).unwrap_or_default();
    // Busy polling and interrupt affinity both need each lane to stay on one CPU.
    let needs_pinning = draft.busy_poll || interrupts != Interrupts::Leave;
    let cpus = draft.cpus.map(|cpus| cpus.value);
    let ports = draft.ports.into_iter().map(|port| port.value);
    let (auto, ports): (Vec<_>, _) = ports.partition(|port| port == AUTO);
    Ok(Dataplane {
        bypass_prefixes,
        ports,
        auto_ports: !auto.is_empty(),
        threading: draft.threading,
        lanes: draft.lanes.map(|lanes| lanes.value),
        cpus: cpus.or(needs_pinning.then_some(Cpus::Auto)),
        busy_poll: draft.busy_poll,
        interrupts,
        xdp: draft.xdp.map(|xdp| xdp.value).unwrap_or_default(),
        bypass_firewall: draft.bypass_firewall,
    })
}

fn apply(overrides: &Overrides, draft: &mut DataplaneDraft<'_>) {
    if let Some(ports) = &overrides.ports {
        let place = Place::Flag("--ports");
        let ports = ports.iter().cloned();
        draft.ports = ports.map(|value| Placed { value, place }).collect();
    }
    if let Some(threading) = overrides.threading {
        draft.threading = threading;
    }
    if let Some(cpus) = &overrides.cpus {
        draft.cpus = Some(Place::Flag("--cpus").holding(cpus.clone()));
    }
}

fn check_ports(ports: &List<'_, String>, tunnels: &[Tunnel]) -> Result<(), Error> {
    if let Some(extra) = ports.get(limits::PORTS) {
        return Err(Error::new(
            format!("a process accelerates at most {} ports", limits::PORTS),
            "list the busiest; the others take the kernel path",
        )
        .at(extra.place));
    }
    let mut seen = HashSet::new();
    for Placed { value: name, place } in ports {
        if name == AUTO && ports.len() > 1 {
            let cure = r#"either name all the NICs, or write "auto" alone"#;
            return Err(Error::new(r#""auto" stands among other ports"#, cure).at(place));
        }
        value::check_port_name(name).map_err(|error| error.at(place))?;
        if !seen.insert(name) {
            let cause = format!("the port {} is listed twice", quoted(name));
            let cure = "list it once, even if it is both LAN and WAN";
            return Err(Error::new(cause, cure).at(place));
        }
        if tunnels.iter().any(|tunnel| tunnel.name == *name) {
            return Err(Error::new(
                format!("the port {} has the name of a tunnel", quoted(name)),
                "list only NICs as ports, and give the tunnel a name that no NIC has",
            )
            .at(place));
        }
    }
    Ok(())
}

/// Returns the prefixes without duplicates or host bits.
fn bypass_prefixes(
    draft: &DataplaneDraft<'_>,
    warnings: &mut Warnings,
) -> Result<Vec<IpNet>, Error> {
    let written = &draft.bypass_prefixes;
    if let Some(extra) = written.get(limits::BYPASS_PREFIXES) {
        let limit = limits::BYPASS_PREFIXES;
        let cause = format!("`bypass_prefixes` holds at most {limit} prefixes");
        return Err(Error::new(cause, "merge them into wider ones").at(extra.place));
    }
    if let Some(first) = written.first().filter(|_| draft.bypass_firewall) {
        warnings.add(|| {
            Error::new(
                r#"`bypass_prefixes` has no effect with firewall = "bypass""#,
                "remove `firewall`, so that only these prefixes skip the firewall",
            )
            .at(first.place)
        });
    }
    let mut seen = HashSet::new();
    Ok(written
        .iter()
        .map(|&prefix| super::without_host_bits(prefix, warnings))
        .filter(|&prefix| seen.insert(prefix))
        .collect())
}
