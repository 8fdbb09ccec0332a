//! IPsec policies.

#![allow(unsafe_code)]

use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use netlink_packet_core::Emitable;
use netlink_packet_xfrm::UserPolicyInfo;
use tightwire_host::firewall::{FilterHook, Place};
use tightwire_tests::firewall::survey::*;

fn policy() -> [FilterHook; 1] {
    [filter_hook(Place::Everywhere, "an IPsec (xfrm) policy")]
}

#[test]
fn a_policy_of_any_direction_counts_everywhere() {
    let host = Host::new();
    for direction in ["in", "fwd", "out"] {
        let add = format!("ip xfrm policy add dst 192.0.2.0/24 dir {direction} action block");
        assert_eq!(host.survey_after(&add), policy(), "{direction}");
        assert_eq!(host.survey_after("ip xfrm policy flush"), []);
    }
}

#[test]
fn blocking_by_default_counts_and_is_followed() {
    let host = Host::new();
    let expect = host.follow();
    host.run("ip xfrm policy setdefault fwd block");
    expect(&policy());
    host.run("ip xfrm policy setdefault fwd accept");
    expect(&[]);
}

#[test]
fn a_policy_is_followed_and_held_down_among_many_rules() {
    let host = Host::new();
    host.run(
        "{ echo 'table ip t {'; seq -f 'chain c%g { type nat hook input priority 0; counter; }' 20; echo }; } | nft -f -",
    );
    let (rules, expect) = (host.survey(), host.follow());
    host.run("ip xfrm policy setdefault fwd block");
    expect(&[&policy(), &rules[..15]].concat());
    let start = std::time::Instant::now();
    host.run("ip xfrm policy setdefault fwd accept");
    expect(&rules);
    assert!(start.elapsed().as_secs() >= 2);
}

#[test]
fn one_sockets_policy_does_not_count() {
    let host = Host::new();
    // On a modular kernel, this loads `xfrm_user`, which parses the socket option.
    assert_eq!(host.run("ip xfrm policy"), "");
    let socket = host
        .namespace
        .enter(|| Ok(UdpSocket::bind("127.0.0.1:0")?))
        .unwrap();
    let mut allow = UserPolicyInfo::default();
    allow.selector.family = libc::AF_INET as u16;
    let mut bytes = vec![0; allow.buffer_len()];
    allow.emit(&mut bytes);
    let (fd, value, len) = (socket.as_raw_fd(), bytes.as_ptr().cast(), bytes.len() as _);
    // SAFETY: the kernel reads at most `len` bytes of `value`.
    let result =
        unsafe { libc::setsockopt(fd, libc::IPPROTO_IP, libc::IP_XFRM_POLICY, value, len) };
    assert_eq!(result, 0);
    assert!(host.run("ip xfrm policy").contains("socket in"));
    assert_eq!(host.survey(), []);
}
