//! From wg-quick and the kernel's WireGuard to Tightwire on the same file, and back.

use std::thread;
use std::time::Duration;

use tightwire_tests::binary;
use tightwire_tests::checks::{assert_fast_exchange, assert_streams};
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Setup, ip, run, snapshot, wait_for_snapshot};

#[test]
fn from_wg_quick_and_back_on_the_same_file() {
    let mut network = Setup::FAST.network();
    network.allow_all_ipv4();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    let words = network.write_conf("PostUp = ip route add 10.9.0.0/16 dev %i");
    let wg_quick = |verb: &str| {
        // The guest's kernel has WireGuard, so wg-quick must ignore this variable.
        let userspace = format!("WG_QUICK_USERSPACE_IMPLEMENTATION={}", binary().display());
        run(
            namespace,
            &format!("env {userspace} wg-quick {verb} {}", words[2].display()),
        );
    };
    let assert_kernel_carries = || {
        assert!(ip(namespace, &format!("-details link show {name}")).contains("wireguard"));
        network.establish();
        let (near, far) = network.hosts(Family::V4);
        assert_streams(&near, &far);
    };
    let settings = || {
        let mut words: Vec<_> = network
            .wg("showconf", "")
            .split([',', ' ', '\n'])
            .map(String::from)
            .collect();
        words.sort();
        let hooked = ip(namespace, "route show 10.9.0.0/16");
        (
            words,
            hooked,
            namespace.link(name.as_str()).unwrap().mtu().unwrap(),
        )
    };
    let before = snapshot(namespace);

    wg_quick("up");
    assert_kernel_carries();
    let under_kernel = settings();
    assert!(network.run_command(&words).stderr.contains("wg-quick down"));
    wg_quick("down");

    let mut gateway = network.launch(words.clone());
    assert_eq!(settings(), under_kernel);
    network.setup.assert_paths(&gateway);
    network.warm_up(&gateway);
    assert_fast_exchange(&network, &gateway, Family::V4);
    gateway.terminate().unwrap().success().unwrap();
    wait_for_snapshot(namespace, &before);

    thread::sleep(Duration::from_millis(40));
    wg_quick("up");
    assert_kernel_carries();
}
