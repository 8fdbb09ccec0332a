//! Where a data message came from. It is kept in the frame's headroom, since only the last of a
//! run is read again.

use tightwire_packet::ethernet;
use tightwire_protocol::{Endpoint, data};

use crate::Frame;

/// How far before the message it starts. An Ethernet header for the text must not reach it.
pub(crate) const ROOM: usize = Endpoint::LEN + ethernet::MAX_LEN - data::HEADER_LEN;

/// `frame` starts with the message. Fails without the room.
#[inline(always)]
pub(crate) fn write(frame: &mut Frame, from: Endpoint) -> Option<()> {
    *frame.preceding(ROOM)?.first_chunk_mut()? = from.to_bytes();
    Some(())
}

/// `frame` starts `header` bytes before the text.
#[inline(always)]
pub(crate) fn read(frame: &mut Frame, header: usize) -> Option<Endpoint> {
    let preceding = frame.preceding(ROOM + data::HEADER_LEN - header)?;
    preceding.first_chunk().map(Endpoint::from_bytes)
}
