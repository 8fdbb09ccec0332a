//! Scans all subsystems for hooks, and caches the costly results.

use std::io;

use tightwire_sys::{Context, Error};

use super::bpf_links::BpfLinks;
use super::devices::{DeviceNames, Devices, LinkEvents};
use super::ebtables::Ebtables;
use super::hook::{self, FilterHook, Place, UNREADABLE};
use super::hook_list::HookList;
use super::nftables::Nftables;
use super::tc::Tc;
use super::xfrm::Xfrm;
use super::{iptables, ipvs, tcx};
use crate::netlink::Netlink;

const ON_BRIDGES: [Place; 2] = [Place::BridgeInput, Place::BridgeOutput];

/// Returns the hooks that a [`Watch`](super::Watch) would find now.
pub fn scan_once() -> Result<Vec<FilterHook>, Error> {
    let mut scanner = Scanner::new(&LinkEvents::subscribe().to("subscribe to link events")?)?;
    let mut found = [scanner.devices(), scanner.netfilter()].concat();
    hook::normalize(&mut found);
    Ok(found)
}

pub(super) struct Scanner {
    devices: Devices,
    nftables: Cached<Nftables>,
    tc: Cached<Tc>,
    xfrm: Xfrm,
    ebtables: Ebtables,
    other_hooks: OtherHooks,
}

/// How this kernel shows the netfilter hooks that have no rules.
enum OtherHooks {
    List(HookList),
    BpfLinks(io::Result<Option<BpfLinks>>),
}

impl Scanner {
    pub(super) fn new(events: &LinkEvents) -> Result<Self, Error> {
        Ok(Self {
            devices: Devices::new(Netlink::open()?, events.clone()),
            nftables: Cached::new(Nftables::new()),
            tc: Cached::new(Tc::new(events.clone())),
            xfrm: Xfrm::new(),
            ebtables: Ebtables::default(),
            other_hooks: match HookList::open() {
                Some(list) => OtherHooks::List(list),
                None => OtherHooks::BpfLinks(BpfLinks::open()),
            },
        })
    }

    /// Scans qdiscs, tc filters and BPF programs. The cost grows with the number of devices.
    pub(super) fn devices(&mut self) -> Vec<FilterHook> {
        if let Err(error) = self.devices.refresh() {
            return or_unreadable("network devices", Err(error));
        }
        let names = &self.devices.names;
        [
            or_unreadable("qdiscs and tc filters", self.tc.scan(names)),
            or_unreadable("tcx programs", tcx::scan(names)),
            or_unreadable("XDP programs", self.devices.xdp_programs()),
        ]
        .concat()
    }

    /// Makes the next scan read nftables again. A scan during a commit sees the new generation, but
    /// may miss the new hooks.
    pub(super) fn forget_nftables(&mut self) {
        self.nftables.forget();
    }

    /// Scans netfilter and IPsec, for the devices that [`Self::devices`] last found.
    pub(super) fn netfilter(&mut self) -> Vec<FilterHook> {
        let mut found = [
            or_unreadable("nftables rules", self.nftables.scan(&self.devices.names)),
            or_unreadable("iptables-legacy tables", iptables::IPV4.scan()),
            or_unreadable("ip6tables-legacy tables", iptables::IPV6.scan()),
            or_unreadable("IPVS services", ipvs::scan()),
            or_unreadable("IPsec (xfrm) policies", self.xfrm.scan()),
        ]
        .concat();
        let has_bridge = self.devices.has_bridge;
        if has_bridge {
            let tables = self.ebtables.scan();
            found.extend(or_unreadable_at(
                &ON_BRIDGES,
                "ebtables-legacy tables",
                tables,
            ));
        }
        if !found.iter().any(FilterHook::closes_fast_path) {
            let mut others = or_unreadable("netfilter hooks", self.other_hooks.scan(has_bridge));
            // If there are rules, they explain conntrack's hooks.
            let has_rules = hook::any_everywhere(&found);
            others.retain(|it| !(has_rules && it.allows_offload));
            found.extend(others);
        }
        found.retain(|it| it.place != Place::BridgeForward);
        found
    }
}

impl OtherHooks {
    fn scan(&mut self, has_bridge: bool) -> io::Result<Vec<FilterHook>> {
        match self {
            Self::List(list) => list.scan(has_bridge),
            Self::BpfLinks(Ok(links)) => links.as_ref().map_or(Ok(Vec::new()), BpfLinks::scan),
            Self::BpfLinks(Err(error)) => Err(io::Error::other(format!(
                "{error}; that takes CAP_BPF and CAP_PERFMON, or the module nfnetlink_hook"
            ))),
        }
    }
}

