//! Fuzz target: the attributes of a generic message.

use tightwire_fuzz::fuzz;

use super::*;

#[test]
fn generic_messages() {
    let one = |kind| Message::new(0, NETDEV_CMD_NAPI_GET, kind, &[7; 4]).payload;
    let sample = [
        &one(NETDEV_A_NAPI_ID),
        &one(NETDEV_A_NAPI_IRQ)[GENL_HDRLEN..],
    ]
    .concat();
    fuzz(10_000, &[sample], |input| {
        let message = Message::deserialize(&NetlinkHeader::default(), input).unwrap();
        let is_there = |irq: u32| assert!(input.windows(4).any(|it| it == irq.to_ne_bytes()));
        message.number(NETDEV_A_NAPI_IRQ).map(is_there).is_some()
    });
}
