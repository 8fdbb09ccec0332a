//! Checks a connection against the rule set, for the offloader and for `explain` alike.

use tightwire_dataplane::Direction;
use tightwire_packet::{Transport, Tuple};
use tightwire_ruleset::{Conntrack, Flow, Objection};

use crate::Devices;
use crate::conntrack::IPS_SEEN_REPLY;

/// The arrays are by direction.
#[derive(Clone, Copy)]
pub struct Connection {
    /// As the packets arrive.
    pub tuples: [Tuple; 2],
    /// The indexes of the input and the output device. `None` is the tunnel's UDP socket.
    pub devices: [(Option<u32>, Option<u32>); 2],
    /// Its `is_reply` is ignored.
    pub conntrack: Option<Conntrack>,
    /// The fwmark of the tunnel's UDP socket.
    pub mark: u32,
}

impl Connection {
    /// Judges one direction, and also what could follow from offloading it. `judge` is a method of
    /// the rule set.
    pub fn judge(
        &self,
        judge: impl Fn(&Flow) -> Result<(), Objection>,
        devices: &Devices,
        direction: Direction,
    ) -> Result<(), Objection> {
        judge(&self.flow(devices, direction))?;
        let Some(conntrack) = self.conntrack else {
            return Ok(());
        };
        let status = conntrack.status | IPS_SEEN_REPLY;
        let answered = Self {
            conntrack: Some(Conntrack {
                status,
                ..conntrack
            }),
            ..*self
        };
        // The first answer changes the state, and we learn of that only at the next check.
        if status != conntrack.status {
            judge(&answered.flow(devices, direction))?;
        }
        // Half a TCP connection gains little, and would lose conntrack's window checks as a whole.
        let is_tcp = self.tuples[0].transport == Transport::Tcp;
        match judge(&answered.flow(devices, direction.opposite())) {
            Err(
                objection @ Objection::PerPacket {
                    reads_both_directions,
                    ..
                },
            ) if is_tcp || reads_both_directions => Err(objection),
            _ => Ok(()),
        }
    }

    pub fn flow<'a>(&self, devices: &'a Devices, direction: Direction) -> Flow<'a> {
        let (input, output) = self.devices[direction as usize];
        let is_reply = direction == Direction::Reply;
        Flow {
            input: devices.for_rules(input),
            output: devices.for_rules(output),
            before: self.tuples[direction as usize],
            after: self.tuples[direction.opposite() as usize].inverse(),
            conntrack: self.conntrack.map(|it| Conntrack { is_reply, ..it }),
            mark: input.map_or(self.mark, |_| 0),
        }
    }
}
