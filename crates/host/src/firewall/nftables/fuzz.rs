//! Fuzz target: tables, chains and rules.

use netlink_packet_core::Emitable;
use netlink_packet_netfilter::nftables::DevHookNumber;
use tightwire_fuzz::fuzz;

use super::*;
use crate::netlink::connection::serialize;
use crate::netlink::fuzz::deserialize;

/// The message types that we decode. netlink-packet-netfilter panics on damaged rules and sets.
const DECODED: [i32; 3] = [
    libc::NFT_MSG_NEWTABLE,
    libc::NFT_MSG_NEWCHAIN,
    libc::NFT_MSG_NEWGEN,
];

fn is_decoded(message: &[u8]) -> bool {
    let kind = message.get(4..).and_then(<[u8]>::first_chunk);
    kind.is_some_and(|&kind| DECODED.contains(&i32::from(u16::from_ne_bytes(kind) as u8)))
}

#[test]
fn nftables_messages() {
    let attributes = vec![TableAttribute::Name("filter".into())];
    let table = NfTablesMessage::NewTable(TableMessage { attributes });
    let hook = vec![
        Hook::Number(DevHookNumber::Ingress.into()),
        Hook::NetDeviceName("lan0".into()),
        Hook::NetDevices(vec![DefaultNla::new(NFTA_DEVICE_PREFIX, b"wan\0".into())]),
    ];
    let attributes = vec![
        ChainAttribute::Table("filter".into()),
        ChainAttribute::Name("ingress".into()),
        ChainAttribute::Type("filter".into()),
        ChainAttribute::Policy(0),
        ChainAttribute::Hook(hook),
    ];
    let chain = NfTablesMessage::NewChain(ChainMessage { attributes });
    let samples = [table, chain].map(|it| serialize(request(Family::NetDev, it), 0, 0));
    let devices = DeviceNames::from([(2, "lan0".into()), (3, "wan0".into())]);
    fuzz(10_000, &samples, |input| {
        let message = is_decoded(input).then(|| deserialize::<NetfilterMessage>(input));
        let Some(message) = message.flatten() else {
            return false;
        };
        let Some(chain) = BaseChain::read(message.clone()) else {
            return read_generation(message.clone()).is_some() || Table::read(message).is_some();
        };
        for place in chain.places(&devices) {
            if let Place::Ingress(index) | Place::Egress(index) = place {
                assert!(devices.contains_key(&index));
            }
            chain.to_hook(place);
        }
        true
    });
}

/// The input is a message without its netlink header.
#[test]
fn nftables_rules() {
    let attribute = |kind, value: &[u8]| {
        let attribute = DefaultNla::new(kind, value.into());
        let mut bytes = vec![0; attribute.buffer_len()];
        attribute.emit(&mut bytes);
        bytes
    };
    let rule = |expression: &[u8]| {
        let expressions = attribute(4, &attribute(1, &attribute(1, expression)));
        let comment = attribute(7, b"\0\x14set up by tightwire\0");
        [vec![2, 0, 0, 0], attribute(1, b"t\0"), expressions, comment].concat()
    };
    let samples = [rule(b"ct\0"), rule(b"meta\0")];
    assert_eq!(
        samples.each_ref().map(|it| rules::MAY_TRACK[0](it)),
        [true, false]
    );
    fuzz(10_000, &samples, |input| {
        let says_so = input.windows(9).any(|it| it == b"tightwire");
        assert!(says_so || !rules::is_ours(input));
        let _ = rules::MAY_TRACK.map(|may_track| may_track(input));
        rules::name_table(input).is_some()
    });
}
