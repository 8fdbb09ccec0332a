//! The set-ups of kernel WireGuard and IPsec that the study compares with, which a build machine's
//! kernel may lack.

use tightwire_tests::network::{Family, Site, Veth, WAN};
use tightwire_tests::traffic::{Pipe, pattern, transfer};
use tightwire_tests::{Ipsec, IpsecEnd, Stock, Tunnel};

fn sites() -> [Site; 2] {
    crate::guest();
    let [near, far] = [0, 1].map(|number| Site::new(number, &Veth::WIRE).unwrap());
    near.join(&far, &Veth::WIRE).unwrap();
    [near, far]
}

fn assert_carries([near, far]: &[Site; 2]) {
    let (near, far) = (near.host(Family::V4), far.host(Family::V4));
    for (from, to) in [(&near, &far), (&far, &near)] {
        let pipe = Pipe::open(from, to).unwrap();
        pipe.carry(pattern(0, Tunnel::MTU - 28)).unwrap();
        transfer(from, to, |sent| sent < 1 << 20).unwrap();
    }
}

#[test]
fn kernel_wireguard_joins_two_sites() {
    let sites = sites();
    let (near, far) = Tunnel::pair(&sites[0], &sites[1], Family::V4);
    let _ends = [(&sites[0], near), (&sites[1], far)]
        .map(|(site, tunnel)| Stock::kernel(&site.gateway, &tunnel, Tunnel::MTU).unwrap());
    assert_carries(&sites);
}

#[test]
fn ipsec_joins_two_sites_and_encrypts() {
    let sites = sites();
    let ends = sites.each_ref().map(|site| IpsecEnd {
        address: site.outside(Family::V4).address,
        prefix: site.lan_address(Family::V4, 0),
        key: rand::random(),
    });
    let _tunnel = [0, 1].map(|side| {
        let (gateway, remote) = (&sites[side].gateway, ends[1 - side]);
        let wan = gateway.link(WAN).unwrap();
        wan.add_route(remote.prefix, Some(remote.address)).unwrap();
        Ipsec::start(gateway, ends[side], remote).unwrap()
    });
    assert_carries(&sites);

    // The routes alone would carry this traffic too, so ESP's counters are checked.
    let states = sites[0].gateway.ip("-s xfrm state").unwrap();
    assert_eq!(states.matches("proto esp").count(), 2, "{states}");
    assert!(!states.contains(" 0(packets)"), "{states}");
}