fn or_unreadable(subject: &str, found: io::Result<Vec<FilterHook>>) -> Vec<FilterHook> {
    or_unreadable_at(&[Place::Everywhere], subject, found)
}

fn or_unreadable_at(
    places: &[Place],
    subject: &str,
    found: io::Result<Vec<FilterHook>>,
) -> Vec<FilterHook> {
    found.unwrap_or_else(|error| {
        let what = format!("{subject} {UNREADABLE} ({error})");
        (places.iter().map(|&it| FilterHook::new(it, &what))).collect()
    })
}

/// A subsystem that can be costly to scan, but is cheap to check for changes.
pub(super) trait Subsystem {
    /// Whether anything has changed since the last call.
    fn has_changed(&mut self) -> io::Result<bool>;
    /// `last` has the hooks that are in force, and is `None` for the first scan.
    fn scan(
        &mut self,
        devices: &DeviceNames,
        last: Option<&[FilterHook]>,
    ) -> io::Result<Vec<FilterHook>>;
}

/// Scans a subsystem only after a change.
pub(super) struct Cached<S> {
    subsystem: S,
    /// `None` until a scan has succeeded.
    found: Option<Vec<FilterHook>>,
    /// The devices of the last scan. `None` if that scan failed or raced with a change.
    valid_for: Option<DeviceNames>,
}

impl<S: Subsystem> Cached<S> {
    pub(super) fn new(subsystem: S) -> Self {
        Self {
            subsystem,
            found: None,
            valid_for: None,
        }
    }

    pub(super) fn forget(&mut self) {
        self.valid_for = None;
    }

    pub(super) fn scan(&mut self, devices: &DeviceNames) -> io::Result<Vec<FilterHook>> {
        let valid_for = self.valid_for.take();
        if !self.subsystem.has_changed()? && valid_for.as_ref() == Some(devices) {
            self.valid_for = valid_for;
            return Ok(self.found.clone().unwrap_or_default());
        }
        let mut found = self.subsystem.scan(devices, self.found.as_deref())?;
        if self.subsystem.has_changed()? {
            // A rule set that was replaced during the scan can look empty, so the old hooks stay.
            found.extend(self.found.take().unwrap_or_default());
        } else {
            self.valid_for = Some(devices.clone());
        }
        hook::normalize(&mut found);
        self.found = Some(found.clone());
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;

    use super::*;

    /// Returns these results in turn, and panics when they run out.
    struct Script {
        changes: std::vec::IntoIter<bool>,
        scans: std::vec::IntoIter<io::Result<Vec<FilterHook>>>,
        /// What the next scan must be given as `last`.
        in_force: Rc<RefCell<Option<Vec<FilterHook>>>>,
    }

    impl Subsystem for Script {
        fn has_changed(&mut self) -> io::Result<bool> {
            Ok(self.changes.next().unwrap())
        }

        fn scan(
            &mut self,
            _: &DeviceNames,
            last: Option<&[FilterHook]>,
        ) -> io::Result<Vec<FilterHook>> {
            assert_eq!(last, self.in_force.borrow().as_deref());
            self.scans.next().unwrap()
        }
    }

    fn script(
        changes: Vec<bool>,
        scans: Vec<io::Result<Vec<FilterHook>>>,
    ) -> impl FnMut() -> Option<Vec<FilterHook>> {
        let in_force = Rc::new(RefCell::new(None));
        let mut cached = Cached::new(Script {
            in_force: in_force.clone(),
            changes: changes.into_iter(),
            scans: scans.into_iter(),
        });
        move || {
            let found = cached.scan(&DeviceNames::new()).ok()?;
            in_force.replace(Some(found.clone()));
            Some(found)
        }
    }

    fn chain() -> Vec<FilterHook> {
        vec![FilterHook::everywhere("a chain")]
    }

    #[test]
    fn nothing_is_scanned_twice_without_a_change() {
        let mut scan = script(vec![false; 4], vec![Ok(chain())]);
        assert_eq!([scan(), scan(), scan()], [(); 3].map(|()| Some(chain())));
    }

    #[test]
    fn a_scan_that_races_with_a_change_drops_no_hook_and_is_repeated() {
        let changes = vec![false, false, true, true, false, false];
        let mut scan = script(changes, vec![Ok(chain()), Ok(vec![]), Ok(vec![])]);
        assert_eq!(
            [scan(), scan(), scan()],
            [Some(chain()), Some(chain()), Some(vec![])]
        );
    }

    #[test]
    fn a_failed_scan_is_repeated() {
        let scans = vec![Ok(vec![]), Err(io::Error::other("busy")), Ok(chain())];
        let mut scan = script(vec![false, false, true, false, false], scans);
        assert_eq!(
            [scan(), scan(), scan()],
            [Some(vec![]), None, Some(chain())]
        );
    }
}
