//! Tests the rules for drivers that no emulator has.

use aya::util::KernelVersion;

use super::bugs::{gve_bug, i40e_bug, virtio_ring_bug, vmxnet3_bug};
use super::*;

fn ena(version: &str) -> Driver {
    let mut driver = Driver::named("ena");
    driver.version = version.into();
    driver
}

fn kernel(major: u8, minor: u8, patch: u16) -> Option<KernelVersion> {
    Some(KernelVersion::new(major, minor, patch))
}

/// The reason that `show` gives after the driver has answered with `errno`.
fn after_refusal(driver: &Driver, errno: i32, mtu: u32, native: Option<bool>) -> String {
    let os = io::Error::from_raw_os_error(errno);
    driver.explain_attach(&os, mtu, native, true).unwrap()
}

#[test]
fn i40e_needs_a_power_of_two_only_on_old_kernels() {
    let has_bug = |ring, minor| i40e_bug("eth0", ring, kernel(6, minor, 0)).is_some();
    assert!(has_bug(3072, 1) && !has_bug(4096, 1) && !has_bug(3072, 12));
}

#[test]
fn virtio_has_zero_copy_on_old_kernels_only_with_a_ring_that_cannot_grow() {
    let bug = |ring, kernel| virtio_ring_bug("eth0", ring, kernel);
    let reason = bug((256, 1024), kernel(6, 18, 15)).unwrap();
    assert!(reason.contains("`ethtool -G eth0 rx 1024`"), "{reason}");
    assert_eq!(bug((1024, 1024), kernel(6, 18, 15)), None);
    assert_eq!(bug((256, 1024), kernel(7, 3, 0)), None);
}

#[test]
fn a_driver_that_had_no_zero_copy_before_linux_6_3_gets_no_advice_on_it() {
    let obstacle = |name| Driver::named(name).zero_copy_obstacle("eth0", None, (256, 1024), true);
    for name in ["virtio_net", "gve", "veth"] {
        assert_eq!(obstacle(name), Some(format!("{name} has no zero-copy")));
    }
    assert_eq!(obstacle("ice"), None);
}

#[test]
fn vmxnet3_is_left_to_linux_where_it_gives_xdp_wrong_lengths() {
    let is_refused = |(minor, patch)| vmxnet3_bug(kernel(6, minor, patch)).is_some();
    let buggy = [(1, 170), (6, 88), (8, 12), (12, 25), (13, 12), (14, 4)];
    assert_eq!(buggy.map(is_refused), [true; 6]);
    let fixed = [(6, 89), (12, 26), (14, 5), (15, 0)];
    assert_eq!(fixed.map(is_refused), [false; 4]);
    assert_eq!(vmxnet3_bug(kernel(7, 0, 0)), None);
}

#[test]
fn lro_is_named_with_its_cure_and_the_mtu_is_not_blamed() {
    let (lro, gro) = (["rx-gro".into(), "rx-lro".into()], ["rx-gro".into()]);
    for name in ["hv_netvsc", "vmxnet3", "mlx5_core", "ixgbe"] {
        let driver = Driver::named(name);
        let reason = driver.blocking_offload("eth0", &lro).unwrap();
        assert!(reason.contains("`ethtool -K eth0 lro off`"), "{reason}");
        assert_eq!(driver.blocking_offload("eth0", &gro), None);
        let reason = after_refusal(&driver, libc::EOPNOTSUPP, 1500, Some(true));
        assert!(!reason.contains("MTU"), "{reason}");
    }
    let bnxt = Driver::named("bnxt_en");
    assert_eq!(bnxt.blocking_offload("eth0", &lro), None);
    assert!(after_refusal(&bnxt, libc::EOPNOTSUPP, 1500, Some(true)).contains("combined"));
}

#[test]
fn a_driver_without_xdp_gets_no_advice_on_its_mtu() {
    for (name, native) in [
        ("iavf", None),
        ("iavf", Some(false)),
        ("e1000", Some(false)),
    ] {
        let reason = after_refusal(&Driver::named(name), libc::EOPNOTSUPP, 9000, native);
        assert_eq!(reason, format!("{name} has no native XDP"));
    }
}

#[test]
fn only_ena_before_amazons_2_17_needs_half_of_its_channels() {
    for (version, needs_half) in [
        ("2.17.0g", false),
        ("2.17.2g", false),
        ("3.0.0g", false),
        ("2.16.1g", true),
        ("2.9.0g", true),
        ("6.18.38-cloud-amd64", true),
        ("6.12.0-debug", true),
    ] {
        let reason = after_refusal(&ena(version), libc::EINVAL, 1500, Some(true));
        assert_eq!(reason.contains("half"), needs_half, "{version}: {reason}");
    }
}

/// Amazon's driver announces multi-buffer XDP even where its build has left that out.
#[test]
fn a_refused_jumbo_mtu_is_named_although_the_driver_announces_multi_buffer() {
    let reason = after_refusal(&ena("2.17.2g"), libc::EINVAL, 9001, Some(true));
    assert!(reason.ends_with("it needs an MTU up to 3502"), "{reason}");
}

#[test]
fn gve_has_zero_copy_only_if_its_largest_mtu_fits_a_frame() {
    assert_eq!(gve_bug(1460), None);
    assert!(gve_bug(8896).is_some());
}

#[test]
fn only_queues_that_linux_transmits_on_are_used_for_sending() {
    let senders = |name, receive, transmit, own| {
        Driver::named(name).sending_queues(Queues { receive, transmit }, own)
    };
    assert_eq!(senders("veth", 2, Some(1), 2), 1);
    assert_eq!(senders("gve", 2, Some(4), 2), 2);
    // virtio_net has added two queues for the XDP program.
    assert_eq!(senders("virtio_net", 4, Some(4), 2), 2);
    assert_eq!(senders("sfc", 8, None, 8), 8);
    assert_eq!(senders("mvpp2", 4, None, 4), 1);
}
