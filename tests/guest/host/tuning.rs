//! Interrupts, huge pages, NUMA nodes and busy polling, which a test may change only in a guest.

use std::collections::BTreeMap;
use std::fs;

use tightwire_tests::affinity::{affinities, start_with};
use tightwire_tests::checks::assert_streams_on_path;
use tightwire_tests::network::{Family, LAN, Nic, WAN};
use tightwire_tests::rig::{Network, Setup, run, wait_for_port};
use tightwire_tests::{Gateway, wait_until};

use crate::guest;

const FOUR_QUEUES: Setup = Setup::FAST.on(Nic::Usual { queues: 4 });

/// A changed setting of the guest, which is restored on drop.
struct Changed {
    file: String,
    before: String,
}

impl Changed {
    fn to(value: usize, file: String) -> Self {
        guest();
        let before = read(&file);
        fs::write(&file, value.to_string()).unwrap();
        Self { file, before }
    }
}

impl Drop for Changed {
    fn drop(&mut self) {
        // A PCI device's NUMA node cannot be set back to -1.
        let _ = fs::write(&self.file, self.before.replace("-1", "0"));
    }
}

fn read(file: &str) -> String {
    fs::read_to_string(file).unwrap().trim().into()
}

fn pci_folder(network: &Network, port: &str) -> String {
    let info = run(&network.near.gateway, &format!("ethtool -i {port}"));
    let address = info.lines().find_map(|it| it.strip_prefix("bus-info: "));
    format!("/sys/bus/pci/devices/{}", address.unwrap())
}

/// The CPUs of each of the port's queue interrupts, by the interrupt's name.
fn queue_interrupts(network: &Network, port: &str) -> BTreeMap<String, String> {
    let irqs = fs::read_dir(pci_folder(network, port) + "/msi_irqs").unwrap();
    let describe = |entry: fs::DirEntry| {
        let irq = entry.file_name().into_string().unwrap();
        let name = read(&format!("/sys/kernel/irq/{irq}/actions"));
        let is_a_queues = ["put.", "-TxRx-", "-rx-", "-tx-"]
            .iter()
            .any(|mark| name.contains(mark));
        is_a_queues.then(|| (name, read(&format!("/proc/irq/{irq}/smp_affinity_list"))))
    };
    irqs.flatten().filter_map(describe).collect()
}

#[track_caller]
fn assert_interrupts(network: &Network, cpu_of_queue: [&str; 4]) {
    for port in [LAN, WAN] {
        let interrupts = queue_interrupts(network, port);
        assert!(interrupts.len() >= 4, "{interrupts:?}");
        for (name, cpus) in &interrupts {
            let queue: usize = name[name.len() - 1..].parse().unwrap();
            assert_eq!(cpus, cpu_of_queue[queue], "{interrupts:?}");
        }
    }
}

#[test]
fn interrupts_are_placed_as_configured_and_restored() {
    guest();
    let network = FOUR_QUEUES.network();
    let all = || [LAN, WAN].map(|port| queue_interrupts(&network, port));
    let before = all();
    for (options, cpus) in [
        (
            "interrupts = \"lanes\"\ncpus = [1, 0]",
            ["1", "0", "1", "0"],
        ),
        ("interrupts = [1]", ["1"; 4]),
    ] {
        let mut gateway = start_with(&network, options);
        network.warm_up(&gateway);
        assert_interrupts(&network, cpus);
        let shown = gateway.status().unwrap().interrupts;
        assert_eq!(shown.len(), before[0].len() + before[1].len());
        gateway.terminate().unwrap().success().unwrap();
        assert_eq!(all(), before);
    }
}

/// Takes the LAN down until the gateway releases it, and waits until it is bound again.
fn rebind(network: &Network, gateway: &Gateway) {
    network.set_lan("down");
    wait_for_port(gateway, LAN, |port| port.reason() == "the link is down");
    network.set_lan("up");
    wait_for_port(gateway, LAN, |port| port.path == Nic::USUAL.best_path());
}

