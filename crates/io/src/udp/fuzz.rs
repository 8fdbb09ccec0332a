//! Fuzz target: the control messages that come with a datagram.

use tightwire_fuzz::fuzz;

use super::cmsg::Received;

#[test]
fn control_messages() {
    let message = |(level, kind, data): (i32, i32, &[u8])| {
        let len = size_of::<libc::cmsghdr>() + data.len();
        let [level, kind] = [level, kind].map(i32::to_ne_bytes);
        let mut bytes = [&len.to_ne_bytes()[..], &level, &kind, data].concat();
        bytes.resize(len.next_multiple_of(size_of::<usize>()), 0);
        bytes
    };
    let gro = (libc::SOL_UDP, libc::UDP_GRO, &[1, 0, 0, 0][..]);
    let ipv4 = [
        (libc::SOL_IP, libc::IP_PKTINFO, &[1; 12][..]),
        (libc::SOL_IP, libc::IP_TOS, &[2]),
        gro,
    ];
    let ipv6 = [
        (libc::SOL_IPV6, libc::IPV6_PKTINFO, &[1; 20][..]),
        (libc::SOL_IPV6, libc::IPV6_TCLASS, &[2; 4]),
        gro,
    ];
    let samples = [ipv4, ipv6].map(|messages| messages.map(message).concat());
    fuzz(20_000, &samples, |input| {
        let details = Received::read(input);
        assert_ne!(details.datagram_len, Some(0));
        details.local.is_some()
    });
}
