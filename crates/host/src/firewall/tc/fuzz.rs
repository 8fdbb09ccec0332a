//! Fuzz target: qdiscs.

use netlink_packet_core::{DefaultNla, Emitable};
use tightwire_fuzz::fuzz;

use super::*;
use crate::netlink::connection::serialize;
use crate::netlink::fuzz::deserialize;

#[test]
fn qdisc_messages() {
    let rate = DefaultNla::new(TCA_FQ_FLOW_MAX_RATE, vec![1; 4]);
    let mut options = vec![0; rate.buffer_len()];
    rate.emit(&mut options);
    let samples = ["fq", "clsact"].map(|kind| {
        let mut message = TcMessage::with_index(2);
        let options = TcAttribute::Other(DefaultNla::new(libc::TCA_OPTIONS, options.clone()));
        message.attributes = vec![TcAttribute::Kind(kind.into()), options];
        serialize(NewQueueDiscipline(message), 0, 0)
    });
    fuzz(10_000, &samples, |input| {
        let Some(qdisc) = deserialize(input).and_then(Qdisc::read) else {
            return false;
        };
        let places = [Place::Ingress(qdisc.device), Place::Egress(qdisc.device)];
        assert!((qdisc.filter_hooks().iter()).all(|(place, _)| places.contains(place)));
        assert!(!qdisc.has_max_rate || qdisc.shapes());
        true
    });
}
