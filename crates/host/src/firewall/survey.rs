//! All subsystems together.

use std::io;

use tightwire_sys::{Context, Error};

use super::bpf_links::BpfLinks;
use super::devices::{Devices, Names};
use super::hook_list::HookList;
use super::nftables::Nftables;
use super::obstacle::{self, FilterHook, UNREADABLE};
use super::tc::Tc;
use super::xfrm::Xfrm;
use super::{iptables, ipvs, tcx};
use crate::netlink::Netlink;

/// What a [`Watch`](super::Watch) would find now.
pub fn survey_once() -> Result<Vec<FilterHook>, Error> {
    let mut survey = Survey::new()?;
    let mut found = [survey.devices(), survey.netfilter()].concat();
    obstacle::tidy(&mut found);
    Ok(found)
}

pub(super) struct Survey {
    devices: Devices,
    nftables: Remembered<Nftables>,
    tc: Remembered<Tc>,
    xfrm: Xfrm,
    other_hooks: OtherHooks,
}

/// The way to find what is on netfilter's hooks besides rules.
enum OtherHooks {
    List(HookList),
    BpfLinks(io::Result<Option<BpfLinks>>),
}

impl Survey {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            devices: Devices::new(Netlink::open()?).to("subscribe to link events")?,
            nftables: Remembered::new(Nftables::new()),
            tc: Remembered::new(Tc::new().to("subscribe to tc events")?),
            xfrm: Xfrm::new(),
            other_hooks: match HookList::open() {
                Some(list) => OtherHooks::List(list),
                None => OtherHooks::BpfLinks(BpfLinks::open()),
            },
        })
    }

    /// Qdiscs, tc filters and BPF programs. The cost grows with the number of devices.
    pub(super) fn devices(&mut self) -> Vec<FilterHook> {
        if let Err(error) = self.devices.refresh() {
            return or_unreadable("network devices", Err(error));
        }
        let names = &self.devices.names;
        [
            or_unreadable("qdiscs and tc filters", self.tc.survey(names)),
            or_unreadable("tcx programs", tcx::survey(names)),
            or_unreadable("XDP programs", self.devices.xdp_programs()),
        ]
        .concat()
    }

    /// Netfilter and IPsec, for the devices that [`Self::devices`] last found.
    pub(super) fn netfilter(&mut self) -> Vec<FilterHook> {
        let mut found = [
            or_unreadable("nftables rules", self.nftables.survey(&self.devices.names)),
            or_unreadable("iptables-legacy tables", iptables::IPV4.survey()),
            or_unreadable("ip6tables-legacy tables", iptables::IPV6.survey()),
            or_unreadable("IPVS services", ipvs::survey()),
            or_unreadable("IPsec (xfrm) policies", self.xfrm.survey()),
        ]
        .concat();
        // With rules, the other hooks would add only the connection tracking that those turn on.
        if !obstacle::any_everywhere(&found) {
            found.extend(or_unreadable("netfilter hooks", self.other_hooks.survey()));
        }
        found
    }
}

impl OtherHooks {
    fn survey(&mut self) -> io::Result<Vec<FilterHook>> {
        match self {
            Self::List(list) => list.survey(),
            Self::BpfLinks(Ok(links)) => links.as_ref().map_or(Ok(Vec::new()), BpfLinks::survey),
            Self::BpfLinks(Err(error)) => Err(io::Error::other(format!(
                "{error}; that takes CAP_BPF and CAP_PERFMON, or the module nfnetlink_hook"
            ))),
        }
    }
}

fn or_unreadable(subject: &str, found: io::Result<Vec<FilterHook>>) -> Vec<FilterHook> {
    found.unwrap_or_else(|error| {
        let what = format_args!("{subject} {UNREADABLE} ({error})");
        vec![FilterHook::everywhere(what)]
    })
}

/// A subsystem that can be costly to survey, but is cheap to ask for changes.
pub(super) trait Subsystem {
    /// Since the last call.
    fn has_changed(&mut self) -> io::Result<bool>;
    fn survey(&mut self, devices: &Names) -> io::Result<Vec<FilterHook>>;
}

/// Surveys a subsystem only after a change.
struct Remembered<S> {
    subsystem: S,
    found: Vec<FilterHook>,
    /// The devices of the last survey, unless it failed or was disturbed.
    settled_for: Option<Names>,
}

impl<S: Subsystem> Remembered<S> {
    fn new(subsystem: S) -> Self {
        Self {
            subsystem,
            found: Vec::new(),
            settled_for: None,
        }
    }

    fn survey(&mut self, devices: &Names) -> io::Result<Vec<FilterHook>> {
        let settled_for = self.settled_for.take();
        if !self.subsystem.has_changed()? && settled_for.as_ref() == Some(devices) {
            self.settled_for = settled_for;
            return Ok(self.found.clone());
        }
        let mut found = self.subsystem.survey(devices)?;
        if self.subsystem.has_changed()? {
            // A rule set that was replaced under the survey can look empty, so nothing is lifted.
            found.append(&mut self.found);
        } else {
            self.settled_for = Some(devices.clone());
        }
        obstacle::tidy(&mut found);
        self.found.clone_from(&found);
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives these answers in turn, and panics at a question too many.
    struct Script {
        changes: std::vec::IntoIter<bool>,
        surveys: std::vec::IntoIter<io::Result<Vec<FilterHook>>>,
    }

    impl Subsystem for Script {
        fn has_changed(&mut self) -> io::Result<bool> {
            Ok(self.changes.next().unwrap())
        }

        fn survey(&mut self, _: &Names) -> io::Result<Vec<FilterHook>> {
            self.surveys.next().unwrap()
        }
    }

    fn script(
        changes: Vec<bool>,
        surveys: Vec<io::Result<Vec<FilterHook>>>,
    ) -> impl FnMut() -> Option<Vec<FilterHook>> {
        let mut remembered = Remembered::new(Script {
            changes: changes.into_iter(),
            surveys: surveys.into_iter(),
        });
        move || remembered.survey(&Names::new()).ok()
    }

    fn chain() -> Vec<FilterHook> {
        vec![FilterHook::everywhere("a chain")]
    }

    #[test]
    fn nothing_is_surveyed_twice_without_a_change() {
        let mut survey = script(vec![false; 4], vec![Ok(chain())]);
        assert_eq!(
            [survey(), survey(), survey()],
            [(); 3].map(|()| Some(chain()))
        );
    }

    #[test]
    fn a_disturbed_survey_lifts_nothing_and_is_repeated() {
        let changes = vec![false, false, true, true, false, false];
        let mut survey = script(changes, vec![Ok(chain()), Ok(vec![]), Ok(vec![])]);
        assert_eq!(
            [survey(), survey(), survey()],
            [Some(chain()), Some(chain()), Some(vec![])]
        );
    }

    #[test]
    fn a_failed_survey_is_repeated() {
        let surveys = vec![Ok(vec![]), Err(io::Error::other("busy")), Ok(chain())];
        let mut survey = script(vec![false, false, true, false, false], surveys);
        assert_eq!(
            [survey(), survey(), survey()],
            [Some(vec![]), None, Some(chain())]
        );
    }
}
