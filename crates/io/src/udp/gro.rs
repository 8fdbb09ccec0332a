//! Turns UDP GRO on and off, and knows which sockets may hold batches of an unknown segment size.
//!
//! Linux reports a batch's segment size only while GRO is on. So after GRO has been turned off, a
//! socket's reader must find the sizes itself, until it has emptied that socket.

use std::io;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

use socket2::Socket;
use tightwire_sys::sockopt;

use super::{Inbox, Sockets};

const ALL_SIZED: u8 = 0;
/// Batches may still arrive.
const TURNING_OFF: u8 = 1;
const DRAINING: u8 = 2;

/// Whether one socket may hold batches of an unknown segment size.
#[derive(Default)]
pub(super) struct Backlog(AtomicU8);

impl Sockets {
    /// Asks a socket for the present state, since another process shares it during a restart.
    pub fn set_gro(&self, is_on: bool) {
        let was_on = sockopt::get(&self.ipv4[0], libc::SOL_UDP, libc::UDP_GRO).map(|[it]| it != 0);
        if was_on.is_ok_and(|it| it != is_on) {
            for (socket, Backlog(state)) in self.iter().zip(&self.backlogs) {
                if is_on {
                    set(socket, true);
                } else {
                    state.store(TURNING_OFF, SeqCst);
                    set(socket, false);
                    state.store(DRAINING, SeqCst);
                }
            }
        }
    }

    /// For when another process may have turned GRO off.
    pub(crate) fn expect_unsized_batches(&self) {
        (self.backlogs.iter()).for_each(|Backlog(state)| state.store(DRAINING, SeqCst));
    }

    /// As [`Inbox::fill`], for the socket with this index.
    pub(crate) fn receive(&self, index: usize, inbox: &mut Inbox) -> io::Result<bool> {
        let Some((socket, Backlog(state))) = self.iter().zip(&self.backlogs).nth(index) else {
            return Ok(false);
        };
        let before = state.load(SeqCst);
        let has_more = inbox.fill(socket)?;
        if state.load(SeqCst) != ALL_SIZED {
            inbox.find_message_lengths();
        }
        if before == DRAINING && !has_more {
            let _ = state.compare_exchange(DRAINING, ALL_SIZED, SeqCst, SeqCst);
        }
        Ok(has_more)
    }
}

/// GRO looks for a datagram's socket only once some socket has had GRO on. Otherwise
/// `rx-udp-gro-forwarding` would merge our datagrams, whatever the rules are.
pub(super) fn enable_socket_lookup(socket: &Socket) {
    set(socket, true);
    set(socket, false);
}

/// A failure is ignored, since a kernel without UDP GRO merges nothing.
fn set(socket: &Socket, is_on: bool) {
    let _ = sockopt::set(socket, libc::SOL_UDP, libc::UDP_GRO, i32::from(is_on));
}
