//! Reads and changes conntrack entries over ctnetlink.

mod deletions;
mod message;
mod outer_nat;

use std::io;

use netlink_sys::protocols::NETLINK_NETFILTER;
use tightwire_offload::conntrack::{Entry, Update};
use tightwire_packet::Tuple;

pub use deletions::Deletions;
pub use outer_nat::{OuterNat, OuterNatProbe};

use crate::netlink::{Channel, Module, NFNETLINK_MISSING};
use crate::sysctl;

pub struct Conntrack {
    channel: Channel,
    module: Module,
    has_had_entries: bool,
}

impl Default for Conntrack {
    fn default() -> Self {
        Self {
            channel: Channel::new(NETLINK_NETFILTER),
            module: Module::new("/sys/module/nf_conntrack_netlink"),
            has_had_entries: false,
        }
    }
}

impl Conntrack {
    /// Finds the entry that has this tuple in either direction.
    pub fn entry(&mut self, tuple: Tuple) -> io::Result<Option<Entry>> {
        // A request would load conntrack's modules on a host that does not use them.
        self.has_had_entries = self.has_had_entries || sysctl::has_conntrack_entries();
        if !self.has_had_entries {
            return Ok(None);
        }
        let get = || self.channel.get(message::get(tuple), message::read_entry);
        match self.module.request(&NFNETLINK_MISSING, get) {
            Ok(Some(entry)) => Ok(Some(entry)),
            Ok(None) => Err(io::Error::other(
                "the kernel lacks the module nf_conntrack_netlink",
            )),
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Fails if the entry is gone.
    pub fn update(&mut self, original: Tuple, update: Update) -> io::Result<()> {
        self.channel.change(message::update(original, update))
    }
}
