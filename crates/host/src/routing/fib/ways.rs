//! Routes without their table, destination and metric. A million routes share a handful of these.

use std::collections::HashMap;
use std::sync::Arc;

use crate::netlink::Route;
use crate::routing::policy::everything;

/// Each way has a number, which is free for another once no route has it.
#[derive(Default)]
pub struct Ways {
    by_number: Vec<Option<Arc<Route>>>,
    /// With its number, and how many routes have it.
    in_use: HashMap<Arc<Route>, (u32, usize)>,
    free: Vec<u32>,
}

/// What is left of a route as a way.
pub(crate) fn way_of(route: Route) -> Route {
    Route {
        table: 0,
        destination: everything(route.destination.addr().is_ipv4()),
        metric: 0,
        lifetime: None,
        ..route
    }
}

impl Ways {
    pub(crate) fn number_of(&self, way: &Route) -> Option<u32> {
        self.in_use.get(way).map(|&(number, _)| number)
    }

    pub fn acquire(&mut self, way: Route) -> u32 {
        if let Some((number, routes)) = self.in_use.get_mut(&way) {
            *routes += 1;
            return *number;
        }
        let number = self.free.pop().unwrap_or_else(|| {
            self.by_number.push(None);
            self.by_number.len() as u32 - 1
        });
        let way = Arc::new(way);
        self.by_number[number as usize] = Some(Arc::clone(&way));
        self.in_use.insert(way, (number, 1));
        number
    }

    pub fn release(&mut self, number: u32) {
        let slot = &mut self.by_number[number as usize];
        let way = slot.as_deref().expect("the number was acquired");
        let (_, routes) = self.in_use.get_mut(way).expect("the way is in use");
        *routes -= 1;
        if *routes == 0 {
            self.in_use.remove(way);
            *slot = None;
            self.free.push(number);
        }
    }

    /// Panics for a number that no route has.
    pub fn get(&self, number: u32) -> &Route {
        let way = self.by_number[number as usize].as_deref();
        way.expect("the number was acquired")
    }

    pub fn all(&self) -> &[Option<Arc<Route>>] {
        &self.by_number
    }
}
