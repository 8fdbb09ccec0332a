use tightwire_config::Threading::{Auto, Inline, Pipeline, Rss, Single};
use tightwire_host::topology::Cpu;

use super::*;

/// Numbered as on x86: a CPU of every core, node by node, and then their siblings.
fn machine(nodes: usize, cores_per_node: usize, siblings: usize) -> Topology {
    let cores = nodes * cores_per_node;
    let cpu = |number| Cpu {
        number,
        core: number % cores,
        node: number % cores / cores_per_node,
        is_allowed: true,
    };
    Topology {
        cpus: (0..cores * siblings).map(cpu).collect(),
        quota: cores * siblings,
    }
}

fn nic(node: Option<usize>, queues: u32) -> NicLocation {
    NicLocation {
        node,
        queues,
        ..NicLocation::default()
    }
}

fn settings(threading: Threading, lanes: Option<usize>, cpus: Option<Cpus>) -> Dataplane {
    Dataplane {
        threading,
        lanes,
        cpus,
        ..Dataplane::default()
    }
}

fn first(count: usize) -> Option<Cpus> {
    Some(Cpus::Listed((0..count).collect()))
}

fn counts(dataplane: &Dataplane, topology: &Topology, nics: &[NicLocation]) -> (usize, usize) {
    let placement = Placement::plan(dataplane, topology, nics).unwrap();
    (placement.lanes.len(), placement.workers.len())
}

#[test]
fn threads_follow_the_cores() {
    for (threading, lanes, cpus, cores, expected) in [
        (Single, None, first(8), 32, (1, 0)),
        (Auto, None, None, 1, (1, 0)),
        (Auto, None, None, 6, (6, 0)),
        (Auto, None, Some(Cpus::Auto), 6, (6, 0)),
        (Inline, None, None, 64, (16, 0)),
        (Inline, None, first(20), 64, (20, 0)),
        (Inline, None, first(40), 64, (32, 0)),
        (Auto, Some(5), None, 1, (5, 0)),
        (Rss, None, None, 64, (8, 0)),
        (Rss, None, None, 3, (3, 0)),
        (Rss, None, first(5), 64, (5, 0)),
        (Pipeline, None, None, 1, (1, 1)),
        (Pipeline, None, None, 4, (1, 6)),
        (Pipeline, None, None, 64, (1, 16)),
        (Pipeline, None, first(2), 32, (1, 1)),
        (Pipeline, Some(2), first(7), 32, (2, 5)),
        (Pipeline, Some(3), None, 1, (3, 1)),
    ] {
        let dataplane = settings(threading, lanes, cpus);
        let nics = [nic(None, 2), nic(None, 8)];
        let found = counts(&dataplane, &machine(1, cores, 2), &nics);
        assert_eq!(found, expected, "{dataplane:?} on {cores} cores");
    }
}

#[test]
fn rss_has_a_lane_for_each_queue_beyond_sixteen_and_one_without_ports() {
    let (rss, large) = (settings(Rss, None, None), machine(1, 64, 1));
    assert_eq!(counts(&rss, &large, &[nic(None, 24)]), (24, 0));
    assert_eq!(counts(&rss, &large, &[]), (1, 0));
}

#[test]
fn the_quota_and_the_affinity_mask_limit_the_threads() {
    let mut topology = machine(1, 8, 2);
    topology.quota = 4;
    assert_eq!(counts(&settings(Auto, None, None), &topology, &[]), (4, 0));
    assert_eq!(
        counts(&settings(Pipeline, None, None), &topology, &[]),
        (1, 2)
    );

    for cpu in &mut topology.cpus {
        cpu.is_allowed = [2, 10, 13].contains(&cpu.number);
    }
    let pinned = Placement::plan(&settings(Auto, None, Some(Cpus::Auto)), &topology, &[]);
    assert_eq!(pinned.unwrap().lanes, [[2], [13]]);
}

#[test]
fn a_list_pins_in_its_order() {
    let dataplane = settings(Pipeline, Some(2), Some(Cpus::Listed(vec![7, 0, 5, 1, 2])));
    let placement = Placement::plan(&dataplane, &machine(2, 2, 2), &[nic(Some(1), 4)]).unwrap();
    assert_eq!(placement.lanes, [[7], [0]]);
    assert_eq!(placement.workers, [[5], [1], [2]]);
}

#[test]
fn auto_takes_near_cores_then_far_cores_then_siblings() {
    let lanes = |count| {
        let dataplane = settings(Inline, count, Some(Cpus::Auto));
        Placement::plan(&dataplane, &machine(2, 2, 2), &[nic(Some(1), 4)])
            .map(|it| it.lanes.concat())
    };
    assert_eq!(lanes(None).unwrap(), [2, 3]);
    assert_eq!(lanes(Some(8)).unwrap(), [2, 3, 0, 1, 7, 6, 5, 4]);
    let refusal = lanes(Some(9)).unwrap_err().cause;
    assert!(refusal.contains("9 in all, and has 8"), "{refusal}");
}

#[test]
fn unpinned_threads_stay_on_the_nics_node_as_far_as_they_fit() {
    let plan = |threading, nodes: &[Option<usize>]| {
        let nics: Vec<_> = nodes.iter().map(|&node| nic(node, 4)).collect();
        Placement::plan(&settings(threading, None, None), &machine(2, 2, 2), &nics).unwrap()
    };
    assert_eq!(plan(Auto, &[None, Some(1)]).lanes, [[2, 3, 6, 7]; 2]);
    for nodes in [&[None][..], &[Some(0), Some(1)], &[Some(2)]] {
        assert_eq!(plan(Auto, nodes).lanes, [[0; 0]; 4], "{nodes:?}");
    }
    let workers = plan(Pipeline, &[Some(0)]).workers;
    assert_eq!(workers[..3], [[0, 1, 4, 5]; 3]);
    assert_eq!(workers[3..], [[0; 0]; 3]);
}

#[test]
fn interrupts_go_to_the_lanes_or_keep_their_cores_to_themselves() {
    let plan = |threading, interrupts| {
        let dataplane = Dataplane {
            interrupts,
            ..settings(threading, None, Some(Cpus::Auto))
        };
        Placement::plan(&dataplane, &machine(1, 3, 2), &[nic(None, 4)])
    };
    assert_eq!(plan(Auto, Interrupts::Leave).unwrap().interrupts, None);
    let with_lanes = plan(Auto, Interrupts::Lanes).unwrap().interrupts;
    assert_eq!(with_lanes, Some(InterruptCpus::OfLanes(vec![0, 1, 2])));

    let apart = plan(Auto, Interrupts::Reserved(vec![3])).unwrap();
    assert_eq!(apart.lanes, [[1], [2]]);
    assert_eq!(apart.interrupts, Some(InterruptCpus::Reserved(vec![3])));
    let pipeline = plan(Pipeline, Interrupts::Reserved(vec![3])).unwrap();
    assert_eq!(pipeline.workers, [[2], [5], [4], [0]]);
    let beside = plan(Auto, Interrupts::Reserved(vec![3, 4, 5])).unwrap();
    assert_eq!(beside.lanes, [[2], [1], [0]]);
    assert!(plan(Single, Interrupts::Reserved((0..6).collect())).is_err());
}
