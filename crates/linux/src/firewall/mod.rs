//! Finds what the fast path would skip: netfilter rules, IPsec policies, tc filters and shapers.

use std::cell::Cell;
use std::task::Waker;

use crate::Error;

/// Something that Linux does to packets, and the fast path would not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub place: Place,
    pub is_nat: bool,
    /// A noun phrase that is safe to print, such as "the tbf qdisc on wan0".
    pub what: String,
}

/// Where a packet meets an obstacle. The numbers are interface indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Ingress(u32),
    Prerouting,
    Forward,
    /// Only nat and route chains.
    Output,
    Postrouting,
    Egress(u32),
}

/// So far it looks at no subsystem, and finds nothing.
pub struct Watch {
    news: Cell<Option<Vec<Obstacle>>>,
}

impl Watch {
    pub fn start(_waker: Waker) -> Result<Self, Error> {
        let news = Cell::new(Some(Vec::new()));
        Ok(Self { news })
    }

    /// The newest result not yet taken.
    pub fn take_news(&self) -> Option<Vec<Obstacle>> {
        self.news.take()
    }
}
