//! Notices when an IPv6 route expires.
//!
//! Linux skips such a route at once, but sends an event only when it removes the route, up to
//! `gc_interval` later. Linux also sends no event when a router advertisement changes a lifetime.

use std::io;
use std::time::{Duration, Instant};

use crate::netlink::{Netlink, Route, RouteFilter};

/// The minimum time between two dumps that check the lifetimes.
const INTERVAL: Duration = Duration::from_secs(1);
/// With very many routes, the pause after a dump is this many times the dump's duration.
const PAUSE: u32 = 100;
/// Within 10 ms of its expiry, a route is reported as having no lifetime.
const MARGIN: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Expiry {
    /// A moment just after the next expiry.
    deadline: Option<Instant>,
    /// `None` while no route has a lifetime.
    next_check: Option<Instant>,
    /// The routes that the table knows to have expired.
    expired: Vec<Route>,
}

impl Expiry {
    /// Records a route that enters the table.
    pub fn note(&mut self, route: &Route) {
        let Some(lifetime) = route.lifetime else {
            return;
        };
        let now = Instant::now();
        self.next_check.get_or_insert(now + INTERVAL);
        if lifetime.is_zero() {
            self.expired.push(route.clone());
        } else {
            let end = now + lifetime + MARGIN;
            self.deadline = Some(self.deadline.map_or(end, |other| other.min(end)));
        }
    }

    /// Records a route that leaves the table.
    pub fn forget(&mut self, route: &Route) {
        self.expired.retain(|it| it != route);
    }

    /// Records that the table has been emptied.
    pub fn forget_all(&mut self) {
        self.expired.clear();
    }

    /// The time until [`Self::has_changed`] must be called again.
    pub fn time_left(&self) -> Duration {
        let due = self.next_check.into_iter().chain(self.deadline).min();
        due.map_or(Duration::MAX, |due| {
            due.saturating_duration_since(Instant::now())
        })
    }

    /// Whether a route has expired, or an expired route has been renewed.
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
        let next_check = start + INTERVAL.max(start.elapsed() * PAUSE);
        current.next_check = current.next_check.and(Some(next_check));
        *self = current;
        Ok(has_changed)
    }
}
