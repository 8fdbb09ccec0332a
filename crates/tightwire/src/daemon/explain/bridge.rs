//! Finds the member by which a traced packet enters or leaves a bridge.

use std::net::IpAddr;

use tightwire_host::netlink::{FdbEntry, NeighbourId, Via};
use tightwire_host::routing::fdb_key;
use tightwire_io::xdp::InterfaceSettings;

use super::{Trace, mac_text};

impl Trace<'_> {
    /// Which frames the XDP program takes, of those that come from `source` on this device.
    pub(super) fn intake(
        &mut self,
        device: u32,
        source: IpAddr,
    ) -> Result<InterfaceSettings, String> {
        let all = || self.router.fast_path().interface_settings(device);
        let first = *all().next().ok_or_else(|| self.not_accelerated(device))?;
        if first.bridge_port.is_none() {
            return Ok(first);
        }
        let address = match self.look_up(None, source, None).map(|it| it.via) {
            Ok(Via::Device { index, gateway }) if index == device => gateway.unwrap_or(source),
            _ => source,
        };
        // Without a MAC the member is unknown, and the host is taken to be behind an accelerated one.
        let Some(member) = self.bridge_member(NeighbourId { device, address })? else {
            return Ok(first);
        };
        let mut all = self.router.fast_path().interface_settings(device);
        let found = all.find(|it| it.bridge_port.is_some_and(|port| port.member == member));
        found.copied().ok_or_else(|| self.left_out(address, member))
    }

    /// Returns `None` if the neighbour is unresolved or behind no bridge. Fails if the bridge does
    /// not know the neighbour.
    pub(super) fn bridge_member(&mut self, id: NeighbourId) -> Result<Option<u32>, String> {
        let view = self.router.view();
        let known = view.links.get(&id.device).zip(view.neighbours.get(&id));
        let Some(key) = known.and_then(|(link, it)| fdb_key(&view.links, link, it.mac)) else {
            return Ok(None);
        };
        match self.netlink.fdb_entry(key) {
            Some(FdbEntry::Behind { member, .. }) => Ok(Some(member)),
            _ => Err(format!(
                "the bridge {} has yet to learn which port {} is behind",
                self.name(key.bridge),
                mac_text(key.mac)
            )),
        }
    }

    pub(super) fn left_out(&self, address: IpAddr, member: u32) -> String {
        format!(
            "{address} is behind the bridge's member {}, which is left to Linux; `tightwire show` \
             says why",
            self.name(member)
        )
    }
}
