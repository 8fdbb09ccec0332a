//! A peer without an engine, which keeps plaintext as it arrives and encrypts any bytes.

use tightwire_crypto::{Cipher, Job};
use tightwire_protocol::data::{HEADER_LEN, Header, OVERHEAD};
use tightwire_protocol::{Command, Endpoint, Instant, StagingBudget, Transport};

#[derive(Default)]
pub struct BarePeer {
    pub transport: Transport,
    /// The decrypted packets with their padding. Keepalives are left out.
    pub opened: Vec<Vec<u8>>,
}

impl BarePeer {
    pub fn handle_command(&mut self, now: Instant, command: Command) {
        (self.transport).handle_command(now, command, &mut StagingBudget::default());
    }

    pub fn open(&mut self, now: Instant, from: &Endpoint, message: &[u8]) {
        let header = Header::parse(message).unwrap();
        let key = self.transport.receive_key(now, header.receiver).unwrap();
        let mut text = vec![0; message.len() - OVERHEAD];
        let job = Job::copying(key, header.counter, &message[HEADER_LEN..], &mut text);
        assert_eq!(Cipher::new().open([job]), 1);
        (self.transport.accept(now, header, text.len(), from)).unwrap();
        self.opened.extend((!text.is_empty()).then_some(text));
    }

    pub fn seal(&mut self, now: Instant, text: &[u8]) -> Vec<u8> {
        let ticket = self.transport.reserve(now, text.len()).unwrap();
        let mut message = ticket.header.to_bytes().to_vec();
        message.resize(text.len() + OVERHEAD, 0);
        let body = &mut message[HEADER_LEN..];
        Cipher::new().seal([Job::copying(ticket.key, ticket.header.counter, text, body)]);
        message
    }
}
