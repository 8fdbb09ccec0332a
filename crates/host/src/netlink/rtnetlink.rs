//! Requests and dumps on a route netlink socket.

use std::io;
use std::ops::ControlFlow::{self, Continue};

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::protocols::NETLINK_ROUTE;
use tightwire_sys::{Context, Error};

use super::connection::{Connection, decode};

/// If a table changes during this many dumps in a row, the last dump is used anyway. The change
/// that interrupted the dump also sends an event.
const DUMP_ATTEMPTS: usize = 4;

/// A route netlink socket in the namespace of the thread that opened it.
pub struct Netlink(Connection);

impl Netlink {
    pub fn open() -> Result<Self, Error> {
        let connection = Connection::open(NETLINK_ROUTE).to("open a netlink socket")?;
        Ok(Self(connection))
    }

    /// Sends `message` with the given `NLM_F_*` flags, and returns the reply, if any.
    pub fn request(
        &mut self,
        message: RouteNetlinkMessage,
        flags: u16,
    ) -> io::Result<Option<RouteNetlinkMessage>> {
        tightwire_sandbox::threads::watchdog::note_progress();
        let mut reply = None;
        self.exchange(message, flags | NLM_F_ACK, |message| reply = Some(message))?;
        Ok(reply)
    }

    /// Sends a request whose only reply is the acknowledgement.
    pub(super) fn change(&mut self, message: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        self.request(message, flags).map(drop)
    }

    /// See [`Connection::change_all`].
    pub(super) fn change_all(
        &mut self,
        messages: impl ExactSizeIterator<Item = RouteNetlinkMessage>,
        flags: u16,
    ) -> io::Result<Vec<(usize, io::Error)>> {
        tightwire_sandbox::threads::watchdog::note_progress();
        self.0.change_all(messages, flags)
    }

    /// Deleting what is not there succeeds, so that a clean-up may run twice.
    pub(super) fn delete(&mut self, message: RouteNetlinkMessage) -> io::Result<()> {
        const GONE: [i32; 4] = [libc::ENOENT, libc::ESRCH, libc::ENODEV, libc::EADDRNOTAVAIL];
        match self.request(message, 0) {
            Err(error) if !GONE.contains(&error.raw_os_error().unwrap_or(0)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Dumps a whole table. `read` turns each message into a record, which is much smaller.
    pub(super) fn dump<T>(
        &mut self,
        message: RouteNetlinkMessage,
        read: impl Fn(RouteNetlinkMessage) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut records = Vec::new();
        for _ in 0..DUMP_ATTEMPTS {
            records.clear();
            let collect = |message| records.extend(read(message));
            if self.exchange(message.clone(), NLM_F_DUMP, collect)? {
                break;
            }
        }
        Ok(records)
    }

    /// Dumps a table once, and has the kernel filter it by the fields of `filter`.
    pub(super) fn dump_filtered(
        &mut self,
        filter: RouteNetlinkMessage,
        on_reply: impl FnMut(RouteNetlinkMessage),
    ) -> io::Result<()> {
        self.0.socket.set_netlink_get_strict_chk(true)?;
        let outcome = self.exchange(filter, NLM_F_DUMP, on_reply);
        self.0.socket.set_netlink_get_strict_chk(false)?;
        outcome.map(drop)
    }

    /// Returns whether the replies are consistent, which means that no change interrupted a dump.
    fn exchange(
        &mut self,
        message: RouteNetlinkMessage,
        flags: u16,
        mut on_reply: impl FnMut(RouteNetlinkMessage),
    ) -> io::Result<bool> {
        let _never_breaks: ControlFlow<()> = self.0.exchange(message, flags, |bytes| {
            match decode(bytes) {
                Ok(message) => message.into_iter().for_each(&mut on_reply),
                Err(error) => tracing::warn!("cannot read a netlink message: {error}"),
            }
            Ok(Continue(()))
        })?;
        Ok(!self.0.was_interrupted)
    }
}
