//! Fuzz targets: base chains and rules.

use netlink_packet_core::Emitable;
use tightwire_fuzz::fuzz;

use super::*;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.into());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

/// The input is a message without its netlink header.
#[test]
fn nftables_chains() {
    let chain = |device_kind| {
        let devices = attribute(4, &attribute(device_kind, b"wan\0"));
        let hook = [attribute(1, &[0; 4]), attribute(3, b"lan0\0"), devices].concat();
        let names = [attribute(1, b"filter\0"), attribute(3, b"ingress\0")].concat();
        [
            vec![Family::NetDev.into(), 0, 0, 0],
            names,
            attribute(4, &hook),
        ]
        .concat()
    };
    // Debian's `nft` cannot write a wildcard yet, which is the second kind.
    let samples = [chain(1), chain(2)];
    let devices = DeviceNames::from([(2, "lan0".into()), (3, "wan0".into())]);
    let places_of = |chain: &Vec<u8>| places(&BaseChain::parse(chain).unwrap(), &devices);
    assert_eq!(samples.each_ref().map(|it| places_of(it).len()), [1, 2]);
    fuzz(10_000, &samples, |input| {
        Table::parse(input);
        let Some(chain) = BaseChain::parse(input) else {
            return false;
        };
        for place in places(&chain, &devices) {
            if let Place::Ingress(index) | Place::Egress(index) = place {
                assert!(devices.contains_key(&index));
            }
            assert_eq!(
                to_hook(&chain, place).allows_offload,
                place == Place::Everywhere
            );
        }
        true
    });
}

/// The input is a message without its netlink header.
#[test]
fn nftables_rules() {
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
