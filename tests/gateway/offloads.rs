//! Links that leave checksums unfinished, or merge packets.

use tightwire_testbed::network::{Family, LAN, Nic, Veth, WAN};
use tightwire_testbed::traffic::{IpPacket, Stream, Tap};

use crate::rig::{Network, Setup};
use crate::traffic::{
    DATAGRAMS, ONE_AT_A_TIME, STREAM, assert_all_on_path, assert_path, assert_stream, counted,
    exchange_with,
};

/// Senders behind such a veth leave their checksums unfinished, and hand over super-packets.
#[test]
fn tcp_and_udp_work_with_the_default_offloads_of_veth() {
    for setup in Setup::PATHS_AND_FAMILIES {
        let (network, gateway) = setup.on(Nic::Veth(Veth::DEFAULT)).connect();
        for family in Family::BOTH {
            let (near, far) = network.hosts(family);
            let status = || gateway.status().unwrap();
            assert_path(
                setup,
                counted(status, || exchange_with(&ONE_AT_A_TIME, &near, &far)),
            );
        }
    }
}

#[test]
fn finishing_checksums_does_not_make_a_corrupt_packet_valid() {
    let (network, gateway) = Setup::FAST.on(Nic::Veth(Veth::DEFAULT)).connect();
    for (from, to) in [(&network.near, &network.far), (&network.far, &network.near)] {
        let [entry, exit] = [from, to].map(|site| Tap::open(&site.host_link).unwrap());
        let macs = [&from.host_link, &from.gateway.link(LAN).unwrap()].map(|it| it.mac().unwrap());
        for family in Family::BOTH {
            let destination = to.host(family).address;
            let whole = IpPacket::udp(from.host(family).address, destination, b"data");
            // A bit of the checksum, and one of the data.
            for from_the_end in [5, 1] {
                let mut corrupt = whole.clone();
                corrupt.0[whole.length() - from_the_end] ^= 0x10;
                let frame = corrupt.to_frame(macs[0], macs[1]);
                assert_all_on_path(network.setup, &gateway, 1, || {
                    entry.inject_bytes(&frame).unwrap()
                });
                let arrived = exit.first(|packet| {
                    packet.destination() == destination && packet.protocol() == IpPacket::UDP
                });
                assert_eq!(arrived.unwrap().payload(), corrupt.payload());
            }
        }
    }
}

/// Has the gateway's WAN port merge the datagrams of a flow that arrive within 2 ms. Linux spares
/// those for a local socket once the machine has any UDP tunnel, so the router merges them too.
fn merge_on_wan(network: &Network) {
    let router = &network.router;
    for (namespace, name) in [(&network.near.gateway, WAN), (router.namespace(), "site1")] {
        let features = [("rx-gro", true), ("rx-udp-gro-forwarding", true)];
        namespace
            .link(name)
            .unwrap()
            .set_features(&features)
            .unwrap();
        // The machine's own /sys shows the machine's devices.
        let script = format!(
            "mount -t sysfs sys /sys && echo 2000000 >/sys/class/net/{name}/gro_flush_timeout"
        );
        let setting = namespace.run("unshare", ["--mount", "sh", "-c", &script]);
        setting.unwrap().success().unwrap();
    }
    let features = [
        ("tx-checksum-ip-generic", true),
        ("tx-udp-segmentation", true),
    ];
    router
        .link(&network.near)
        .unwrap()
        .set_features(&features)
        .unwrap();
}

#[test]
fn bursts_of_equal_packets_are_all_opened_although_the_wan_merges_them() {
    const LENGTH: usize = 300;
    let bursts = Stream {
        lengths: LENGTH..=LENGTH,
        ..STREAM
    };
    for outer in Family::BOTH {
        // With a jumbo MTU a veth has only generic XDP, which would see the merged packets.
        for (mtu, path) in [(1500, Setup::FAST), (9000, Setup::KERNEL)] {
            let setup = Setup::ON_VETH.over(outer).with_options(&["mtu = 1420"]);
            let network = setup.network();
            let wan = network.near.gateway.link(WAN).unwrap();
            for end in [&wan, &network.router.link(&network.near).unwrap()] {
                end.set_mtu(mtu).unwrap();
            }
            merge_on_wan(&network);
            let gateway = network.start();
            match mtu {
                1500 => network.warm_up(&gateway),
                _ => network.greet(),
            }

            let (linux, before) = (Tap::open(&wan).unwrap(), gateway.status().unwrap());
            let (near, far) = network.hosts(Family::V4);
            assert_all_on_path(path, &gateway, DATAGRAMS, || {
                assert_stream(&bursts, &far, &near)
            });
            assert_eq!(gateway.status().unwrap().drops_since(&before), [].into());
            if mtu == 9000 {
                let merged = linux.first(|packet| packet.length() > 2 * LENGTH);
                merged.expect("the port merged nothing");
            }
        }
    }
}
