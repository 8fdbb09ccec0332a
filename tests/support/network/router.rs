//! A router between sites.

use anyhow::Result;

use super::{Cabling, Family, Host, Link, Namespace, ROUTER, Site, Veth, WAN, WAN_GATEWAY};

/// The Internet: every gateway's default route. It knows no route to any LAN.
pub struct Router {
    namespace: Namespace,
}

impl Router {
    pub fn new() -> Result<Self> {
        let namespace = Namespace::new()?;
        namespace.forward()?;
        Ok(Self { namespace })
    }

    /// Makes site `number`, with its gateway on a link to this router.
    pub fn add_site(&self, number: u8, cabling: &dyn Cabling) -> Result<Site> {
        let site = Site::new(number, cabling)?;
        self.connect(&site, cabling)?;
        Ok(site)
    }

    /// Gives the site's gateway a link to this router.
    pub fn connect(&self, site: &Site, cabling: &dyn Cabling) -> Result<()> {
        let name = link_name(site.number);
        let [link, _] = cabling.connect([(&self.namespace, &name), (&site.gateway, WAN)])?;
        address_uplink(&link, site)
    }

    /// Makes site `number` with a gateway that has only the port [`WAN`]. That port, the host and
    /// this router share a switch.
    pub fn add_one_armed_site(&self, number: u8, cabling: &dyn Cabling) -> Result<Site> {
        let switch = self.namespace.add_bridge(&link_name(number))?;
        let plug_in = |name: &str, cabling: &dyn Cabling| -> Result<Link> {
            let port = format!("{}-{name}", switch.name);
            let [port, link] =
                cabling.connect([(&self.namespace, &port), (&Namespace::new()?, name)])?;
            port.join_bridge(&switch)?;
            Ok(link)
        };
        let host_link = plug_in("eth0", &Veth::WIRE)?;
        let site = Site::with_lan(number, host_link, &plug_in(WAN, cabling)?)?;
        // A new MAC would make the gateway's neighbour entry for this router wrong.
        switch.keep_mac()?;
        switch.wait_until_usable()?;
        address_uplink(&switch, &site)?;
        Ok(site)
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// The router's device towards `site`.
    pub fn link(&self, site: &Site) -> Result<Link> {
        self.namespace.link(&link_name(site.number))
    }

    /// The router, as seen from `site`.
    pub fn host(&self, site: &Site, family: Family) -> Host {
        Host {
            namespace: self.namespace.clone(),
            address: site.wan_address(family, ROUTER).addr(),
        }
    }
}

fn link_name(site: u8) -> String {
    format!("site{site}")
}

fn address_uplink(router: &Link, site: &Site) -> Result<()> {
    Family::BOTH.into_iter().try_for_each(|family| {
        router.add_address(site.wan_address(family, ROUTER))?;
        site.address_wan(family, WAN_GATEWAY)
    })
}