#[test]
fn interrupts_are_placed_again_after_a_rebinding() {
    guest();
    let network = FOUR_QUEUES.network();
    let mut gateway = start_with(&network, "interrupts = [1]");
    assert!(!affinities(&gateway, "lane").contains(&vec![1]));
    // A driver that resets its NIC moves the interrupts like this.
    for interrupt in gateway.status().unwrap().interrupts {
        fs::write(
            format!("/proc/irq/{}/smp_affinity_list", interrupt.irq),
            "0",
        )
        .unwrap();
    }
    rebind(&network, &gateway);
    assert_interrupts(&network, ["1"; 4]);
    let log = gateway.log();
    assert!(!log.contains("cannot place"), "{log}");
    gateway.terminate().unwrap().success().unwrap();
}

/// The kernel's count of the frames' pages, by node and by whether they are huge.
fn frame_pages(gateway: &Gateway) -> BTreeMap<(usize, bool), usize> {
    let mut pages = BTreeMap::new();
    for line in read(&format!("/proc/{}/numa_maps", gateway.id())).lines() {
        let is_huge = line.contains(" huge ");
        let counts = line
            .split(' ')
            .filter_map(|it| it.strip_prefix('N')?.split_once('='));
        for (node, count) in counts.filter(|_| is_huge || line.contains("file=/dev/zero")) {
            *pages.entry((node.parse().unwrap(), is_huge)).or_default() +=
                count.parse::<usize>().unwrap();
        }
    }
    pages
}

/// `show` and the kernel agree that the frames are on these nodes, in huge pages or not.
#[track_caller]
fn assert_frames(gateway: &Gateway, expected: &[(usize, bool)]) {
    let mut shown = BTreeMap::new();
    for pool in gateway.status().unwrap().frame_pools {
        let page = if pool.huge_pages { 2 << 20 } else { 4096 };
        *shown
            .entry((pool.node.unwrap(), pool.huge_pages))
            .or_default() += pool.bytes.div_ceil(page);
    }
    assert_eq!(Vec::from_iter(shown.keys().copied()), expected);
    assert_eq!(frame_pages(gateway), shown);
}

fn huge_pages_file(node: usize, kind: &str) -> String {
    format!("/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB/{kind}_hugepages")
}

fn move_nic(network: &Network, port: &str, node: usize) -> Changed {
    Changed::to(node, pci_folder(network, port) + "/numa_node")
}

#[test]
fn frames_take_huge_pages_where_there_are_enough() {
    let network = Setup::FAST.network();
    let _nics = [LAN, WAN].map(|port| move_nic(&network, port, 0));
    let _one = Changed::to(1, huge_pages_file(0, "nr"));
    assert_frames(&network.start(), &[(0, false)]);

    let _many = Changed::to(32, huge_pages_file(0, "nr"));
    let mut gateway = network.start();
    assert_frames(&gateway, &[(0, true)]);
    // Without spare huge pages, the new frames must wait for the old frames' pages.
    let used = frame_pages(&gateway)[&(0, true)];
    let _just_enough = Changed::to(used, huge_pages_file(0, "nr"));
    rebind(&network, &gateway);
    assert_frames(&gateway, &[(0, true)]);
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V4);

    gateway.terminate().unwrap().success().unwrap();
    wait_until("the huge pages to be free", || {
        read(&huge_pages_file(0, "free")) == used.to_string()
    });
}

/// This test needs `--nodes 2 --cpus 4` to show much.
#[test]
fn frames_and_lanes_are_on_the_nics_node() {
    let (nodes, last) = (guest().nodes, guest().nodes - 1);
    let network = Setup::FAST.network();
    let _nics = [LAN, WAN].map(|port| move_nic(&network, port, last));
    let near: Vec<_> = (last..guest().cpus).step_by(nodes).collect();
    let gateway = network.start();
    assert_eq!(affinities(&gateway, "lane"), vec![near.clone(); near.len()]);
    assert_frames(&gateway, &[(last, false)]);
    drop(gateway);

    let _apart = move_nic(&network, LAN, 0);
    let gateway = network.start();
    assert_frames(
        &gateway,
        &Vec::from_iter((0..nodes).map(|node| (node, false))),
    );
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V4);
}

#[test]
fn a_busy_polling_lane_takes_packets_from_the_driver_itself() {
    guest();
    let network = Setup::FAST.with_threading("single").network();
    let polled = || {
        let counters = run(&network.near.gateway, "nstat -asz TcpExtBusyPollRxPackets");
        counters
            .split_whitespace()
            .nth(2)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let gateway = start_with(&network, "busy_poll = true");
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V4);
    assert!(polled() > 0);
}
