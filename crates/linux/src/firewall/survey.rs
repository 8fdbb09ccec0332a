//! All subsystems together.

use std::io;

use super::devices::{Devices, Names};
use super::nftables::Nftables;
use super::obstacle::{self, Obstacle, UNREADABLE};
use super::tc::Tc;
use super::xfrm::Xfrm;
use super::{iptables, tcx};
use crate::netlink::Netlink;
use crate::{Context, Error};

/// What a [`Watch`](super::Watch) would find now.
pub fn survey_once() -> Result<Vec<Obstacle>, Error> {
    Ok(Survey::new()?.run())
}

pub(super) struct Survey {
    devices: Devices,
    nftables: Remembered<Nftables>,
    tc: Remembered<Tc>,
    xfrm: Xfrm,
}

impl Survey {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            devices: Devices::new(Netlink::open()?).to("subscribe to link events")?,
            nftables: Remembered::new(Nftables::new()),
            tc: Remembered::new(Tc::new().to("subscribe to tc events")?),
            xfrm: Xfrm::new(),
        })
    }

    pub(super) fn run(&mut self) -> Vec<Obstacle> {
        let mut found = Vec::new();
        let mut add = |subject: &str, result: io::Result<Vec<Obstacle>>| {
            found.extend(result.unwrap_or_else(|error| {
                Obstacle::everywhere(format_args!("{subject} {UNREADABLE} ({error})"))
            }));
        };
        add("iptables-legacy tables", iptables::IPV4.survey());
        add("ip6tables-legacy tables", iptables::IPV6.survey());
        add("IPsec (xfrm) policies", self.xfrm.survey());
        match self.devices.names() {
            Ok(devices) => {
                add("nftables rules", self.nftables.survey(devices));
                add("qdiscs and tc filters", self.tc.survey(devices));
                add("tcx programs", tcx::survey(devices));
            }
            Err(error) => add("network devices", Err(error)),
        }
        obstacle::tidy(&mut found);
        found
    }
}

/// A subsystem that can be costly to survey, but is cheap to ask for changes.
pub(super) trait Subsystem {
    /// Since the last call.
    fn has_changed(&mut self) -> io::Result<bool>;
    fn survey(&mut self, devices: &Names) -> io::Result<Vec<Obstacle>>;
}

/// Surveys a subsystem only after a change.
struct Remembered<S> {
    subsystem: S,
    found: Vec<Obstacle>,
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

    fn survey(&mut self, devices: &Names) -> io::Result<Vec<Obstacle>> {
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
    use crate::firewall::Place;

    /// Gives these answers in turn, and panics at a question too many.
    struct Script {
        changes: std::vec::IntoIter<bool>,
        surveys: std::vec::IntoIter<io::Result<Vec<Obstacle>>>,
    }

    impl Subsystem for Script {
        fn has_changed(&mut self) -> io::Result<bool> {
            Ok(self.changes.next().unwrap())
        }

        fn survey(&mut self, _: &Names) -> io::Result<Vec<Obstacle>> {
            self.surveys.next().unwrap()
        }
    }

    fn script(
        changes: Vec<bool>,
        surveys: Vec<io::Result<Vec<Obstacle>>>,
    ) -> impl FnMut() -> Option<Vec<Obstacle>> {
        let mut remembered = Remembered::new(Script {
            changes: changes.into_iter(),
            surveys: surveys.into_iter(),
        });
        move || remembered.survey(&Names::new()).ok()
    }

    fn chain() -> Vec<Obstacle> {
        vec![Obstacle::new(Place::Forward, "a chain")]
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
