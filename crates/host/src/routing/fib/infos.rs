//! FIB infos: routes without their table, destination and metric. As with the kernel's `fib_info`,
//! a million routes share a handful.

use std::collections::HashMap;
use std::sync::Arc;

use crate::netlink::Route;
use crate::routing::policy::default_prefix;

/// Each FIB info has a number, which is reused once no route refers to it.
#[derive(Default)]
pub struct FibInfos {
    by_number: Vec<Option<Arc<Route>>>,
    /// Each FIB info with its number and its reference count.
    in_use: HashMap<Arc<Route>, (u32, usize)>,
    free: Vec<u32>,
}

/// Strips a route down to its FIB info.
pub(crate) fn info_of(route: Route) -> Route {
    Route {
        table: 0,
        destination: default_prefix(route.destination.addr().is_ipv4()),
        metric: 0,
        lifetime: None,
        ..route
    }
}

impl FibInfos {
    pub(crate) fn number_of(&self, info: &Route) -> Option<u32> {
        self.in_use.get(info).map(|&(number, _)| number)
    }

    pub fn acquire(&mut self, info: Route) -> u32 {
        if let Some((number, routes)) = self.in_use.get_mut(&info) {
            *routes += 1;
            return *number;
        }
        let number = self.free.pop().unwrap_or_else(|| {
            self.by_number.push(None);
            self.by_number.len() as u32 - 1
        });
        let info = Arc::new(info);
        self.by_number[number as usize] = Some(Arc::clone(&info));
        self.in_use.insert(info, (number, 1));
        number
    }

    pub fn release(&mut self, number: u32) {
        let slot = &mut self.by_number[number as usize];
        let info = slot.as_deref().expect("the number was acquired");
        let (_, routes) = self.in_use.get_mut(info).expect("the FIB info is in use");
        *routes -= 1;
        if *routes == 0 {
            self.in_use.remove(info);
            *slot = None;
            self.free.push(number);
        }
    }

    /// Panics for a number that no route refers to.
    pub fn get(&self, number: u32) -> &Route {
        let info = self.by_number[number as usize].as_deref();
        info.expect("the number was acquired")
    }

    pub fn all(&self) -> &[Option<Arc<Route>>] {
        &self.by_number
    }
}
