//! Notices when an IPv6 route expires.
//!
//! Linux passes over such a route at once, but sends an event only when it removes it, up to
//! `gc_interval` later. Nor does it tell when a router advertisement changes a lifetime.

use std::io;
use std::time::{Duration, Instant};

use crate::netlink::{Netlink, Route, RouteFilter};

/// Between two looks at lifetimes that may have changed.
const INTERVAL: Duration = Duration::from_secs(1);
/// With very many routes, the pause after a look is this many times its duration.
const PAUSE: u32 = 100;
/// Within 10 ms of its end, a route's lifetime reads as if it had none.
const MARGIN: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Expiry {
    /// Just after the next route expires.
    deadline: Option<Instant>,
    /// `None` while no route has a lifetime.
    next_look: Option<Instant>,
    /// The routes that the table knows to have expired.
    expired: Vec<Route>,
}

impl Expiry {
    /// To be called for each route that enters the table.
    pub fn note(&mut self, route: &Route) {
        let Some(lifetime) = route.lifetime else {
            return;
        };
        let now = Instant::now();
        self.next_look.get_or_insert(now + INTERVAL);
        if lifetime.is_zero() {
            self.expired.push(route.clone());
        } else {
            let end = now + lifetime + MARGIN;
            self.deadline = Some(self.deadline.map_or(end, |other| other.min(end)));
        }
    }

    /// To be called for each route that leaves the table.
    pub fn forget(&mut self, route: &Route) {
        self.expired.retain(|it| it != route);
    }

    /// To be called when the table is emptied.
    pub fn forget_all(&mut self) {
        self.expired.clear();
    }

    /// How long [`Self::has_changed`] has nothing to do.
    pub fn time_left(&self) -> Duration {
        let due = self.next_look.into_iter().chain(self.deadline).min();
        due.map_or(Duration::MAX, |due| {
            due.saturating_duration_since(Instant::now())
        })
    }

    /// Whether a route has expired, or an expired one has been renewed.
    pub fn has_changed(&mut self, netlink: &mut Netlink) -> io::Result<bool> {
        if !self.time_left().is_zero() {
            return Ok(false);
        }
        let start = Instant::now();
        let mut current = Self {
            deadline: self.deadline.filter(|&end| start < end),
            ..Self::default()
        };
        netlink.for_each_route(RouteFilter::Ipv6, |route| current.note(&route))?;
        let has_changed = current.expired != self.expired;
        let next_look = start + INTERVAL.max(start.elapsed() * PAUSE);
        current.next_look = current.next_look.and(Some(next_look));
        *self = current;
        Ok(has_changed)
    }
}
