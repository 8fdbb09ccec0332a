//! Checks `guard_prefixes`, the leak guard's routes under `table = "off"`.

use std::collections::HashSet;

use super::routes::endpoint_address;
use crate::draft::TunnelDraft;
use crate::error::Warnings;
use crate::{Error, Table};

/// Also removes duplicates and clears host bits.
pub(super) fn check(tunnel: &mut TunnelDraft<'_>, warnings: &mut Warnings) -> Result<(), Error> {
    let Some(first) = tunnel.guard_prefixes.first() else {
        return Ok(());
    };
    if tunnel.table != Table::Off {
        let cure = "remove it: the tunnel's own routes are guarded";
        return Err(Error::new(r#"`guard_prefixes` needs table = "off""#, cure).at(first.place));
    }
    if !tunnel.leak_guard {
        let cause = "`guard_prefixes` has no effect with leak_guard = false";
        return Err(Error::new(cause, "remove one of the two").at(first.place));
    }

    let addresses = tunnel.peers.iter().filter_map(endpoint_address);
    let endpoints: Vec<_> = addresses.map(|address| address.value).collect();
    for guard in &mut tunnel.guard_prefixes {
        let prefix = super::without_host_bits(*guard, warnings);
        let place = guard.place;
        guard.value = prefix;
        if prefix.prefix_len() == 0 {
            return Err(Error::new(
                format!("a guard for {prefix} would lose against any default route"),
                "guard and route its two halves instead, and give each endpoint a route of its own",
            )
            .at(place));
        }
        if let Some(endpoint) = endpoints.iter().find(|&address| prefix.contains(address)) {
            warnings.add(|| {
                let cause = format!("the guard for {prefix} covers the endpoint {endpoint}");
                Error::new(cause, "make sure that a narrower route leads there").at(place)
            });
        }
    }
    let mut seen = HashSet::new();
    tunnel
        .guard_prefixes
        .retain(|guard| seen.insert(guard.value));
    Ok(())
}
