//! A WAN link that goes away under traffic, and comes back with another router behind it.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use tightwire_tests::checks::during;
use tightwire_tests::network::{Family, Veth, WAN};
use tightwire_tests::overload::{assert_recovers, get_through};
use tightwire_tests::rig::{Network, Setup, ip, set_link};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Gateway, wait_for};

/// Long enough for the gateway to give up a port that is down.
const OUTAGE: Duration = Duration::from_millis(2500);
/// The router's end of the link.
const FAR_END: &str = "site0";

/// The CPU time of the whole process, and of its lanes.
fn processor_times(gateway: &Gateway) -> [Duration; 2] {
    let process = PathBuf::from(format!("/proc/{}", gateway.id()));
    let stat = |folder: PathBuf| fs::read_to_string(folder.join("stat")).unwrap_or_default();
    let threads = fs::read_dir(process.join("task")).unwrap().flatten();
    let lanes = threads.map(|thread| stat(thread.path()));
    let time = |stat: String| {
        let (_, after_name) = stat.rsplit_once(") ").unwrap();
        let user_and_system = after_name.split(' ').skip(11).take(2);
        let ticks: u32 = user_and_system.map(|it| it.parse::<u32>().unwrap()).sum();
        Duration::from_secs(ticks.into()) / rustix::param::clock_ticks_per_second() as u32
    };
    let lanes = lanes.filter(|it| it.contains("(lane")).map(time);
    [time(stat(process)), lanes.reduce(|a, b| a + b).unwrap()]
}

/// Under a trickle of packets, a high CPU load means that a thread spins. A busy machine can only
/// lower the load.
fn assert_idle(gateway: &Gateway, pipe: &Pipe) {
    // On an emulated CPU, binding the remaining port anew can take the control thread seconds.
    wait_for("the gateway to idle", || {
        let (start, before) = (Instant::now(), processor_times(gateway));
        while start.elapsed() < OUTAGE {
            pipe.send(b"in vain")?;
            thread::sleep(Duration::from_millis(50));
        }
        let after = processor_times(gateway);
        let [whole, lane] = [0, 1].map(|part| after[part] - before[part]);
        assert!(lane < start.elapsed() / 4, "the lane ran for {lane:?}");
        Ok((whole < start.elapsed() / 4).then_some(()))
    })
    .unwrap();
}

fn assert_survives(
    outer: Family,
    cut: impl Fn(&Network) + Sync,
    restore: impl Fn(&Network) + Sync,
) {
    let (network, gateway) = Setup::ON_VETH.over(outer).connect();
    let pipe = network.outbound(Family::V4);
    during(|| pipe.send(b"under way").unwrap(), || cut(&network));
    assert_idle(&gateway, &pipe);
    during(|| pipe.send(b"under way").unwrap(), || restore(&network));
    get_through(&network.outbound(Family::V4));
    assert_recovers(&network, &gateway);
    network.setup.assert_paths(&gateway);
}

/// Gives the router another MAC and another address, so that no cached next hop still works.
fn replace_router(network: &Network) {
    let (router, near) = (&network.router, &network.near);
    let link = router.link(near).unwrap();
    let wan = near.gateway.link(WAN).unwrap();
    link.wait_until_usable().unwrap();
    wan.wait_until_usable().unwrap();
    let mac = format!("link set {FAR_END} address 02:00:00:00:00:77");
    ip(router.namespace(), &mac);
    for family in Family::BOTH {
        let address = near.wan_address(family, 3);
        link.remove_address(near.wan_address(family, 1)).unwrap();
        link.add_address(address).unwrap();
        wan.add_route(family.everything(), Some(address.addr()))
            .unwrap();
    }
}

#[test]
fn traffic_resumes_after_the_carrier_was_lost() {
    let set = |network: &Network, state| set_link(network.router.namespace(), FAR_END, state);
    let restore = |network: &Network| {
        set(network, "up");
        replace_router(network);
    };
    assert_survives(Family::V4, |network| set(network, "down"), restore);
}

#[test]
fn traffic_resumes_after_the_port_was_down() {
    let set = |network: &Network, state| set_link(&network.near.gateway, WAN, state);
    let restore = |network: &Network| {
        set(network, "up");
        replace_router(network);
    };
    assert_survives(Family::V6, |network| set(network, "down"), restore);
}

#[test]
fn traffic_resumes_after_the_port_was_deleted_and_made_again() {
    let cut = |network: &Network| _ = ip(&network.near.gateway, &format!("link delete {WAN}"));
    let restore = |network: &Network| {
        network.router.connect(&network.near, &Veth::WIRE).unwrap();
        replace_router(network);
    };
    assert_survives(Family::V4, cut, restore);
}
